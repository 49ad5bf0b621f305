"""Inspect a model with pre- or post-processing: first the model on preprocessed samples, then the whole chain."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from repo_builder.accuracy.cases import CaseStore, write_arrays
from repo_builder.domain import Chain, Reference, TensorSpec
from repo_builder.errors import UsageError
from repo_builder.inspection.loading import calls, context, first_run, forgetting, strings
from repo_builder.inspection.loading.loading import Loaded, preprocessed
from repo_builder.inspection.loading.samples import Sample, Samples, as_sample
from repo_builder.inspection.network import inspect
from repo_builder.inspection.probing import text_probes
from repo_builder.inspection.probing.probes import Probe
from repo_builder.inspection.proofs import sequences
from repo_builder.inspection.services import generation, stage_files
from repo_builder.inspection.services.finish import Finish, bind_postprocess
from repo_builder.interfaces import LoadedModel, Network, TextGenerator
from repo_builder.options import BuildOptions
from repo_builder.runtime import stages, structure
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.sources import function

_CONTEXT = "context:"  # before the name of a preprocess output that is not for the model


@dataclass(frozen=True)
class Inspected:
    network: Network
    whole: Network  # the model with its pre- and post-processing, as one function; or `network` itself
    reference: Reference  # from end to end
    chain: Chain | None = None
    finish: NativeModel | None = None  # turns the network's answer into the whole's, if there is a postprocess


class _Whole:
    """The native chain, as one function."""

    def __init__(self, model: NativeModel, request: Node, pre: NativeModel | None, post: Finish | None) -> None:
        self._model, self._request, self._pre, self._post = model, request, pre, post

    def handed_on(self, request: Arrays, made: Arrays) -> Arrays:
        """What the postprocess function gets."""
        before, sources = {"request": request, "pre": made}, self._post.sources if self._post else {}
        return self._model(made) | {own: before[side][name] for own, (side, name) in sources.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layout, arguments = self._model.layout, structure.bind(self._request["parameters"], args, kwargs)
        request = made = structure.flatten(self._request["call"], arguments, "")
        if self._pre:
            made = structure.flatten(self._pre.layout["result"], self._pre.model(*args, **kwargs), "result")
        answer = self.handed_on(request, made)
        if self._post:
            return self._post.native.call(answer)

        def leaf(node: Node) -> Any:
            return structure.from_array(node, answer[node["name"]], as_torch=node["form"] == "torch")

        return structure.rebuild(layout["result"], leaf, self._model.classes)


def inspect_all(loaded: Loaded, options: BuildOptions, folder: Path) -> Inspected:
    """The cases from end to end go in `folder`/cases, and all else of a chain in `folder`/chain."""
    loaded_model, raw, hooks = loaded.loaded_model, loaded.raw, loaded.loaded_model.code.hooks
    store, inner_store = CaseStore.of(folder), CaseStore.of(folder, inner=True)
    if isinstance(loaded_model.model, TextGenerator):
        network, reference = generation.inspect(loaded_model, raw, options, store)
        return Inspected(network, network, reference)
    if "get_preprocess" not in hooks and "get_postprocess" not in hooks:
        raw = sequences.batch_first(loaded_model, raw, options)
        network, reference = inspect(loaded_model, raw, options, store, untouched=loaded.untouched)
        forgetting.forget(loaded.untouched, map(store.inputs, reference.samples))
        return Inspected(network, network, reference)
    if options.state:
        raise UsageError("--state does not go with pre- or post-processing stages. Do that work inside the model.")
    optional = structure.optional_names(raw.layout["call"]) - {
        item.name for item in loaded_model.io.inputs if item.choices
    }
    if optional or structure.has_lists(raw.layout["call"]) or structure.is_flexible(loaded.samples.layout["call"]):
        raise UsageError(
            "an ensemble cannot carry optional inputs, or lists of varying length. Make all samples alike, or do the "
            "pre- and post-processing inside the model."
        )
    pre = _preprocessor(loaded) if "get_preprocess" in hooks else None
    keeps_rows = all(shared_rows(a.inputs, b.inputs) for a, b in zip(raw.items, loaded.samples.items, strict=True))
    own_probes = text_probes.from_the_model(loaded_model, raw.items)
    others = list(_other_shapes(pre, raw.items, own_probes)) if pre else ()
    alone = replace(loaded_model, io=replace(loaded_model.io, as_json=False))  # that is said of the whole
    if note := context.note_on(loaded_model):
        alone = replace(alone, notes=(*alone.notes, note))
    try:
        network, inner = inspect(alone, loaded.samples, options, inner_store, others, untouched=loaded.untouched)
    except UsageError as error:
        if note:  # it may be why the model rejects the samples
            raise UsageError(f"{error} {note}") from error
        raise
    if not pre:
        items = [Sample(c.title, inner_store.inputs(c), network.labels.get(c.id)) for c in inner.samples]
        raw = replace(raw, items=items, layout=_without_result(network.native.layout), notes=())
    finish = None
    if "get_postprocess" in hooks:
        finish = bind_postprocess(network.native, hooks["get_postprocess"], raw.layout["call"], pre)
    names = {} if finish else {"outputs": [spec.name for spec in inner.signature.outputs]}
    source = replace(function.SOURCE, weights=lambda _: replace(loaded_model.weights, size=None))  # for rounding noise
    source, own = replace(source, forks=network.forkable), _Whole(network.native, raw.layout, pre, finish)
    joined = replace(
        loaded_model,
        model=loaded_model.judging.judge or own,
        source=source,
        notes=(),
        io=replace(loaded_model.io, names=names),
    )
    if finish and (loaded_model.io.as_json or not _gives_tensors(joined, raw)):
        finish.native.model.as_json, joined = True, replace(joined, io=replace(joined.io, as_json=True))
    outer_options = replace(options, shape=()) if pre else options
    whole, outer = inspect(joined, raw, outer_options, store, own_probes, is_chain=True)
    result = {"result": whole.native.layout["result"]}
    post = replace(finish.native, layout=finish.native.layout | result) if finish else None
    marks = {
        name: True
        for name, is_set in (("by_row", loaded_model.io.by_row), ("ranks", loaded_model.judging.ranks))
        if is_set
    }
    outer = replace(outer, signature=replace(outer.signature, layout=outer.signature.layout | marks))
    requests = [store.inputs(case) for case in outer.samples]
    made = [pre(request) if pre else request for request in requests]
    forget = partial(forgetting.forget, loaded.untouched, [*requests, *made])
    keeps_rows &= all(map(shared_rows, requests, made))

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
        return native and stage_files.write(folder / "chain" / role, native, signature, sample, forget, **settings)

    pads_to = {
        spec.name: [2 * max(sizes) for sizes in zip(*(case.shapes[n][1:] for case in inner.samples), strict=True)]
        for n, spec in enumerate(inner.signature.inputs)
        if -1 in spec.shape[1:]
    }
    specs = {"request": {spec.name: spec for spec in outer.signature.inputs}}
    specs["pre"] = {name: TensorSpec(name, array.dtype.name, (-1,) * array.ndim) for name, array in made[0].items()}
    specs["pre"] |= {spec.name: spec for spec in inner.signature.inputs}
    sources, answer = finish.sources if finish else {}, own.handed_on(requests[0], made[0])
    asked = tuple(replace(specs[side][name], name=own_name) for own_name, (side, name) in sources.items())
    extra = tuple(spec for name, spec in specs["pre"].items() if name.startswith(_CONTEXT))
    before = stage("pre", pre, outer.signature.inputs, inner.signature.inputs + extra, requests[0], pads_to=pads_to)
    after = stage("post", post, inner.signature.outputs + asked, outer.signature.outputs, answer)
    if sources:
        after = replace(after, context=sources)
        write_arrays(folder / Chain.POST_SAMPLE, answer)
    forget()
    return Inspected(network, whole, outer, Chain(inner, before, after, can_merge), post)


def _gives_tensors(joined: LoadedModel, raw: Samples) -> bool:
    """A fault of the postprocess function itself shows again, where its result is taken as it is."""
    with contextlib.suppress(UsageError):
        return first_run.has_one_form(NativeModel(joined.model, raw.layout, dict(raw.classes)), joined, raw.items)
    return False


def _without_result(layout: Node) -> Node:
    return copy.deepcopy({key: layout[key] for key in ("version", "parameters", "call")})


class _Slot:
    """Stands in for a tensor, to see which of the model's inputs it becomes."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _preprocessor(loaded: Loaded) -> NativeModel:
    """The preprocess function, from the ensemble's inputs to the model's."""
    loaded_model, raw, layout = loaded.loaded_model, loaded.raw, loaded.samples.layout
    before = stages.Before(loaded_model.code.hooks["get_preprocess"], loaded_model.io.context)
    pre = NativeModel(before, copy.deepcopy(raw.layout), dict(raw.classes))
    result = preprocessed(pre, raw.items[0])
    others = (preprocessed(pre, item) for item in raw.items)
    texts = strings.data_paths(result, others, "", lists=loaded_model.source.text_lists)
    # A list for the postprocess function travels as JSON, unless it has one string a row.
    lists = [key for key in loaded_model.io.context if isinstance(result[key], list)]
    nested = {key: [[0]] for key in lists if not all(isinstance(item, (str, bytes)) for item in result[key])}
    try:
        tree = structure.outline(result | nested if nested else result, "", {}, texts | loaded_model.io.context)
    except structure.StructureError as error:
        raise UsageError(f"the preprocess function's {error}.") from error
    for keys, node in structure.tensors(tree):  # those that the model takes get its names below
        node["name"] = _CONTEXT + ".".join(map(str, keys))
    parameters = loaded_model.source.parameters(loaded_model.model)
    sample = as_sample(context.for_the_model(structure.rebuild(tree, _Slot, {}), loaded_model.io.context), parameters)
    arguments = structure.bind(
        layout["parameters"], *calls.as_call(sample, parameters, loaded_model.io.names.get("inputs", ()))
    )
    for node, slot, path in structure.leaves(layout["call"], arguments, ""):
        if not isinstance(slot, _Slot):
            raise UsageError(f"the preprocess function's {path} cannot be served. Return it as an array.")
        slot.node["name"] = node["name"]
    return replace(pre, layout={**pre.layout, "result": tree})


def _other_shapes(pre: NativeModel, samples: Sequence[Sample], given: Sequence[Probe]) -> Iterator[Probe]:
    """What the model will get from other requests than the samples: odd strings, single rows, and padded batches."""
    raw = [*text_probes.probes(samples), *given]
    if shared_rows(samples[0].inputs):
        rows = (take_rows(s.inputs, row, row + 1) for s in samples for row in range(shared_rows(s.inputs) or 0))
        alike = (row for row in rows if row.keys() == samples[0].inputs.keys())
        singles = list(itertools.islice(alike, 4))
        raw += [Probe("length", f"row {number} of the samples", row) for number, row in enumerate(singles)]
        with contextlib.suppress(ValueError):
            raw.append(Probe("length", "the first two rows of the samples", join(singles[:2])))
    for probe in raw:
        with contextlib.suppress(Exception):  # what the function rejects never reaches the model
            yield replace(probe, title=f"{probe.title}, preprocessed", inputs=_of_the_model(pre(probe.inputs)))


def _of_the_model(made: Arrays) -> Arrays:
    return {name: array for name, array in made.items() if not name.startswith(_CONTEXT)}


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
