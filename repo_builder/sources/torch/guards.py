"""Tell a condition that can only raise or warn from one whose `raise` is caught, and so chooses a path."""

import ast
import functools
import linecache
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from repo_builder.accuracy.sides import Condition
from repo_builder.worker.user_code import is_users, nodes_in

# What an operator raises for some values and not for others, as a lookup out of range or a singular matrix does.
_FROM_VALUES = ("Exception", "BaseException", "RuntimeError", "IndexError", "LookupError", "ValueError", "LinAlgError")
# What a library catches to cope with another's version.
_FROM_VERSIONS = ("ImportError", "NotFoundError", "AttributeError", "TypeError", "NameError", "NotImplementedError")


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the model's code, innermost first: all that are not torch's, up to ours that called it."""
    inside = False
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "repo_builder" and inside:
            return
        if package not in ("torch", "repo_builder", "warnings"):
            inside = True
            yield frame
        frame = frame.f_back


def place_of(frame: FrameType) -> str:
    return _place(frame.f_code.co_filename, frame.f_lineno)


def _place(filename: str, line: int) -> str:
    return f"{Path(filename).name}:{line} (`{linecache.getline(filename, line).strip()[:60]}`)"


def is_guard(frame: FrameType) -> bool:
    """Whether this line can only warn or raise."""
    return frame.f_lineno in _guard_lines(frame.f_code.co_filename)


def only_guards(frame: FrameType) -> bool:
    """Whether this line can only warn, or raise all the way out of the model."""
    return is_guard(frame) and not is_caught(frame)


def is_caught(frame: FrameType) -> bool:
    """Whether the model might go on after this line had raised."""
    return any(map(_would_go_on, callers(frame)))


def raises(frame: FrameType) -> bool:
    """Whether this line is the test of an `assert`, or of an `if` that only raises."""
    return frame.f_lineno in _raising_lines(frame.f_code.co_filename)


def only_raises(statement: ast.If) -> bool:
    return not statement.orelse and _always_raises(statement.body)


def is_torchs(frame: FrameType) -> bool:
    """The code that torch generates for an exported program is the model's own."""
    is_generated = frame.f_code.co_filename.startswith("<")
    return not is_generated and str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def condition_at(frame: FrameType) -> Condition:
    """The one that this line tests, or hands to a function such as `torch._check`."""
    file = frame.f_code.co_filename
    if file.startswith("<"):  # such code gets another name each time that it is generated
        return Condition("", 0, "a check of the exported program", "it fails a check of the exported program")
    statement = _raising_lines(file).get(frame.f_lineno)
    line = statement.lineno if statement else frame.f_lineno
    place = _place(file, line)
    if statement and (message := _message(statement)):
        return Condition(file, line, place, f"{message} ({Path(file).name}:{line})")
    return Condition(file, line, place, f"it fails the check at {place}")


def not_carried(place: str) -> str:
    return f"the export would answer what the model refuses: it cannot keep the condition at {place}"


def has_raised(condition: Condition, error: Exception) -> bool:
    """Whether the error came from within its statement."""
    steps = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in steps if frame.f_code.co_filename == condition.file]
    if not lines:
        return False
    statement = _raising_lines(condition.file).get(condition.line)
    own_lines = _lines(statement, statement) if statement else [condition.line]
    return any(line in own_lines for line in lines)


def _message(statement: ast.Assert | ast.If) -> str | None:
    """What it raises, if that is plain text."""
    message = statement.msg if isinstance(statement, ast.Assert) else None
    if isinstance(statement, ast.If):
        last = statement.body[-1]
        if isinstance(last, ast.Raise) and isinstance(last.exc, ast.Call) and last.exc.args:
            message = last.exc.args[0]
    if isinstance(message, ast.Constant) and isinstance(message.value, str):
        return message.value[:200]
    return None


@functools.cache
def _raising_lines(filename: str) -> dict[int, ast.Assert | ast.If]:
    """The lines of every condition that can only raise, each with its statement."""
    lines = {}
    for node in nodes_in(filename):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and only_raises(node)):
            lines.update(dict.fromkeys([node.lineno, *_lines(node.test, node.test)], node))
    return lines


def _would_go_on(caller: FrameType) -> bool:
    """Whether this line catches something. What a library catches to cope with another's version does not count."""
    caught = _caught(caller)
    if caught and is_users(caller.f_code.co_filename):
        return True
    return not all(name.endswith(_FROM_VERSIONS) for name in caught)


def catcher(frame: FrameType) -> FrameType | None:
    """The user's frame that would carry on if an operator that is called here raised."""
    for caller in callers(frame):
        if _catches_operators(caller) and is_users(caller.f_code.co_filename):
            return caller
    return None


def _catches_operators(frame: FrameType) -> bool:
    return any(name.endswith(_FROM_VALUES) for name in _caught(frame))


def _caught(frame: FrameType) -> set[str]:
    return _catching_lines(frame.f_code.co_filename).get(frame.f_lineno, set())


def _lines(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


@functools.cache
def _catching_lines(filename: str) -> dict[int, set[str]]:
    """For each line within a `try` or a `suppress`, the names of the exceptions that do not get out."""
    lines: dict[int, set[str]] = {}
    for node in nodes_in(filename):
        if isinstance(node, ast.Try):
            handlers = [handler for handler in node.handlers if not _always_raises(handler.body)]
            kinds = [handler.type or ast.Name("BaseException") for handler in handlers]
        elif isinstance(node, ast.With):
            calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
            kinds = [kind for call in calls if ast.unparse(call.func).endswith("suppress") for kind in call.args]
        else:
            continue
        names = {ast.unparse(part) for kind in kinds for part in getattr(kind, "elts", [kind])}
        for line in _lines(node.body[0], node.body[-1]):
            lines.setdefault(line, set()).update(names)
    return lines


@functools.cache
def _guard_lines(filename: str) -> set[int]:
    """The lines of every condition that can only raise or warn."""
    lines: set[int] = set()
    for node in nodes_in(filename):
        if isinstance(node, ast.Assert):
            lines.update(_lines(node.test, node.test))
        elif isinstance(node, ast.If):
            if not node.orelse and _only_complains(node.body):
                lines.update(_lines(node.test, node.test))
        elif isinstance(node, ast.Expr) and _only_complains([node]):
            lines.update(_lines(node, node))
    return lines


def _always_raises(body: list[ast.stmt]) -> bool:
    nodes = (node for statement in body for node in ast.walk(statement))
    has_another_way_out = any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for node in nodes)
    return isinstance(body[-1], ast.Raise) and not has_another_way_out


def _only_complains(body: list[ast.stmt]) -> bool:
    return all(map(_is_message, body)) or _always_raises(body)


def _is_message(statement: ast.stmt) -> bool:
    """Whether it only warns, prints or logs."""
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return False
    function = ast.unparse(statement.value.func).rpartition(".")[2]
    return function.startswith(("warn", "print", "info", "debug"))
