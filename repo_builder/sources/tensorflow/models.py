"""Make each kind of TensorFlow model a function of arrays, and read what it says of its inputs."""

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input, LoadedModel, Parameters, Weights
from repo_builder.options import ModelOptions
from repo_builder.runtime.frameworks import SavedModel, through_tensorflow
from repo_builder.sources import function
from repo_builder.system import files


class Model:
    """Having no `__dict__` keeps the search for state out of TensorFlow's own caches. Its answers still count."""

    __slots__ = ("call", "inputs", "owner", "parameters")

    def __init__(
        self, call: Callable[..., Any], owner: Any, parameters: Parameters, inputs: Sequence[Input] = ()
    ) -> None:
        self.call, self.owner, self.parameters, self.inputs = call, owner, parameters, tuple(inputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def load(path: Path, trust_code: bool) -> Any:
    if path.is_file():
        import keras

        return keras.saving.load_model(path, compile=False, safe_mode=not trust_code)
    saved = SavedModel({str(file.relative_to(path)): file.read_bytes() for file in files.files_in(path)}, "", [])
    saved.entry = _entry(saved.loaded)
    inputs = _by_keyword(saved.loaded.signatures[saved.entry])
    saved.names = [item.name for item in inputs]
    return Model(saved, saved.loaded, _named(inputs), inputs)


def _entry(loaded: Any) -> str:
    keys = list(loaded.signatures)
    if "serving_default" not in keys and len(keys) != 1:
        raise UsageError(
            f"the SavedModel has no serving_default among its signatures, {keys}. Save one, or have a Python file's "
            "get_model() return the function to serve."
        )
    return "serving_default" if "serving_default" in keys else str(keys[0])


def wrapped(given: Any) -> Model | None:
    """None if it is not TensorFlow's. A Keras model on torch is a torch module."""
    keras = sys.modules.get("keras")
    if isinstance(given, Model):
        return given
    if keras and isinstance(given, keras.Layer):
        return _of_keras(given) if keras.backend.backend() == tf.__name__ else None
    if isinstance(given, tf.types.experimental.ConcreteFunction) and not given.structured_input_signature[0]:
        return _of_signature(given, given)
    if (
        hasattr(given, "signatures")
        and hasattr(given, "graph_debug_info")
        and (given.signatures or not callable(given))
    ):
        return _of_signature(given.signatures[_entry(given)], given)
    is_function = isinstance(given, (tf.types.experimental.Callable, tf.Module)) or hasattr(given, "graph_debug_info")
    return of_function(given) if is_function and callable(given) else None


def of_function(given: Any) -> Model:
    inner = given.__call__ if isinstance(given, tf.Module) else given
    parameters, specs = function.parameters(inner), getattr(inner, "input_signature", None) or ()
    is_flat = len(specs) == len(parameters.required) and all(isinstance(spec, tf.TensorSpec) for spec in specs)
    inputs = list(map(_described, parameters.required, specs)) if is_flat else []
    return Model(functools.partial(through_tensorflow, given), given, parameters, inputs)


def _of_signature(signature: Any, owner: Any) -> Model:
    inputs = _by_keyword(signature)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = signature(**dict(zip((item.name for item in inputs), args, strict=False)), **kwargs)
        return dict(sorted(result.items())) if isinstance(result, Mapping) else result

    return Model(functools.partial(through_tensorflow, call), owner, _named(inputs), inputs)


def _of_keras(model: Any) -> Model:
    structure = getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)
    if structure is None:  # a subclass, whose `call` says what it takes
        own = function.parameters(model.call)
        names = [name for name in own.names if name != "training"]
        parameters = replace(own, names=names, positional=[name for name in own.positional if name in names])
        return Model(functools.partial(through_tensorflow, model), model, parameters)
    tensors = tf.nest.flatten(structure)
    names = sorted(structure) if isinstance(structure, Mapping) else [tensor.name for tensor in tensors]
    # Keras numbers the inputs that have no name by how many it has made in this process.
    unnamed = [bool(re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", name)) for name in names]
    names = [name if not unnamed[n] else f"input_{n}" if len(names) > 1 else "input" for n, name in enumerate(names)]

    def call(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        return model(tf.nest.pack_sequence_as(structure, [given[name] for name in names]), training=False)

    inputs = list(map(_described, names, tensors))
    return Model(functools.partial(through_tensorflow, call), model, _named(inputs), inputs)


def _by_keyword(signature: Any) -> list[Input]:
    return [_described(name, spec) for name, spec in sorted(signature.structured_input_signature[1].items())]


def _described(name: str, spec: Any) -> Input:
    shape = tf.TensorShape(spec.shape)
    sizes = None if shape.rank is None else tuple(-1 if size is None else size for size in shape)
    return Input(name, tf.as_dtype(spec.dtype).name.replace("string", "str"), sizes)


def _named(inputs: Sequence[Input]) -> Parameters:
    names = [item.name for item in inputs]
    return Parameters(names, names, names)


def adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    """A tf.data.Dataset is a dataloader like any other."""
    if isinstance(loaded_model.samples.loader, tf.data.Dataset):
        loaded_model = replace(
            loaded_model, samples=replace(loaded_model.samples, loader=loaded_model.samples.loader.as_numpy_iterator())
        )
    return (
        loaded_model
        if "get_preprocess" in loaded_model.code.hooks
        else replace(loaded_model, io=replace(loaded_model.io, inputs=loaded_model.model.inputs))
    )


def weights(model: Model) -> Weights:
    variables = getattr(model.owner, "variables", None)
    sizes = [tf.TensorShape(v.shape).num_elements() * tf.as_dtype(v.dtype).size for v in variables or ()]
    return Weights(sum(sizes) if sizes else None)
