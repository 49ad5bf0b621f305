"""Put a graph's matrix products in fp8 (E4M3), as the Q/DQ nodes that TensorRT fuses into its fp8 kernels."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from repo_builder.backends.onnx.graphs import initializer

OPSET = 19  # the first that has the type
_IR = 9  # likewise
_LARGEST = 448.0
_HEADROOM = 4.0  # over the samples' peak. It is a floating type, so this costs precision only near zero.


def quantise(model: ir.Model, names: Collection[str], peaks: Mapping[str, float]) -> None:
    """`peaks` has the largest magnitude of each product's input. Scales are fixed, so no request blurs another."""
    graph = model.graph
    model.ir_version = max(model.ir_version, _IR)
    zero = initializer(graph, "fp8_zero", np.array(0, ir.DataType.FLOAT8E4M3FN.numpy()))
    rounded: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node.name in names]:
        for position, value in enumerate(node.inputs[:2]):
            assert value is not None
            if value not in rounded:
                name = f"fp8_{len(rounded)}"
                scale = initializer(graph, f"{name}_scale", np.array(_scale(value, peaks), np.float32))
                rounded[value] = ir.Value(name=name, type=value.type)
                down = ir.node("QuantizeLinear", [value, scale, zero], outputs=[ir.Value(name=f"{name}_narrow")])
                up = ir.node("DequantizeLinear", [down.outputs[0], scale, zero], outputs=[rounded[value]])
                graph.insert_before(node, [down, up])
            node.replace_input_with(position, rounded[value])


def _scale(value: ir.Value, peaks: Mapping[str, float]) -> float:
    """The one that takes the value's peak to the type's largest number."""
    if value.const_value is None:
        peak = _HEADROOM * peaks[str(value.name)]
    else:
        peak = float(np.abs(value.const_value.numpy()).max())
    return (peak or 1.0) / _LARGEST
