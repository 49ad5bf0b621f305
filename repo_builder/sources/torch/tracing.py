"""Notice what a trace freezes.

Whenever traced code turns a tensor into a Python value, the trace keeps that value for good. torch warns of all
such places alike. Here the tracer's graph tells them apart:

- a value that comes from the inputs' *data* makes the trace unsafe, even if no probe takes the other path;
- one that comes from their *sizes* is a formula, from which inspection finds a size on each of its sides;
- one that only feeds a warning changes no answer;
- one that only feeds an exception that nothing catches is a condition, which `conditions` carries into the export.
"""

import collections
import contextlib
import dis
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, Value

from repo_builder.accuracy.sides import Decision, Formula
from repo_builder.interfaces import Exported, Job
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.sources.torch import checks, guards
from repo_builder.sources.torch.origins import formula_of, origin_of, size_of
from repo_builder.worker.user_code import user_modules

_user_modules = functools.cache(user_modules)
#: The ways in which a tensor becomes a Python value.
_METHODS = ("__bool__", "__int__", "__float__", "__complex__", "__index__", "item", "tolist", "numpy", "__dlpack__")
_EITHER = ("equal", "allclose", "is_nonzero")  # methods and functions
_SUBSCRIPTS = {code for name, code in dis.opmap.items() if name.endswith(("_SUBSCR", "_SLICE"))}


@dataclass
class _Watch:
    """Collects the decisions of one trace."""

    inputs: set[int] = field(default_factory=set)  # the graph values of the wrapper's inputs
    decisions: list[Decision] = field(default_factory=list)
    #: Values that were taken as an index. Slicing a tensor keeps them in the trace, and indexing a list does not.
    bounds: list[tuple[Value, Decision]] = field(default_factory=list)
    busy: bool = False  # while our own code, or the watched function, reads tensors

    def begin(self, _wrapper: object, tensors: tuple[Tensor, ...]) -> None:
        if torch._C._get_tracing_state():
            self.inputs = {_value_of(tensor).unique() for tensor in tensors}

    def end(self, *_: object) -> None:
        """Add the decisions that only the whole graph shows."""
        state = torch._C._get_tracing_state()
        if not state:
            return
        self.busy = True
        times_read = collections.Counter(value.unique() for value, _ in self.bounds)
        self.decisions += [decision for value, decision in self.bounds if _slices(value) < times_read[value.unique()]]
        graph: Any = state.graph()  # its type stub lacks findAllNodes
        for node in graph.findAllNodes("aten::split") + graph.findAllNodes("aten::unbind"):
            self._count_pieces(node)
        by_call_site: dict[str, list[Decision]] = {}  # a loop over chunks has another bound each time
        for node in graph.findAllNodes("aten::slice"):
            for window in _windows(node):
                by_call_site.setdefault(node.sourceRange(), []).append(window)
        self.decisions += dict.fromkeys(window for windows in by_call_site.values() for window in windows[:2])
        self.busy = False

    def _count_pieces(self, node: torch.Node) -> None:
        """A trace also fixes how many pieces a tensor is cut into."""
        tensor, *settings = node.inputs()
        axis = settings[-1].toIValue()
        piece_size = settings[0].toIValue() if node.kind() == "aten::split" else 1
        if not (isinstance(axis, int) and isinstance(piece_size, int)):
            return
        origin = origin_of([tensor], True, self.inputs)
        if not origin:
            return
        formula: Formula | None = None
        if origin == "size":
            formula = "ceil", ("div", ("size", 0), ("number", piece_size))
        place = f"a call of `{node.kind().removeprefix('aten::')}`"
        self.decisions.append(Decision(place, formula, (size_of(tensor, axis),)))

    def watched(self, original: Callable[..., object], name: str) -> Callable[..., object]:
        """The same function, which now records what it takes out of a trace."""

        def escape(*args: Any, **kwargs: object) -> object:
            if self.busy or not torch._C._get_tracing_state() or (name == "__hash__" and not _may_be_size(args[0])):
                return original(*args, **kwargs)
            self.busy = True
            try:
                self._record(name, [argument for argument in args if isinstance(argument, Tensor)], sys._getframe(1))
                return original(*args, **kwargs)
            finally:
                self.busy = False

        return escape

    def warned(self, message: object, *_: object) -> None:
        """For a way out of the graph that is not watched."""
        frame = next(guards.callers(sys._getframe()), None)
        if self.busy or "Converting a tensor" not in str(message) or not frame:
            return
        if not guards.only_guards(frame):
            self.decisions.append(Decision(guards.place_of(frame), None))
        elif guards.raises(frame):
            condition = guards.condition_at(frame)
            self.decisions.append(Decision(condition.place, None, kept=True, condition=condition))

    def _record(self, name: str, tensors: list[Tensor], frame: FrameType) -> None:
        """The code in `frame` has called the function of this name on these tensors."""
        while frame.f_back and frame.f_globals.get("__name__") == "torch._tensor":
            frame = frame.f_back
        if guards.only_guards(frame):
            if guards.raises(frame):
                self._record_condition(name, tensors, frame)
            return
        decision = self._decision(name, tensors, guards.place_of(frame))
        if not decision:
            return
        decision = replace(decision, caught=guards.is_guard(frame))
        if name == "__index__" and frame.f_code.co_code[frame.f_lasti] in _SUBSCRIPTS:
            self.bounds.append((_value_of(tensors[0]), decision))
        else:
            self.decisions.append(decision)

    def _record_condition(self, name: str, tensors: list[Tensor], frame: FrameType) -> None:
        """torch's own layers check only that sizes agree, and the probes try those."""
        condition = guards.condition_at(frame)
        decision = self._decision(name, tensors, condition.place)
        if decision and not (decision.formula and guards.is_torchs(frame)):
            self.decisions.append(replace(decision, kept=True, condition=condition))

    def checked(self, holds: object, frame: FrameType) -> None:
        """For a call of `torch._assert` or its like."""
        if not torch._C._get_tracing_state():
            return
        if not isinstance(holds, Tensor):
            if any(not (one.formula or one.condition) for one in self.decisions):  # it may be about such a value
                condition = guards.condition_at(frame)
                self.decisions.append(Decision(condition.place, None, kept=True, condition=condition))
            return
        self.busy = True
        try:
            self._record_condition("__bool__", [holds], frame)
            assert holds.all(), "the input fails a check"
        finally:
            self.busy = False

    def _decision(self, name: str, tensors: list[Tensor], place: str) -> Decision | None:
        """None if the inputs have no say in what the function of this name gives."""
        values = list(map(_value_of, tensors))
        origin = origin_of(values, name == "__len__", self.inputs)
        if origin == "size":
            formula, sizes = _in_terms_of_sizes(name, tensors, values[0])
            return Decision(place, formula, tuple(sizes))
        if not origin or name == "__hash__":  # only a size is a number that a set or a dict could hold
            return None
        return Decision(place, None)


