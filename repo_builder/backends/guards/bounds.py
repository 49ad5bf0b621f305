"""The least and the greatest that a graph's integers can be, whatever a request holds. A safe index needs no check."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from repo_builder.backends.guards.origins import MOVERS
from repo_builder.backends.guards.sizes import Size, Sizes


@dataclass(frozen=True)
class Bounds:
    low: int
    high: int
    below: Size | None = None  # for places on an axis that varies, as an argmax gives them

    @classmethod
    def of_places(cls, size: Size) -> "Bounds":
        """On an axis of this size."""
        if size.axes:
            return cls(0, 2**31 - 1, below=size)
        return cls(0, size.factor - 1)

    def lie_within(self, size: Size, *, wraps: bool) -> bool:
        """`wraps` if a negative index counts from the end."""
        if size.axes:
            return self.below == size
        return (-size.factor if wraps else 0) <= self.low and self.high < size.factor

    @property
    def are_narrow(self) -> bool:
        """Whether any table could be large enough."""
        return self.below is not None or self.high - self.low < 2**31 - 1


def is_whole(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def _of_type(value: ir.Value) -> Bounds:
    if value.dtype == ir.DataType.BOOL:
        return Bounds(0, 1)
    limits = np.iinfo(value.dtype.numpy() if value.dtype and is_whole(value) else np.int64)
    return Bounds(int(limits.min), int(limits.max))


def _spanning(numbers: Sequence[int]) -> Bounds:
    return Bounds(min(numbers), max(numbers))


def _either(choices: Sequence[Bounds]) -> Bounds:
    if len(set(choices)) == 1:
        return choices[0]
    return _spanning([end for bounds in choices for end in (bounds.low, bounds.high)])


#: Their extremes are at the ends of their operands' bounds.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Min": lambda *numbers: min(numbers),
    "Max": lambda *numbers: max(numbers),
}
_MAPPERS = {"LabelEncoder": "values_int64s", "CategoryMapper": "cats_int64s"}


class Integers:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._known: dict[ir.Value, Bounds] = {}

    def bounds_of(self, value: ir.Value) -> Bounds:
        if value not in self._known:
            widest = _of_type(value)
            found = self._found(value)
            overflows = found is None or found.low < widest.low or found.high > widest.high
            self._known[value] = found if found and not overflows else widest
        return self._known[value]

    def _found(self, value: ir.Value) -> Bounds | None:
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            numbers = constant.numpy()
            return Bounds(int(numbers.min()), int(numbers.max())) if numbers.size else None
        node = value.producer()
        if node is None:
            return None
        operands = [operand for operand in node.inputs if operand is not None]
        if node.op_type in (*MOVERS, "ReduceMax", "ReduceMin"):
            return self.bounds_of(operands[0])
        if node.op_type == "Cast":  # a float may be NaN, however it was clipped, and that becomes any integer
            is_exact = is_whole(operands[0]) or operands[0].dtype == ir.DataType.BOOL
            return self.bounds_of(operands[0]) if is_exact else None
        if node.op_type in ("ArgMax", "ArgMin", "TopK") and value is node.outputs[-1]:
            return self._of_places(node, operands[0])
        if node.op_type in _MAPPERS and (numbers_given := node.attributes.get_ints(_MAPPERS[node.op_type])):
            return _spanning([*numbers_given, node.attributes.get_int("default_int64", -1)])
        return self._of_arithmetic(node, operands)

    def _of_places(self, node: ir.Node, searched: ir.Value) -> Bounds | None:
        axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
        size = self._sizes.of(searched, axis)
        return Bounds.of_places(size) if size else None

    def _of_arithmetic(self, node: ir.Node, operands: Sequence[ir.Value]) -> Bounds | None:
        kind = node.op_type
        if kind == "Concat":
            return _either(list(map(self.bounds_of, operands)))
        if kind == "Where":
            return _either(list(map(self.bounds_of, operands[1:])))
        if kind in _MONOTONIC and len(operands) <= 4:
            ends = [(bounds.low, bounds.high) for bounds in map(self.bounds_of, operands)]
            return _spanning([_MONOTONIC[kind](*corner) for corner in itertools.product(*ends)])
        if kind == "Clip":
            return self._clipped(node, operands[0])
        if kind in ("Mod", "Div"):
            return self._divided(node, *map(self.bounds_of, operands))
        if kind in ("ReduceSum", "CumSum"):
            return self._summed(node, operands[0])
        return None

    def _clipped(self, node: ir.Node, value: ir.Value) -> Bounds:
        bounds = self.bounds_of(value)
        for limit, choose in zip(node.inputs[1:], (max, min), strict=False):
            if limit is not None:
                other = self.bounds_of(limit)
                bounds = Bounds(choose(bounds.low, other.low), choose(bounds.high, other.high))
        return bounds

    @staticmethod
    def _divided(node: ir.Node, number: Bounds, divisor: Bounds) -> Bounds | None:
        if divisor.low <= 0:
            return None
        if node.op_type == "Div":
            return Bounds(min(0, number.low // divisor.low), max(0, number.high // divisor.low))
        keeps_sign = node.attributes.get_int("fmod", 0) and number.low < 0
        return Bounds(1 - divisor.high if keeps_sign else 0, divisor.high - 1)

    def _summed(self, node: ir.Node, terms: ir.Value) -> Bounds | None:
        """Along one axis of a fixed size, as when the edges that a value has passed are counted."""
        axes = axes_of(node)
        count = self._sizes.stated(terms, axes[0]) if axes and len(axes) == 1 else None
        if count is None:
            return None
        term = self.bounds_of(terms)
        return _spanning([0, term.low * count, term.high * count])


def axes_of(node: ir.Node) -> list[int] | None:
    """That a reduction works along. None if it takes all, or they are computed."""
    if "axes" in node.attributes:
        return list(node.attributes.get_ints("axes", ()))
    if len(node.inputs) < 2 or node.inputs[1] is None:
        return None
    constant = ir.convenience.get_const_tensor(node.inputs[1])
    if constant is None:
        return None
    return [int(axis) for axis in constant.numpy().ravel()] or None
