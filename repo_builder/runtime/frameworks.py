"""TensorFlow and JAX models as functions of NumPy arrays. These are pickled with them, by value."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


class OnJax:
    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        import jax

        def to_jax(leaf: object) -> object:
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                return jax.numpy.asarray(leaf)
            return leaf

        args, kwargs = jax.tree.map(to_jax, (args, kwargs))
        return self.function(*args, **kwargs)


def through_tensorflow(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Arrays in give arrays out. Within a graph, tensors give tensors."""
    import tensorflow as tf

    def to_tensorflow(leaf: object) -> object:
        if isinstance(leaf, np.ndarray):
            return tf.constant(leaf)
        return leaf

    def with_text_as_an_array(leaf: tf.Tensor) -> object:
        if tf.is_tensor(leaf) and leaf.dtype == tf.string and tf.executing_eagerly():
            return np.asarray(leaf, object)
        return leaf

    args, kwargs = tf.nest.map_structure(to_tensorflow, (args, kwargs))
    return tf.nest.map_structure(with_text_as_an_array, function(*args, **kwargs))


def without_optimizer_state(saved_model_pb: bytes) -> bytes:
    """A model that was saved in training has its optimizer's variables, which only that optimizer's class can load.

    Keras 3 lacks the classes of Keras 2, and no answer depends on those variables.
    """
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as Message

    message = Message.FromString(saved_model_pb)
    for graph in message.meta_graphs:
        for node in graph.object_graph_def.nodes:
            node.ClearField("slot_variables")
    return bytes(message.SerializeToString())


class SavedModel:
    """`entry` is a signature's key, or else the name of a function."""

    def __init__(self, files: dict[str, bytes], entry: str, names: list[str]) -> None:
        self.files = files
        self.entry = entry
        self.names = names

    @functools.cached_property
    def loaded(self) -> Any:
        import tensorflow as tf

        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                is_the_graph = name == "saved_model.pb"
                Path(folder, name).write_bytes(without_optimizer_state(content) if is_the_graph else content)
            return tf.saved_model.load(folder)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if self.entry in self.loaded.signatures:
            named = {**dict(zip(self.names, args, strict=False)), **kwargs}
            return dict(sorted(through_tensorflow(self.loaded.signatures[self.entry], **named).items()))
        return through_tensorflow(getattr(self.loaded, self.entry), *args, **kwargs)
