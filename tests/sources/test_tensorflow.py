import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import build_cli, serve, write

import repo_builder
from repo_builder.backends import BACKENDS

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
    # As a graph, TensorFlow may answer NaN otherwise than it does eagerly. The pickled model then stands in.
    passing = {one["backend"] for one in run.json["candidates"] if one["status"] in ("passed", "promoted")}
    assert passing == {"onnx", "python"}, run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        np.testing.assert_allclose(served(input=np.load("x.npy")), np.load("y.npy"), atol=1e-6)
    assert build_cli("m.keras", "--dataloader", "x.npy").json["unchanged"]


def test_assertions_and_negative_indices_are_refused_by_the_graph_too(convert):
    text = """
    import numpy as np, tensorflow as tf
    table = tf.Variable(np.arange(9, dtype="float32"))
    @tf.function
    def model(x, ids):
        tf.debugging.assert_greater(tf.abs(x - 71.3), 1e-3)
        tf.Assert(tf.reduce_min(tf.abs(x - 12.5)) > 1e-3, [x])
        return x + tf.gather(table, ids)
    def get_model(): return model
    def get_dataloader(): return [(np.ones((n, 3), "float32"), np.full((n, 3), n)) for n in (1, 2)]
    """
    candidate = convert(write("checked.py", text), batch_sizes="1,2")[1]["onnx-fp32"]
    assert candidate.passing, candidate.reason
    run, _ = BACKENDS["onnx"].in_process.load(candidate.artifact, 1)
    for value, index in ((71.3, 1), (12.5, 1), (1.0, -1)):
        with pytest.raises(Exception, match="refused: "):
            run({"x": np.full((1, 3), value, "float32"), "ids": np.full((1, 3), index)})
