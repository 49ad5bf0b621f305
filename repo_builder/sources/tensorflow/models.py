"""Make each kind of TensorFlow model a function of arrays, and read what it says of its inputs."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input, LoadedModel, Parameters, Weights
from repo_builder.options import ModelOptions
from repo_builder.runtime.frameworks import SavedModel, through_tensorflow
from repo_builder.sources import function
from repo_builder.system import files

if TYPE_CHECKING:
    import keras
    from tensorflow.types.experimental import ConcreteFunction


class Model:
    """`call` takes arrays, and `owner` is the object that holds the variables.

    Having no `__dict__` keeps the search for state out of TensorFlow's own caches. Its answers still count.
    """

    __slots__ = ("call", "inputs", "owner", "parameters")

    def __init__(
        self, call: Callable[..., object], owner: object, parameters: Parameters, inputs: Sequence[Input] = ()
    ) -> None:
        self.call = call
        self.owner = owner
        self.parameters = parameters
        self.inputs = tuple(inputs)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.call(*args, **kwargs)


def load(path: Path, trust_code: bool) -> object:
    """A Keras file, or the folder of a SavedModel."""
    if path.is_file():
        import keras

        return keras.saving.load_model(path, compile=False, safe_mode=not trust_code)
    saved = SavedModel({str(file.relative_to(path)): file.read_bytes() for file in files.files_in(path)}, "", [])
    saved.entry = _entry(saved.loaded.signatures)
    inputs = _by_keyword(saved.loaded.signatures[saved.entry])
    saved.names = [spec.name for spec in inputs]
    return Model(saved, saved.loaded, _named(inputs), inputs)


def _entry(signatures: Mapping[str, ConcreteFunction]) -> str:
    """The key of the signature to serve."""
    keys = list(signatures)
    if "serving_default" in keys:
        return "serving_default"
    if len(keys) != 1:
        raise UsageError(
            f"the SavedModel has no serving_default among its signatures, {keys}. Save one, or have a Python file's "
            "get_model() return the function to serve."
        )
    return keys[0]


def wrapped(given: Any) -> Model | None:
    """None if it is not TensorFlow's."""
    keras = sys.modules.get("keras")
    if isinstance(given, Model):
        return given
    if keras and isinstance(given, keras.Layer):
        if keras.backend.backend() != tf.__name__:  # a Keras model on torch is a torch module
            return None
        return _of_keras(given)
    if isinstance(given, tf.types.experimental.ConcreteFunction) and not given.structured_input_signature[0]:
        return _of_signature(given, given)  # it takes keywords alone
    was_loaded = hasattr(given, "graph_debug_info")  # by tf.saved_model.load
    if was_loaded and hasattr(given, "signatures") and (given.signatures or not callable(given)):
        return _of_signature(given.signatures[_entry(given.signatures)], given)
    if callable(given) and (was_loaded or isinstance(given, (tf.types.experimental.Callable, tf.Module))):
        return of_function(given)
    return None


def of_function(given: Callable[..., object]) -> Model:
    """Its inputs are known if it has an input signature with one tensor for each required parameter."""
    inner = given.__call__ if isinstance(given, tf.Module) else given
    parameters = function.parameters(inner)
    specs = getattr(inner, "input_signature", None) or ()
    inputs = []
    if len(specs) == len(parameters.required) and all(isinstance(spec, tf.TensorSpec) for spec in specs):
        inputs = list(map(_described, parameters.required, specs))
    return Model(functools.partial(through_tensorflow, given), given, parameters, inputs)


def _of_signature(signature: ConcreteFunction, owner: object) -> Model:
    inputs = _by_keyword(signature)
    names = [spec.name for spec in inputs]

    def call(*args: object, **kwargs: object) -> object:
        result = signature(**dict(zip(names, args, strict=False)), **kwargs)
        if isinstance(result, Mapping):
            return dict(sorted(result.items()))
        return result

    return Model(functools.partial(through_tensorflow, call), owner, _named(inputs), inputs)


def _of_keras(model: keras.Layer) -> Model:
    functional = getattr(model, "_functional", None) or model
    structure = getattr(functional, "_inputs_struct", None)
    if structure is None:
        return _of_keras_subclass(model)
    tensors = tf.nest.flatten(structure)
    names = sorted(structure) if isinstance(structure, Mapping) else [tensor.name for tensor in tensors]
    names = _stable(names)

    def call(*args: object, **kwargs: object) -> object:
        given = dict(zip(names, args, strict=False)) | kwargs
        return model(tf.nest.pack_sequence_as(structure, [given[name] for name in names]), training=False)

    inputs = list(map(_described, names, tensors))
    return Model(functools.partial(through_tensorflow, call), model, _named(inputs), inputs)


def _of_keras_subclass(model: keras.Layer) -> Model:
    """Its `call` says what it takes."""
    declared = function.parameters(model.call)
    names = [name for name in declared.names if name != "training"]
    parameters = replace(declared, names=names, positional=[name for name in declared.positional if name in names])
    return Model(functools.partial(through_tensorflow, model), model, parameters)


def _stable(names: list[str]) -> list[str]:
    """Keras numbers the inputs that have no name by how many it has made in this process. They go by position here."""
    stable = []
    for position, name in enumerate(names):
        if not re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", name):
            stable.append(name)
        elif len(names) > 1:
            stable.append(f"input_{position}")
        else:
            stable.append("input")
    return stable


def _by_keyword(signature: ConcreteFunction) -> list[Input]:
    return [_described(name, spec) for name, spec in sorted(signature.structured_input_signature[1].items())]


def _described(name: str, spec: tf.TensorSpec) -> Input:
    shape = tf.TensorShape(spec.shape)
    sizes = None
    if shape.rank is not None:
        sizes = tuple(-1 if size is None else size for size in shape)
    return Input(name, tf.as_dtype(spec.dtype).name.replace("string", "str"), sizes)


def _named(inputs: Sequence[Input]) -> Parameters:
    names = [spec.name for spec in inputs]
    return Parameters(names, names, names)


def adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    """A tf.data.Dataset is a dataloader like any other."""
    samples = loaded_model.samples
    if isinstance(samples.loader, tf.data.Dataset):
        loaded_model = replace(loaded_model, samples=replace(samples, loader=samples.loader.as_numpy_iterator()))
    if "get_preprocess" in loaded_model.code.hooks:
        return loaded_model
    return loaded_model.with_inputs(loaded_model.model.inputs)


def weights(model: Model) -> Weights:
    variables = getattr(model.owner, "variables", None) or ()
    sizes = [tf.TensorShape(variable.shape).num_elements() * tf.as_dtype(variable.dtype).size for variable in variables]
    if not sizes:
        return Weights()
    return Weights(sum(sizes))
