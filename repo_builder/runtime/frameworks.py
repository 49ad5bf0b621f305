"""TensorFlow and JAX models as functions of NumPy arrays. These are pickled with them, by value."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


class OnJax:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        import jax

        moved = jax.tree.map(lambda leaf: jax.numpy.asarray(leaf) if _is_numbers(leaf) else leaf, (args, kwargs))
        return self.function(*moved[0], **moved[1])


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def through_tensorflow(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Arrays in give arrays out. Within a graph, tensors give tensors."""
    import tensorflow as tf

    def moved(leaf: Any) -> Any:
        return tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf

    def back(leaf: Any) -> Any:
        is_text = tf.is_tensor(leaf) and leaf.dtype == tf.string and tf.executing_eagerly()
        return np.asarray(leaf, object) if is_text else leaf

    args, kwargs = tf.nest.map_structure(moved, (args, kwargs))
    return tf.nest.map_structure(back, function(*args, **kwargs))


class SavedModel:
    """`entry` is a signature's key, or else the name of a function."""

    def __init__(self, files: dict[str, bytes], entry: str, names: list[str]) -> None:
        self.files, self.entry, self.names = files, entry, names

    @functools.cached_property
    def loaded(self) -> Any:
        import tensorflow as tf

        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            return tf.saved_model.load(folder)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.entry in self.loaded.signatures:
            named = {**dict(zip(self.names, args, strict=False)), **kwargs}
            return dict(sorted(through_tensorflow(self.loaded.signatures[self.entry], **named).items()))
        return through_tensorflow(getattr(self.loaded, self.entry), *args, **kwargs)
