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
from repo_builder.interfaces import LoadedModel, TitledInput
from repo_builder.options import ModelOptions
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.native import NativeModel, prepared
from repo_builder.runtime.request_limits import Content
from repo_builder.runtime.rows import rows_of, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.sources import function, onnx_file
from repo_builder.sources.hub import adapters, generation, onnx_tasks, pipelines, towers
from repo_builder.sources.hub.objects import OnnxRepository, Towers, is_timm_model
from repo_builder.sources.hub.samples import as_tensors, is_image
from repo_builder.sources.hub.service import Service, Split, Unconvertible, replaced_methods
from repo_builder.sources.hub.task_choice import ENCODERS, TOWER_TASKS
from repo_builder.sources.torch import module
from repo_builder.tables import later

if TYPE_CHECKING:
    from transformers import Pipeline

_STAGE_HOOKS = {"get_preprocess", "get_postprocess"}
#: What --task may say of a model that is set up for the second task.
_ALSO_CALLED = {("embeddings", "sparse-embeddings"), ("image-text-embeddings", "embeddings")}
_Sample = tuple[object, Arrays, object]  # its title, its tensors and its label


def adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    if isinstance(loaded_model.model, Towers):
        return _adapt_towers(loaded_model, options)
    if isinstance(loaded_model.model, OnnxRepository):
        return _adapt_onnx(loaded_model, options)
    if is_timm_model(loaded_model.model):
        return _adapt_timm(loaded_model, options)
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
        return replace(loaded_model, source=function.SOURCE)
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
        return _as_network(loaded_model, encoder)
    if not task:
        kind = type(encoder).__name__
        raise UsageError(f"a {kind} is not served. Return a function that calls it, from get_model().")
    service = later(f"{__package__}.encoders:service_of")(prepared(encoder), options)
    return _under_its_task(loaded_model, task, service, options)


