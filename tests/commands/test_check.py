"""`build-repo check`, against models on a running Triton that build-repo did not write."""

import socket

import numpy as np
import pytest
from helpers import DOUBLE, UNPROBED, cli, scaling_graph, write

import repo_builder

pytestmark = pytest.mark.xdist_group("remote_gate")

CONFIG = """
backend: "onnxruntime" max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 2000 }
input { name: "IN" data_type: TYPE_FP32 dims: [3] } output { name: "OUT" data_type: TYPE_FP32 dims: [3] }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("theirs")
    write(repository / "m/config.pbtxt", CONFIG + "version_policy { all { } }")
    for version, factor in ((1, 3.0), (2, 2.0)):
        (repository / f"m/{version}").mkdir()
        scaling_graph(repository / f"m/{version}/model.onnx", factor, names=("IN", "OUT"))
    with repo_builder.serve(repository) as server:
        yield server


def check(url, *words, body="x * np.float32(factor)"):
    model = write("m.py", DOUBLE.replace("x * np.float32(factor)", body))
    return cli("check", "--model", model, "--url", url, "--json", *words)


@pytest.fixture(params=["grpc_url", "http_url"])
def url(server, request):
    return getattr(server, request.param)


def test_a_right_model_passes_with_merged_requests(url):
    run = check(url)
    assert (run.code, run.json["passed"], run.json["merged"], run.json["max_abs_error"]) == (0, True, True, 0)
    assert "paired, in order" in run.stderr


def test_a_model_that_is_right_on_the_samples_alone_fails_and_its_input_is_saved(url):
    run = check(url, body="np.clip(x, -50, 50) * 2")
    assert (run.code, run.json["passed"], run.json["max_abs_error"]) == (1, False, 0)
    assert 'probe "' in run.json["error"]
    assert "--skip-probes scale,outlier,nan would accept it" in run.json["error"]
    assert np.abs(np.load(run.json["failing_input"])["arr_0"]).max() > 50


def test_the_flag_that_a_failure_names_accepts_it(server):
    assert check(server.grpc_url, "--skip-probes", "scale,outlier,nan", body="np.clip(x, -50, 50) * 2").code == 0


def test_a_version_is_checked_with_figures_for_each_sample(server):
    run = check(server.http_url, "--model-version", "1")
    assert run.code == 1
    assert [round(error["max_rel"], 3) for error in run.json["errors"]] == [0.5] * 3
    assert [round(error["cosine"], 3) for error in run.json["errors"]] == [1] * 3
    assert check(server.http_url, "--model-version", "1", "--factor", "3").code == 0


def test_a_server_that_merges_what_must_not_be_merged_fails(server):
    run = check(server.grpc_url, body="x - x.mean(0)")
    assert run.code == 1
    assert "the server merges requests, which is unsafe because rows affect each other" in run.json["error"]


def test_a_wrong_name_exits_2(url):
    run = check(url, "--name", "other")
    assert (run.code, "Its models: m" in run.json["error"]) == (2, True)


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_no_server_exits_3(scheme):
    with socket.socket() as ours:  # bound, so that nothing else can have the port, but not listening
        ours.bind(("127.0.0.1", 0))
        run = check(f"{scheme}127.0.0.1:{ours.getsockname()[1]}")
    assert (run.code, "no Triton answers" in run.json["error"]) == (3, True)


def test_a_flag_that_check_takes_for_itself_is_reported_and_can_still_reach_the_file(server):
    model = write(
        "m.py", DOUBLE.replace("factor: float = 2.0", "model_version: float = 2").replace("factor", "model_version")
    )
    words = ["check", "--model", model, "--url", server.grpc_url, "--json", "--model-version", "1", UNPROBED]
    run = cli(*words)
    assert run.code == 1
    assert any("does not set `model_version`" in note for note in run.json["notes"])
    assert cli(*words, "--", "--model-version", "3").code == 0


def test_connect_takes_headers_a_timeout_and_tls(server):
    with repo_builder.connect(server.grpc_url, "m", headers={"X-Team": "search"}, timeout=5) as served:
        assert served(np.ones((1, 3), np.float32))["OUT"].tolist() == [[2, 2, 2]]
    with pytest.raises(repo_builder.UnavailableError, match="with TLS"):
        repo_builder.connect(server.grpc_url, "m", tls=True)
