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
                Path(folder, name).write_bytes(content)
            return tf.saved_model.load(folder)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if self.entry in self.loaded.signatures:
            named = {**dict(zip(self.names, args, strict=False)), **kwargs}
            return dict(sorted(through_tensorflow(self.loaded.signatures[self.entry], **named).items()))
        return through_tensorflow(getattr(self.loaded, self.entry), *args, **kwargs)
