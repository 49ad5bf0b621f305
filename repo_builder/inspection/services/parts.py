"""Find the submodules that a model's code calls, and record the calls that each really gets."""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Case, Reference
from repo_builder.errors import BuildError, UsageError
from repo_builder.inspection.loading import samples
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.inspection.network import inspect as inspect_network
from repo_builder.inspection.probing.probes import Probe
from repo_builder.interfaces import GivenSamples, LoadedModel, Network
from repo_builder.options import BuildOptions
from repo_builder.runtime.parts import Part, put_together, taken_apart
from repo_builder.runtime.structure import DTYPES, Arrays
from repo_builder.sources.torch import module as torch_source
from repo_builder.worker.host import report
from repo_builder.worker.user_code import is_users, running

# How many cases are run, and how many calls are kept of each form.
_SAMPLES = 48
_PROBES = 48
_CALLS = 64
_PLAIN = (type(None), bool, int, float, str)
_LEAST_SHARE = 0.1  # of all weights, for a single layer to repay the cost of calling it
_DIFFER_IN_TRAINING = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)
Modules = Mapping[str, torch.nn.Module]  # by the name that the user's code has for each
Forward = Callable[..., object]


@dataclass
class Record:
    """The calls of one form that one submodule got, each as its tensors."""

    call: tuple[Any, ...]  # the two forms, as `taken_apart` gives them
    result: tuple[Any, ...]
    on_samples: list[list[torch.Tensor]] = field(default_factory=list)
    on_probes: list[list[torch.Tensor]] = field(default_factory=list)
    count: int = 0  # with those that were not kept


def modules_in(model: object) -> dict[str, torch.nn.Module]:
    """By the name that the user's code has for each."""
    by_id: dict[int, tuple[str, torch.nn.Module]] = {}
    waiting = collections.deque([("", model)])
    seen: set[int] = set()
    while waiting and len(seen) < 10_000:
        name, thing = waiting.popleft()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, torch.nn.Module):
            for path, inner in thing.named_modules(prefix=name):
                by_id.setdefault(id(inner), (path, inner))
        else:
            waiting.extend((f"{name}.{key}".strip("."), item) for key, item in _inside(thing))
    return {name: module for name, module in by_id.values() if not isinstance(module, torch.jit.ScriptModule)}


def _inside(thing: object) -> Iterator[tuple[object, object]]:
    """What it refers to, each with its key or name."""
    if inspect.isfunction(thing) and is_users(thing.__code__.co_filename):
        yield from inspect.getclosurevars(thing).nonlocals.items()
        yield from thing.__globals__.items()
    elif inspect.ismethod(thing):
        yield from (("", thing.__self__), ("", thing.__func__))
    elif isinstance(thing, functools.partial):
        yield from (("", thing.func), *enumerate(thing.args), *thing.keywords.items())
    elif isinstance(thing, dict) and len(thing) < 100:
        yield from thing.items()
    elif isinstance(thing, (list, tuple)) and len(thing) < 100:
        yield from enumerate(thing)
    elif (callable(thing) and not isinstance(thing, type)) or _is_of_a_users_class(thing):
        yield from getattr(thing, "__dict__", {}).items()


def _is_of_a_users_class(thing: object) -> bool:
    module = sys.modules.get(type(thing).__module__)
    return is_users(str(getattr(module, "__file__", "")))


def stated(loaded_model: LoadedModel, modules: Modules) -> list[str] | None:
    """What get_parts() names. It may take the model, and give names or the modules themselves."""
    get_parts = getattr(loaded_model.code.module, "get_parts", None)
    if not get_parts:
        return None
    with running("get_parts() failed"):
        takes_the_model = bool(inspect.signature(get_parts).parameters)
        given = get_parts(loaded_model.model) if takes_the_model else get_parts()
        if isinstance(given, str):
            items = [given]
        elif isinstance(given, Mapping):
            items = list(given.values())
        else:
            items = list(given)
    return [_name_of(item, modules) for item in items]


def _name_of(item: object, modules: Modules) -> str:
    for name, module in modules.items():
        if item is module or item == name:
            return name
    what = item if isinstance(item, str) else f"a {type(item).__name__}"
    some = ", ".join(sorted(filter(None, modules), key=len)[:12])
    raise UsageError(f"get_parts() gives {what}, which is no module of the model. Choose names such as: {some}.")


@contextlib.contextmanager
def _watching(modules: Modules, watch: Callable[..., object]) -> Iterator[None]:
    """`watch` gets a module's name and its own `forward`, and then that one's arguments."""
    on_the_instance = {name: vars(module).get("forward") for name, module in modules.items()}
    for name, module in modules.items():
        module.forward = functools.partial(watch, name, module.forward)
    try:
        yield
    finally:
        for name, module in modules.items():
            if on_the_instance[name]:
                vars(module)["forward"] = on_the_instance[name]
            else:
                del vars(module)["forward"]


def _some_cases(gate: Gate) -> list[Case]:
    probes = [case for case in gate.cases(gate.max_batch) if case.kind != "sample" and not case.far]
    step = 1 + len(probes) // _PROBES
    return [*gate.reference.samples[:_SAMPLES], *probes[::step]]


def _run(network: Network, gate: Gate, case: Case) -> None:
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        network.native.call(gate.store.inputs(case))
    report()


