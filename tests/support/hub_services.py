"""A Hugging Face model as the build adapts it, called in this process."""

import inspect
from pathlib import Path

import numpy as np
import torch

from repo_builder.inspection.loading import opening
from repo_builder.interfaces import GivenSamples, LoadedModel
from repo_builder.options import make_options


def adapted(given, samples=None, **options):
    """`given` is what get_model() could return."""
    settings = make_options({"name": "m", **options})
    model, source, _ = opening.opened(given, Path.cwd(), settings)
    loaded_model = LoadedModel(model, source, GivenSamples(samples or (), has_loader=samples is not None))
    loaded_model = source.adapt(loaded_model, settings)
    if samples is not None and loaded_model.samples.complete:
        return loaded_model.samples.complete(loaded_model)
    return loaded_model


def _called(function, parameters, known):
    return function(**{name: value for name, value in known.items() if name in parameters})


def through_stages(loaded_model, network=None, **request):
    """What its stages give around its network, or around this one."""
    hooks = loaded_model.code.hooks
    prepared = hooks["get_preprocess"](**request)
    inputs = prepared
    if loaded_model.source.tensors == "torch":
        inputs = {name: torch.from_numpy(array) for name, array in prepared.items() if array.dtype != object}
    with torch.no_grad():
        result = _called(
            network or loaded_model.model, loaded_model.source.parameters(loaded_model.model).names, inputs
        )
    result = {name: np.asarray(value) for name, value in result.items()}
    if after := hooks.get("get_postprocess"):
        return _called(after, inspect.signature(after).parameters, prepared | result)
    return result


def judged(loaded_model, **request):
    with torch.no_grad():
        return loaded_model.judging.judge(**request)
