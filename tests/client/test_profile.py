"""`served.profile`."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import DOUBLE, build_cli, scaling_graph, serve, write

import repo_builder
from repo_builder.client import sample
from repo_builder.triton import config


@pytest.mark.parametrize("protocol", ["grpc_url", "http_url"])
def test_profile_times_a_call_or_the_builds_sample(linear, linear_server, protocol):
    served = repo_builder.connect(getattr(linear_server, protocol), "linear")
    latency, details = served.profile(torch.randn(3, 4), gate=torch.rand(3))
    assert latency == pytest.approx(np.median(details["timings_ms"]))
    assert (details["inputs"], details["batch_size"], details["version"]) == ("arguments", 3, 1)
    assert list(details["server_ms"]) == ["queue", "input", "compute", "output"]
    assert 0 < details["server_ms"]["compute"] < details["mean_ms"]
    _, details = served.profile()  # from a folder that has nothing to do with the build's
    assert (details["inputs"], details["shapes"]) == ("saved sample", {"x": (1, 4), "gate": (1,)})
    json.dumps(details)


def test_profile_finds_the_sample_of_a_model_that_refuses_zeros(monkeypatch, tmp_path):
    picky = DOUBLE.replace("x * np.float32(factor)", "x if x.any(1).all() else 1 / 0")
    assert build_cli(write("m.py", picky)).code == 0
    shutil.copytree("model_repository", "elsewhere")
    with serve("elsewhere") as server, repo_builder.connect(server.grpc_url, "m") as served:
        monkeypatch.setenv("BUILD_REPO_CACHE", str(tmp_path / "another user's"))
        assert served.profile()[1]["inputs"] == "saved sample"
        shutil.rmtree(".build-repo")
        with pytest.raises(repo_builder.UsageError, match=r"m refuses zeros \(.*ZeroDivisionError.*Give profile"):
            served.profile()


def test_profile_sends_zeros_to_a_model_that_we_did_not_build():
    write("repository/theirs/1/placeholder", "")
    scaling_graph("repository/theirs/1/model.onnx", 2.0)
    tensor = '{{ name: "{}" data_type: TYPE_FP32 dims: [-1, 3] }}'.format
    write("repository/theirs/config.pbtxt", f'backend: "onnxruntime" input {tensor("x")} output {tensor("y")}')
    with serve("repository") as server:
        latency, details = repo_builder.connect(server.http_url, "theirs").profile()
    assert latency > 0
    assert (details["inputs"], details["shapes"]) == ("zeros", {"x": (1, 3)})


def test_zeros_follow_the_config_for_strings_and_free_axes():
    parsed = config.parse("""
        max_batch_size: 4
        input { name: "text" data_type: TYPE_STRING dims: [1] }
        input { name: "ids" data_type: TYPE_INT64 dims: [-1] }
        input { name: "image" data_type: TYPE_FP16 dims: [3, -1] }
        model_warmup { inputs { key: "ids" value { data_type: TYPE_INT64 dims: [7] zero_data: true } } }
    """)
    tries = list(sample.zeros(parsed))
    assert [inputs["image"].shape for inputs in tries] == [(1, 3, 1), (1, 3, 32), (1, 3, 224)]
    np.testing.assert_array_equal(tries[0]["text"], np.array([[b""]], object), strict=True)
    np.testing.assert_array_equal(tries[0]["ids"], np.zeros((1, 7), "i8"), strict=True)
