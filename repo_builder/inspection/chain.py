"""Inspect a model with pre- or post-processing: first the model on preprocessed samples, then the whole chain.

These functions run in the worker. `host` holds the model, and `host.whole` the chain, as a plain function.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import Chain, Reference
from repo_builder.errors import UsageError
from repo_builder.inspection import calls, inspection, stage_files, strings, text_probes
from repo_builder.inspection.batching import label_rows
from repo_builder.inspection.probes import Probe
from repo_builder.inspection.samples import Sample, as_sample, draw
from repo_builder.options import BuildOptions
from repo_builder.runtime import stages, structure
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, take_rows
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.worker.host import Host
from repo_builder.worker.user_code import running


def draw_both(host: Host, options: BuildOptions) -> None:
    subject, whole = host.subject, copy.copy(host)
    host.whole = whole.whole = whole
    if "get_preprocess" not in subject.hooks:
        whole.subject, whole.samples = subject, draw(subject, options, host.report)
        host.samples = whole.samples
        return
    whole.subject = replace(subject, model=subject.hooks["get_preprocess"], source="function", names={})
    raw = draw(whole.subject, options, host.report)
    for _, node in structure.tensors(raw.layout["call"]):
        node["form"] = "numpy" if node["form"] == "torch" else node["form"]
    pre = NativeModel(stages.Before(whole.subject.model), raw.layout, raw.classes)
    items = [piece for item in raw.items for piece in _pieces(pre, item, options.max_batch)]
    whole.samples = replace(raw, items=items)

    loader = ((0, _preprocessed(pre, item), item.label) for item in items)
    inner = replace(subject, loader=loader, yields_triples=True)
    drawn = draw(inner, replace(options, max_samples=len(items)), host.report)
    titled = [replace(own, title=item.title) for own, item in zip(drawn.items, items, strict=False)]
    del items[len(titled) :]
    host.samples = replace(drawn, items=titled)


def _preprocessed(pre: NativeModel, sample: Sample) -> Any:
    with running(f"the preprocess function rejects {sample.title}", "Make the samples match what it takes."):
        return pre.call(sample.inputs)


def _pieces(pre: NativeModel, sample: Sample, size: int) -> Iterator[Sample]:
    """A sample with more rows than one request may have becomes several, if preprocessing keeps its rows apart."""
    rows = _rows(sample.inputs)
    if rows and rows > size:
        result = _preprocessed(pre, sample)
        with contextlib.suppress(structure.StructureError):
            tree = structure.outline(result, "", {}, strings.data_paths(result, (), "", lists=True))
            if all(n["rank"] and len(value) == rows for n, value, _ in structure.leaves(tree, result, "")):
                for start in range(0, rows, size):
                    stop = min(rows, start + size)
                    title = f"rows {start} to {stop - 1} of {sample.title}"
                    yield Sample(
                        title, take_rows(sample.inputs, start, stop), label_rows(sample.label, rows, start, stop)
                    )
                return
    yield sample


def _rows(*sides: Arrays) -> int | None:
    sizes = {len(array) for arrays in sides for array in arrays.values()}
    return sizes.pop() if len(sizes) == 1 else None


class _Whole:
    """The native chain, as one function."""

    def __init__(self, host: Host, pre: NativeModel | None, post: NativeModel | None) -> None:
        self.wrapped_model = host.native.model  # its weights are where rounding noise comes from
        self._model, self._pre, self._post = host.native, pre, post

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layout = self._model.layout
        if self._pre:
            inputs = structure.flatten(self._pre.layout["result"], self._pre.model(*args, **kwargs), "result")
        else:
            inputs = structure.flatten(layout["call"], structure.bind(layout["parameters"], args, kwargs), "")
        answer = self._model(inputs)
        if self._post:
            return self._post.call(answer)

        def leaf(node: Node) -> Any:
            return structure.from_array(node, answer[node["name"]], as_torch=node["form"] == "torch")

        return structure.rebuild(layout["result"], leaf, self._model.classes)


def inspect_all(host: Host, options: BuildOptions, folder: Path) -> tuple[Reference, Chain | None]:
    """The end-to-end reference, with its cases in `folder`/cases, and the rest, with its files in `folder`/chain."""
    whole, hooks = host.whole, host.subject.hooks
    store, inner_store = CaseStore(folder / "cases"), CaseStore(folder / "chain" / "cases")
    if whole is host:
        return inspection.inspect(host, options, store), None
    pre = _preprocessor(host) if "get_preprocess" in hooks else None
    keeps_rows = all(_rows(a.inputs, b.inputs) for a, b in zip(whole.samples.items, host.samples.items, strict=True))
    inner = inspection.inspect(host, options, inner_store, list(_other_shapes(pre, whole.samples.items)) if pre else ())
    if not pre:
        items = [Sample(c.title, inner_store.inputs(c), host.labels.get(c.id)) for c in inner.samples]
        whole.samples = replace(whole.samples, items=items, layout=_without_result(host.native.layout), notes=())
    post = _postprocessor(host, hooks["get_postprocess"]) if "get_postprocess" in hooks else None
    names = {} if post else {"outputs": [spec.name for spec in inner.signature.outputs]}
    whole.subject = replace(whole.subject, model=_Whole(host, pre, post), source="function", names=names, notes=())
    outer = inspection.inspect(whole, replace(options, shape=() if pre else options.shape), store, is_chain=True)
    if post:
        host.finish = post = replace(post, layout={**post.layout, "result": whole.native.layout["result"]})

    has_scalar = any(
        not node["rank"] for side in ("call", "result") for _, node in structure.tensors(outer.signature.layout[side])
    )
    keeps_rows &= not has_scalar and all(_rows(store.inputs(case), store.answer(case)) for case in outer.samples)
    can_merge = keeps_rows and inner.signature.batched and outer.signature.batched
    if not inner.signature.batched:
        outer = _unbatched(outer, inner.signature.batching)
    elif not keeps_rows:
        outer = _unbatched(outer, "the pre- or postprocess function does not keep one row for each row of a request")
        inner = _unbatched(inner, outer.signature.batching)
    else:
        outer = _batched(outer, inner, store)
        inner = replace(inner, signature=replace(inner.signature, batch_limit=outer.signature.batch_limit))
    outer = replace(outer, notes=tuple(dict.fromkeys([*inner.notes, *outer.notes])), weight_bytes=inner.weight_bytes)

    def stage(role: str, native: NativeModel | None, takes: Any, gives: Any, sample: Arrays, **settings: Any) -> Any:
        signature = replace(outer.signature, inputs=takes, outputs=gives)
        return native and stage_files.write(folder / "chain" / role, native, signature, sample, **settings)

    pads_to = {
        spec.name: [2 * max(sizes) for sizes in zip(*(case.shapes[n][1:] for case in inner.samples), strict=True)]
        for n, spec in enumerate(inner.signature.inputs)
        if -1 in spec.shape[1:]
    }
    raw, answer = store.inputs(outer.samples[0]), inner_store.answer(inner.samples[0])
    before = stage("pre", pre, outer.signature.inputs, inner.signature.inputs, raw, pads_to=pads_to)
    after = stage("post", post, inner.signature.outputs, outer.signature.outputs, answer)
    return outer, Chain(inner, before, after, can_merge)


def _without_result(layout: Node) -> Node:
    return copy.deepcopy({key: layout[key] for key in ("version", "parameters", "call")})


class _Slot:
    """Stands in for a tensor, to see which of the model's inputs it becomes."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _preprocessor(host: Host) -> NativeModel:
    """The preprocess function, from the ensemble's inputs to the model's."""
    raw, layout = host.whole.samples, host.samples.layout
    pre = NativeModel(stages.Before(host.subject.hooks["get_preprocess"]), copy.deepcopy(raw.layout), dict(raw.classes))
    result = _preprocessed(pre, raw.items[0])
    others = (_preprocessed(pre, item) for item in raw.items)
    texts = strings.data_paths(result, others, "", lists=host.subject.source == "function")
    tree = structure.outline(result, "", {}, texts)
    parameters = calls.parameters_of(host.subject)
    sample = as_sample(structure.rebuild(tree, _Slot, {}), parameters)
    arguments = structure.bind(
        layout["parameters"], *calls.as_call(sample, parameters, host.subject.names.get("inputs", ()))
    )
    for node, slot, path in structure.leaves(layout["call"], arguments, ""):
        if not isinstance(slot, _Slot):
            raise UsageError(f"the preprocess function's {path} cannot be served. Return it as an array.")
        slot.node["name"] = node["name"]
    return replace(pre, layout={**pre.layout, "result": tree})


