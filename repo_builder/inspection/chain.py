"""Inspect a model with pre- or post-processing: first the model on preprocessed samples, then the whole chain."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import Chain, Reference
from repo_builder.errors import UsageError
from repo_builder.inspection import calls, stage_files, strings, text_probes
from repo_builder.inspection.inspection import inspect
from repo_builder.inspection.loading import Loaded, preprocessed
from repo_builder.inspection.probes import Probe
from repo_builder.inspection.samples import Sample, as_sample
from repo_builder.interfaces import Network
from repo_builder.options import BuildOptions
from repo_builder.runtime import stages, structure
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.sources import function


@dataclass(frozen=True)
class Inspected:
    network: Network
    whole: Network  # the model with its pre- and post-processing, as one function; or `network` itself
    reference: Reference  # from end to end
    chain: Chain | None = None
    finish: NativeModel | None = None  # turns the network's answer into the whole's, if there is a postprocess


class _Whole:
    """The native chain, as one function."""

    def __init__(self, model: NativeModel, pre: NativeModel | None, post: NativeModel | None) -> None:
        self._model, self._pre, self._post = model, pre, post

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


def inspect_all(loaded: Loaded, options: BuildOptions, folder: Path) -> Inspected:
    """The cases from end to end go in `folder`/cases, and all else of a chain in `folder`/chain."""
    subject, raw, hooks = loaded.subject, loaded.raw, loaded.subject.hooks
    store, inner_store = CaseStore.of(folder), CaseStore.of(folder, inner=True)
    if "get_preprocess" not in hooks and "get_postprocess" not in hooks:
        network, reference = inspect(subject, raw, options, store, untouched=loaded.untouched)
        return Inspected(network, network, reference)
    if any(structure.is_flexible(drawn.layout["call"]) for drawn in (raw, loaded.samples)):
        raise UsageError(
            "an ensemble cannot carry optional inputs, or lists of varying length. Make all samples alike, or do the "
            "pre- and post-processing inside the model."
        )
    pre = _preprocessor(loaded) if "get_preprocess" in hooks else None
    keeps_rows = all(shared_rows(a.inputs, b.inputs) for a, b in zip(raw.items, loaded.samples.items, strict=True))
    others = list(_other_shapes(pre, raw.items)) if pre else ()
    network, inner = inspect(subject, loaded.samples, options, inner_store, others, untouched=loaded.untouched)
    if not pre:
        items = [Sample(c.title, inner_store.inputs(c), network.labels.get(c.id)) for c in inner.samples]
        raw = replace(raw, items=items, layout=_without_result(network.native.layout), notes=())
    post = _postprocessor(network.native, hooks["get_postprocess"]) if "get_postprocess" in hooks else None
    names = {} if post else {"outputs": [spec.name for spec in inner.signature.outputs]}
    source = replace(function.SOURCE, weights=lambda _: replace(subject.weights, size=None))  # for rounding noise
    source = replace(source, forks=network.forkable)
    judge = subject.judge or _Whole(network.native, pre, post)
    joined = replace(subject, model=judge, source=source, names=names, notes=())
    whole, outer = inspect(joined, raw, replace(options, shape=() if pre else options.shape), store, is_chain=True)
    post = post and replace(post, layout={**post.layout, "result": whole.native.layout["result"]})

    has_scalar = any(
        not node["rank"] for side in ("call", "result") for _, node in structure.tensors(outer.signature.layout[side])
    )
    keeps_rows &= not has_scalar and all(shared_rows(store.inputs(case), store.answer(case)) for case in outer.samples)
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
    request, answer = store.inputs(outer.samples[0]), inner_store.answer(inner.samples[0])
    before = stage("pre", pre, outer.signature.inputs, inner.signature.inputs, request, pads_to=pads_to)
    after = stage("post", post, inner.signature.outputs, outer.signature.outputs, answer)
    return Inspected(network, whole, outer, Chain(inner, before, after, can_merge), post)


def _without_result(layout: Node) -> Node:
    return copy.deepcopy({key: layout[key] for key in ("version", "parameters", "call")})


class _Slot:
    """Stands in for a tensor, to see which of the model's inputs it becomes."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _preprocessor(loaded: Loaded) -> NativeModel:
    """The preprocess function, from the ensemble's inputs to the model's."""
    subject, raw, layout = loaded.subject, loaded.raw, loaded.samples.layout
    pre = NativeModel(stages.Before(subject.hooks["get_preprocess"]), copy.deepcopy(raw.layout), dict(raw.classes))
    result = preprocessed(pre, raw.items[0])
    others = (preprocessed(pre, item) for item in raw.items)
    texts = strings.data_paths(result, others, "", lists=subject.source.text_lists)
    tree = structure.outline(result, "", {}, texts)
    parameters = subject.source.parameters(subject.model)
    sample = as_sample(structure.rebuild(tree, _Slot, {}), parameters)
    arguments = structure.bind(
        layout["parameters"], *calls.as_call(sample, parameters, subject.names.get("inputs", ()))
    )
    for node, slot, path in structure.leaves(layout["call"], arguments, ""):
        if not isinstance(slot, _Slot):
            raise UsageError(f"the preprocess function's {path} cannot be served. Return it as an array.")
        slot.node["name"] = node["name"]
    return replace(pre, layout={**pre.layout, "result": tree})


