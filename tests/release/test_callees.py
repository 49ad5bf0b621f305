"""Releases that are unchecked or call others, in an object store and on a live server."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from hand_written import X, ensemble, graph, python, tensors
from helpers import UNPROBED, build_cli, cli, write
from releases import triton_in_mode

from repo_builder.triton.client import Client

pytestmark = pytest.mark.xdist_group("storage")


@pytest.mark.slow
def test_unchecked_models_stay_untouched_in_s3_and_roll_back_with_their_callees(s3):
    url, store, root = s3
    ensemble("m", "plan")
    write("old/plan/config.pbtxt", f'# ours\nplatform: "tensorrt_plan" max_batch_size: 8\n{tensors([3])}')
    write("old/bare/1/model.plan", "no config")
    for content in ("first", "second"):
        write("old/plan/4/model.plan", content)
        assert build_cli("old").code == 0
        done = cli("deploy", "--all", "--to", url)
        assert done.code == 0, done.stderr
        assert store.cat_file(f"{root}/plan/4/model.plan") == content.encode()
    assert all(model["unchanged"] for model in cli("deploy", "--all", "--to", url, "--json").json["models"])
    done = cli("rollback", "--name=m", "--to", url)
    assert done.code == 0, done.stderr
    assert store.cat_file(f"{root}/plan/4/model.plan") == b"first"
    assert store.cat_file(f"{root}/plan/config.pbtxt") == Path("old/plan/config.pbtxt").read_bytes()
    assert not store.exists(f"{root}/bare/config.pbtxt")

    ensemble("other", "plan")
    assert build_cli("old/other", "--output=theirs").code == 0
    refused = cli("deploy", "theirs", "--to", url, "--json")
    assert "this would change plan for m" in refused.json["error"]


@pytest.mark.slow
def test_a_callee_is_put_back_when_its_caller_fails_on_the_server():
    config = f'backend: "onnxruntime" max_batch_size: 8\n{tensors([3])}'
    graph("net", config, factor=2)
    python("m", 'return call("net", x)')
    assert build_cli("old/m", UNPROBED, "--only=original-fp32").code == 0
    with (
        triton_in_mode(Path("live").absolute(), "--model-control-mode=explicit") as (grpc, _),
        contextlib.closing(Client(grpc)) as client,
    ):
        assert cli("deploy", "--url", grpc).code == 0
        graph("net", config, version=2, factor=3)
        python("m", f'return call("net", x) * (5 if Path("{Path.cwd()}/broken").exists() else 1)')
        assert build_cli("old/m", UNPROBED, "--only=original-fp32").code == 0
        write("broken", "")
        done = cli("deploy", "--url", grpc)
        assert (done.code, "answers wrongly" in " ".join(done.stderr.split())) == (1, True), done.stderr
        np.testing.assert_allclose(client.response("m", "", {"x": X}, {})["y"], 2 * X)
