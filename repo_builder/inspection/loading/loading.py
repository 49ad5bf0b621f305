"""Capture the model and its samples. Nothing later calls the user's `get_model` or dataloader again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.inspection.loading import choices, context, first_run, sample_files, strings
from repo_builder.inspection.loading.model_file import NO_DATALOADER, Given, InMemory, load_model
from repo_builder.inspection.loading.samples import Sample, Samples, draw, label_rows
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.interfaces import LoadedModel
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
    loaded_model, options = choices.offered(loaded_model, options)
    untouched = Snapshot(loaded_model.model, *loaded_model.code.hooks.values())
    if "get_preprocess" in loaded_model.code.hooks:
        loaded_model, samples, raw = _draw_both(loaded_model, options)
    else:
        samples = raw = draw(loaded_model, options, partial(first_run.accepts, loaded_model))
    # The first sample shows how to call the model, and warms it up. So it is one with the most inputs that are filled.
    first = max(range(len(raw.items)), key=lambda n: sum(array.size > 0 for array in samples.items[n].inputs.values()))
    for items in {id(drawn): drawn.items for drawn in (samples, raw)}.values():
        items.insert(0, items.pop(first))
    loaded = Loaded(_claimed(loaded_model, samples), samples, raw, untouched)
    if options.max_metric_drop is not None:
        if "get_metric" not in loaded_model.code.hooks:
            raise UsageError("--max-metric-drop needs get_metric() in the model file. Add it, or state another gate.")
        if any(sample.label is None for sample in loaded.samples.items):
            raise UsageError("--max-metric-drop needs a label in every sample. Add them, or name them with --label.")
    return loaded


def _front(loaded_model: LoadedModel) -> LoadedModel:
    """What a request meets first."""
    preprocess = loaded_model.code.hooks.get("get_preprocess")
    return (
        replace(loaded_model, model=preprocess, source=function.SOURCE, io=replace(loaded_model.io, names={}))
        if preprocess
        else loaded_model
    )


def _with_samples(loaded_model: LoadedModel, source: Given, options: BuildOptions) -> LoadedModel:
    if options.dataloader:
        if tabular := sample_files.as_table(options.dataloader, loaded_model, options):
            return tabular
        readings = sample_files.readings(options.dataloader, _front(loaded_model), options)
        takers = (one for one in readings if first_run.accepts(one, draw(one, replace(options, max_samples=1))))
        read = next(takers, readings[-1]) if len(readings) > 1 else readings[0]
        return replace(
            read, model=loaded_model.model, source=loaded_model.source, io=replace(read.io, names=loaded_model.io.names)
        )
    if made := made_up.with_samples(loaded_model):
        return made
    if loaded_model.code.module:
        raise UsageError(f"{source} {NO_DATALOADER}")
    how = "Call build(model, samples)" if isinstance(source, InMemory) else "Name a file of them with --dataloader"
    raise UsageError(f"the model needs samples, since it does not say enough of its inputs to make any up. {how}.")


def _claimed(loaded_model: LoadedModel, samples: Samples) -> LoadedModel:
    def call(model: Any) -> Any:
        with contextlib.suppress(Exception):  # inspection will say what is wrong
            return NativeModel(model, samples.layout, samples.classes).call(samples.items[0].inputs)
        return None

    for source in SOURCES.values() if loaded_model.source is function.SOURCE else ():
        if (model := source.claim(loaded_model.model, call)) is not None:
            return replace(loaded_model, model=model, source=source)
    return loaded_model


def _draw_both(loaded_model: LoadedModel, options: BuildOptions) -> tuple[LoadedModel, Samples, Samples]:
    preprocess, stage = loaded_model.code.hooks["get_preprocess"], _front(loaded_model)
    raw = draw(stage, options, partial(first_run.accepts, stage))
    structure.without_torch(raw.layout["call"])
    with running(f"the preprocess function rejects {raw.items[0].title}", "Make the samples match what it takes."):
        made = NativeModel(preprocess, raw.layout, raw.classes).call(raw.items[0].inputs)
    loaded_model = replace(
        loaded_model, io=replace(loaded_model.io, context=context.kept_from_the_model(loaded_model, made))
    )
    pre = NativeModel(stages.Before(preprocess, loaded_model.io.context), raw.layout, raw.classes)
    items = [piece for item in raw.items for piece in _pieces(pre, item, options.max_batch)]

    loader = (
        (0, context.for_the_model(preprocessed(pre, item), loaded_model.io.context), item.label) for item in items
    )
    drawn = draw(
        replace(loaded_model, samples=replace(loaded_model.samples, loader=loader, yields_triples=True)),
        replace(options, max_samples=len(items)),
    )
    titled = [replace(own, title=item.title) for own, item in zip(drawn.items, items, strict=False)]
    return loaded_model, replace(drawn, items=titled), replace(raw, items=items[: len(titled)])


def preprocessed(pre: NativeModel, sample: Sample) -> Any:
    with running(f"the preprocess function rejects {sample.title}", "Make the samples match what it takes."):
        return pre.call(sample.inputs)


def _pieces(pre: NativeModel, sample: Sample, size: int) -> Iterator[Sample]:
    """A sample with more rows than one request may have becomes several, if preprocessing keeps its rows apart."""
    rows = shared_rows(sample.inputs)
    if rows and rows > size:
        result = preprocessed(pre, sample)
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
