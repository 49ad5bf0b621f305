"""Quantise chosen nodes of a graph to int8, with ONNX Runtime's quantiser."""

from collections.abc import Collection, Iterable
from pathlib import Path

import onnx_ir as ir
from onnxruntime import quantization

from repo_builder.runtime.structure import Arrays

PRODUCTS = ("MatMul", "Gemm")
# What lies between convolutions is quantised with them, or every layer would convert to fp32 and back.
_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


def weighted(model: ir.Model, operators: Collection[str]) -> dict[str, int]:
    """The nodes of these kinds that have fp32 weights, with the number of weights in each."""
    return {
        str(node.name): weights.const_value.size
        for node in model.graph
        if node.op_type in operators
        and (weights := node.inputs[1]) is not None
        and weights.const_value is not None
        and weights.dtype == ir.DataType.FLOAT
    }


def dynamic(source: Path, target: Path, names: Collection[str]) -> None:
    """Activations are scaled as they come."""
    quantization.quantize_dynamic(
        source,
        target,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=[*names, *(f"{name}_MatMul" for name in names)],  # it splits a Gemm, and renames it
        per_channel=True,
        # Without VNNI, x86 sums pairs of products in 16 bits, which 8-bit weights can saturate. With 7 bits the
        # answers that were checked here are the answers on any processor.
        reduce_range=True,
        use_external_data_format=True,
    )


def static(source: Path, target: Path, names: Collection[str], samples: Iterable[Arrays], *, for_gpu: bool) -> None:
    """Q/DQ nodes, with the ranges seen on `samples`. TensorRT takes only symmetric int8, and no int32 bias."""
    chosen = _with_neighbours(ir.load(source), names, () if for_gpu else _BETWEEN_CONVOLUTIONS)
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
        activation_type=quantization.QuantType.QInt8 if for_gpu else quantization.QuantType.QUInt8,
        use_external_data_format=True,
        extra_options={
            "OpTypesToExcludeOutputQuantization": [*PRODUCTS, *(["Conv"] if for_gpu else [])],
            "ActivationSymmetric": for_gpu,
            "QuantizeBias": not for_gpu,
        },
    )


def _with_neighbours(model: ir.Model, names: Collection[str], operators: Collection[str]) -> list[ir.Node]:
    chosen, convolved = [], set[ir.Node | None]()
    for node in model.graph:
        sources = [value.producer() for value in node.inputs if value is not None and value.const_value is None]
        follows = node.op_type in operators and bool(sources) and convolved.issuperset(sources)
        if follows or node.op_type == "Conv":
            convolved.add(node)
        if follows or node.name in names:
            chosen.append(node)
    return chosen
