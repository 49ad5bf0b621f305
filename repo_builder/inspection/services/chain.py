"""Inspect a model with pre- or post-processing: first the model on preprocessed samples, then the whole chain."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from repo_builder.accuracy.cases import CaseStore, write_arrays
from repo_builder.domain import Chain, Reference, Stage, TensorSpec
from repo_builder.errors import UsageError
from repo_builder.inspection.loading import context, first_run, forgetting
from repo_builder.inspection.loading.loading import Loaded
from repo_builder.inspection.loading.samples import Sample, Samples
from repo_builder.inspection.network import inspect
from repo_builder.inspection.probing import text_probes
from repo_builder.inspection.probing.probes import Probe
from repo_builder.inspection.proofs import sequences
from repo_builder.inspection.services import generation, stage_files
from repo_builder.inspection.services.finish import Finish, bind_postprocess
from repo_builder.inspection.services.whole import Whole, is_context, preprocessor
from repo_builder.interfaces import LoadedModel, Network, TextGenerator
from repo_builder.options import BuildOptions, ModelOptions
from repo_builder.runtime import structure
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.request_limits import RequestCheck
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


def inspect_all(loaded: Loaded, options: BuildOptions, folder: Path) -> Inspected:
    """The cases from end to end go in `folder`/cases, and all else of a chain in `folder`/chain."""
    loaded_model = loaded.loaded_model
    store = CaseStore.of(folder)
    if isinstance(loaded_model.model, TextGenerator):
        network, reference = generation.inspect(loaded_model, loaded.raw, options, store)
        return Inspected(network, network, reference)
    if "get_preprocess" in loaded_model.code.hooks or "get_postprocess" in loaded_model.code.hooks:
        return _inspect_chain(loaded, options, folder)
    samples = sequences.batch_first(loaded_model, loaded.raw, options, gate=options)
    network, reference = inspect(loaded_model, samples, options, store, untouched=loaded.untouched)
    forgetting.forget(loaded.untouched, map(store.inputs, reference.samples))
    return Inspected(network, network, reference)


def _inspect_chain(loaded: Loaded, options: BuildOptions, folder: Path) -> Inspected:
    """Throughout, `inner` is the reference of the model alone, and `outer` that of the whole chain."""
    _check_fits_an_ensemble(loaded, options)
    loaded_model = loaded.loaded_model
    hooks = loaded_model.code.hooks
    store = CaseStore.of(folder)
    inner_store = CaseStore.of(folder, inner=True)
    pre = preprocessor(loaded) if "get_preprocess" in hooks else None
    raw = loaded.raw
    pre_keeps_rows = all(
        shared_rows(request.inputs, sample.inputs)
        for request, sample in zip(raw.items, loaded.samples.items, strict=True)
    )
    request_probes = text_probes.from_the_model(loaded_model, raw.items)

    # The model alone.
    network, inner = _inspect_model(loaded, pre, request_probes, options, inner_store)
    if not pre:  # the requests are then the model's own samples, as its inspection has cut them
        items = [Sample(case.title, inner_store.inputs(case), network.labels.get(case.id)) for case in inner.samples]
        raw = replace(raw, items=items, layout=_without_result(network.native.layout), notes=())

    # The whole chain.
    finish = None
    if "get_postprocess" in hooks:
        finish = bind_postprocess(network.native, hooks["get_postprocess"], raw.layout["call"], pre)
    function_chain = Whole(network.native, raw.layout, pre, finish)
    as_one = _as_one_model(loaded_model, function_chain, network, inner, finish, raw)
    outer_options = replace(options, shape=()) if pre else options  # --shape is of the model's inputs
    whole, outer = inspect(as_one, raw, outer_options, store, request_probes, is_chain=True)
    outer = _with_client_facts(outer, loaded_model)

    # Which of them may be batched.
    requests = [store.inputs(case) for case in outer.samples]
    prepared = list(map(pre, requests)) if pre else requests
    keeps_rows = pre_keeps_rows and all(map(shared_rows, requests, prepared)) and _answers_each_row(outer, store)
    can_merge = keeps_rows and inner.signature.batched and outer.signature.batched
    inner, outer = _agree_on_batching(inner, outer, keeps_rows, store)
    outer = replace(outer, notes=tuple(dict.fromkeys([*inner.notes, *outer.notes])), weight_bytes=inner.weight_bytes)

    # The stages' files.
    forget = partial(forgetting.forget, loaded.untouched, [*requests, *prepared])
    handed_on = function_chain.handed_on(requests[0], prepared[0])
    writer = _StageWriter(folder, inner, outer, prepared[0], forget)
    before = writer.preprocess(pre, requests[0], loaded_model.io.request_check) if pre else None
    after = post = None
    if finish:
        post = replace(finish.native, layout=finish.native.layout | {"result": whole.native.layout["result"]})
        after = writer.postprocess(post, finish.sources, handed_on)
    forget()
    return Inspected(network, whole, outer, Chain(inner, before, after, can_merge), post)


def _check_fits_an_ensemble(loaded: Loaded, options: ModelOptions) -> None:
    if options.state:
        raise UsageError("--state does not go with pre- or post-processing stages. Do that work inside the model.")
    call = loaded.raw.layout["call"]
    # The stage fills these in.
    settings = {item.name for item in loaded.loaded_model.io.inputs if item.choices or item.is_setting}
    optional = structure.optional_names(call) - settings
    if optional or structure.has_lists(call) or structure.is_flexible(loaded.samples.layout["call"]):
        raise UsageError(
            "an ensemble cannot carry optional inputs, or lists of varying length. Make all samples alike, or do the "
            "pre- and post-processing inside the model."
        )


def _inspect_model(
    loaded: Loaded, pre: NativeModel | None, request_probes: Sequence[Probe], options: BuildOptions, store: CaseStore
) -> tuple[Network, Reference]:
    loaded_model = loaded.loaded_model
    probes = list(_other_shapes(pre, loaded.raw.items, request_probes)) if pre else []
    alone = replace(loaded_model, io=replace(loaded_model.io, as_json=False))  # that is said of the whole
    if pre:  # the requests go to that stage
        alone = replace(alone, io=replace(alone.io, request_check=None))
    note = context.note_on(loaded_model)
    if note:
        alone = replace(alone, notes=(*alone.notes, note))
    try:
        return inspect(alone, loaded.samples, options, store, probes, untouched=loaded.untouched)
    except UsageError as error:
        if note:  # it may be why the model rejects the samples
            raise UsageError(f"{error} {note}") from error
        raise


def _other_shapes(pre: NativeModel, samples: Sequence[Sample], given: Sequence[Probe]) -> Iterator[Probe]:
    """What the model will get from other requests than the samples: odd strings, single rows, and padded batches."""
    requests = [*text_probes.probes(samples), *given]
    if shared_rows(samples[0].inputs):
        singles = list(itertools.islice(_single_rows(samples), 4))
        requests += [Probe("length", f"row {number} of the samples", row) for number, row in enumerate(singles)]
        with contextlib.suppress(ValueError):
            requests.append(Probe("length", "the first two rows of the samples", join(singles[:2])))
    for probe in requests:
        with contextlib.suppress(Exception):  # what the function rejects never reaches the model
            inputs = {name: array for name, array in pre(probe.inputs).items() if not is_context(name)}
            yield replace(probe, title=f"{probe.title}, preprocessed", inputs=inputs)


def _single_rows(samples: Sequence[Sample]) -> Iterator[Arrays]:
    """Of the samples that have the same inputs as the first."""
    for sample in samples:
        if sample.inputs.keys() == samples[0].inputs.keys():
            for row in range(shared_rows(sample.inputs) or 0):
                yield take_rows(sample.inputs, row, row + 1)


def _without_result(layout: Node) -> Node:
    return copy.deepcopy({key: layout[key] for key in ("version", "parameters", "call")})


def _as_one_model(
    loaded_model: LoadedModel, chain: Whole, network: Network, inner: Reference, finish: Finish | None, raw: Samples
) -> LoadedModel:
    """The chain as a plain function to inspect. If its result must travel as JSON, `finish` is set to give that."""
    source = replace(
        function.SOURCE,
        weights=lambda _: replace(loaded_model.weights, size=None),  # for rounding noise
        forks=network.forkable,
    )
    names = {}
    if not finish:  # the chain's outputs are then the model's
        names["outputs"] = [spec.name for spec in inner.signature.outputs]
    model = loaded_model.judging.judge or chain
    as_one = replace(loaded_model, model=model, source=source, notes=(), io=replace(loaded_model.io, names=names))
    if finish and (loaded_model.io.as_json or not _gives_tensors(as_one, raw)):
        finish.native.model.as_json = True
        return replace(as_one, io=replace(as_one.io, as_json=True))
    return as_one


def _gives_tensors(as_one: LoadedModel, raw: Samples) -> bool:
    """A fault of the postprocess function itself shows again, where its result is taken as it is."""
    with contextlib.suppress(UsageError):
        return first_run.has_one_form(NativeModel(as_one.model, raw.layout, dict(raw.classes)), as_one, raw.items)
    return False


def _with_client_facts(outer: Reference, loaded_model: LoadedModel) -> Reference:
    """Put into the layout what `connect` and `check` must know, since they may have nothing else."""
    layout = dict(outer.signature.layout)
    if loaded_model.io.by_row:
        layout["by_row"] = True
    if loaded_model.judging.ranks:
        layout["ranks"] = True
    return replace(outer, signature=replace(outer.signature, layout=layout))


def _answers_each_row(outer: Reference, store: CaseStore) -> bool:
    layout = outer.signature.layout
    if any(node["rank"] == 0 for side in ("call", "result") for _, node in structure.tensors(layout[side])):
        return False
    return all(shared_rows(store.inputs(case), store.answer(case)) for case in outer.samples)


def _agree_on_batching(
    inner: Reference, outer: Reference, keeps_rows: bool, store: CaseStore
) -> tuple[Reference, Reference]:
    """An ensemble and its steps are either all batched, up to one limit, or all not."""
    if not inner.signature.batched:
        return inner, _unbatched(outer, inner.signature.batching)
    if not keeps_rows:
        reason = "the pre- or postprocess function does not keep one row for each row of a request"
        return _unbatched(inner, reason), _unbatched(outer, reason)
    outer = _batched(outer, inner, store)
    return replace(inner, signature=replace(inner.signature, batch_limit=outer.signature.batch_limit)), outer


def _unbatched(reference: Reference, reason: str) -> Reference:
    signature = replace(reference.signature, batch_limit=0, batching=reason)
    return replace(reference, signature=signature, cases=tuple(replace(case, rows=1) for case in reference.cases))


def _batched(outer: Reference, inner: Reference, store: CaseStore) -> Reference:
    """The model batches in any case. Whether the stages may merge requests too is what the chain's own proof says."""
    signature = outer.signature
    if signature.batched:
        limit = min(signature.batch_limit, inner.signature.batch_limit)
        return replace(outer, signature=replace(signature, batch_limit=limit))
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


