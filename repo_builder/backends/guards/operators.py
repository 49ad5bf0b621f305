"""What each ONNX operator needs of its operands' values. On a CPU it raises otherwise, and on CUDA it may read on."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from repo_builder.backends.guards.origins import subgraphs_of


@dataclass(frozen=True)
class Lookup:
    """One input of a node holds places in another."""

    position: int  # of the input that holds them
    table: int  # the position of the other
    axis: int
    wraps: bool = True  # a negative place counts from the end
    has_columns: bool = False  # their last axis has a place for each axis of the table, from `axis` on
    are_lengths: bool = False  # so the axis's size is allowed too


def _axis(node: ir.Node, name: str = "axis", default: int = 0) -> int:
    return node.attributes.get_int(name, default)


_LOOKUPS: dict[str, Callable[[ir.Node], list[Lookup]]] = {
    **dict.fromkeys(
        ("Gather", "GatherElements", "Scatter", "ScatterElements"), lambda node: [Lookup(1, 0, _axis(node))]
    ),
    **dict.fromkeys(
        ("GatherND", "ScatterND"), lambda node: [Lookup(1, 0, _axis(node, "batch_dims"), has_columns=True)]
    ),
    **dict.fromkeys(
        ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"),
        lambda node: [Lookup(4, 0, _axis(node, "layout"), wraps=False, are_lengths=True)],
    ),
    "ReverseSequence": lambda node: [Lookup(1, 0, _axis(node, "time_axis"), wraps=False, are_lengths=True)],
    "ArrayFeatureExtractor": lambda _: [Lookup(1, 0, -1, wraps=False)],
    "RoiAlign": lambda _: [Lookup(2, 0, 0, wraps=False)],
    "GatherBlockQuantized": lambda node: [Lookup(1, 0, _axis(node, "gather_axis"))],
    "EmbedLayerNormalization": lambda _: [
        Lookup(ids, table, 0, wraps=False) for ids, table in ((0, 2), (1, 4), (8, 3))
    ],
}

#: The inputs whose values decide the size of the result. Later operators may then fail on that size, or memory run out.
_SIZES = {
    **dict.fromkeys(("NonZero", "Unique", "ConstantOfShape", "ImageDecoder"), (0,)),
    **dict.fromkeys(("HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Compress", "Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Upsample", "CenterCropPad", "AffineGrid", "DFT"), (1,)),
    **dict.fromkeys(("Range", "MelWeightMatrix"), (0, 1, 2)),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    "Resize": (2, 3),
    "Col2Im": (1, 2),
    "STFT": (1, 3),
}

#: The inputs on whose values an operator can raise in some way of its own. Only running it tells.
_OTHERS = {
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "MaxRoiPool", "CumSum"), (1,)),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "Dropout"), (1,)),
    "SequenceInsert": (2,),
    "MaxUnpool": (1, 2),
}
_STANDARD = ("", "ai.onnx", "ai.onnx.ml")
#: ONNX Runtime's own operators whose integers are masks, of which any value will do.
_TAKE_MASKS = ("Attention", "MultiHeadAttention", "QAttention", "EmbedLayerNormalization")
_WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


def _at(node: ir.Node, positions: tuple[int, ...]) -> list[ir.Value]:
    return [value for position, value in enumerate(node.inputs) if position in positions and value is not None]


def lookups_of(node: ir.Node) -> list[Lookup]:
    if node.op_type not in _LOOKUPS:
        return []
    return [lookup for lookup in _LOOKUPS[node.op_type](node) if _at(node, (lookup.position,))]


def sizing_operands(node: ir.Node) -> list[ir.Value]:
    if node.op_type == "Loop":
        (body,) = subgraphs_of(node)
        collects = len(node.outputs) > len(node.inputs) - 2  # a result for each round
        return [*_at(node, (0, 1)), body.outputs[0]] if collects else []
    if node.op_type.startswith("Reduce"):
        return _at(node, (1,))
    return _at(node, _SIZES.get(node.op_type, ()))


def doubtful_operands(node: ir.Node) -> tuple[list[ir.Value], str]:
    """Those that it may raise on, with what they must do, in words."""
    first = _at(node, (0,))
    to_text = node.attributes.get_int("to", 0) == ir.DataType.STRING if node.op_type == "Cast" else False
    if node.op_type == "Cast" and first[0].dtype == ir.DataType.STRING and not to_text:
        return first, "must hold numbers"
    if node.op_type == "OneHotEncoder" and not node.attributes.get_int("zeros", 1):
        return first, "must hold categories that the model knows"
    needs = f"must hold values that the model's {node.op_type} takes"
    if node.domain in _STANDARD or node.op_type in (*_LOOKUPS, *_TAKE_MASKS):
        return _at(node, _OTHERS.get(node.op_type, ())), needs
    return [value for value in node.inputs if value is not None and value.dtype in _WIDE_INTEGERS], needs
