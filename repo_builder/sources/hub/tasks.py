"""Serve a Hugging Face model under its task's tensors, with the library's own call as the judge.

Where all its settings are known, it is split into a network between two stages, and the network is converted.
Any other is served as it is, through that same call.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from repo_builder.errors import UsageError
from repo_builder.interfaces import LoadedModel, Source, TitledInput
from repo_builder.options import ModelOptions
from repo_builder.runtime.native import NativeModel, prepared
from repo_builder.runtime.rows import rows_of, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.sources import function
from repo_builder.sources.hub import generation, pipelines
from repo_builder.sources.hub.fetching import ENCODERS
from repo_builder.sources.hub.samples import as_tensors
from repo_builder.sources.hub.service import Service, Split, Unconvertible, replaced_methods
from repo_builder.sources.torch import module
from repo_builder.tables import later

if TYPE_CHECKING:
    from transformers import Pipeline

_STAGE_HOOKS = {"get_preprocess", "get_postprocess"}
_Sample = tuple[object, Arrays, object]  # its title, its tensors and its label


def adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    if isinstance(loaded_model.model, torch.nn.Module):
        return _adapt_encoder(loaded_model, options)
    return _adapt_pipeline(loaded_model, options)


def _adapt_pipeline(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    """One of a known task is served under that task. Any other, and one with the user's stages, is a function."""
    pipeline = loaded_model.model
    task = _task_of_pipeline(pipeline)
    has_stages = bool(_users_stages(loaded_model))
    if not task and not has_stages and (generator := generation.of_pipeline(pipeline)):
        return generation.adapt(replace(loaded_model, model=generator), options)
    _check_request(loaded_model, task, options.task)
    if not task or has_stages:
        return _under_source(loaded_model, function.SOURCE)
    prepared(pipeline.model)
    pipeline.device = torch.device("cpu")
    return _under_its_task(loaded_model, task, pipelines.SERVICES[task](pipeline), options)


