"""A source and a backend that only the tests know of get the whole product."""

from pathlib import Path

import numpy as np
from helpers import DOUBLE, ROOT, build_cli, cli, serve, write

import repo_builder


def test_a_toy_source_is_promoted_through_a_toy_backend(monkeypatch):
    write("curve.poly", "2 0 1")
    model = write("m.py", DOUBLE.replace("lambda x: x * np.float32(factor)", "'curve.poly'"))
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/toys"), prepend=":")
        run = build_cli(model)
        assert cli("pack", "--output-path", "m.zip", "--json").json["candidates"] == ["horner-fp32"]
    assert (run.code, run.json["promoted"], run.json["max_batch_size"] >= 8) == (0, "horner-fp32", True), run.stderr
    assert run.candidates["horner-backwards-fp32"]["stage"] == "served"
    assert run.candidates["onnx-fp32"]["reason"] == "a polynomial cannot be converted to it"
    assert "horner in fp32" in Path("model_repository/m/config.pbtxt").read_text()

    # Without the toys, as an older build-repo would meet a newer one's work.
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served(np.float32([[0, 1, 2]])).tolist() == [[1, 3, 9]]
    assert cli("manifests", "--kind", "kserve", "--storage-uri", "s3://bucket").code == 0
    assert "unknown backend 'horner'" in cli("--package", "m.zip").stderr
