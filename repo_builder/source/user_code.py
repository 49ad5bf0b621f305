"""Tell the user's own code from libraries, and blame failures on the right line of it."""

from __future__ import annotations

import contextlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from repo_builder.errors import RepoBuilderError, UsageError, describe

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


def is_users(filename: str) -> bool:
    if not filename.endswith(".py") or {"site-packages", "dist-packages"} & set(Path(filename).parts):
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


def place(filename: str, line: int | None) -> str:
    path = Path(filename)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def blame(error: BaseException) -> str:
    """The error, after the innermost line of the user's code that it passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{place(error.filename, error.lineno)}: {type(error).__name__}: {error.msg}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return (f"{place(frames[-1].filename, frames[-1].lineno)}: " if frames else "") + describe(error).rstrip(".")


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
        raise UsageError(f"{what}: {blame(error)}. {advice}") from error