def _other_shapes(pre: NativeModel, samples: Sequence[Sample]) -> Iterator[Probe]:
    """What the model will get from other requests than the samples: odd strings, single rows, and padded batches."""
    raw = list(text_probes.probes(samples))
    if _rows(samples[0].inputs):
        rows = (take_rows(s.inputs, row, row + 1) for s in samples for row in range(_rows(s.inputs) or 0))
        singles = list(itertools.islice(rows, 4))
        raw += [Probe("length", f"row {number} of the samples", row) for number, row in enumerate(singles)]
        with contextlib.suppress(ValueError):
            raw.append(Probe("length", "the first two rows of the samples", join(singles[:2])))
    for probe in raw:
        with contextlib.suppress(Exception):  # what the function rejects never reaches the model
            yield replace(probe, title=f"{probe.title}, preprocessed", inputs=pre(probe.inputs))


def _postprocessor(host: Host, function: Callable[..., Any]) -> NativeModel:
    """The postprocess function on the model's outputs. Its result is outlined later, with the whole chain's."""
    tree = copy.deepcopy(host.native.layout["result"])
    for _, node in structure.tensors(tree):
        node["form"] = "numpy" if node["form"] == "torch" else node["form"]
    keys = None
    if tree["type"] == "dict":
        tree.pop("class", None)  # or the stage would import the model's library to rebuild it
        parameters = calls.parameters_of(replace(host.subject, model=function, source="function"))
        keys = [key for key in tree["keys"] if parameters.accepts(key)]
        if not keys and len(parameters.required) == 1:
            keys = None
        elif missing := set(parameters.required) - set(keys):
            given = ", ".join(map(str, tree["keys"]))
            raise UsageError(
                f"the postprocess function takes {min(missing)}, but the model returns {given}. "
                "Name its parameters after those."
            )
    used = {key: kind for key, kind in host.native.classes.items() if repr(key) in repr(tree)}
    layout = {
        "parameters": {"positional": ["result"], "rest": None, "by_position": 1},
        "call": {"type": "dict", "keys": ["result"], "items": [tree]},
    }
    return NativeModel(stages.After(function, keys), layout, used)


