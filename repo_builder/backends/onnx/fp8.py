"""Put a graph's matrix products in fp8 (E4M3), as the Q/DQ nodes that TensorRT fuses into its fp8 kernels."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

OPSET, _IR = 19, 9  # the first that have the type
_LARGEST = 448.0
_HEADROOM = 4.0  # over the samples' peak. It is a floating type, so this costs precision only near zero.


def quantise(model: ir.Model, names: Collection[str], peaks: Mapping[str, float]) -> None:
    """`peaks` has the largest magnitude of each product's input. Scales are fixed, so no request blurs another."""
    graph, rounded = model.graph, dict[ir.Value, ir.Value]()
    model.ir_version = max(model.ir_version, _IR)

    def constant(name: str, value: float, dtype: ir.DataType) -> ir.Value:
        tensor = ir.tensor(np.array(value, dtype.numpy()), name=name)
        made = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([]), const_value=tensor)
        graph.register_initializer(made)
        return made

    zero = constant("fp8_zero", 0, ir.DataType.FLOAT8E4M3FN)
    for node in [node for node in graph if node.name in names]:
        for position, value in enumerate(node.inputs[:2]):
            assert value is not None
            if value not in rounded:
                fixed, name = value.const_value, f"fp8_{len(rounded)}"
                peak = _HEADROOM * peaks[str(value.name)] if fixed is None else float(np.abs(fixed.numpy()).max())
                scale = constant(f"{name}_scale", (peak or 1.0) / _LARGEST, ir.DataType.FLOAT)
                down = ir.node("QuantizeLinear", [value, scale, zero], outputs=[ir.Value(name=f"{name}_narrow")])
                rounded[value] = ir.Value(name=name, type=value.type)
                up = ir.node("DequantizeLinear", [down.outputs[0], scale, zero], outputs=[rounded[value]])
                graph.insert_before(node, [down, up])
            node.replace_input_with(position, rounded[value])
