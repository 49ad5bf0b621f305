"""Samples from what a model says of its inputs, for a user who has given none."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from repo_builder.interfaces import Input, LoadedModel, Title
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays

WARNING = (
    "NO SAMPLES WERE GIVEN, so they were made up from the model's signature. THE GATE IS WEAKER: it has not seen what "
    "real requests reach, and lower precisions are not tried. Give real samples with --dataloader."
)
_COUNT = 16
_WORDS = ("a", "Two words", "A longer text, in a whole sentence.", "2024")


def with_samples(loaded_model: LoadedModel) -> LoadedModel | None:
    """None if too little is known of its inputs."""
    samples = make(loaded_model.io.inputs)
    if not samples:
        return None
    if loaded_model.io.by_row:
        samples = [take_rows(sample, 0, 1) for sample in samples]
    loader = [(Title(f"made-up sample {number}"), sample, None) for number, sample in enumerate(samples)]
    return replace(
        loaded_model,
        notes=(*loaded_model.notes, WARNING),
        samples=replace(loaded_model.samples, loader=loader, yields_triples=True, made_up=True),
    )


def make(inputs: Sequence[Input]) -> list[Arrays]:
    """Samples of the required inputs. Empty if the type or shape of one is unknown."""
    required = [spec for spec in inputs if spec.required]
    if not required or any(spec.dtype is None or spec.shape is None for spec in required):
        return []
    rng = np.random.default_rng(0)
    return [{spec.name: _array(spec, number, rng) for spec in required} for number in range(_COUNT)]


def _shape(spec: Input, number: int) -> list[int]:
    """Axes that vary get the same size in all inputs, as a mask needs. An image's sides suit most strides."""
    stated = spec.shape or ()
    rows = 2 + number % 2
    is_image = len(stated) > 3
    length = 32 * (2 + number % 2) if is_image else 16 + 8 * (number % 3)
    shape = []
    for axis, size in enumerate(stated):
        if size >= 0:
            shape.append(size)
        elif axis in spec.row_axes:
            shape.append(rows)
        else:
            shape.append(length)
    return shape


def _array(spec: Input, number: int, rng: np.random.Generator) -> Array:
    """This input, in the sample of this number."""
    shape = _shape(spec, number)
    dtype = {"str": "O", "bytes": "O", "number": "float64"}.get(spec.dtype or "", spec.dtype)
    if len(spec.examples):
        return np.array([spec.examples[index] for index in rng.integers(len(spec.examples), size=shape[0])], dtype)
    if dtype == "O":
        return np.array(rng.choice(_WORDS, shape), dtype)
    if np.dtype(dtype).kind == "f":
        return np.array(rng.standard_normal(shape), dtype)
    if "mask" in spec.name.lower():
        return np.ones(shape, dtype)
    return np.array(rng.integers(256 if dtype == "uint8" else 2, size=shape), dtype)  # an index must stay in its table