def _unbatched(reference: Reference, reason: str) -> Reference:
    signature = replace(reference.signature, batch_limit=0, batching=reason)
    return replace(reference, signature=signature, cases=tuple(replace(case, rows=1) for case in reference.cases))


def _batched(outer: Reference, inner: Reference, store: CaseStore) -> Reference:
    """The model batches in any case. Whether the stages may merge requests too is what the chain's own proof says."""
    signature = outer.signature
    if signature.batched:
        return replace(
            outer, signature=replace(signature, batch_limit=min(signature.batch_limit, inner.signature.batch_limit))
        )
    signature = replace(
        signature,
        inputs=tuple(replace(spec, shape=(-1, *spec.shape[1:])) for spec in signature.inputs),
        outputs=tuple(replace(spec, shape=(-1, *spec.shape[1:])) for spec in signature.outputs),
        layout={**signature.layout, "whole_calls": True},  # a client may not split a call by rows
        batch_limit=inner.signature.batch_limit,
        batching=inner.signature.batching,
    )
    rows = {case.id: _rows(store.inputs(case), store.answer(case)) for case in outer.cases}
    cases = tuple(replace(case, rows=size) for case in outer.cases if (size := rows[case.id]))
    note = f"The stages take each request alone, with no padding to merge them, because {outer.signature.batching}."
    return replace(outer, signature=signature, cases=cases, notes=(*outer.notes, note))
