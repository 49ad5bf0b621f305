"""Find sizes at which what the dynamo exporter assumed does not hold.

It follows sizes as symbols. Where the code, or one of torch's own decompositions, branches on one, it takes the
example's side and notes a condition: a narrower range, one symbol in terms of others, or an assertion. The ONNX
graph keeps none of these.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from repo_builder.accuracy import sides
from repo_builder.accuracy.axes import Axis, parts
from repo_builder.accuracy.sides import Formula
from repo_builder.interfaces import Job, Resized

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


def broken_at(program: Any, job: Job) -> tuple[Resized, ...]:
    """Changes of the example's size that each break a condition of this `ExportedProgram`."""
    example, found = job.example(), dict[Resized, None]()
    members = [(name, index) for name, array in example.items() for index in range(array.ndim)]
    conditions = list(_conditions(program))
    for axis in (part for whole in job.network.axes for part in _directions(whole, job)):
        sizes = sides.scan(example, axis, (n for condition in conditions for n in sides.numbers_in(condition)))
        if axis.leading and job.signature.batched:
            sizes = sizes[(sizes > 0) & (sizes <= job.signature.batch_limit)]
        shapes = [sizes if member in axis.members else example[member[0]].shape[member[1]] for member in members]
        for condition in conditions:
            broken = np.broadcast_to(sides.evaluate(condition, shapes) == 0, sizes.shape)
            for side in (broken & (sizes < axis.size(example)), broken & (sizes > axis.size(example))):
                chosen = sides.witnesses(sizes, side, axis.stride, deep=False)
                found |= dict.fromkeys(Resized(axis.members, size) for size in chosen)
    return tuple(found)


def has_hidden_ones(program: Any) -> bool:
    """After a recurrent layer it takes the length to be the example's, and notes no condition."""
    return any(str(node.target).startswith(("aten.gru", "aten.lstm", "aten.rnn")) for node in program.graph.nodes)


def _directions(axis: Axis, job: Job) -> list[Axis]:
    return [axis] if axis.leading and job.signature.batched else [axis, *parts(axis, job.network.masks)[:8]]


def _conditions(program: Any) -> Iterator[Formula]:
    """Each in terms of the sizes of the inputs' axes, in order."""
    names = program.graph_signature.user_inputs
    tensors = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    sizes = [size for tensor in tensors for size in tensor.shape]
    symbolic = {number: size.node for number, size in enumerate(sizes) if not isinstance(size, int)}
    if not symbolic:
        return
    shapes = next(iter(symbolic.values())).shape_env
    numbers = {node._expr: number for number, node in reversed(symbolic.items())}
    stated = [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    stated += [guard.expr for guard in shapes.guards]
    for symbol in numbers:
        bounds = shapes.var_to_range.get(symbol)
        stated += [symbol >= bounds.lower] if bounds and bounds.lower > 2 else []  # 0 and 1 are probed in any case
        stated += [symbol <= bounds.upper] if bounds and bounds.upper.is_Integer else []

    def formula(expression: Any) -> Formula:
        if expression in numbers:
            return "size", numbers[expression]
        if expression.is_Number or (expression.is_Atom and expression.is_Boolean):
            return "number", float(expression) if expression.is_Number else bool(expression)
        name, operands = _NAMES[type(expression).__name__], map(formula, expression.args)
        if len(expression.args) == 1:
            return name, *operands
        return functools.reduce(lambda left, right: (name, left, right), operands)

    equations: list[tuple[Formula, Any]] = [(("number", True), expression) for expression in stated]
    for left, right in equations + [(("size", number), node.expr) for number, node in symbolic.items()]:
        try:
            yield "eq", left, formula(right)
        except KeyError:  # it is about a size that comes from the data, which the exporter keeps or refuses
            continue
