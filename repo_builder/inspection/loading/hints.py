"""Read the user's code for input values that it treats specially, and that no generic probe would hit."""

import ast
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType

import numpy as np

from repo_builder.runtime.structure import is_torch, to_array
from repo_builder.worker.user_code import Call, definition

_MOST = 12  # values of each sort
_TESTS_EQUALITY = ("eq", "ne", "equal", "not_equal", "isclose", "isin", "in1d")
_SETS = (set, frozenset, dict)
_HARMLESS = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Load, ast.Tuple, ast.List, ast.Set, ast.Subscript, ast.Slice),
    *(ast.UnaryOp, ast.USub, ast.BinOp, ast.Mult, ast.Add, ast.Sub, ast.Div),
)
_TESTS_NAN = {"isnan", "isfinite", "nan_to_num", "nanmean", "nanmedian", "nansum", "nanmax", "nanmin", "nanstd"}
_TESTS_INFINITY = {"isinf", "isfinite", "isposinf", "isneginf"}


@dataclass(frozen=True)
class Hints:
    sentinels: tuple[float, ...] = ()  # compared for equality, as in `x == -999`
    limits: tuple[float, ...] = ()  # compared for order, as in `x > 20`
    non_finite: tuple[float, ...] = ()  # looked for, as in `x.isnan()`

    @property
    def sizes(self) -> list[int]:
        """Those that could be sizes, as in `len(x) > 512`: each, and the one after it."""
        whole = {int(number) for number in (*self.sentinels, *self.limits) if number % 1 == 0 and 0 < number <= 20_000}
        return sorted({*whole, *(number + 1 for number in whole)})

    def __or__(self, other: "Hints") -> "Hints":
        non_finite = {str(value): value for value in (*self.non_finite, *other.non_finite)}  # NaN is not its own equal
        return Hints(
            sentinels=_oddest([*self.sentinels, *other.sentinels]),
            limits=_oddest([*self.limits, *other.limits]),
            non_finite=tuple(non_finite.values()),
        )


NO_HINTS = Hints()


def hints_in(calls: Sequence[Call]) -> Hints:
    sentinels: list[float] = []
    limits: list[float] = []
    names: set[str] = set()
    for call in calls:
        names.update(call.code.co_names)
        operands = _operands_in(call.code)
        if not operands:
            continue
        # The call's tensors are among its arguments, and their values are not special.
        plain_arguments = {name: value for name, value in call.arguments.items() if not hasattr(value, "shape")}
        for is_equality, operand in operands:
            numbers = _numbers(operand, {**call.globals, **plain_arguments})
            if is_equality:
                sentinels += numbers
            else:
                limits += numbers
    non_finite = []
    if names & _TESTS_NAN:
        non_finite.append(math.nan)
    if names & _TESTS_INFINITY:
        non_finite.append(math.inf)
    return Hints(_oddest(sentinels), _oddest(limits), tuple(non_finite))


@functools.cache
def _operands_in(code: CodeType) -> list[tuple[bool, ast.expr]]:
    """Each operand of a comparison in this function, and whether that is for equality."""
    function = definition(code)
    return list(_operands(function)) if function else []


def _operands(function: ast.AST) -> Iterator[tuple[bool, ast.expr]]:
    for node in ast.walk(function):
        if isinstance(node, ast.Compare):
            for operand in (node.left, *node.comparators):
                yield isinstance(node.ops[0], (ast.Eq, ast.NotEq, ast.In, ast.NotIn)), operand
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _TESTS_EQUALITY:
            yield from ((True, operand) for operand in node.args)


def _numbers(node: ast.expr, scope: Mapping[str, object]) -> list[float]:
    """What a literal, a name or an attribute such as `self.pad_ids` holds, if that is a number or a few of them."""
    if not all(isinstance(part, _HARMLESS) for part in ast.walk(node)):
        return []
    with contextlib.suppress(Exception):  # a local variable has no value yet
        value = eval(ast.unparse(node), dict(scope))
        if type(value) in _SETS:
            value = list(value)
        array = to_array(value, "") if is_torch(value) else np.array(value)
        if array.dtype.kind in "iuf" and array.size <= 256:
            return array.ravel().tolist()
    return []


def _oddest(numbers: list[float]) -> tuple[float, ...]:
    """Small positive numbers are mostly ranks and sizes, so they are the first to go. Zero is probed anyway."""
    usable = {number for number in numbers if number and math.isfinite(number)}
    return tuple(sorted(usable, key=lambda number: (number > 0, -abs(number)))[:_MOST])
