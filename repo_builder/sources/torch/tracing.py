"""Notice what a trace freezes.

Whenever traced code turns a tensor into a Python value, the trace keeps that value for good. torch warns of all
such places alike. Here the tracer's graph tells them apart:

- a value that comes from the inputs' *data* makes the trace unsafe, even if no probe takes the other path;
- one that comes from their *sizes* is a formula, from which inspection finds a size on each of its sides;
- one that only feeds a warning, or an exception that nothing catches, changes no answer.
"""

import collections
import contextlib
import dis
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType
from typing import Any
from unittest import mock

import torch

from repo_builder.accuracy.sides import Decision, Formula
from repo_builder.interfaces import Exported, Job
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.sources.torch import guards
from repo_builder.sources.torch.origins import formula_of, origin_of, size_of
from repo_builder.worker.user_code import user_modules

_user_modules = functools.cache(user_modules)
_METHODS = ("__bool__", "__int__", "__float__", "__complex__", "__index__", "item", "tolist", "numpy", "__dlpack__")
_EITHER = ("equal", "allclose", "is_nonzero")  # methods and functions
_SUBSCRIPTS = {code for name, code in dis.opmap.items() if name.endswith(("_SUBSCR", "_SLICE"))}


@dataclass
class _Watch:
    inputs: set[int] = field(default_factory=set)  # the graph values of the wrapper's inputs
    decisions: list[Decision] = field(default_factory=list)
    bounds: list[tuple[Any, Decision]] = field(default_factory=list)  # of slices: a tensor's are traced, a list's not
    busy: bool = False

    def begin(self, _: Any, tensors: tuple[Any, ...]) -> None:
        if torch._C._get_tracing_state():
            self.inputs = {_value_of(tensor).unique() for tensor in tensors}

    def end(self, *_: Any) -> None:
        if not (state := torch._C._get_tracing_state()):
            return
        self.busy, asked = True, collections.Counter(value.unique() for value, _ in self.bounds)
        self.decisions += [decision for value, decision in self.bounds if _slices(value) < asked[value.unique()]]
        graph: Any = state.graph()
        for node in graph.findAllNodes("aten::split") + graph.findAllNodes("aten::unbind"):
            self._count_pieces(node)
        windows: dict[str, list[Decision]] = {}  # by call site: a loop over chunks has another bound each time
        for node in graph.findAllNodes("aten::slice"):
            for window in _windows(node):
                windows.setdefault(node.sourceRange(), []).append(window)
        self.decisions += dict.fromkeys(window for found in windows.values() for window in found[:2])
        self.busy = False

    def _count_pieces(self, node: Any) -> None:
        """A trace also fixes how many pieces a tensor is cut into."""
        tensor, *settings = node.inputs()
        *step, axis = (setting.toIValue() for setting in settings)
        if all(isinstance(number, int) for number in (*step, axis)):
            formula = "ceil", ("div", ("size", 0), ("number", step[0] if step else 1))
            if origin := origin_of([tensor], True, self.inputs):
                place = f"a call of `{node.kind().removeprefix('aten::')}`"
                self.decisions.append(Decision(place, None if origin == "data" else formula, (size_of(tensor, axis),)))

    def watched(self, original: Callable[..., Any], name: str) -> Callable[..., Any]:
        def escape(*args: Any, **kwargs: Any) -> Any:
            if self.busy or not torch._C._get_tracing_state() or (name == "__hash__" and not _may_be_size(args[0])):
                return original(*args, **kwargs)
            self.busy = True
            try:
                self._record(name, [argument for argument in args if isinstance(argument, torch.Tensor)])
                return original(*args, **kwargs)
            finally:
                self.busy = False

        return escape

    def warned(self, message: object, *_: object) -> None:
        """For a way out of the graph that is not watched."""
        frame = next(guards.callers(sys._getframe()), None)
        if not self.busy and "Converting a tensor" in str(message) and frame and not guards.only_guards(frame):
            self.decisions.append(Decision(guards.place_of(frame), None))

    def _record(self, name: str, tensors: list[Any]) -> None:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") == "torch._tensor":
            frame = frame.f_back
        values, by_length = list(map(_value_of, tensors)), name == "__len__"
        if guards.only_guards(frame) or not (origin := origin_of(values, by_length, self.inputs)):
            return
        if name == "__hash__" and origin == "data":  # only a size is a number that a set or a dict could hold
            return
        sizes: list[int] = []
        formula: Formula | None = None
        if origin == "size" and by_length:
            formula, sizes = ("size", 0), [size_of(values[0], 0)]
        elif origin == "size":
            formula = "unknown", ("size", 0)
            with contextlib.suppress(LookupError):
                formula = formula if name in _EITHER else formula_of(values[0], sizes)
            if formula[0] == "unknown":  # all that can be told is whether it changes with the inputs' sizes
                sizes = [sum(t.detach().double().sum().item() + int(t.numel()) for t in tensors)]
            elif name == "__bool__":
                formula = "ne", formula, ("number", 0)
            elif name == "__int__":
                formula = "trunc", formula
        decision = Decision(guards.place_of(frame), formula, tuple(sizes), guards.is_guard(frame))
        if name == "__index__" and frame.f_code.co_code[frame.f_lasti] in _SUBSCRIPTS:
            self.bounds.append((values[0], decision))
        else:
            self.decisions.append(decision)