def _in_terms_of_sizes(name: str, tensors: list[Tensor], value: Value) -> tuple[Formula, list[Any]]:
    """What the function of this name gives for these tensors, as a formula; and the sizes that are put into that.

    `value` is the first tensor in the graph.
    """
    if name == "__len__":
        return ("size", 0), [size_of(value, 0)]
    sizes: list[int] = []
    formula: Formula | None = None
    if name not in _EITHER:
        with contextlib.suppress(LookupError):
            formula = formula_of(value, sizes)
    if formula is None or formula[0] == "unknown":  # all that can be told is whether it changes with the inputs' sizes
        checksum = sum(tensor.detach().double().sum().item() + int(tensor.numel()) for tensor in tensors)
        return formula or ("unknown", ("size", 0)), [checksum]
    if name == "__bool__":
        return ("ne", formula, ("number", 0)), sizes
    if name == "__int__":
        return ("trunc", formula), sizes
    return formula, sizes


@contextlib.contextmanager
def watching(wrapper: torch.nn.Module, watch: _Watch | None = None) -> Iterator[list[Decision]]:
    """Trace `wrapper` inside this block."""
    watch = watch or _Watch()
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
        data = torch._C.TensorBase.__dict__["data"]
        stack.enter_context(mock.patch.object(torch.Tensor, "data", property(torch.Tensor.detach, data.__set__)))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", "Converting a tensor", module=r"(?!torch\b)")
        warnings.showwarning = watch.warned  # type: ignore[assignment]
        yield watch.decisions