def _adapt_towers(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    task = options.task if options.task in TOWER_TASKS else TOWER_TASKS[0]
    _check_request(loaded_model, task, options.task)
    prepared(loaded_model.model.model)
    return _under_its_task(loaded_model, task, towers.service_of(loaded_model.model, task, options), options)


def _adapt_timm(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    """It is a torch module too, and is served as one if the user prepares its images."""
    model = loaded_model.model
    first_samples, loaded_model = loaded_model.peek(1)
    if loaded_model.samples.has_loader:
        gets_images = any(map(is_image, first_samples))
    else:
        gets_images = options.dataloader is None or options.dataloader.is_dir()
    if not _asks_for_a_task(model, options.task) and (_users_stages(loaded_model) or not gets_images):
        return _as_network(loaded_model, model)
    task = later(f"{__package__}.timm_models:task_of")(model, options.task)
    _check_request(loaded_model, task, options.task)
    service = later(f"{__package__}.timm_models:service_of")(prepared(model), task)
    return _under_its_task(loaded_model, task, service, options)


def _adapt_onnx(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    """Under its task where it has a tokenizer, and otherwise as any ONNX file."""
    repository = loaded_model.model
    first_samples, loaded_model = loaded_model.peek(1)
    notes = (*loaded_model.notes, f"Its graph is {repository.file}.")
    reason = onnx_tasks.why_no_task(repository, options.task)
    if reason and options.task:
        raise UsageError(f"--task is {options.task}, and {reason}. Leave it out, and the graph is served on tensors.")
    has_tensors = options.dataloader is not None and options.dataloader.suffix in (".npz", ".npy")
    if not options.task and (has_tensors or any(map(_is_tokenised, first_samples)) or _users_stages(loaded_model)):
        reason = "you prepare its inputs"
    if reason:
        notes += (f"It is served on the graph's own tensors, because {reason}.",)
        plain = replace(loaded_model, notes=notes, origin=repository.fetched_from)
        return onnx_file.SOURCE.adapt(_as_network(plain, repository.graph), options)
    task = str(onnx_tasks.task_of(repository, options.task))
    _check_request(loaded_model, task, options.task)
    service = onnx_tasks.service_of(repository, task, options)
    return _under_its_task(replace(loaded_model, notes=notes), task, service, options)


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
    agrees = stated_task in (None, task) or (stated_task, task) in _ALSO_CALLED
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
    """Whether a sample is the features that the network takes, alone or first in a tuple or list."""
    if isinstance(sample, (tuple, list)) and sample:
        sample = sample[0]
    if isinstance(sample, Mapping):
        return any(isinstance(value, Mapping) or _holds_numbers(value) for value in sample.values())
    return _holds_numbers(sample)


def _holds_numbers(value: object) -> bool:
    is_a_matrix = isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.ndim > 1
    return is_a_matrix or torch.is_tensor(value)


def _as_network(loaded_model: LoadedModel, network: torch.nn.Module | OnnxFunction) -> LoadedModel:
    """With this as its model, under the source for a module or a graph."""
    if isinstance(network, OnnxFunction):
        return replace(loaded_model, model=network, source=onnx_file.SOURCE)
    return adapters.as_a_module(replace(loaded_model, model=prepared(network)))


def _under_its_task(loaded_model: LoadedModel, task: str, service: Service, options: ModelOptions) -> LoadedModel:
    model = loaded_model.model
    origin = getattr(model, "fetched_from", None) or _origin(service.weights)
    task_note = f"The task is {task}."
    if origin:
        task_note = f"The task is {task}, and the model {origin}."
    contents = {spec.name: service.contents.get(spec.name, Content("text")) for spec in service.inputs}
    loaded_model = replace(
        loaded_model,
        notes=(*loaded_model.notes, task_note, *service.notes),
        origin=origin,
        # With no module, the Python backend does not try get_model() again, which gives another object than is served.
        code=replace(loaded_model.code, module=None),
        io=replace(loaded_model.io, inputs=service.inputs, as_json=service.as_json, contents=contents),
        samples=replace(loaded_model.samples, rows=service.sample_rows, complete=service.complete),
        judging=replace(loaded_model.judging, judge=service.call, request_probes=service.probes, ranks=service.ranks),
    )
    audio_rate = getattr(getattr(model, "feature_extractor", None), "sampling_rate", 0)
    loaded_model = loaded_model.with_samples(functools.partial(as_tensors, service.inputs, audio_rate, options.label))
    try:
        return _in_stages(loaded_model, service, service.split())
    except Unconvertible as reason:
        return _unconverted(loaded_model, service, str(reason))


def _origin(weights: torch.nn.Module | OnnxFunction) -> str | None:
    """The Hub name and commit that some part of the model was loaded from."""
    if isinstance(weights, OnnxFunction):
        return None
    for part in weights.modules():
        config = getattr(part, "config", None)
        if config is not None and (commit := getattr(config, "_commit_hash", None)):
            return f"hf:{config.name_or_path}@{commit}"
    return None


def _in_stages(loaded_model: LoadedModel, service: Service, split: Split) -> LoadedModel:
    """As a network whose model file had these pre- and postprocess functions."""
    hooks = {**loaded_model.code.hooks, "get_preprocess": split.before}
    if split.after:
        hooks["get_postprocess"] = split.after
    judge = service.call
    if split.admit:
        judge = _on_admitted(service.call, split.admit)
    loaded_model = replace(
        _as_network(loaded_model, split.network),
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
    holder = onnx_file.SOURCE if isinstance(service.weights, OnnxFunction) else module.SOURCE
    weights = holder.weights(service.weights)

    def probes(_model: LoadedModel, _native: NativeModel, samples: Sequence[Arrays], _most: int) -> list[TitledInput]:
        return [("text", title, request) for title, request in service.probes(take_rows(samples[0], 0, 1))]

    source = replace(function.SOURCE, weights=lambda _: weights, probes=probes)
    note = f"It is not converted, because {reason}. The Python backend serves it through its library's own call."
    call = service.unconverted() if service.unconverted else service.call
    return replace(loaded_model, model=call, source=source, notes=(*loaded_model.notes, note))
