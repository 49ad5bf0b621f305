"""The cache: what has not changed is not done again, and what has is never served from it."""

from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, UNPROBED, build_cli, scaling_graph, serve, write

import repo_builder


@pytest.mark.builds
def test_an_unchanged_rebuild_does_nothing_and_a_changed_one_reuses_only_what_still_holds():
    scaling_graph("net.onnx", 2.0)
    model = write("m.py", DOUBLE.replace("lambda x: x * np.float32(factor)", "'net.onnx'"))

    def build(*flags):
        run = build_cli(model, UNPROBED, "--only", "onnx-fp32", *flags)
        cached = "from the cache" in Path(run.candidates["onnx-fp32"]["log"]).read_text()
        return run.json["version"], "Converting" in run.stderr, cached

    assert build() == (1, True, False)
    assert build() == (1, False, False)
    assert build("--atol", "0.1")[1:] == (True, True)
    assert build("--atol", "0.1", "--no-cache")[1:] == (True, False)

    Path("model_repository/m/config.pbtxt").write_text("edited")
    version, converted, _ = build("--atol", "0.1")
    assert converted
    scaling_graph("net.onnx", 3.0)
    assert build("--atol", "0.1") == (version + 1, True, False)
    with serve() as server:
        assert repo_builder.connect(server.grpc_url, "m")(np.ones((1, 3), np.float32))["y"].tolist() == [[3, 3, 3]]
