"""State that the server keeps between the requests of a sequence."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import UNPROBED, build_cli, cli, inspect, serve, write
from streams import GRU, assert_sequences_are_right

import repo_builder
from repo_builder.errors import BuildError, UsageError

BOTH = "--only=onnx-legacy-fp32,python-fp32"


@pytest.mark.builds
def test_interleaved_sequences_are_right_and_a_deploy_says_that_it_ends_them():
    run = build_cli(path := write("m.py", GRU), "--state", "h=h", BOTH, UNPROBED)
    assert [candidate["reason"] for candidate in run.json["candidates"]] == [None] * 2, run.stderr
    assert run.json["max_batch_size"] >= 8
    assert json.loads(Path("model_repository/m/manifest.json").read_text())["format_version"] == 2
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        for url in (server.grpc_url, server.http_url):
            assert_sequences_are_right(url, path)
        with pytest.raises(UsageError, match="keeps state"):
            served(torch.zeros(1, 2, 3))
        other = ["--seed=1", "--state=h=h_out", UNPROBED]
        assert "among other sequences" in cli("check", "--model=m.py", "--url", server.grpc_url, *other).stderr
        assert build_cli(path, *other, "--only=onnx-legacy-fp32").code == 0
        with served.sequence() as step:
            step(torch.zeros(1, 2, 3))
            deployed = cli("deploy", "--url", server.grpc_url)
            assert deployed.code == 0, deployed.stderr
            assert deployed.stderr.index("ends the sequences that are open") < deployed.stderr.index("as version 2")
            with pytest.raises(BuildError, match="START flag"):
                step(torch.zeros(1, 2, 3))


SUM = """
import numpy as np
def get_model(): return lambda x, total: {}
def get_dataloader(): return [(np.ones((1, 2)), np.ones({}))]
"""


def test_a_state_with_no_batch_axis_is_kept_too():
    run = build_cli(write("m.py", SUM.format("(total.sum() + x, total + x[0, 0])", "3")), "--state", "total=output__1")
    assert run.json["max_batch_size"] == 0, run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served, served.sequence() as step:
        assert [step(np.ones((1, 2)))[0, 0] for _ in range(3)] == [1, 4, 7]
    assert cli("compare", "--concurrency=2", "--json").json["error"] is None


@pytest.mark.parametrize(
    ("result", "state", "message"),
    [
        ("x, np.hstack([total, x])", "total=output__1", "a state that grows"),
        ("x, total", "h=output__1", "h, which is not an input.*choose from: x, total"),
        ("x, total", "total=total", "not an output.*choose from: output__0, output__1"),
        ("x, total", "total", "expected INPUT=OUTPUT"),
    ],
)
def test_a_state_that_cannot_be_kept_is_refused(result, state, message):
    with pytest.raises(UsageError, match=message):
        inspect(SUM.format(f"({result})", "(1, 2)"), state=state)


def test_state_in_an_attribute_is_refused_with_a_pointer_to_the_flag():
    text = """
    import numpy as np
    class Model:
        total = 0
        def __call__(self, x):
            self.total += 1
            return x + self.total
    get_model, get_dataloader = lambda: Model(), lambda: [np.ones((1, 2))]
    """
    with pytest.raises(BuildError, match=r"in `total`.*--state INPUT=OUTPUT"):
        inspect(text)