def _value_of(tensor: Tensor) -> Value:
    """The tensor in the graph that is being traced."""
    value: Value = torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]
    return value


def _windows(node: torch.Node) -> Iterator[Decision]:
    """A trace keeps `x[:, -512:]`. But an optimiser drops it if it takes the axis to be as short as the example's."""
    tensor, *settings = node.inputs()
    axis, *bounds, _step = (setting.toIValue() for setting in settings)
    if not isinstance(axis, int):
        return
    for bound in bounds:
        if isinstance(bound, int) and 2 < abs(bound) < 2**31:
            formula = "ne", ("gt", ("size", 0), ("number", abs(bound))), ("number", 0)
            yield Decision(f"a slice at {bound}", formula, (size_of(tensor, axis),), kept=True)


def _may_be_size(tensor: Tensor) -> bool:
    return bool(tensor.ndim == 0 and tensor.dtype == torch.int64)


def _slices(value: Value) -> int:
    """How often the graph slices a tensor at this value."""
    numbers = [use.user.output() for use in value.uses() if use.user.kind() == "aten::Int"]
    return sum(use.user.kind() == "aten::slice" for number in numbers for use in number.uses())


def exported(job: Job, content: object, decisions: list[Decision]) -> Exported:
    """A trace answers for what it met itself, and for what inspection met on the paths that it did not take."""
    inspected = job.network.decisions
    unkept = [one.condition for one in decisions if one.condition and one.condition not in inspected.idle_conditions]
    decisions = [decision for decision in decisions if not decision.condition]
    on_sizes = list(dict.fromkeys(decision.place for decision in decisions if decision.formula and not decision.kept))
    on_values = [*(decision.place for decision in decisions if not decision.formula), *inspected.on_values]
    notes = [f"The trace depends on an input's size at {place}." for place in on_sizes if place in inspected.varying]
    frozen = inspected.caught
    if unkept:  # it took a Python value from a tensor in a way that could not be rewritten
        frozen = guards.not_carried(unkept[0].place)
    if on_values:
        frozen = f"the trace froze a decision on the input's values, at {on_values[0]}"
    unsettled = inspected.unsettled if inspected.explored else dict.fromkeys(on_sizes, True)
    return Exported(content, tuple(notes), frozen, unsettled)


class _Traced(Exception):
    """The graph has been read, and is not needed."""


class _Call(torch.nn.Module):
    """The native call on the tensors of these names, for the tracer."""

    def __init__(self, native: NativeModel, names: list[str]) -> None:
        super().__init__()
        self.model = native.model  # as a submodule, so that the tracer knows its weights
        self.native = native
        self.names = names

    def forward(self, *tensors: Tensor) -> None:
        given = dict(zip(self.names, tensors, strict=True))

        def leaf(node: Node) -> Tensor:
            tensor = given[node["name"]]
            if node.get("bfloat16"):
                tensor = tensor.bfloat16()
            if node["rank"] == 0:
                tensor = tensor.reshape([])
            return tensor

        self.native.call_with(leaf, given)


def decisions_on(native: NativeModel, inputs: Arrays) -> list[Decision]:
    """What the model's Python code decides from these inputs. If they fail a condition, only that."""

    def stop(*_: object) -> None:
        raise _Traced

    wrapper = _Call(native, list(inputs))
    watch = _Watch()
    had_fastpath = torch.backends.mha.get_fastpath_enabled()
    wrapper.register_forward_hook(stop)
    torch.backends.mha.set_fastpath_enabled(False)  # as in the exports, whose decisions these are to be
    try:
        with (
            watching(wrapper, watch) as decisions,
            checks.intercepted(wrapper, watch.checked),
            contextlib.suppress(_Traced),
        ):
            torch.jit.trace(wrapper, tuple(map(torch.tensor, inputs.values())), check_trace=False, strict=False)
    except Exception as error:
        failed = [one for one in watch.decisions if one.condition and guards.has_raised(one.condition, error)]
        if not failed:
            raise
        return [replace(failed[-1], failed=True)]
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fastpath)
    return decisions
