"""Read from a graph which of its values follow from the inputs' values, and how low each can be."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

_READ_SIZES = ("Shape", "Size")
_NEVER_NEGATIVE = (
    *("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "Abs", "Relu", "Sigmoid", "Softmax", "Exp"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "IsNaN", "IsInf"),
)
#: These give some of the values of their first input. Any further output holds places, counts or more such values.
_PICK = (
    *("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile", "Slice", "Split"),
    *("Gather", "GatherElements", "GatherND", "Compress", "ReduceMax", "ReduceMin", "TopK", "Unique"),
)
_ROUND = ("Cast", "CastLike", "Floor", "Ceil", "Round")
_KEEP_THE_SIGN = ("Mul", "Div", "Mod", "CumSum", "ReduceSum", "Range", "ScatterElements", "ScatterND")
_MOST_TO_READ = 1 << 22  # values of a constant


class Bounds:
    def __init__(self, graph: ir.Graph) -> None:
        self._from_values: set[ir.Value] = set(graph.inputs) - set(graph.initializers.values())
        self._least: dict[ir.Value, float] = {}
        for node in ir.traversal.RecursiveGraphIterator(graph):
            self._visit(node)

    def is_from_values(self, value: ir.Value | None) -> bool:
        return value in self._from_values

    def least(self, value: ir.Value | None) -> float:
        """No element is below this. It is minus infinity where nothing is known."""
        if value is None:
            return -math.inf
        if value in self._least:
            return self._least[value]
        if value.dtype is not None and value.dtype.numpy().kind in "bu":
            return max(0, _least_of_a_constant(value))
        return _least_of_a_constant(value)

    def _visit(self, node: ir.Node) -> None:
        if node.op_type in ("If", "Loop", "Scan"):
            self._from_values.update(node.outputs)
            if body := node.attributes.get_graph("body"):
                self._from_values.update(body.inputs[1:])  # the first is the turn's number
        elif node.op_type not in _READ_SIZES and any(map(self.is_from_values, node.inputs)):
            self._from_values.update(node.outputs)
        if node.op_type == "Constant":
            return
        if node.op_type in ("TopK", "Unique"):
            self._least.update(dict.fromkeys(node.outputs[1:], 0))
        least = self._least_of(node)
        if least > -math.inf:
            for output in node.outputs:
                self._least.setdefault(output, least)

    def _least_of(self, node: ir.Node) -> float:
        kind = node.op_type
        if kind in _NEVER_NEGATIVE:
            return 0
        if kind in _PICK:
            return self.least(node.inputs[0])
        if kind in _ROUND:
            return float(np.floor(self.least(node.inputs[0])))
        if kind == "Mod" and not node.attributes.get_int("fmod", 0) and self.least(node.inputs[1]) >= 0:
            return 0
        if kind in _KEEP_THE_SIGN:
            operands = node.inputs[:1] if kind in ("CumSum", "ReduceSum") else node.inputs
            return 0 if min(map(self.least, operands)) >= 0 else -math.inf
        return self._least_of_a_choice(kind, node.inputs)

    def _least_of_a_choice(self, kind: str, inputs: Sequence[ir.Value | None]) -> float:
        if kind == "Add":
            return sum(map(self.least, inputs))
        if kind in ("Concat", "Min"):
            return min(map(self.least, inputs))
        if kind == "Where":
            return min(map(self.least, inputs[1:]))
        if kind == "Max":
            return max(map(self.least, inputs))
        if kind == "Clip":  # its third input can only lower it, to a bound that no model puts below the second
            return max(map(self.least, inputs[:2]))
        return -math.inf


def _least_of_a_constant(value: ir.Value) -> float:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or not 0 < tensor.size <= _MOST_TO_READ or tensor.dtype.numpy().kind not in "biuf":
        return -math.inf
    return float(tensor.numpy().min())
