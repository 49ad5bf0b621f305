"""Notice what a trace freezes.

Whenever traced code turns a tensor into a Python value, the trace keeps that value for good. torch warns of all
such places alike. Here the tracer's graph tells them apart:

- a value that comes from the inputs' *data* makes the trace unsafe, even if no probe takes the other path;
- one that comes from their *sizes* is checked by the length probes, and at the sizes that the code names;
- one that only feeds an assertion or a warning changes no answer.
"""

import ast
import contextlib
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from repo_builder.interfaces import Exported

_METHODS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose")
_FUNCTIONS = ("equal", "allclose", "is_nonzero")
_SIZE_READERS = ("aten::size", "aten::numel")
_SIZE_TAKERS = ("_like", "aten::new_")  # these read only the size and type of their first argument
_DATA_SIZED = ("nonzero", "masked_select", "unique", "argwhere", "repeat_interleave", "bincount", "nms")
_COMPARISONS = tuple(f"aten::{name}" for name in ("gt", "ge", "lt", "le", "eq", "ne"))


@dataclass
class Findings:
    inputs: set[int] = field(default_factory=set)  # the graph values of the wrapper's inputs
    frozen: list[str] = field(default_factory=list)
    sized: list[str] = field(default_factory=list)
    thresholds: set[int] = field(default_factory=set)

    def exported(self) -> Exported:
        notes = [f"The trace depends on an input's size at {place}." for place in dict.fromkeys(self.sized)]
        frozen = f"the trace froze a decision on the input's values, at {self.frozen[0]}" if self.frozen else None
        return Exported(None, tuple(notes), frozen, tuple(sorted(self.thresholds)))


@contextlib.contextmanager
def watching(wrapper: Any) -> Iterator[Findings]:
    """Trace `wrapper` inside this block."""
    findings = Findings()

    def note_inputs(_: Any, tensors: tuple[Any, ...]) -> None:
        if torch._C._get_tracing_state():
            findings.inputs = {_value_of(tensor).unique() for tensor in tensors}

    def watched(original: Callable[..., Any], *, size_only: bool = False) -> Callable[..., Any]:
        def escape(*args: Any, **kwargs: Any) -> Any:
            if torch._C._get_tracing_state():
                _record(findings, [_value_of(a) for a in args if isinstance(a, torch.Tensor)], size_only)
            return original(*args, **kwargs)

        return escape

    with contextlib.ExitStack() as stack:
        stack.callback(wrapper.register_forward_pre_hook(note_inputs).remove)
        for owner, names in ((torch.Tensor, _METHODS), (torch, _FUNCTIONS)):
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        for name in ("__len__", "__iter__"):
            stack.enter_context(
                mock.patch.object(torch.Tensor, name, watched(getattr(torch.Tensor, name), size_only=True))
            )
        yield findings


def _value_of(tensor: Any) -> Any:
    return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]


def _record(findings: Findings, values: list[Any], size_only: bool) -> None:
    frame = sys._getframe(2)
    while frame.f_back and (frame.f_code.co_filename == __file__ or frame.f_globals.get("__name__") == "torch._tensor"):
        frame = frame.f_back
    filename, line = frame.f_code.co_filename, frame.f_lineno
    if line in _guard_lines(filename):
        return
    place = f"{Path(filename).name}:{line} (`{linecache.getline(filename, line).strip()[:60]}`)"
    origin = _origin(values, size_only, findings.inputs)
    if origin == "data":
        findings.frozen.append(place)
    elif origin == "size":
        findings.sized.append(place)
        for node in (value.node() for value in values if value.node().kind() in _COMPARISONS):
            constants = [v.toIValue() for v in node.inputs() if v.node().kind() == "prim::Constant"]
            findings.thresholds.update(int(number) for number in constants if isinstance(number, int))


def _origin(values: list[Any], size_only: bool, inputs: set[int]) -> str | None:
    """Whether the values depend on the inputs' "data", only on their "size", or on neither."""
    origin, seen, stack = None, set(), [(value, size_only) for value in values]
    while stack:
        value, only_size = stack.pop()
        if (value.unique(), only_size) in seen:
            continue
        seen.add((value.unique(), only_size))
        if value.unique() in inputs:
            if not only_size:
                return "data"
            origin = "size"
        node = value.node()
        kind, sources = node.kind(), list(node.inputs())
        if _sizes_from_data(kind, sources):
            only_size = False
        for position, source in enumerate(sources):
            reads_size = kind in _SIZE_READERS or (position == 0 and any(part in kind for part in _SIZE_TAKERS))
            # A size that is passed as a number, as to arange(n), comes from that number's value.
            is_number = source.node().kind() in ("aten::Int", "aten::ScalarImplicit")
            stack.append((source, reads_size or (only_size and not is_number)))
    return origin


def _sizes_from_data(kind: str, sources: list[Any]) -> bool:
    if kind == "aten::index":
        return any(
            str(index.type()) == "Tensor" and index.type().scalarType() == "Bool"
            for index in sources[1].node().inputs()
        )
    if kind == "aten::repeat_interleave":
        return any(str(source.type()) == "Tensor" for source in sources[1:2])
    return any(part in kind for part in _DATA_SIZED) or (kind == "aten::where" and len(sources) == 1)


@functools.cache
def _guard_lines(filename: str) -> set[int]:
    """The lines of every condition that can only raise or warn."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (
            isinstance(node, ast.If) and not node.orelse and _only_complains(node.body)
        ):
            lines.update(range(node.test.lineno, (node.test.end_lineno or node.test.lineno) + 1))
        elif isinstance(node, ast.Expr) and _only_complains([node]):
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return lines


def _only_complains(body: list[ast.stmt]) -> bool:
    if isinstance(body[-1], ast.Raise):
        return not any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for s in body for node in ast.walk(s))
    calls = [s.value.func for s in body if isinstance(s, ast.Expr) and isinstance(s.value, ast.Call)]
    names = [ast.unparse(call).rpartition(".")[2] for call in calls]
    return len(calls) == len(body) and all(name.startswith(("warn", "print", "info", "debug")) for name in names)