@dataclass(frozen=True)
class _StageWriter:
    folder: Path  # of the build
    inner: Reference
    outer: Reference
    prepared: Arrays  # what the preprocess function makes of the first request
    forget: Callable[[], None]

    def preprocess(self, pre: NativeModel, request: Arrays, check: RequestCheck | None) -> Stage:
        context_specs = tuple(spec for name, spec in self._prepared_specs().items() if is_context(name))
        signature = replace(self.outer.signature, outputs=self.inner.signature.inputs + context_specs)
        folder = self.folder / "chain/pre"
        return stage_files.write(folder, pre, signature, request, self.forget, self._pads_to(), check)

    def postprocess(self, post: NativeModel, sources: dict[str, tuple[str, str]], handed_on: Arrays) -> Stage:
        specs = {"request": {spec.name: spec for spec in self.outer.signature.inputs}, "pre": self._prepared_specs()}
        asked = tuple(replace(specs[side][name_there], name=name) for name, (side, name_there) in sources.items())
        signature = replace(self.outer.signature, inputs=self.inner.signature.outputs + asked)
        stage = stage_files.write(self.folder / "chain/post", post, signature, handed_on, self.forget)
        if not sources:
            return stage
        write_arrays(self.folder / Chain.POST_SAMPLE, handed_on)  # no case holds all of its inputs
        return replace(stage, context=sources)

    def _prepared_specs(self) -> dict[str, TensorSpec]:
        """The model's inputs as it states them, and the rest with every axis open."""
        specs = {name: TensorSpec(name, array.dtype.name, (-1,) * array.ndim) for name, array in self.prepared.items()}
        return specs | {spec.name: spec for spec in self.inner.signature.inputs}

    def _pads_to(self) -> dict[str, list[int]]:
        """How far merging requests may pad each input that varies: to twice the samples' largest sizes."""
        limits = {}
        for position, spec in enumerate(self.inner.signature.inputs):
            if -1 in spec.shape[1:]:
                shapes = [case.shapes[position][1:] for case in self.inner.samples]
                limits[spec.name] = [2 * max(sizes) for sizes in zip(*shapes, strict=True)]
        return limits
