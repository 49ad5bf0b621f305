"""Samples from what a model says of its inputs, for a user who has given none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from repo_builder.interfaces import Input, LoadedModel, Title
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays

WARNING = (
    "NO SAMPLES WERE GIVEN, so they were made up from the model's signature. THE GATE IS WEAKER: it has not seen what "
    "real requests reach, and lower precisions are not tried. Give real samples with --dataloader."
)
COUNT = 16
WORDS = ("a", "Two words", "A longer text, in a whole sentence.", "2024")


@dataclass(frozen=True)
class Style:
    """What to fill tensors with."""

    strings: Sequence[str | bytes] = WORDS
    files: Sequence[bytes] = ()  # for a row of uint8 of any length
    one_row: bool = False
    positive: bool = False  # as a count, a divisor or a temperature must be
    signal: int = 0  # the length of a row of floats, if it is not as short as a text


_PLAIN = Style()


def with_samples(loaded_model: LoadedModel) -> LoadedModel | None:
    """None if too little is known of its inputs."""
    samples = make(loaded_model.io.inputs)
    if not samples:
        return None
    if loaded_model.io.by_row:
        samples = [take_rows(sample, 0, 1) for sample in samples]
    return with_these(loaded_model, samples)


def with_these(loaded_model: LoadedModel, samples: Sequence[Arrays]) -> LoadedModel:
    """With samples that were made up, and the warning that goes with those."""
    loader = [(Title(f"made-up sample {number}"), sample, None) for number, sample in enumerate(samples)]
    loaded_model = loaded_model.with_loader(loader)
    samples_given = replace(loaded_model.samples, made_up=True)
    return replace(loaded_model, notes=(*loaded_model.notes, WARNING), samples=samples_given)


def make(inputs: Sequence[Input], style: Style = _PLAIN) -> list[Arrays]:
    """Samples of the required inputs, or of all if none is. Empty if the type or shape of one is unknown."""
    wanted = [spec for spec in inputs if spec.required] or inputs
    if not wanted or any(spec.dtype is None or spec.shape is None for spec in wanted):
        return []
    rng = np.random.default_rng(0)
    return [{spec.name: _array(spec, number, style, rng) for spec in wanted} for number in range(COUNT)]


def _shape(spec: Input, number: int, style: Style) -> list[int]:
    """Axes that vary get the same size in all inputs, as a mask needs. An image's sides suit most strides."""
    stated = spec.shape or ()
    rows = 1 if style.one_row else 2 + number % 2
    is_image = len(stated) > 3 or (len(stated) == 3 and 3 in (stated[0], stated[2]))
    length = 32 * (2 + number % 2) if is_image else 16 + 8 * (number % 3)
    shape = []
    for axis, size in enumerate(stated):
        is_last = axis == len(stated) - 1
        if size >= 0:
            shape.append(size)
        elif style.signal and is_last and len(stated) <= 2:
            shape.append(style.signal)
        elif axis in spec.row_axes:
            shape.append(rows)
        elif style.one_row and spec.dtype == "str":
            shape.append(1)
        else:
            shape.append(length)
    return shape


def _array(spec: Input, number: int, style: Style, rng: np.random.Generator) -> Array:
    """This input, in the sample of this number."""
    shape = _shape(spec, number, style)
    dtype = {"str": "O", "bytes": "O", "number": "float64"}.get(spec.dtype or "", spec.dtype)
    if len(spec.examples):
        return np.array([spec.examples[index] for index in rng.integers(len(spec.examples), size=shape[0])], dtype)
    if dtype == "O":
        return np.array(rng.choice(np.array(style.strings, dtype), shape), dtype)
    if dtype == "uint8" and style.files and (spec.shape or ())[-1:] == (-1,) and len(shape) <= 2:
        content = np.frombuffer(style.files[number % len(style.files)], np.uint8)
        return np.tile(content, (*shape[:-1], 1))
    if np.dtype(dtype).kind == "f":
        return np.array(rng.uniform(0.1, 1, shape) if style.positive else rng.standard_normal(shape), dtype)
    if "mask" in spec.name.lower():
        return np.ones(shape, dtype)
    least = 1 if style.positive else 0
    most = 255 if dtype == "uint8" else least + 1  # an index must stay in its table
    return np.array(rng.integers(least, most + 1, size=shape), dtype)