def _other_shapes(pre: NativeModel, samples: Sequence[Sample]) -> Iterator[Probe]:
    """What the model will get from other requests than the samples: odd strings, single rows, and padded batches."""
    raw = list(text_probes.probes(samples))
    if shared_rows(samples[0].inputs):
        rows = (take_rows(s.inputs, row, row + 1) for s in samples for row in range(shared_rows(s.inputs) or 0))
        singles = list(itertools.islice(rows, 4))
        raw += [Probe("length", f"row {number} of the samples", row) for number, row in enumerate(singles)]
        with contextlib.suppress(ValueError):
            raw.append(Probe("length", "the first two rows of the samples", join(singles[:2])))
    for probe in raw:
        with contextlib.suppress(Exception):  # what the function rejects never reaches the model
            yield replace(probe, title=f"{probe.title}, preprocessed", inputs=pre(probe.inputs))


def _postprocessor(model: NativeModel, postprocess: Callable[..., Any]) -> NativeModel:
    """The postprocess function on the model's outputs. Its result is outlined later, with the whole chain's."""
    tree = copy.deepcopy(model.layout["result"])
    structure.without_torch(tree)
    keys = None
    if tree["type"] == "dict":
        tree.pop("class", None)  # or the stage would import the model's library to rebuild it
        parameters = function.parameters(postprocess)
        keys = [key for key in tree["keys"] if parameters.accepts(key)]
        if not keys and len(parameters.required) == 1:
            keys = None
        elif missing := set(parameters.required) - set(keys):
            given = ", ".join(map(str, tree["keys"]))
            raise UsageError(
                f"the postprocess function takes {min(missing)}, but the model returns {given}. "
                "Name its parameters after those."
            )
    used = {key: kind for key, kind in model.classes.items() if repr(key) in repr(tree)}
    layout = {
        "parameters": {"positional": ["result"], "rest": None, "by_position": 1},
        "call": {"type": "dict", "keys": ["result"], "items": [tree]},
    }
    return NativeModel(stages.After(postprocess, keys), layout, used)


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
    rows = {case.id: shared_rows(store.inputs(case), store.answer(case)) for case in outer.cases}
    cases = tuple(replace(case, rows=size) for case in outer.cases if (size := rows[case.id]))
    note = f"The stages take each request alone, with no padding to merge them, because {outer.signature.batching}."
    return replace(outer, signature=signature, cases=cases, notes=(*outer.notes, note))
