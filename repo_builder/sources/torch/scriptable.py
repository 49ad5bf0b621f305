"""Restate the user's functions so that TorchScript, the only route that keeps branches and loops, can compile them.

Ordinary habits stop it: it takes a parameter with no annotation for a tensor, and it refuses keyword-only defaults,
and `break` and `continue` in a loop over layers, which is how early exits are written. Only the source that the
compiler reads is changed. The reference answers come from the model as it was written.
"""

import ast
import contextlib
import dataclasses
import gc
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

from repo_builder.runtime.structure import is_torch
from repo_builder.worker.user_code import Call, definition


def restated(calls: Sequence[Call], folder: Path) -> contextlib.ExitStack:
    """For one block, point each function that was called, and needs it, at a restated source in `folder`."""
    undo = contextlib.ExitStack()
    for number, code in enumerate(dict.fromkeys(call.code for call in calls)):
        function = definition(code)
        if not isinstance(function, ast.FunctionDef):
            continue
        before, own = ast.unparse(function), [call for call in calls if call.code is code]
        _unwrap(own[0], undo)
        if "# type: (" not in inspect.getsource(code):  # such a comment states the types, and a tree loses it
            _free_defaults(function.args)
            _annotate(function, own)
            _Unbreak(function, own[0]).visit(function)
        source = ast.unparse(ast.fix_missing_locations(function))
        if source != before:
            print(f"{code.co_filename}:{code.co_firstlineno} is compiled as:\n{source}\n")
            path = folder / f"restated_{number}.py"
            path.write_text(source + "\n", encoding="utf-8")
            for owner in _functions_of(code):
                undo.callback(setattr, owner, "__code__", code)
                owner.__code__ = code.replace(co_filename=str(path), co_firstlineno=1)
    return undo


def compile_dataclasses(classes: Iterable[type]) -> None:
    """TorchScript can compile a dataclass when it is handed one, but not when it meets one in a function."""
    for kind in classes:
        if dataclasses.is_dataclass(kind) and kind.__module__ in sys.modules:
            resolve = torch._jit_internal.createResolutionCallbackFromEnv(sys.modules[kind.__module__])
            try:
                torch.jit.script(kind, _rcb=resolve)
            except Exception as error:  # the model may never name the class where the compiler looks
                print(f"{kind.__name__} does not compile: {error}")


def _functions_of(code: CodeType) -> list[FunctionType]:
    gc.unfreeze()  # loading froze the model's functions, and the collector does not search what is frozen
    return [owner for owner in gc.get_referrers(code) if isinstance(owner, FunctionType) and owner.__code__ is code]


def _unwrap(call: Call, undo: contextlib.ExitStack) -> None:
    """Take `@torch.no_grad()` off a method: the compiler would look its globals up in torch's module."""
    for owner in type(next(iter(call.arguments.values()), None)).__mro__:
        method = vars(owner).get(call.code.co_name)
        if isinstance(method, FunctionType) and method.__globals__["__name__"] == "torch.utils._contextlib":
            undo.callback(setattr, owner, call.code.co_name, method)
            setattr(owner, call.code.co_name, vars(method)["__wrapped__"])


def _free_defaults(arguments: ast.arguments) -> None:
    """Make keyword-only parameters ordinary ones if any has a default, unless that would move the others."""
    defaults = arguments.kw_defaults
    if any(defaults) and not arguments.vararg and (all(defaults) or not arguments.defaults):
        pairs = sorted(zip(arguments.kwonlyargs, defaults, strict=True), key=lambda pair: bool(pair[1]))
        arguments.args += [parameter for parameter, _ in pairs]
        arguments.defaults += [default for _, default in pairs if default]
        arguments.kwonlyargs, arguments.kw_defaults = [], []


