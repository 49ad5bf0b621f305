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
from repo_builder.domain import Reference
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

_SAMPLES, _PROBES, _CALLS = 48, 48, 64  # the cases that are run, and the calls that are kept of each form
_PLAIN = (type(None), bool, int, float, str)
_LEAST_SHARE = 0.1  # of all weights, for a single layer to repay the cost of calling it


@dataclass
class Record:
    """The calls of one form that one submodule got."""

    call: tuple[Any, ...]
    result: tuple[Any, ...]
    calls: dict[bool, list[list[Any]]] = field(default_factory=lambda: {True: [], False: []})  # by whether of a sample
    count: int = 0


def modules_in(model: Any) -> dict[str, Any]:
    """By the name that the user's code has for each."""
    found: dict[int, tuple[str, Any]] = {}
    waiting, seen = collections.deque([("", model)]), set[int]()
    while waiting and len(seen) < 10_000:
        name, thing = waiting.popleft()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, torch.nn.Module):
            for path, inner in thing.named_modules(prefix=name):
                found.setdefault(id(inner), (path, inner))
        else:
            waiting.extend((f"{name}.{key}".strip("."), item) for key, item in _inside(thing))
    return {name: module for name, module in found.values() if not isinstance(module, torch.jit.ScriptModule)}


def _inside(thing: Any) -> Iterator[tuple[Any, Any]]:
    if inspect.isfunction(thing) and is_users(thing.__code__.co_filename):
        yield from inspect.getclosurevars(thing).nonlocals.items()
        yield from thing.__globals__.items()
    elif inspect.ismethod(thing):
        yield from (("", thing.__self__), ("", thing.__func__))
    elif isinstance(thing, functools.partial):
        yield from (("", thing.func), *enumerate(thing.args), *thing.keywords.items())
    elif isinstance(thing, (dict, list, tuple)) and len(thing) < 100:
        yield from thing.items() if isinstance(thing, dict) else enumerate(thing)
    elif (callable(thing) and not isinstance(thing, type)) or is_users(
        str(getattr(sys.modules.get(type(thing).__module__), "__file__", ""))
    ):
        yield from getattr(thing, "__dict__", {}).items()


def stated(loaded_model: LoadedModel, known: Mapping[str, Any]) -> list[str] | None:
    """What get_parts() names. It may take the model, and give names or the modules themselves."""
    if not (get_parts := getattr(loaded_model.code.module, "get_parts", None)):
        return None
    with running("get_parts() failed"):
        given = get_parts(*[loaded_model.model] * bool(inspect.signature(get_parts).parameters))
        items = [given] if isinstance(given, str) else list(given.values() if isinstance(given, Mapping) else given)
    names = [next((name for name, module in known.items() if item is module or item == name), None) for item in items]
    if None in names:
        odd, some = items[names.index(None)], ", ".join(sorted(filter(None, known), key=len)[:12])
        what = odd if isinstance(odd, str) else f"a {type(odd).__name__}"
        raise UsageError(f"get_parts() gives {what}, which is no module of the model. Choose names such as: {some}.")
    return [name for name in names if name is not None]


@contextlib.contextmanager
def _watching(modules: Mapping[str, Any], watch: Callable[..., Any]) -> Iterator[None]:
    """`watch` gets a module's name and its own `forward`, and then that one's arguments."""
    own = {name: vars(module).get("forward") for name, module in modules.items()}
    for name, module in modules.items():
        module.forward = functools.partial(watch, name, module.forward)
    try:
        yield
    finally:
        for name, module in modules.items():
            vars(module).update(forward=own[name]) if own[name] else vars(module).pop("forward")


