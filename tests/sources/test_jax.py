from pathlib import Path

import numpy as np
import pytest
from helpers import build_cli, serve, write

import repo_builder

FILE = Path(__file__).with_name("models") / "jax_models.py"
QUICK, SLOW = ["jitted", "indexing", "nnx"], ["control", "linen with variables", "linen bound", "linen applied"]


@pytest.mark.parametrize("which", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_model_passes_the_gate_as_onnx(convert, which):
    gate, candidates = convert(FILE, which=which, batch_sizes="1,2")
    assert candidates["onnx-fp32"].passing, candidates["onnx-fp32"].reason
    assert (gate.reference.source, gate.reference.signature.batched) == ("jax", True)


def test_a_numpy_function_stays_one_though_jax_is_imported(convert):
    text = "import jax, numpy\nget_model = lambda: lambda x: x * 2\nget_dataloader = lambda: [numpy.ones((2, 3))]"
    assert convert(write("plain.py", text))[0].reference.source == "function"


@pytest.mark.builds
def test_a_flax_module_is_served_and_cached():
    text = """
    import flax.linen as nn, numpy as np
    def get_model(scale: float = 2.0):
        return nn.Dense(2), {"params": {"kernel": np.full((3, 2), scale, "float32"), "bias": np.ones(2, "float32")}}
    def get_dataloader(): return [np.random.default_rng(n).normal(size=(n, 3)).astype("float32") for n in (1, 2)]
    """
    run = build_cli(write("m.py", text), "--batch-sizes=1,2")
    assert {run.candidates[name]["status"] for name in ("onnx-fp32", "python-fp32")} <= {"passed", "promoted"}, (
        run.stderr
    )
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        np.testing.assert_allclose(served(np.ones((5, 3), "float32")), np.full((5, 2), 7))
    assert build_cli("m.py", "--batch-sizes=1,2").json["unchanged"]


def test_a_callback_that_could_raise_fails_the_graph(convert):
    text = """
    import jax, numpy as np
    def check(x): assert not np.any(np.abs(x - 71.3) < 1e-3)
    def model(x):
        jax.debug.callback(check, x)
        return jax.numpy.tanh(x)
    def get_model(): return model
    def get_dataloader(): return [np.ones((2, 3), "float32")]
    """
    _, candidates = convert(write("checked.py", text), batch_sizes="1,2")
    assert "may raise an error, which ONNX would lose" in candidates["onnx-fp32"].reason