def _annotate(function: ast.FunctionDef, calls: Sequence[Call]) -> None:
    arguments = function.args
    defaults = [*[None] * (len(arguments.args) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
    for parameter, default in zip([*arguments.args, *arguments.kwonlyargs], defaults, strict=False):
        values = [call.arguments.get(parameter.arg) for call in calls]
        values += [default.value] if isinstance(default, ast.Constant) else []
        if not parameter.annotation and (text := _type_of(values, calls[0].globals)) not in (None, "Tensor"):
            parameter.annotation = ast.parse(str(text), mode="eval").body


def _type_of(values: Sequence[Any], scope: Mapping[str, Any]) -> str | None:
    """TorchScript's name for the one type that all these values have, if there is one."""
    present = [value for value in values if value is not None]
    if len(present) < len(values):
        inner = _type_of(present, scope) if present else "Tensor"
        return inner and f"Optional[{inner}]"
    kinds = {"Tensor" if is_torch(value) else type(value) for value in values}
    if kinds == {int, float}:
        return "float"
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if isinstance(kind, str):
        return kind
    if kind is list:
        parts = [[item for value in values for item in value]]
    elif kind is dict:
        parts = [[key for value in values for key in value], [item for value in values for item in value.values()]]
    elif kind is tuple and len({len(value) for value in values}) == 1:
        parts = [list(column) for column in zip(*values, strict=True)]
    else:
        is_record = hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")
        return (
            kind.__name__
            if kind in (bool, int, float, str) or (is_record and scope.get(kind.__name__) is kind)
            else None
        )
    inside = [_type_of(part, scope) for part in parts]
    return f"{kind.__name__.title()}[{', '.join(map(str, inside))}]" if inside and all(inside) else None


class _Unbreak(ast.NodeTransformer):
    """In each loop over the module's own members, turn `break` and `continue` into flags that guard what follows."""

    def __init__(self, function: ast.FunctionDef, call: Call) -> None:
        self._function, self._call = function, call

    def visit_For(self, loop: ast.For) -> ast.AST | list[ast.stmt]:
        self.generic_visit(loop)
        over = {node.id for node in ast.walk(loop.iter) if isinstance(node, ast.Name)}
        if "range" in over or not over & {a.arg for a in self._function.args.args[:1]} or not any(_jumps(loop.body)):
            return loop
        stopped, skipping = f"_stopped_{loop.lineno}", f"_skipping_{loop.lineno}"

        def guarded(body: list[ast.stmt]) -> list[ast.stmt]:
            for index, statement in enumerate(body):
                if isinstance(statement, (ast.Break, ast.Continue)):
                    flags = [skipping, stopped] if isinstance(statement, ast.Break) else [skipping]
                    return [*body[:index], *_parsed(*(f"{flag} = True" for flag in flags))]
                if isinstance(statement, ast.If) and any(_jumps([statement])):
                    statement.body, statement.orelse = guarded(statement.body), guarded(statement.orelse)
                    return [*body[: index + 1], *_unless(skipping, guarded(body[index + 1 :]))]
            return body

        # The loop now runs to its end, but a loop variable that is read later must keep its value at the break.
        names = [node for node in ast.walk(self._function) if isinstance(node, ast.Name)]
        later = {
            n.id for n in names if isinstance(n.ctx, ast.Load) and getattr(n, "lineno", 0) > (loop.end_lineno or 0)
        }
        start, ahead = [f"{skipping} = False"], [f"{stopped} = False"]
        # The compiler cannot see that the first turn always runs, so what it leaves behind needs a value ahead of it.
        earlier = {n.id for n in names if 0 < getattr(n, "lineno", 0) < loop.lineno} | set(self._call.arguments)
        assigned = {n.id for n in ast.walk(loop) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        for name in sorted(assigned & later - earlier):
            kind = self._call.variables.get(name)
            ahead.append(f"{name} = {kind() if kind in (bool, int, float) else '_torch_.empty(0)'}")
            self._call.globals["_torch_"] = torch
        for target in ast.walk(loop.target):
            if isinstance(target, ast.Name) and target.id in later:
                start.append(f"{target.id} = _next_{target.id}")
                target.id = f"_next_{target.id}"
        loop.body = _unless(stopped, [*_parsed(*start), *guarded(loop.body)])
        after, loop.orelse = _unless(stopped, loop.orelse), []
        return [*_parsed(*ahead), loop, *after]


def _jumps(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The `break` and `continue` statements that belong to the loop with this body."""
    for statement in body:
        if isinstance(statement, (ast.Break, ast.Continue)):
            yield statement
        elif isinstance(statement, ast.If):
            yield from _jumps([*statement.body, *statement.orelse])


def _parsed(*lines: str) -> list[ast.stmt]:
    """With no line numbers of their own, since those tell what comes before and after a loop."""
    statements = ast.parse("\n".join(lines)).body
    for node in (node for statement in statements for node in ast.walk(statement)):
        vars(node).pop("lineno", None)
    return statements


def _unless(flag: str, body: list[ast.stmt]) -> list[ast.stmt]:
    return [ast.If(ast.parse(f"not {flag}", mode="eval").body, body, [])] if body else []