def _replay(network: Network, gate: Gate) -> Iterator[bool]:
    """Runs each of some cases, after yielding whether it is a sample."""
    probes = [case for case in gate.cases(gate.options.max_batch) if case.kind != "sample" and not case.far]
    for case in (*gate.reference.samples[:_SAMPLES], *probes[:: 1 + len(probes) // _PROBES]):
        yield case.kind == "sample"
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            network.native.call(gate.store.inputs(case))
        report()


def callees(network: Network, gate: Gate, known: Mapping[str, Any]) -> dict[str | None, list[str]]:
    """For each module, and under None for the model's own code, those that it calls and that are worth compiling."""
    found, stack = collections.defaultdict[str | None, dict[str, None]](dict), list[str | None]([None])

    def watch(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        found[stack[-1]][name] = None
        stack.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            stack.pop()

    with _watching({name: module for name, module in known.items() if module is not network.loaded_model.model}, watch):
        collections.deque(_replay(network, gate), 0)
    total = sum({id(p): p.numel() for module in known.values() for p in module.parameters(False)}.values())

    def is_worth_it(name: str) -> bool:
        weights = sum(parameter.numel() for parameter in known[name].parameters())
        return bool(weights and (found.get(name) or weights >= _LEAST_SHARE * total))

    return {caller: list(filter(is_worth_it, names)) for caller, names in found.items()}


def recorded(network: Network, gate: Gate, modules: Mapping[str, Any]) -> dict[str, Record]:
    """The commonest form of each module's calls. One that does more than answer is left out."""
    records, spoilt, is_sample = collections.defaultdict[str, list[Record]](list), set[str](), True
    before = {name: Snapshot(module) for name, module in modules.items()}

    def watch(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, given = taken_apart((args, kwargs))
        copies = [tensor.detach().clone() for tensor in given]
        result = forward(*args, **kwargs)
        form, made = taken_apart(result)
        if not all(_is_plain(*kind) for kind in (*call[1], *form[1])) or not (given and made):
            return result
        if not all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(given, copies, strict=True)):
            spoilt.add(name)
        if not (record := next((r for r in records[name] if (r.call, r.result) == (call, form)), None)):
            records[name].append(record := Record(call, form))
        record.count += 1
        if len(record.calls[is_sample]) < _CALLS and all(t.numel() and t.isfinite().all() for t in copies):
            record.calls[is_sample].append(copies)
        return result

    with _watching(modules, watch):
        for is_sample in _replay(network, gate):  # noqa: B007 - `watch` reads it
            pass
    for name, module in modules.items():
        inner = [part for part in module.modules() if part is not module]
        if before[name].changes() or any(part._forward_hooks for part in inner):
            spoilt.add(name)
    best = {name: max(own, key=lambda record: record.count) for name, own in records.items() if name not in spoilt}
    return {name: record for name, record in best.items() if any(record.calls.values())}


def _is_plain(kind: Any, _: Any) -> bool:
    return kind in _PLAIN or str(kind).removeprefix("torch.") in DTYPES


class _Alone(torch.nn.Module):
    """A submodule as a function of its tensors. All else of its call is as it was recorded."""

    def __init__(self, module: Any, call: tuple[Any, ...]) -> None:
        super().__init__()
        self.module, self.call = module, functools.partial(put_together, call)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args, kwargs = self.call(tensors)
        return tuple(taken_apart(self.module.forward(*args, **kwargs))[1])


def inspected(module: Any, record: Record, options: BuildOptions, store: CaseStore) -> tuple[Network, Reference, Part]:
    """Its samples are its calls on the user's samples, and its calls on probes are further probes."""
    if any(inner.training for inner in module.modules() if isinstance(inner, _MODAL)):
        raise BuildError("it is in training mode")
    real, others = (record.calls[True], record.calls[False]) if record.calls[True] else (record.calls[False], [])
    loaded_model = LoadedModel(
        _Alone(module, record.call), torch_source.SOURCE, GivenSamples([tuple(call) for call in real])
    )
    drawn = samples.draw(loaded_model, options)
    names = list(drawn.items[0].inputs)
    given = [Probe("outlier", f"call {n} on the probes", _named(names, call)) for n, call in enumerate(others)]
    network, reference = inspect_network(loaded_model, drawn, options, store, given, is_part=True)
    part, signature = Part(module, record.call, record.result), reference.signature
    part.inputs = {spec.name: (spec.min_shape, spec.max_shape) for spec in signature.inputs}
    part.ties = [[(names.index(name), index) for name, index in axis.members] for axis in network.axes]
    part.outputs, part.batch = [spec.name for spec in signature.outputs], signature.batch_limit
    return network, reference, part


_MODAL = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)


def _named(names: Sequence[str], tensors: Sequence[Any]) -> Arrays:
    return {name: np.array(tensor.numpy(), ndmin=1) for name, tensor in zip(names, tensors, strict=True)}