@contextlib.contextmanager
def watching(wrapper: Any) -> Iterator[list[Decision]]:
    """Trace `wrapper` inside this block."""
    watch, data = _Watch(), torch._C.TensorBase.__dict__["data"]
    with contextlib.ExitStack() as stack:
        stack.callback(wrapper.register_forward_pre_hook(watch.begin).remove)
        stack.callback(wrapper.register_forward_hook(watch.end, prepend=True).remove)
        for owner, names in ((torch.Tensor, (*_METHODS, *_EITHER, "__len__", "__hash__")), (torch, _EITHER)):
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, watch.watched(getattr(owner, name), name)))
        for module in _user_modules():  # `from torch import equal`, of which the tracer does not even warn
            for key, function in list(vars(module).items()):
                if isinstance(function, BuiltinFunctionType) and function.__name__ in _EITHER:
                    stack.enter_context(mock.patch.object(module, key, watch.watched(function, function.__name__)))
        # The tracer loses sight of `x.data`, with no warning, and follows `x.detach()`.
        stack.enter_context(mock.patch.object(torch.Tensor, "data", property(torch.Tensor.detach, data.__set__)))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", "Converting a tensor", module=r"(?!torch\b)")
        warnings.showwarning = watch.warned  # type: ignore[assignment]
        yield watch.decisions


def _value_of(tensor: Any) -> Any:
    return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]


def _windows(node: Any) -> Iterator[Decision]:
    """A trace keeps `x[:, -512:]`. But an optimiser drops it if it takes the axis to be as short as the example's."""
    tensor, *settings = node.inputs()
    axis, *bounds, _ = (setting.toIValue() for setting in settings)
    for bound in bounds if isinstance(axis, int) else ():
        if isinstance(bound, int) and 2 < abs(bound) < 2**31:
            formula = "ne", ("gt", ("size", 0), ("number", abs(bound))), ("number", 0)
            yield Decision(f"a slice at {bound}", formula, (size_of(tensor, axis),), kept=True)


def _may_be_size(tensor: Any) -> bool:
    return bool(tensor.ndim == 0 and tensor.dtype == torch.int64)


def _slices(value: Any) -> int:
    numbers = [use.user.output() for use in value.uses() if use.user.kind() == "aten::Int"]
    return sum(use.user.kind() == "aten::slice" for number in numbers for use in number.uses())


def exported(job: Job, content: Any, decisions: list[Decision]) -> Exported:
    """A trace answers for what it met itself, and for what inspection met on the paths that it did not take."""
    known = job.network.decisions
    sized = list(dict.fromkeys(decision.place for decision in decisions if decision.formula and not decision.kept))
    frozen = [*(decision.place for decision in decisions if not decision.formula), *known.on_values]
    return Exported(
        content,
        tuple(f"The trace depends on an input's size at {place}." for place in sized if place in known.varying),
        f"the trace froze a decision on the input's values, at {frozen[0]}" if frozen else known.caught,
        known.unsettled if known.explored else dict.fromkeys(sized, True),
    )


class _Traced(Exception):
    """The graph has been read, and is not needed."""


class _Call(torch.nn.Module):
    def __init__(self, native: NativeModel, names: list[str]) -> None:
        super().__init__()
        self.model, self.native, self.names = native.model, native, names

    def forward(self, *tensors: Any) -> None:
        given = dict(zip(self.names, tensors, strict=True))

        def leaf(node: Node) -> Any:
            tensor = given[node["name"]].bfloat16() if node.get("bfloat16") else given[node["name"]]
            return tensor if node["rank"] else tensor.reshape([])

        self.native.call_with(leaf, given)


def decisions_on(native: NativeModel, inputs: Arrays) -> list[Decision]:
    """What the model's Python code decides from these inputs."""

    def stop(*_: Any) -> None:
        raise _Traced

    wrapper, fast = _Call(native, list(inputs)), torch.backends.mha.get_fastpath_enabled()
    wrapper.register_forward_hook(stop)
    torch.backends.mha.set_fastpath_enabled(False)  # as in the exports, whose decisions these are to be
    try:
        with watching(wrapper) as decisions, contextlib.suppress(_Traced):
            torch.jit.trace(wrapper, tuple(map(torch.tensor, inputs.values())), check_trace=False, strict=False)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
    return decisions
