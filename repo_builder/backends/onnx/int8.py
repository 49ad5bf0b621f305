"""Quantise chosen nodes of a graph to int8, with ONNX Runtime's quantiser."""

import itertools
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import quantization

from repo_builder.backends.onnx.graphs import initializer
from repo_builder.backends.onnx.half import redirect
from repo_builder.runtime.structure import Arrays

PRODUCTS = ("MatMul", "Gemm")
# What lies between convolutions is quantised with them, or every layer would convert to fp32 and back.
_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


def weighted(model: ir.Model, operators: Collection[str]) -> dict[str, int]:
    """The nodes of these kinds that have fp32 weights, with the number of weights in each."""
    sizes = {}
    for node in model.graph:
        if node.op_type not in operators:
            continue
        weights = node.inputs[1]
        if weights is not None and weights.const_value is not None and weights.dtype == ir.DataType.FLOAT:
            sizes[str(node.name)] = weights.const_value.size
    return sizes


def dynamic(source: Path, target: Path, names: Collection[str], *, by_row: bool) -> None:
    """Activations are scaled as they come."""
    quantization.quantize_dynamic(
        _without_shapes_of_weights(source),
        target,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=[*names, *(f"{name}_MatMul" for name in names)],  # it splits a Gemm, and renames it
        per_channel=True,
        # Without VNNI, x86 sums pairs of products in 16 bits, which 8-bit weights can saturate. With 7 bits the
        # answers that were checked here are the answers on any processor.
        reduce_range=True,
        use_external_data_format=True,
    )
    if by_row:
        model = ir.load(target)
        scale_by_row(model)
        ir.save(model, target)


def _without_shapes_of_weights(source: Path) -> Path:
    """ONNX Runtime 1.20 transposes a Gemm's weights, and then trips over the shape that the graph states for them."""
    model = onnx.load(source, load_external_data=False)
    weights = {tensor.name for tensor in model.graph.initializer}
    others = [value for value in model.graph.value_info if value.name not in weights]
    model.graph.ClearField("value_info")
    model.graph.value_info.extend(others)
    target = source.with_name(f"unstated-{source.name}")
    target.write_bytes(model.SerializeToString())
    return target


def scale_by_row(model: ir.Model) -> None:
    """Give each row of each product's input a scale of its own.

    The quantiser's one scale for the whole tensor would let one request with a huge value blur all that it is merged
    with. Here a row is divided by its largest magnitude, quantised over -1 to 1, and its product multiplied back.
    """
    graph = model.graph
    numbers = itertools.count()

    def constant(value: float | list[int], dtype: str) -> ir.Value:
        return initializer(graph, f"by_row_{next(numbers)}", np.array(value, dtype))

    def node(kind: str, *inputs: ir.Value | None, **attributes: list[int]) -> ir.Node:
        return ir.node(kind, inputs, attributes, outputs=[ir.Value(name=f"by_row_{next(numbers)}")])

    def only_user(value: ir.Value) -> ir.Value:
        (user,) = value.consumers()
        return user.outputs[0]

    for old in [node for node in graph if node.op_type == "DynamicQuantizeLinear"]:
        products = [user for user in old.outputs[0].consumers() if user.op_type == "MatMulInteger"]
        sizes = node("Abs", old.inputs[0])
        if model.opset_imports[""] < 18:
            peaks = node("ReduceMax", sizes.outputs[0], axes=[-1])
        else:
            peaks = node("ReduceMax", sizes.outputs[0], constant([-1], "int64"))
        scales = node("Max", peaks.outputs[0], constant(1e-30, "float32"))
        divided = node("Div", old.inputs[0], scales.outputs[0])
        step = constant(1 / 127, "float32")
        zero = constant(128, "uint8")
        quantised = node("QuantizeLinear", divided.outputs[0], step, zero)
        graph.insert_before(old, [sizes, peaks, scales, divided, quantised])
        for value, new in zip(old.outputs, (quantised.outputs[0], step, zero), strict=True):
            value.replace_all_uses_with(new)
        graph.remove(old, safe=True)
        for product in products:
            result = only_user(only_user(product.outputs[0]))  # after its cast to float and its own scaling
            back = node("Mul", None, scales.outputs[0])
            spare_name = str(back.outputs[0].name)  # the two values swap their names
            back.outputs[0].name = result.name
            back.outputs[0].type = result.type
            redirect(result, [back], spare_name)


def static(source: Path, target: Path, names: Collection[str], samples: Iterable[Arrays], *, for_gpu: bool) -> None:
    """Q/DQ nodes, with the ranges seen on `samples`. TensorRT takes only symmetric int8, and no int32 bias."""
    if for_gpu:
        chosen = _with_neighbours(ir.load(source), names, ())
        activation_type = quantization.QuantType.QInt8
        with_float_outputs = [*PRODUCTS, "Conv"]
    else:
        chosen = _with_neighbours(ir.load(source), names, _BETWEEN_CONVOLUTIONS)
        activation_type = quantization.QuantType.QUInt8
        with_float_outputs = list(PRODUCTS)
    remaining = iter(samples)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Arrays | None:
            return next(remaining, None)

    quantization.quantize_static(
        source,
        target,
        Reader(),
        op_types_to_quantize=sorted({node.op_type for node in chosen}),
        nodes_to_quantize=[node.name for node in chosen],
        per_channel=True,
        reduce_range=not for_gpu,
        activation_type=activation_type,
        use_external_data_format=True,
        extra_options={
            "OpTypesToExcludeOutputQuantization": with_float_outputs,
            "ActivationSymmetric": for_gpu,
            "QuantizeBias": not for_gpu,
        },
    )


def _with_neighbours(model: ir.Model, names: Collection[str], operators: Collection[str]) -> list[ir.Node]:
    """The named nodes, and those of these operators that read only what convolutions, or such nodes, gave."""
    chosen = []
    convolved: set[ir.Node | None] = set()
    for node in model.graph:
        sources = [value.producer() for value in node.inputs if value is not None and value.const_value is None]
        follows = node.op_type in operators and bool(sources) and convolved.issuperset(sources)
        if follows or node.op_type == "Conv":
            convolved.add(node)
        if follows or node.name in names:
            chosen.append(node)
    return chosen