def callees(network: Network, gate: Gate, modules: Modules) -> dict[str | None, list[str]]:
    """For each module, and under None for the model's own code, those that it calls and that are worth compiling."""
    called: dict[str | None, list[str]] = {}
    stack: list[str | None] = [None]

    def watch(name: str, forward: Forward, /, *args: object, **kwargs: object) -> object:
        if name not in called.setdefault(stack[-1], []):
            called[stack[-1]].append(name)
        stack.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            stack.pop()

    submodules = {name: module for name, module in modules.items() if module is not network.loaded_model.model}
    with _watching(submodules, watch):
        for case in _some_cases(gate):
            _run(network, gate, case)
    sizes = {id(weight): weight.numel() for module in modules.values() for weight in module.parameters(recurse=False)}
    total = sum(sizes.values())  # a shared weight counts once

    def is_worth_it(name: str) -> bool:
        weights = sum(weight.numel() for weight in modules[name].parameters())
        return weights > 0 and (name in called or weights >= _LEAST_SHARE * total)

    return {caller: list(filter(is_worth_it, names)) for caller, names in called.items()}


class _Recorder:
    def __init__(self) -> None:
        self.records: dict[str, list[Record]] = {}  # by module
        self.writers: set[str] = set()  # the modules that write to their arguments
        self.on_a_sample = True

    def watch(self, name: str, forward: Forward, /, *args: object, **kwargs: object) -> object:
        call, inputs = taken_apart((args, kwargs))
        copies = [tensor.detach().clone() for tensor in inputs]
        result = forward(*args, **kwargs)
        result_form, outputs = taken_apart(result)
        if not (inputs and outputs and _is_plain(call) and _is_plain(result_form)):
            return result
        pairs = zip(inputs, copies, strict=True)
        if not all(torch.allclose(after, before, rtol=0, atol=0, equal_nan=True) for after, before in pairs):
            self.writers.add(name)
        record = self._record(name, call, result_form)
        record.count += 1
        calls = record.on_samples if self.on_a_sample else record.on_probes
        if len(calls) < _CALLS and all(tensor.numel() and tensor.isfinite().all() for tensor in copies):
            calls.append(copies)
        return result

    def _record(self, name: str, call: tuple[Any, ...], result: tuple[Any, ...]) -> Record:
        records = self.records.setdefault(name, [])
        for record in records:
            if (record.call, record.result) == (call, result):
                return record
        records.append(Record(call, result))
        return records[-1]


def recorded(network: Network, gate: Gate, modules: Modules) -> dict[str, Record]:
    """The commonest form of each module's calls. One that does more than answer is left out."""
    before = {name: Snapshot(module) for name, module in modules.items()}
    recorder = _Recorder()
    with _watching(modules, recorder.watch):
        for case in _some_cases(gate):
            recorder.on_a_sample = case.kind == "sample"
            _run(network, gate, case)
    commonest = {}
    for name, records in recorder.records.items():
        if name in recorder.writers or before[name].changes() or _has_inner_hooks(modules[name]):
            continue
        record = max(records, key=lambda record: record.count)
        if record.on_samples or record.on_probes:
            commonest[name] = record
    return commonest


def _has_inner_hooks(module: torch.nn.Module) -> bool:
    return any(inner._forward_hooks for inner in module.modules() if inner is not module)


def _is_plain(form: tuple[Any, ...]) -> bool:
    """Whether each of its leaves is a constant, or a tensor that Triton can carry."""
    return all(kind in _PLAIN or str(kind).removeprefix("torch.") in DTYPES for kind, _ in form[1])


class _Alone(torch.nn.Module):
    """A submodule as a function of its tensors. All else of its call is as it was recorded."""

    def __init__(self, module: torch.nn.Module, call: tuple[Any, ...]) -> None:
        super().__init__()
        self.module = module
        self.call = functools.partial(put_together, call)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args, kwargs = self.call(tensors)
        _, outputs = taken_apart(self.module.forward(*args, **kwargs))
        return tuple(outputs)


def inspected(
    module: torch.nn.Module, record: Record, options: BuildOptions, store: CaseStore
) -> tuple[Network, Reference, Part]:
    """Its samples are its calls on the user's samples, and its calls on probes are further probes."""
    if any(inner.training for inner in module.modules() if isinstance(inner, _DIFFER_IN_TRAINING)):
        raise BuildError("it is in training mode")
    as_samples = record.on_samples or record.on_probes  # no sample may have reached it
    as_probes = record.on_probes if record.on_samples else []
    loader = [tuple(call) for call in as_samples]
    loaded_model = LoadedModel(_Alone(module, record.call), torch_source.SOURCE, GivenSamples(loader))
    drawn = samples.draw(loaded_model, options)
    names = list(drawn.items[0].inputs)
    given = [
        Probe("outlier", f"call {number} on the probes", _named(names, call)) for number, call in enumerate(as_probes)
    ]
    network, reference = inspect_network(loaded_model, drawn, options, store, given, is_part=True)

    signature = reference.signature
    part = Part(module, record.call, record.result)
    part.inputs = {spec.name: (spec.min_shape, spec.max_shape) for spec in signature.inputs}
    part.ties = [[(names.index(name), index) for name, index in axis.members] for axis in network.axes]
    part.outputs = [spec.name for spec in signature.outputs]
    part.batch = signature.batch_limit
    return network, reference, part


def _named(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> Arrays:
    return {name: np.array(tensor.numpy(), ndmin=1) for name, tensor in zip(names, tensors, strict=True)}
