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
        calls_of_function = [call for call in calls if call.code is code]
        original = ast.unparse(function)
        _unwrap(calls_of_function[0], undo)
        if "# type: (" not in inspect.getsource(code):  # such a comment states the types, and a tree loses it
            _free_defaults(function.args)
            _annotate(function, calls_of_function)
            _Unbreak(function, calls_of_function[0]).visit(function)
        source = ast.unparse(ast.fix_missing_locations(function))
        if source != original:
            _point_at(code, source, folder / f"restated_{number}.py", undo)
    return undo


def _point_at(code: CodeType, source: str, path: Path, undo: contextlib.ExitStack) -> None:
    """The functions with this code run as before, but the compiler finds this source for them."""
    print(f"{code.co_filename}:{code.co_firstlineno} is compiled as:\n{source}\n")
    path.write_text(source + "\n", encoding="utf-8")
    for function in _functions_of(code):
        undo.callback(setattr, function, "__code__", code)
        function.__code__ = code.replace(co_filename=str(path), co_firstlineno=1)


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
    instance = next(iter(call.arguments.values()), None)
    for owner in type(instance).__mro__:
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
        arguments.kwonlyargs = []
        arguments.kw_defaults = []


def _annotate(function: ast.FunctionDef, calls: Sequence[Call]) -> None:
    """Give each parameter with no annotation the type of its default and its values, unless that is Tensor."""
    arguments = function.args
    required = len(arguments.args) - len(arguments.defaults)
    defaults = [*[None] * required, *arguments.defaults, *arguments.kw_defaults]
    for parameter, default in zip([*arguments.args, *arguments.kwonlyargs], defaults, strict=False):
        if parameter.annotation:
            continue
        values = [call.arguments.get(parameter.arg) for call in calls]
        if isinstance(default, ast.Constant):
            values.append(default.value)
        annotation = _type_of(values, calls[0].globals)
        if annotation and annotation != "Tensor":
            parameter.annotation = ast.parse(annotation, mode="eval").body


def _type_of(values: Sequence[object], scope: Mapping[str, object]) -> str | None:
    """TorchScript's name for the one type that all these values have, if there is one."""
    present = [value for value in values if value is not None]
    if len(present) < len(values):
        inner = _type_of(present, scope) if present else "Tensor"
        return inner and f"Optional[{inner}]"
    if values and all(map(is_torch, values)):
        return "Tensor"
    kinds = {type(value) for value in values}
    if kinds == {int, float}:
        return "float"
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind in (list, dict, tuple):
        return _container_type(kind, values, scope)
    is_record = hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")
    if kind in (bool, int, float, str) or (is_record and scope.get(kind.__name__) is kind):
        return kind.__name__
    return None


def _container_type(kind: type, values: Sequence[Any], scope: Mapping[str, object]) -> str | None:
    """As in `Dict[str, Tensor]`."""
    if kind is list:
        groups = [[item for value in values for item in value]]
    elif kind is dict:
        groups = [[key for value in values for key in value], [item for value in values for item in value.values()]]
    elif len(set(map(len, values))) == 1:
        groups = [list(column) for column in zip(*values, strict=True)]
    else:  # tuples of different lengths
        return None
    members = [_type_of(group, scope) for group in groups]
    if not members or None in members:
        return None
    return f"{kind.__name__.title()}[{', '.join(map(str, members))}]"


class _Unbreak(ast.NodeTransformer):
    """In each loop over the module's own members, turn `break` and `continue` into flags that guard what follows."""

    def __init__(self, function: ast.FunctionDef, call: Call) -> None:
        self._function = function
        self._call = call

    def visit_For(self, loop: ast.For) -> ast.AST | list[ast.stmt]:
        self.generic_visit(loop)
        if not self._is_over_members(loop) or not any(_jumps(loop.body)):
            return loop
        stopped = f"_stopped_{loop.lineno}"  # for all further turns
        skipping = f"_skipping_{loop.lineno}"  # the rest of this turn
        read_later = self._names_read_after(loop)
        before_loop = [f"{stopped} = False", *self._first_values(loop, read_later)]
        before_turn = [f"{skipping} = False", *_defer_targets(loop, read_later)]
        loop.body = _unless(stopped, [*_parsed(*before_turn), *_with_flags(loop.body, stopped, skipping)])
        after_loop = _unless(stopped, loop.orelse)
        loop.orelse = []
        return [*_parsed(*before_loop), loop, *after_loop]

    def _is_over_members(self, loop: ast.For) -> bool:
        """Whether it goes over something of `self`, which the compiler unrolls. It takes a jump in a `range`."""
        mentioned = {name.id for name in _names_in(loop.iter)}
        parameters = self._function.args.args
        return "range" not in mentioned and bool(parameters) and parameters[0].arg in mentioned

    def _names_read_after(self, loop: ast.For) -> set[str]:
        reads = [name for name in _names_in(self._function) if isinstance(name.ctx, ast.Load)]
        return {name.id for name in reads if _line(name) > (loop.end_lineno or 0)}

    def _first_values(self, loop: ast.For, read_later: set[str]) -> list[str]:
        """The compiler cannot see that the first turn always runs, so what it leaves behind needs a value ahead."""
        earlier = {name.id for name in _names_in(self._function) if 0 < _line(name) < loop.lineno}
        earlier.update(self._call.arguments)
        assigned = {name.id for name in _names_in(loop) if isinstance(name.ctx, ast.Store)}
        lines = []
        for name in sorted(assigned & (read_later - earlier)):
            kind = self._call.variables.get(name)
            if kind in (bool, int, float):
                lines.append(f"{name} = {kind()}")
            else:
                lines.append(f"{name} = _torch_.empty(0)")
            self._call.globals["_torch_"] = torch
        return lines


def _defer_targets(loop: ast.For, read_later: set[str]) -> list[str]:
    """The loop now runs to its end, but a loop variable that is read later must keep its value at the break.

    So the loop gets another name for it. Returns the lines that copy that, for a turn which really runs.
    """
    lines = []
    for target in _names_in(loop.target):
        if target.id in read_later:
            lines.append(f"{target.id} = _next_{target.id}")
            target.id = f"_next_{target.id}"
    return lines


def _with_flags(body: list[ast.stmt], stopped: str, skipping: str) -> list[ast.stmt]:
    """The statements, with each jump setting its flags, and all that could follow one under a test of `skipping`."""
    for index, statement in enumerate(body):
        if isinstance(statement, ast.Break):
            return [*body[:index], *_parsed(f"{skipping} = True", f"{stopped} = True")]
        if isinstance(statement, ast.Continue):
            return [*body[:index], *_parsed(f"{skipping} = True")]
        if isinstance(statement, ast.If) and any(_jumps([statement])):
            statement.body = _with_flags(statement.body, stopped, skipping)
            statement.orelse = _with_flags(statement.orelse, stopped, skipping)
            rest = _with_flags(body[index + 1 :], stopped, skipping)
            return [*body[: index + 1], *_unless(skipping, rest)]
    return body


def _names_in(tree: ast.AST) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _line(name: ast.Name) -> int:
    """0 for one that was added here."""
    return getattr(name, "lineno", 0)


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
    if not body:
        return []
    return [ast.If(ast.parse(f"not {flag}", mode="eval").body, body, [])]
