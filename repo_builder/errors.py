"""One error class per exit code. A message names the cause and the next step."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from repo_builder.domain import BuildResult

#: Characters that drive a terminal, reorder what is shown, or cannot be encoded.
HIDDEN = r"[\x00-\x08\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


class RepoBuilderError(Exception):
    """Something that ends a command."""

    exit_code = 1
    #: What the build had found out when it stopped, if it got as far as starting.
    result: BuildResult | None = None
    #: A worker's traceback, shown with -v.
    details: str | None = None


class BuildError(RepoBuilderError):
    """The model could not be promoted, or a check failed."""


class UsageError(RepoBuilderError):
    """Wrong usage, or a wrong model file."""

    exit_code = 2


class UnavailableError(RepoBuilderError):
    """This machine lacks something that was asked for, or a server cannot be reached."""

    exit_code = 3


def printable(text: str) -> str:
    """Without terminal escapes and hidden characters."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|" + HIDDEN, "", text)


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def brief(text: str, limit: int = 300) -> str:
    """Fold another program's message into one short line with no terminal escapes."""
    line = _one_line(text)
    if len(line) > limit:
        return line[: limit - 3] + "..."
    return line


def both_ends(text: str, limit: int) -> str:
    """As `brief`, but less its middle. An interpreter gives its whole stack first, and the cause last."""
    line = _one_line(text)
    if len(line) > limit:
        return f"{line[: limit // 2]} ... {line[-(limit // 2) :]}"
    return line


def refusal_in(text: str) -> str | None:
    """The words with which an artifact refused a size, out of all that its runtime and the server wrap them in."""
    # Not in quotes: TorchScript's account of any error shows the source around it.
    found = re.search(r"(?<!\x22)(?<!\(')refused: axis \d+ of .*?, the range that was checked", text)
    found = found or re.search(r"(?<=Name:')refused: .*?(?=' Status Message)", text)
    found = found or re.match(r"refused: .*", text)  # a client has taken the wrapping off already
    return found[0] if found else None


def _cause(text: str) -> str:
    """ONNX Runtime and TorchScript put the cause after a long preamble."""
    if refusal := refusal_in(text):
        return refusal
    if "failed in the TorchScript interpreter" in text:
        return text.strip().splitlines()[-1].removeprefix("RuntimeError: ")
    return re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : (Non-zero status code returned )?|Name:'.*?' Status Message:", "", text
    )


def describe(error: BaseException, limit: int = 300) -> str:
    """An exception's type and message, on one line."""
    return brief(f"{type(error).__name__}: {_cause(str(error))}".removesuffix(": "), limit)


def as_known(error: Exception) -> RepoBuilderError:
    """Give an error that nothing foresaw an exit code and a next step."""
    if isinstance(error, RepoBuilderError):
        return error
    if isinstance(error, OSError):
        return BuildError(f"{describe(error)}. Check the path, its permissions and the free disk space.")
    return BuildError(f"unexpected {describe(error)}. Run again with -v for the traceback.")
