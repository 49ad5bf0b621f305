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
    if not (samples := make(loaded_model.io.inputs)):
        return None
    samples = [take_rows(sample, 0, 1) for sample in samples] if loaded_model.io.by_row else samples
    loader = [(Title(f"made-up sample {number}"), sample, None) for number, sample in enumerate(samples)]
    return replace(
        loaded_model,
        notes=(*loaded_model.notes, WARNING),
        samples=replace(loaded_model.samples, loader=loader, yields_triples=True, made_up=True),
    )


def make(inputs: Sequence[Input]) -> list[Arrays]:
    """None, if too little is known."""
    wanted, rng = [item for item in inputs if item.required], np.random.default_rng(0)
    if not wanted or any(item.dtype is None or item.shape is None for item in wanted):
        return []
    return [{item.name: _array(item, number, rng) for item in wanted} for number in range(_COUNT)]


def _array(item: Input, number: int, rng: np.random.Generator) -> Array:
    """Axes that vary get the same size in all inputs, as a mask needs. An image's sides suit most strides."""
    stated = item.shape or ()
    length = 32 * (2 + number % 2) if len(stated) > 3 else 16 + 8 * (number % 3)
    shape = [
        size if size >= 0 else 2 + number % 2 if axis in item.row_axes else length for axis, size in enumerate(stated)
    ]
    dtype = {"str": "O", "bytes": "O", "number": "float64"}.get(item.dtype or "", item.dtype)
    if len(item.examples):
        return np.array([item.examples[index] for index in rng.integers(len(item.examples), size=shape[0])], dtype)
    if dtype == "O":
        return np.array(rng.choice(_WORDS, shape), dtype)
    if np.dtype(dtype).kind == "f":
        return np.array(rng.standard_normal(shape), dtype)
    if "mask" in item.name.lower():
        return np.ones(shape, dtype)
    return np.array(rng.integers(256 if dtype == "uint8" else 2, size=shape), dtype)  # an index must stay in its table
