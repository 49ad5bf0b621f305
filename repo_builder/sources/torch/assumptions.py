"""Find sizes at which what the dynamo exporter assumed does not hold.

It follows sizes as symbols. Where the code, or one of torch's own decompositions, branches on one, it takes the
example's side and notes a condition: a narrower range, one symbol in terms of others, or an assertion. The ONNX
graph keeps none of these.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from repo_builder.accuracy import sides
from repo_builder.accuracy.axes import Axis, parts
from repo_builder.accuracy.sides import Formula
from repo_builder.interfaces import Job, Resized
from repo_builder.runtime.structure import Array, Arrays

if TYPE_CHECKING:
    from sympy import Basic  # type: ignore[import-untyped]
    from torch.export import ExportedProgram
    from torch.fx.experimental.sym_node import SymNode

#: By the class of a SymPy expression, the operation's name in a `Formula`.
_NAMES = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_divide"),
    **dict.fromkeys(("Mod", "PythonMod"), "remainder"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "div"),
    **dict.fromkeys(("FloorToInt", "floor"), "floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "trunc"),
    **dict.fromkeys(("ToFloat", "Identity"), "unknown"),
    "Add": "add",
    "Mul": "mul",
    "Min": "min",
    "Max": "max",
    "And": "min",
    "Or": "max",
    "Not": "logical_not",
    "Equality": "eq",
    "Unequality": "ne",
    "LessThan": "le",
    "GreaterThan": "ge",
    "StrictLessThan": "lt",
    "StrictGreaterThan": "gt",
    "Abs": "abs",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
}


def broken_at(program: ExportedProgram, job: Job) -> tuple[Resized, ...]:
    """Changes of the example's size that each break a condition of this program."""
    example = job.example()
    conditions = list(_conditions(program))
    numbers = [number for condition in conditions for number in sides.numbers_in(condition)]
    changes: list[Resized] = []
    for axis in _directions(job):
        sizes = sides.scan(example, axis, numbers)
        if axis.leading and job.signature.batched:
            sizes = sizes[(sizes > 0) & (sizes <= job.signature.batch_limit)]
        for condition in conditions:
            changes += [Resized(axis.members, size) for size in _breaking(condition, example, axis, sizes)]
    return tuple(dict.fromkeys(changes))


def _breaking(condition: Formula, example: Arrays, axis: Axis, sizes: Array) -> Iterator[int]:
    """A few of these sizes of the axis at which the condition fails, below the example's size and above."""
    all_axes = [
        sizes if (name, index) in axis.members else size
        for name, array in example.items()
        for index, size in enumerate(array.shape)
    ]
    broken = np.broadcast_to(sides.evaluate(condition, all_axes) == 0, sizes.shape)
    for side in (sizes < axis.size(example), sizes > axis.size(example)):
        yield from sides.witnesses(sizes, broken & side, axis.stride, deep=False)


def has_hidden_ones(program: ExportedProgram) -> bool:
    """After a recurrent layer it takes the length to be the example's, and notes no condition."""
    return any(str(node.target).startswith(("aten.gru", "aten.lstm", "aten.rnn")) for node in program.graph.nodes)


def _directions(job: Job) -> Iterator[Axis]:
    """Each axis that varies and, unless it is the batch, a few parts of it that could vary alone."""
    for axis in job.network.axes:
        yield axis
        if not (axis.leading and job.signature.batched):
            yield from parts(axis, job.network.masks)[:8]


def _conditions(program: ExportedProgram) -> Iterator[Formula]:
    """Each in terms of the sizes of the inputs' axes, in order."""
    symbolic = _symbolic_sizes(program)
    if not symbolic:
        return
    # Where several axes have one symbol, it stands for the first of them.
    positions = {node._expr: position for position, node in reversed(symbolic.items())}
    equations: list[tuple[Formula, Basic]] = []
    equations += [(("number", True), claim) for claim in _claims(next(iter(symbolic.values())), list(positions))]
    equations += [(("size", position), node.expr) for position, node in symbolic.items()]
    for left, right in equations:
        try:
            yield "eq", left, _formula(right, positions)
        except KeyError:  # it is about a size that comes from the data, which the exporter keeps or refuses
            continue


def _symbolic_sizes(program: ExportedProgram) -> dict[int, SymNode]:
    """The sizes that the exporter followed as symbols, by their positions among all the inputs' axes."""
    names = program.graph_signature.user_inputs
    tensors = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    sizes = [size for tensor in tensors for size in tensor.shape]
    return {position: size.node for position, size in enumerate(sizes) if not isinstance(size, int)}


def _claims(any_size: SymNode, symbols: Sequence[Basic]) -> list[Basic]:
    """What the export that this size belongs to took to be true: assertions, branches, and these symbols' ranges."""
    shapes = any_size.shape_env
    assert shapes is not None
    claims = [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    claims += [guard.expr for guard in shapes.guards]
    for symbol in symbols:
        bounds = shapes.var_to_range.get(symbol)
        if bounds and bounds.lower > 2:  # 0 and 1 are probed in any case
            claims.append(symbol >= bounds.lower)
        if bounds and bounds.upper.is_Integer:
            claims.append(symbol <= bounds.upper)
    return claims


def _formula(expression: Basic, positions: Mapping[Basic, int]) -> Formula:
    """Raises KeyError for a symbol that is no input's size, or an operation that is unknown here."""
    if expression in positions:
        return "size", positions[expression]
    if expression.is_Number:
        return "number", float(expression)
    if expression.is_Atom and expression.is_Boolean:
        return "number", bool(expression)
    name = _NAMES[type(expression).__name__]
    operands = [_formula(operand, positions) for operand in expression.args]
    if len(operands) == 1:
        return name, operands[0]
    return functools.reduce(lambda left, right: (name, left, right), operands)
