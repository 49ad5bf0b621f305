"""A servable from configs that exist already: an adopted folder's, or a release's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInput, ModelOutput

from repo_builder.domain import Signature, TensorSpec
from repo_builder.domain.graph import Fields, Graph, Servable, Step, TritonModel, Written
from repo_builder.options.values import default_name
from repo_builder.triton import config, fields
from repo_builder.triton.client import numpy_type

_PYTHON = "python"  # Triton's name for that backend


def servable_of(name: str, configs: Mapping[str, Fields], repository: Path) -> Servable:
    """`configs` has the config of this model and of all that it calls, by the names of their folders in `repository`.

    No config says which step does the work. Python around a network is taken to prepare and finish for it, so the
    tuned steps are those on other backends. Where all is Python, all are.
    """
    leaves = [one for one in configs.values() if "ensemble_scheduling" not in one]
    is_all_python = all(one.get("backend") == _PYTHON for one in leaves)

    def is_tuned(servable: Servable, folder_name: str) -> bool:
        if isinstance(servable, Graph):
            return any(step.tuned for step in servable.steps)
        return is_all_python or configs[folder_name].get("backend") != _PYTHON

    def build(folder_name: str) -> Servable:
        parsed = fields.message(configs[folder_name])
        calls = tuple(Step(_role(callee), build(callee)) for callee in config.callees_of(parsed))
        model = TritonModel(signature_of(parsed), repository / folder_name, Written(configs[folder_name]), calls)
        steps = []
        for step in parsed.ensemble_scheduling.step:
            if step.model_name in config.required_by(parsed):  # it keeps its name, and is no part of this servable
                continue
            inner = build(step.model_name)
            tuned = is_tuned(inner, step.model_name)
            steps.append(Step(_role(step.model_name), inner, dict(step.input_map), dict(step.output_map), tuned))
        if steps:
            return Graph(model.signature, tuple(steps), origin=model)
        return model

    return build(name)


def _role(folder_name: str) -> str:
    """A name has at most 128 characters, and a release's steps differ only in their last."""
    return default_name(Path(f"{folder_name[-128:]}.step"))


def signature_of(parsed: ModelConfig) -> Signature:
    """With the shapes that clients send and get."""
    inputs = tuple(_spec(tensor, parsed.max_batch_size) for tensor in parsed.input)
    outputs = tuple(_spec(tensor, parsed.max_batch_size) for tensor in parsed.output)
    layout = dict(config.layout_of(parsed) or {})
    return Signature(inputs, outputs, layout, parsed.max_batch_size, "its config says so")


def _spec(tensor: ModelInput | ModelOutput, max_batch_size: int) -> TensorSpec:
    shape = (-1, *tensor.dims) if max_batch_size else tuple(tensor.dims)
    dtype = np.dtype(numpy_type(tensor.data_type)).name
    return TensorSpec(tensor.name, dtype, shape, optional=getattr(tensor, "optional", False))
