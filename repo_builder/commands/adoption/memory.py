"""Whether a Python model's code remembers something from one request to the next, as a counter or a session does.

Each instance is a process with a memory of its own, so more of them would change the answers. The gate sees that only
if a sample happens to write what another reads. So the code is read too, and a doubt costs only that tuning.
"""

import ast
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_CHANGING = (
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft"),
    *("partial_fit", "put", "remove", "setdefault", "update"),
)
_OWNERS = ("self", "cls")


def first_write(folder: Path) -> str | None:
    """Where code that `execute` may reach changes what outlasts the request, as "1/model.py:12"."""
    functions: dict[str, list[tuple[Path, _Function, set[str]]]] = {}
    for file, module in _modules(folder):
        lasting = _module_variables(module)
        for node in ast.walk(module):
            if isinstance(node, _Function):
                functions.setdefault(node.name, []).append((file, node, lasting))

    waiting = ["__call__", "execute"]
    while waiting:
        for file, function, lasting in functions.pop(waiting.pop(), ()):
            if line := next(_writes(function, lasting), None):
                return f"{file.relative_to(folder)}:{line}"
            waiting += _names_in(function)
    return None


def _modules(folder: Path) -> Iterator[tuple[Path, ast.Module]]:
    for file in sorted(folder.glob("[0-9]*/**/*.py")):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                module = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError, OSError, RecursionError):
            continue
        yield file, module


def _module_variables(module: ast.Module) -> set[str]:
    """And its classes, which may hold some."""
    assignments = [node for node in module.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    classes = {node.name for node in module.body if isinstance(node, ast.ClassDef)}
    return classes.union(*map(_assigned_in, assignments))


def _assigned_in(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _names_in(function: _Function) -> Iterator[str]:
    """A function may be called, or handed to a thread. A new object's `__init__` changes nothing that was there."""
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute) and node.attr != "__init__":
            yield node.attr


def _writes(function: _Function, module_variables: set[str]) -> Iterator[int]:
    """The lines."""
    lasting = {*_OWNERS, *(module_variables - _assigned_in(function))}
    for node in ast.walk(function):
        if isinstance(node, ast.Global):
            yield node.lineno
        if isinstance(node, ast.Attribute | ast.Subscript) and _changes(node) and _is_within(node, lasting):
            yield node.lineno


def _changes(node: ast.Attribute | ast.Subscript) -> bool:
    if isinstance(node.ctx, ast.Store | ast.Del):
        return True
    return isinstance(node, ast.Attribute) and node.attr in _CHANGING


def _is_within(node: ast.expr, variables: Collection[str]) -> bool:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name) and node.id in variables
