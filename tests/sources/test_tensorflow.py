import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import build_cli, serve

import repo_builder

FILE = Path(__file__).with_name("models") / "tensorflow_models.py"
QUICK, SLOW = ["h5 file", "saved model", "function", "plain function"], ["loaded saved model", "subclass", "two inputs"]


@pytest.mark.parametrize("which", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_model_passes_the_gate_as_onnx(convert, which):
    gate, candidates = convert(FILE, which=which, batch_sizes="1,2", backends="onnx,python")
    assert [(c.name, c.reason) for c in candidates.values()] == [("onnx-fp32", None), ("python-fp32", None)]
    assert (gate.reference.source, gate.reference.signature.batched) == ("tensorflow", True)


@pytest.mark.slow
def test_a_keras_file_is_served_and_cached():
    code = "from tensorflow_models import *; m = dense(); m.save('m.keras'); np.save('x', X); np.save('y', m(X))"
    subprocess.run(
        [sys.executable, "-B", "-c", f"import sys; sys.path.append({str(FILE.parent)!r}); {code}"], check=True
    )
    run = build_cli("m.keras", "--dataloader", "x.npy")
    assert {run.candidates[name]["status"] for name in ("onnx-fp32", "python-fp32")} <= {"passed", "promoted"}, (
        run.stderr
    )
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        np.testing.assert_allclose(served(input=np.load("x.npy")), np.load("y.npy"), atol=1e-6)
    assert build_cli("m.keras", "--dataloader", "x.npy").json["unchanged"]
