"""Rewrites of an ONNX graph for lower precisions."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from models import mlp

from repo_builder.backends.onnx import graphs, half, smoothing
from repo_builder.runtime.onnx_session import open_session

pytestmark = pytest.mark.unit


def test_smoothing_keeps_the_answers_and_leaves_shared_weights_alone():
    source = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        g (float[n, 6] x, float[n, m, 6] y, float[n, 6] dead)
        => (float a, float b, float c, float d, float e, float f) {
            [plain] a = MatMul(x, first)
            [turned] b = Gemm<transB = 1>(x, second)
            [ranked] c = MatMul(y, third)
            [tied] d = MatMul(y, shared)
            [also_tied] e = MatMul(x, shared)
            [silent] f = MatMul(dead, fourth)
        }""")
    rng = np.random.default_rng(0)
    for output in source.graph.output:
        output.type.tensor_type.ClearField("shape")
    for name in ("first", "second", "third", "fourth", "shared"):
        source.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((6, 6), "f4"), name))
    onnx.save(source, "source.onnx")
    sizes = np.float32([1, 0, 400, 1, 1, 1])
    x, y = rng.standard_normal((5, 6), "f4") * sizes, rng.standard_normal((5, 2, 6), "f4") * sizes
    inputs = {"x": x, "y": y, "dead": 0 * x}
    awkward = {**inputs, "x": np.full_like(x, np.inf), "y": y[:, :0]}
    names = [node.name for node in source.graph.node]
    assert smoothing.smooth(Path("source.onnx"), Path("even.onnx"), names, [inputs, awkward]) == 3
    before, after = (open_session(Path(name)).run(None, inputs) for name in ("source.onnx", "even.onnx"))
    for want, got in zip(before, after, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-3)


def test_the_bf16_rewrite_is_a_valid_graph_with_the_same_ends():
    mlp()
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load("net.onnx")), "typed.onnx")
    model = ir.load("typed.onnx")
    half.narrow(model, half.narrowable(model, "bf16"), "bf16")
    graphs.write(model, Path("narrow.onnx"))
    before, after = onnx.load("net.onnx"), onnx.load("narrow.onnx")
    onnx.checker.check_model(after, full_check=True)
    assert (list(after.graph.input), list(after.graph.output)) == (list(before.graph.input), list(before.graph.output))
    assert {t.data_type for t in after.graph.initializer} == {onnx.TensorProto.BFLOAT16}
