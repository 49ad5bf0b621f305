"""Tell the user's own code from libraries, and blame failures on the right line of it."""

import ast
import contextlib
import functools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from repo_builder.errors import RepoBuilderError, UsageError, describe

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
_INSTALLED = re.compile("/(site|dist)-packages/")


def is_users(filename: str) -> bool:
    if not filename.endswith(".py") or _INSTALLED.search(filename):
        return False
    path = Path(filename).resolve()
    return path.is_file() and not any(path.is_relative_to(folder) for folder in _NOT_THE_USERS)


def user_modules() -> list[ModuleType]:
    """The imported modules that no installed package provides: the model file and its neighbours."""
    return [
        module
        for name, module in sorted(sys.modules.copy().items())
        if isinstance(module, ModuleType)
        and name == module.__dict__.get("__name__") != "__main__"
        and not name.startswith("_remote_module")  # torch writes this one to a temporary folder
        and is_users(str(module.__dict__.get("__file__")))
    ]


@dataclass(frozen=True)
class Call:
    """One call of one of the user's functions."""

    code: CodeType
    arguments: dict[str, Any]
    globals: dict[str, Any]
    variables: dict[str, type] = field(default_factory=dict)  # the types of its locals when it returned


@contextlib.contextmanager
def recorded_calls() -> Iterator[list[Call]]:
    """The calls that the block makes into the user's code: the first few of each function."""
    calls: list[Call] = []
    counts: dict[CodeType, int] = {}
    active: dict[FrameType, Call] = {}
    is_users_file = functools.cache(is_users)

    def record(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and counts.get(frame.f_code, 0) < 8 and is_users_file(frame.f_code.co_filename):
            counts[frame.f_code] = counts.get(frame.f_code, 0) + 1
            active[frame] = Call(frame.f_code, dict(frame.f_locals), frame.f_globals)
            calls.append(active[frame])
        elif event == "return" and frame in active:
            active.pop(frame).variables.update({name: type(value) for name, value in frame.f_locals.items()})

    previous = sys.getprofile()
    sys.setprofile(record)
    try:
        yield calls
    finally:
        sys.setprofile(previous)


def nodes_in(filename: str) -> list[ast.AST]:
    """Every node of a fresh syntax tree of this file; none if its source cannot be read."""
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(filename)))))
    except (SyntaxError, ValueError):
        return []


def definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    for node in nodes_in(code.co_filename):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)) and getattr(node, "name", "<lambda>") == code.co_name:
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if first == code.co_firstlineno:
                return node
    return None


def last_place(stack: str) -> str | None:
    """The innermost line of the user's code in a stack that `faulthandler` wrote."""
    for escaped, line in re.findall(r'^ +File "(.*)", line (\d+) in ', stack, re.MULTILINE):
        with contextlib.suppress(UnicodeError):
            filename = escaped.encode().decode("unicode_escape")
            if is_users(filename):
                return place(filename, int(line))
    return None


def place(filename: str, line: int | None) -> str:
    path = Path(filename)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return f"{path}:{line}"


def blame(error: BaseException) -> str:
    """The error, after the innermost line of the user's code that it passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{place(error.filename, error.lineno)}: {type(error).__name__}: {error.msg}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    description = describe(error).rstrip(".")
    if not frames:
        return description
    return f"{place(frames[-1].filename, frames[-1].lineno)}: {description}"


@contextlib.contextmanager
def running(what: str, advice: str = "Fix it and run again.") -> Iterator[None]:
    """Turn whatever the user's code raises into a short usage error."""
    try:
        yield
    except RepoBuilderError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError):
            advice = "Install it in the environment that runs build-repo, or put it beside the model file."
        elif isinstance(error, (SyntaxError, ValueError)) and re.search("null bytes|'utf-8' codec", str(error)):
            advice = "Save the file as UTF-8."
        raise UsageError(f"{what}: {blame(error)}. {advice}") from error
