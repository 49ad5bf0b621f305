"""What stays the same when a model is only trained again. It runs in the worker."""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from repo_builder.inspection.loading.loading import Loaded
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.system.cache import key_of
from repo_builder.worker.user_code import nodes_in, user_modules

_MOST_LABELS = 50_000


@dataclass(frozen=True)
class Outline:
    structure: str  # a hash
    labels: tuple[str, ...]


def outline(loaded: Loaded) -> Outline:
    model = loaded.loaded_model.model
    # A wrapper of ours holds the user's estimator or network as `model`.
    layers = [model, getattr(model, "model", None)]
    structure = key_of(
        loaded.loaded_model.source.name,
        sorted(loaded.loaded_model.code.hooks.keys() & {"get_preprocess", "get_postprocess"}),
        [_without_addresses(layer) for layer in layers],
        [(array.shape, array.dtype.name) for array in loaded.loaded_model.weights.arrays],
        [_code_without_values(str(module.__file__)) for module in user_modules()],
    )
    return Outline(structure, _labels([part for layer in layers for part in _parts_of(layer)]))


def _code_without_values(file: str) -> list[str]:
    """A mended line may let a faster candidate pass. Another seed or path to the weights cannot."""
    words = []
    for node in nodes_in(file):
        if isinstance(node, ast.Attribute):
            words.append(node.attr)
        elif isinstance(node, ast.Name):
            words.append(node.id)
        else:
            words.append(type(node).__name__)
    return words


def _parts_of(model: object) -> Iterator[object]:
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        yield from model.modules()
    elif model is not None:
        yield model


def _without_addresses(model: object) -> str:
    """Torch modules and estimators print their layers and settings, and no weights."""
    if isinstance(model, OnnxFunction):
        return _operators_of(model.path)
    if hasattr(model, "get_params") or hasattr(model, "named_modules"):
        return re.sub(r" at 0x\w+", "", repr(model))
    return getattr(model, "__qualname__", type(model).__qualname__)


def _operators_of(file: Path) -> str:
    import onnx

    graph = onnx.load(file, load_external_data=False).graph
    return repr(([node.op_type for node in graph.node], [list(weights.dims) for weights in graph.initializer]))


def _labels(layers: list[object]) -> tuple[str, ...]:
    """The classes of an estimator or a transformers model, in the order of its scores."""
    for layer in layers:
        if by_index := getattr(getattr(layer, "config", None), "id2label", None):
            return tuple(str(by_index[index]) for index in sorted(by_index)[:_MOST_LABELS])
        classes = getattr(layer, "classes_", None)
        if isinstance(classes, np.ndarray) and classes.ndim == 1:
            return tuple(map(str, classes[:_MOST_LABELS]))
    return ()