def _adapt_encoder(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    """A sentence-transformers model is a torch module too, and is served as one if the user tokenises for it."""
    encoder = loaded_model.model
    task = _task_of_encoder(encoder)
    first_samples, loaded_model = loaded_model.peek(1)
    _check_request(loaded_model, task, options.task)
    is_tokenised = bool(first_samples) and _is_tokenised(first_samples[0])
    if _users_stages(loaded_model) or (is_tokenised and not _asks_for_a_task(encoder, options.task)):
        return _under_source(loaded_model, module.SOURCE)
    if not task:
        kind = type(encoder).__name__
        raise UsageError(f"a {kind} is not served. Return a function that calls it, from get_model().")
    service = later(f"{__package__}.encoders:service_of")(prepared(encoder))
    return _under_its_task(loaded_model, task, service, options)


def _task_of_pipeline(pipeline: Pipeline) -> str | None:
    """None for a pipeline with code of its own, whose answers may have any form."""
    for task, name in pipelines.CLASSES.items():
        if type(pipeline).__name__ != name:
            continue
        # The user's subclass may have the same name as the library's class.
        stock = next(base for base in reversed(type(pipeline).__mro__) if base.__name__ == name)
        if any(replaced_methods(pipeline, stock)):
            return None
        if task == "speech" and not pipeline.type.startswith("ctc"):
            return None
        return task
    return None


def _task_of_encoder(encoder: torch.nn.Module) -> str | None:
    library = sys.modules["sentence_transformers"]
    for task, name in ENCODERS.items():
        if isinstance(encoder, getattr(library, name)):
            return task
    return None


def _users_stages(loaded_model: LoadedModel) -> set[str]:
    return loaded_model.code.hooks.keys() & _STAGE_HOOKS


def _asks_for_a_task(model: object, stated_task: str | None) -> bool:
    """Whether the user gave --task, or gave the model by its name or folder."""
    return bool(stated_task) or hasattr(model, "fetched_from")


def _check_request(loaded_model: LoadedModel, task: str | None, stated_task: str | None) -> None:
    """Refuse a --task that is not the model's, and stages of the user's beside those of a task."""
    model = loaded_model.model
    agrees = stated_task in (None, task) or (stated_task, task) == ("embeddings", "sparse-embeddings")
    if not agrees and task:
        raise UsageError(f"--task is {stated_task}, and this model is set up for {task}. Leave it out.")
    if not agrees:
        raise UsageError(
            f"--task is {stated_task}, and this {type(model).__name__} is of another task or has code of its own. "
            "Leave it out, and it is served as it is."
        )
    stages = _users_stages(loaded_model)
    if stages and _asks_for_a_task(model, stated_task):
        raise UsageError(f"a Hugging Face task brings its own stages. Remove {min(stages)}(), or return the network.")


def _is_tokenised(sample: object) -> bool:
    """Whether a sample is the features that the module's `forward` takes, alone or first in a tuple or list."""
    if isinstance(sample, (tuple, list)) and sample:
        sample = sample[0]
    if not isinstance(sample, Mapping):
        return False
    return any(isinstance(value, Mapping) or torch.is_tensor(value) for value in sample.values())


def _under_source(loaded_model: LoadedModel, source: Source) -> LoadedModel:
    """As the function or module that it also is, under the tensor names of one."""
    return replace(loaded_model, model=source.open(loaded_model.model), source=source)


def _under_its_task(loaded_model: LoadedModel, task: str, service: Service, options: ModelOptions) -> LoadedModel:
    model = loaded_model.model
    origin = getattr(model, "fetched_from", None) or _origin(service.weights)
    task_note = f"The task is {task}."
    if origin:
        task_note = f"The task is {task}, and the model {origin}."
    contents = {spec.name: service.content for spec in service.inputs}
    loaded_model = replace(
        loaded_model,
        notes=(*loaded_model.notes, task_note, *service.notes),
        origin=origin,
        # With no module, the Python backend does not try get_model() again, which gives another object than is served.
        code=replace(loaded_model.code, module=None),
        io=replace(loaded_model.io, inputs=service.inputs, as_json=service.as_json, contents=contents),
        samples=replace(loaded_model.samples, rows=2),
        judging=replace(loaded_model.judging, judge=service.call, request_probes=service.probes, ranks=service.ranks),
    )
    audio_rate = getattr(getattr(model, "feature_extractor", None), "sampling_rate", 0)
    loaded_model = loaded_model.with_samples(functools.partial(as_tensors, service.inputs, audio_rate, options.label))
    try:
        return _in_stages(loaded_model, service, service.split())
    except Unconvertible as reason:
        return _unconverted(loaded_model, service, str(reason))


def _origin(weights: torch.nn.Module) -> str | None:
    """The Hub name and commit that some part of the model was loaded from."""
    for part in weights.modules():
        config = getattr(part, "config", None)
        if config is not None and (commit := getattr(config, "_commit_hash", None)):
            return f"hf:{config.name_or_path}@{commit}"
    return None


def _in_stages(loaded_model: LoadedModel, service: Service, split: Split) -> LoadedModel:
    """As a torch module whose model file had these pre- and postprocess functions."""
    hooks = {**loaded_model.code.hooks, "get_preprocess": split.before}
    if split.after:
        hooks["get_postprocess"] = split.after
    judge = service.call
    if split.admit:
        judge = _on_admitted(service.call, split.admit)
    loaded_model = replace(
        loaded_model,
        model=prepared(split.network),
        source=module.SOURCE,
        code=replace(loaded_model.code, hooks=hooks),
        io=replace(loaded_model.io, long_texts=split.long_texts),
        judging=replace(loaded_model.judging, judge=judge),
    )
    if split.by_row:
        return _with_single_rows(loaded_model)
    return loaded_model


def _on_admitted(call: Callable[..., object], admit: Callable[..., object]) -> Callable[..., object]:
    """The library's call, which now refuses the requests that `admit` refuses."""

    @functools.wraps(call, updated=())
    def judge(*args: object, **kwargs: object) -> object:
        admit(*args, **kwargs)
        return call(*args, **kwargs)

    return judge


def _with_single_rows(loaded_model: LoadedModel) -> LoadedModel:
    samples = replace(loaded_model.samples, rows=1)
    if samples.has_loader:
        samples = replace(samples, loader=_row_by_row(samples.loader))
    return replace(loaded_model, samples=samples, io=replace(loaded_model.io, by_row=True))


def _row_by_row(samples: Iterable[_Sample]) -> Iterator[_Sample]:
    for title, tensors, label in samples:
        rows = rows_of(tensors)
        for row in range(rows):
            yield title, take_rows(tensors, row, row + 1), _label_of_row(label, row, rows)


def _label_of_row(label: object, row: int, rows: int) -> object:
    """None unless the sample's label has one entry for each row."""
    if isinstance(label, (list, np.ndarray)) and np.asarray(label, object).shape[:1] == (rows,):
        return label[row : row + 1]
    return None


def _unconverted(loaded_model: LoadedModel, service: Service, reason: str) -> LoadedModel:
    """As a function that makes the library's own call, still under the task's tensors and with its probes."""
    weights = module.SOURCE.weights(service.weights)

    def probes(_model: LoadedModel, _native: NativeModel, samples: Sequence[Arrays], _most: int) -> list[TitledInput]:
        return [("text", title, request) for title, request in service.probes(take_rows(samples[0], 0, 1))]

    source = replace(function.SOURCE, weights=lambda _: weights, probes=probes)
    note = f"It is not converted, because {reason}. The Python backend serves it through its library's own call."
    call = service.unconverted() if service.unconverted else service.call
    return replace(loaded_model, model=call, source=source, notes=(*loaded_model.notes, note))
