"""Decisions that a model's code makes on sizes, and the sizes that lie on each of their sides."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repo_builder.accuracy.axes import Axis
from repo_builder.runtime.structure import Array, Arrays

#: ("size", index), ("number", value), or the name of an operation and then its operands.
Formula = tuple[Any, ...]
OPERATIONS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("add", "floor_divide", "remainder", "fmod", "floor", "ceil", "trunc")},
    **{name: getattr(np, name) for name in ("sqrt", "log", "log2", "reciprocal", "minimum", "maximum", "logical_not")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "abs": np.abs,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "min": np.minimum,
    "max": np.maximum,
    "round": np.rint,
    "unknown": np.positive,
}
_EVERY_SIZE = 1 << 14  # beyond this a scan takes steps of a percent, and the sizes that the code names
_LARGEST_REQUEST = 2 << 30  # bytes: protobuf carries no more
_LARGEST_PROBE = 1 << 22  # values


@dataclass(frozen=True)
class Condition:
    """A place where the model's code raises, unless something holds of the inputs."""

    file: str
    line: int  # on which its statement starts
    place: str
    words: str  # for a request that fails it


@dataclass(frozen=True)
class Decision:
    """One place where Python code read something of the inputs, in one call."""

    place: str
    formula: Formula | None  # None if it read their values
    sizes: tuple[float, ...] = ()  # what the formula's sizes were
    caught: bool = False  # it only raises, and that is caught. An exporter may drop it, as it does any assertion.
    kept: bool = False  # by any sound export, so a side of it that cannot be tried fails none
    condition: Condition | None = None  # if all that it decides is whether the model raises
    failed: bool = False  # and it did


@dataclass(frozen=True)
class Decisions:
    """What inspection found out about them, on every path that it reached."""

    explored: bool = False
    on_values: dict[str, bool] = field(default_factory=dict)  # by place: whether an exporter is sure to meet it
    caught: str | None = None  # in words, where the model goes on after an operator has raised
    varying: frozenset[str] = frozenset()  # the places that go more than one way
    #: The places with a side that no case shows, and whether that side is within the range that --shape states.
    unsettled: dict[str, bool] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()  # that some request could fail, so that an export must keep them
    idle_conditions: frozenset[Condition] = frozenset()  # on sizes that no request can make wrong


def evaluate(formula: Formula, sizes: Sequence[float | Array]) -> Any:
    """The formula's value: a number or, if the sizes are arrays, one for each of their entries."""
    name, *operands = formula
    if name == "size":
        return sizes[operands[0]]
    if name == "number":
        return operands[0]
    with np.errstate(all="ignore"):
        return OPERATIONS[name](*(np.asarray(evaluate(operand, sizes), dtype=np.float64) for operand in operands))


def numbers_in(formula: Formula) -> Iterator[float]:
    name, *operands = formula
    if name == "number":
        yield operands[0]
    elif name in OPERATIONS:
        for operand in operands:
            yield from numbers_in(operand)


def _per_step(inputs: Arrays, axis: Axis) -> int:
    """How many values each step along the axis adds."""
    sizes = (np.delete(np.maximum(inputs[name].shape, 1), index) for name, index in axis.members if name in inputs)
    return int(sum(np.prod(shape) for shape in sizes))


def scan(inputs: Arrays, axis: Axis, named: Iterable[float]) -> Array:
    """The sizes at which to evaluate a formula, up to the largest that a request could have."""
    top = max(2, _LARGEST_REQUEST // _per_step(inputs, axis) // inputs[axis.present(inputs)[0]].itemsize)
    near = [int(number) + step for number in named if 0 < number < top for step in (-1, 0, 1)]
    sizes = np.unique(np.concatenate([np.arange(_EVERY_SIZE), np.geomspace(_EVERY_SIZE, top, 1200).round(), near]))
    return sizes[sizes <= top]


def largest_probe(inputs: Arrays, axis: Axis) -> int:
    return max(2 * axis.high, _LARGEST_PROBE // _per_step(inputs, axis))


def can_run(inputs: Arrays, axis: Axis, size: int) -> bool:
    return size <= largest_probe(inputs, axis)


def witnesses(sizes: Array, side: Array, stride: int, *, deep: bool) -> list[int]:
    """A few of the `sizes` for which `side` is true: its edges, and well inside it, where a small effect has grown.

    The model may take only multiples of `stride`, so one of those is among them.
    """
    chosen = []
    if side[0] and sizes[0] == 0:
        chosen.append(0)
    inside = sizes[side & (sizes > 0)]
    if len(inside):
        edge = inside[0]
        multiples = inside[inside % stride == 0]
        if not len(multiples):
            multiples = inside
        at_least = [0, 2 * edge + 1]
        if deep and edge <= 256:
            at_least.append(8 * edge)
        positions = np.minimum(np.searchsorted(multiples, at_least), len(multiples) - 1)
        chosen += [edge, *multiples[positions]]
    return list(dict.fromkeys(map(int, chosen)))
