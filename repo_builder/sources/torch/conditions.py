"""Carry the conditions on which the model's code raises into an export, which would otherwise lose them.

Inspection has found the statements that hold them. For the time of one export, each such statement is rewritten to
hand its condition over as a tensor, and to go on.
"""

import ast
import builtins
import contextlib
import functools
import gc
import linecache
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CodeType, FrameType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from repo_builder.accuracy.sides import Condition, Decisions
from repo_builder.interfaces import Exported
from repo_builder.sources import flags
from repo_builder.sources.torch import checks, guards, symbolic
from repo_builder.sources.torch.symbolic import Truth

#: Puts into the export that it fails, with these words, if this tensor is true.
Refuse = Callable[[Tensor, str], None]


class Carrier(symbolic.Operations):
    def __init__(self, decisions: Decisions, refuse: Refuse) -> None:
        self._decisions = decisions
        self._refuse = refuse
        self._met: set[Condition] = set()

    def passes(self, truth: Truth, number: int) -> bool:
        """What a rewritten statement calls. `number` is its condition's place among those that inspection found."""
        return self._require(truth, self._decisions.conditions[number])

    def on_check(self, holds: Any, frame: FrameType) -> None:
        condition = guards.condition_at(frame)
        if condition in self._decisions.idle_conditions:
            return
        if isinstance(holds, Tensor) and holds.ndim:
            holds = holds.all()
        self._require(self.truth(holds), condition)

    def _require(self, truth: Truth, condition: Condition) -> bool:
        self._met.add(condition)
        if not isinstance(truth, Tensor):
            return truth
        self._refuse(truth.logical_not(), flags.refusal(condition.words))
        return True

    def with_verdict(self, export: Exported) -> Exported:
        """An export answers for a condition that it never met, as on a path that it did not take."""
        lost = [condition for condition in self._decisions.conditions if condition not in self._met]
        if export.frozen_decision or not lost:
            return export
        return replace(export, frozen_decision=guards.not_carried(lost[0].place))


@contextlib.contextmanager
def carrying(wrapper: torch.nn.Module, decisions: Decisions, refuse: Refuse) -> Iterator[Carrier]:
    """Export the wrapper inside this block."""
    carrier = Carrier(decisions, refuse)
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(builtins, symbolic.NAME, carrier, create=True))
        undo.enter_context(checks.intercepted(wrapper, carrier.on_check))
        for file in dict.fromkeys(condition.file for condition in decisions.conditions):
            _rewrite(file, decisions.conditions, undo)
        yield carrier


class Faults:
    """For ONNX: the wrapper gives each condition's fault as a further output."""

    def __init__(self, wrapper: torch.nn.Module) -> None:
        self.by_refusal: dict[str, list[Tensor]] = {}
        wrapper.register_forward_pre_hook(self._begin)
        wrapper.register_forward_hook(self._with_flags)

    def _begin(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.by_refusal.clear()

    def refuse(self, fault: Tensor, words: str) -> None:
        self.by_refusal.setdefault(words, []).append(fault)

    def _with_flags(self, _wrapper: object, _inputs: object, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if torch.compiler.is_dynamo_compiling():  # an exporter's last try, which gives no flags
            return outputs
        return *outputs, *(functools.reduce(torch.logical_or, faults) for faults in self.by_refusal.values())


def _rewrite(file: str, conditions: Sequence[Condition], undo: contextlib.ExitStack) -> None:
    """Give each function that holds one of these conditions its rewritten code."""
    source = "".join(linecache.getlines(file))
    numbers = {condition.line: number for number, condition in enumerate(conditions) if condition.file == file}
    rewritten = ast.fix_missing_locations(_Statements(numbers).visit(ast.parse(source)))
    new_codes = {_key(code): code for code in _within(compile(rewritten, file, "exec", dont_inherit=True))}
    changed = {key: code for key, code in new_codes.items() if any(map(_is_rewritten, _within(code)))}
    if not changed:  # its conditions are all calls, such as of `torch._assert`
        return
    for function in _functions_in(file):
        old = function.__code__
        new = changed.get(_key(old))
        if new and new.co_freevars == old.co_freevars:
            undo.callback(setattr, function, "__code__", old)
            function.__code__ = new


def _functions_in(file: str) -> list[FunctionType]:
    gc.unfreeze()  # loading froze the model's functions, and the collector does not list what is frozen
    return [thing for thing in gc.get_objects() if type(thing) is FunctionType and thing.__code__.co_filename == file]


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _is_rewritten(code: CodeType) -> bool:
    return symbolic.NAME in code.co_names


class _Statements(ast.NodeTransformer):
    """`numbers` has each condition's number, by the line on which its statement starts."""

    def __init__(self, numbers: dict[int, int]) -> None:
        self._numbers = numbers

    def _passes(self, test: ast.expr, statement: ast.stmt) -> ast.expr:
        number = ast.Constant(self._numbers[statement.lineno])
        return ast.copy_location(symbolic.call("passes", symbolic.as_truth(test), number), test)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if node.lineno in self._numbers:
            node.test = self._passes(node.test, node)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        if node.lineno in self._numbers and guards.only_raises(node):
            holds = ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test)
            node.test = ast.copy_location(ast.UnaryOp(ast.Not(), self._passes(holds, node)), node.test)
        return self.generic_visit(node)
