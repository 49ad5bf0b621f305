"""Capture the model and its samples. Nothing later calls the user's `get_model` or dataloader again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.inspection.loading import choices, context, first_run, limits, sample_files, strings
from repo_builder.inspection.loading.model_file import NO_DATALOADER, Given, InMemory, load_model
from repo_builder.inspection.loading.samples import Sample, Samples, draw, label_rows
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.interfaces import AdoptedFolder, LoadedModel
from repo_builder.options import BuildOptions
from repo_builder.runtime import stages, structure
from repo_builder.runtime.loading import lasting_objects
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import shared_rows, take_rows
from repo_builder.sources import SOURCES, function, made_up
from repo_builder.worker.user_code import running


@dataclass(frozen=True)
class Loaded:
    loaded_model: LoadedModel
    samples: Samples  # as the model takes them
    raw: Samples  # as the service takes them: the same, unless there is a preprocess function
    untouched: Snapshot  # of the model, before its first call


def load(source: Given, options: BuildOptions) -> Loaded:
    with lasting_objects():
        loaded_model = load_model(source, options)
    if not loaded_model.samples.has_loader:
        loaded_model = _with_samples(loaded_model, source, options)
    if loaded_model.samples.complete:
        loaded_model = loaded_model.samples.complete(loaded_model)
    loaded_model, options = choices.offered(loaded_model, options)
    untouched = Snapshot(loaded_model.model, *loaded_model.code.hooks.values())
    if "get_preprocess" in loaded_model.code.hooks:
        loaded_model, samples, raw = _draw_both(loaded_model, options)
        _put_fullest_first(samples, raw)
    else:
        samples = raw = draw(loaded_model, options, partial(first_run.accepts, loaded_model))
        if not isinstance(source, AdoptedFolder):  # its code is the user's, so nothing checks its requests
            loaded_model = limits.with_request_check(loaded_model, raw, options)
        _put_fullest_first(samples)
    loaded = Loaded(_claimed(loaded_model, samples), samples, raw, untouched)
    if options.max_metric_drop is not None:
        _check_metric(loaded)
    return loaded


def _put_fullest_first(samples: Samples, *in_step: Samples) -> None:
    """The first sample shows how to call the model, and warms it up. So it is one with the most inputs filled."""
    filled = [sum(array.size > 0 for array in sample.inputs.values()) for sample in samples.items]
    fullest = filled.index(max(filled))
    for drawn in (samples, *in_step):
        drawn.items.insert(0, drawn.items.pop(fullest))


def _check_metric(loaded: Loaded) -> None:
    if "get_metric" not in loaded.loaded_model.code.hooks:
        raise UsageError("--max-metric-drop needs get_metric() in the model file. Add it, or state another gate.")
    if any(sample.label is None for sample in loaded.samples.items):
        raise UsageError("--max-metric-drop needs a label in every sample. Add them, or name them with --label.")


def _front(loaded_model: LoadedModel) -> LoadedModel:
    """What a request meets first."""
    preprocess = loaded_model.code.hooks.get("get_preprocess")
    if not preprocess:
        return loaded_model
    return replace(loaded_model, model=preprocess, source=function.SOURCE, io=replace(loaded_model.io, names={}))


def _with_samples(loaded_model: LoadedModel, source: Given, options: BuildOptions) -> LoadedModel:
    if options.dataloader:
        return _with_samples_from(options.dataloader, loaded_model, options)
    if with_made_up := made_up.with_samples(loaded_model):
        return with_made_up
    if loaded_model.code.module:
        raise UsageError(f"{source} {NO_DATALOADER}")
    how = "Call build(model, samples)" if isinstance(source, InMemory) else "Name a file of them with --dataloader"
    raise UsageError(f"the model needs samples, since it does not say enough of its inputs to make any up. {how}.")


def _with_samples_from(file: Path, loaded_model: LoadedModel, options: BuildOptions) -> LoadedModel:
    """A file may be read in several ways. The first that the model accepts is taken, or else the last."""
    if with_table := sample_files.as_table(file, loaded_model, options):
        return with_table
    readings = sample_files.readings(file, _front(loaded_model), options)
    chosen = readings[-1]
    if len(readings) > 1:
        one_sample = replace(options, max_samples=1)
        accepted = (reading for reading in readings if first_run.accepts(reading, draw(reading, one_sample)))
        chosen = next(accepted, chosen)
    io = replace(chosen.io, names=loaded_model.io.names)
    return replace(chosen, model=loaded_model.model, source=loaded_model.source, io=io)


def _claimed(loaded_model: LoadedModel, samples: Samples) -> LoadedModel:
    """A plain function shows its framework only when it runs, and then goes to that framework's source."""
    if loaded_model.source is not function.SOURCE:
        return loaded_model

    def call(model: object) -> object:
        with contextlib.suppress(Exception):  # inspection will say what is wrong
            return NativeModel(model, samples.layout, samples.classes).call(samples.items[0].inputs)
        return None

    for source in SOURCES.values():
        model = source.claim(loaded_model.model, call)
        if model is not None:
            return replace(loaded_model, model=model, source=source)
    return loaded_model


def _draw_both(loaded_model: LoadedModel, options: BuildOptions) -> tuple[LoadedModel, Samples, Samples]:
    """For a model with a preprocess function: its own samples, and the raw ones that they were made of."""
    stage = _front(loaded_model)
    raw = draw(stage, options, partial(first_run.accepts, stage))
    structure.without_torch(raw.layout["call"])
    loaded_model = limits.with_request_check(loaded_model, raw, options)
    first_result = preprocessed(NativeModel(stage.model, raw.layout, raw.classes), raw.items[0])
    kept_back = context.kept_from_the_model(loaded_model, first_result)
    loaded_model = replace(loaded_model, io=replace(loaded_model.io, context=kept_back))

    pre = NativeModel(stages.Before(stage.model, kept_back), raw.layout, raw.classes)
    pieces = [piece for sample in raw.items for piece in _pieces(pre, sample, options.max_batch)]
    triples = ((0, context.for_the_model(preprocessed(pre, piece), kept_back), piece.label) for piece in pieces)
    drawn = draw(loaded_model.with_loader(triples), replace(options, max_samples=len(pieces)))
    titled = [replace(sample, title=piece.title) for sample, piece in zip(drawn.items, pieces, strict=False)]
    return loaded_model, replace(drawn, items=titled), replace(raw, items=pieces[: len(titled)])


def preprocessed(pre: NativeModel, sample: Sample) -> Any:
    with running(f"the preprocess function rejects {sample.title}", "Make the samples match what it takes."):
        return pre.call(sample.inputs)


def _pieces(pre: NativeModel, sample: Sample, size: int) -> Iterator[Sample]:
    """A sample with more rows than one request may have becomes several, if preprocessing keeps its rows apart."""
    rows = shared_rows(sample.inputs)
    if not rows or rows <= size or not _has_rows(preprocessed(pre, sample), rows):
        yield sample
        return
    for start in range(0, rows, size):
        stop = min(rows, start + size)
        title = f"rows {start} to {stop - 1} of {sample.title}"
        yield Sample(title, take_rows(sample.inputs, start, stop), label_rows(sample.label, rows, start, stop))


def _has_rows(result: object, rows: int) -> bool:
    """Whether each tensor in it has this many."""
    try:
        tree = structure.outline(result, "", {}, strings.data_paths(result, (), "", lists=True))
        return all(node["rank"] and len(value) == rows for node, value, _ in structure.leaves(tree, result, ""))
    except structure.StructureError:
        return False
