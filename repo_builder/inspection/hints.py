"""Read the user's code for input values that it treats specially, and that no generic probe would hit."""

import ast
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repo_builder.worker.user_code import Call, definition

_MOST = 8  # values of each sort
_TESTS_NAN = {"isnan", "isfinite", "nan_to_num", "nanmean", "nanmedian", "nansum", "nanmax", "nanmin", "nanstd"}
_TESTS_INFINITY = {"isinf", "isfinite", "isposinf", "isneginf"}


@dataclass(frozen=True)
class Hints:
    sentinels: tuple[float, ...] = ()  # compared for equality, as in `x == -999`
    limits: tuple[float, ...] = ()  # compared for order, as in `x > 20`
    non_finite: tuple[float, ...] = ()  # looked for, as in `x.isnan()`


NO_HINTS = Hints()


def hints_in(calls: Sequence[Call]) -> Hints:
    sentinels: list[float] = []
    limits: list[float] = []
    names: set[str] = set()
    for call in {call.code: call for call in calls}.values():
        names.update(call.code.co_names)
        function = definition(call.code)
        for is_equality, operand in _operands(function) if function else ():
            if number := _number(operand, {**call.globals, **call.arguments}):  # zero is probed anyway
                (sentinels if is_equality else limits).append(number)
    tests = ((math.nan, _TESTS_NAN), (math.inf, _TESTS_INFINITY))
    return Hints(_oddest(sentinels), _oddest(limits), tuple(value for value, words in tests if names & words))


def _operands(function: ast.AST) -> Iterator[tuple[bool, ast.expr]]:
    for node in ast.walk(function):
        if isinstance(node, ast.Compare):
            for operand in (node.left, *node.comparators):
                yield isinstance(node.ops[0], (ast.Eq, ast.NotEq)), operand
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("eq", "ne", "equal", "isclose"):
            yield from ((True, operand) for operand in node.args)


def _number(node: ast.expr, scope: Mapping[str, Any]) -> float | None:
    """The value of a literal, a name or an attribute such as `self.pad_id`, if it is a finite number."""
    if all(
        isinstance(n, (ast.Constant, ast.Name, ast.Attribute, ast.UnaryOp, ast.USub, ast.Load)) for n in ast.walk(node)
    ):
        with contextlib.suppress(Exception):  # a local variable has no value yet
            value = eval(ast.unparse(node), dict(scope))
            return value if type(value) in (int, float) and math.isfinite(value) else None
    return None


def _oddest(numbers: list[float]) -> tuple[float, ...]:
    """Small positive numbers are mostly ranks and sizes, so they are the first to go."""
    return tuple(sorted(set(numbers), key=lambda number: (number > 0, -abs(number)))[:_MOST])
