"""Serve a Hugging Face model under its task's tensors, with the library's own call as the judge.

Where all its settings are known, it is split into a network between two stages, and the network is converted.
Any other is served as it is, through that same call.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from repo_builder.errors import UsageError
from repo_builder.interfaces import LoadedModel
from repo_builder.options import ModelOptions
from repo_builder.runtime.native import prepared
from repo_builder.runtime.rows import rows_of, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.sources import function
from repo_builder.sources.hub import generation, pipelines
from repo_builder.sources.hub.fetching import ENCODERS
from repo_builder.sources.hub.samples import as_tensors
from repo_builder.sources.hub.service import Service, Split, Unconvertible, own_methods
from repo_builder.sources.torch import module
from repo_builder.tables import later

_STAGES = {"get_preprocess", "get_postprocess"}


def adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    model, own_stages = loaded_model.model, loaded_model.code.hooks.keys() & _STAGES
    task = _task_of(model)
    head, loaded_model = loaded_model.peek(options.max_samples)
    needs_a_task = _needs_a_task(head, _is_pipeline(model))
    if _is_pipeline(model) and not task and not own_stages:
        is_asked = options.task in ("text-generation", "speech") or needs_a_task
        if is_asked and (writer := generation.of_pipeline(model)):
            return generation.adapt(replace(loaded_model, model=writer), options)
    is_fetched = hasattr(model, "fetched_from")
    _check_stated_task(model, task, options.task)
    if own_stages and (is_fetched or options.task):
        raise UsageError(
            f"a Hugging Face task brings its own stages. Remove {min(own_stages)}(), or return the network."
        )
    # A tagger's results differ in form, so no plain callable could serve them.
    needs_a_task |= is_fetched or bool(options.task) or task in ("token-classification", "object-detection")
    if task and needs_a_task and not own_stages:
        return _under_its_task(loaded_model, task, options)
    if needs_a_task and not own_stages and not _is_pipeline(model):
        raise UsageError(f"a {type(model).__name__} is not served. Return a function that calls it, from get_model().")
    return _as_a_callable(loaded_model, None if own_stages else task)


def _is_pipeline(model: Any) -> bool:
    return not isinstance(model, torch.nn.Module)


def _task_of(model: Any) -> str | None:
    """None for a pipeline with code of its own, whose answers may have any form."""
    if not _is_pipeline(model):
        library = sys.modules["sentence_transformers"]
        return next((task for task, name in ENCODERS.items() if isinstance(model, getattr(library, name))), None)
    for task, name in pipelines.CLASSES.items():
        stock = next((kind for kind in type(model).__mro__[::-1] if kind.__name__ == name), None)
        if stock and type(model).__name__ == name and not any(own_methods(model, stock)):
            return None if task == "speech" and not model.type.startswith("ctc") else task
    return None


def _check_stated_task(model: Any, task: str | None, stated: str | None) -> None:
    if stated in (None, task) or (stated, task) == ("embeddings", "sparse-embeddings"):
        return
    if task:
        raise UsageError(f"--task is {stated}, and this model is set up for {task}. Leave it out.")
    raise UsageError(
        f"--task is {stated}, and this {type(model).__name__} is of another task or has code of its own. Leave it out, "
        "and it is served as it is."
    )


def _needs_a_task(samples: Sequence[Any], is_pipeline: bool) -> bool:
    """Whether the model could not be served as a plain callable on these samples."""
    if not samples:
        return True
    if not is_pipeline:
        first = samples[0][0] if isinstance(samples[0], (tuple, list)) and samples[0] else samples[0]
        return not (
            isinstance(first, Mapping) and any(isinstance(v, Mapping) or torch.is_tensor(v) for v in first.values())
        )
    is_texts = all(isinstance(sample, list) and all(isinstance(item, str) for item in sample) for sample in samples)
    is_single = all(isinstance(sample, np.ndarray) for sample in samples)
    return not (is_single or (is_texts and len(set(map(len, samples))) == 1))


def _as_a_callable(loaded_model: LoadedModel, task: str | None) -> LoadedModel:
    """As the function or module that it also is, under the tensor names of one."""
    source, notes = module.SOURCE, loaded_model.notes
    if _is_pipeline(loaded_model.model):
        source = function.SOURCE
        if task:
            notes += (
                f"It is served as the plain callable that it is. --task {task} would convert it, with other tensors.",
            )
    return replace(loaded_model, model=source.open(loaded_model.model), source=source, notes=notes)


def _under_its_task(loaded_model: LoadedModel, task: str, options: ModelOptions) -> LoadedModel:
    model = loaded_model.model
    if _is_pipeline(model):
        prepared(model.model)
        model.device = torch.device("cpu")
        service = pipelines.SERVICES[task](model)
    else:
        service = later(f"{__package__}.encoders:service_of")(prepared(model))
    origin = getattr(model, "fetched_from", None) or _origin(service.weights)
    notes = (
        *loaded_model.notes,
        f"The task is {task}" + (f", and the model {origin}." if origin else "."),
        *service.notes,
    )
    # With no module, the Python backend does not try get_model() again, which gives another object than is served.
    loaded_model = replace(
        loaded_model,
        notes=notes,
        origin=origin,
        code=replace(loaded_model.code, module=None),
        io=replace(loaded_model.io, inputs=service.inputs),
        samples=replace(loaded_model.samples, rows=2),
    )
    loaded_model = replace(
        loaded_model, judging=replace(loaded_model.judging, judge=service.call, request_probes=service.probes)
    )
    loaded_model = replace(
        loaded_model,
        io=replace(loaded_model.io, as_json=service.as_json),
        judging=replace(loaded_model.judging, ranks=service.ranks),
    )
    rate = getattr(getattr(model, "feature_extractor", None), "sampling_rate", 0)
    loaded_model = loaded_model.with_samples(functools.partial(as_tensors, service.inputs, rate, options.label))
    try:
        return _in_stages(loaded_model, service, service.split())
    except Unconvertible as reason:
        return _whole(loaded_model, service, str(reason))


def _origin(weights: Any) -> str | None:
    for part in weights.modules():
        config = getattr(part, "config", None)
        if commit := getattr(config, "_commit_hash", None):
            return f"hf:{part.config.name_or_path}@{commit}"
    return None


def _in_stages(loaded_model: LoadedModel, service: Service, split: Split) -> LoadedModel:
    hooks = {**loaded_model.code.hooks, "get_preprocess": split.before}
    if split.after:
        hooks["get_postprocess"] = split.after
    loaded_model = replace(
        loaded_model, model=prepared(split.network), source=module.SOURCE, code=replace(loaded_model.code, hooks=hooks)
    )
    if split.admit:
        loaded_model = replace(
            loaded_model, judging=replace(loaded_model.judging, judge=_on_admitted(service.call, split.admit))
        )
    if split.by_row:
        loader = (
            _row_by_row(loaded_model.samples.loader) if loaded_model.samples.has_loader else loaded_model.samples.loader
        )
        loaded_model = replace(
            loaded_model,
            samples=replace(loaded_model.samples, loader=loader, rows=1),
            io=replace(loaded_model.io, by_row=True),
        )
    return loaded_model


def _on_admitted(call: Callable[..., Any], admit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call, updated=())
    def judge(*args: Any, **kwargs: Any) -> Any:
        admit(*args, **kwargs)
        return call(*args, **kwargs)

    return judge


def _row_by_row(triples: Iterable[Any]) -> Iterator[Any]:
    for title, tensors, label in triples:
        rows = rows_of(tensors)
        has_labels = isinstance(label, (list, np.ndarray)) and np.shape(np.asarray(label, object))[:1] == (rows,)
        for row in range(rows):
            yield title, take_rows(tensors, row, row + 1), label[row : row + 1] if has_labels else None


def _whole(loaded_model: LoadedModel, service: Service, reason: str) -> LoadedModel:
    weights = module.SOURCE.weights(service.weights)

    def probes(
        _loaded_model: LoadedModel, _native: Any, samples: Sequence[Arrays], _most: int
    ) -> list[tuple[str, str, Arrays]]:
        return [("text", title, request) for title, request in service.probes(take_rows(samples[0], 0, 1))]

    source = replace(function.SOURCE, weights=lambda _: weights, probes=probes)
    note = f"It is not converted, because {reason}. The Python backend serves it through its library's own call."
    call = service.unconverted() if service.unconverted else service.call
    return replace(loaded_model, model=call, source=source, notes=(*loaded_model.notes, note))
