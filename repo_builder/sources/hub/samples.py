"""The user's samples, from the forms that the Hugging Face libraries take to a task's tensors."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.system.extras import required


def as_tensors(
    inputs: Sequence[Input], rate: int, label_key: str | None, sample: object, label: object
) -> tuple[Arrays, object]:
    """A sample's tensors and its label, from one item or a list, a mapping, and for two texts a pair or pairs.

    `rate` is that of audio samples which state none.
    """
    data_inputs = [spec for spec in inputs if not spec.choices and not spec.is_setting]
    needs_pair = len(data_inputs) > 1 and data_inputs[1].required
    if isinstance(sample, tuple) and len(sample) == 2 and not needs_pair:
        data, second = sample
        if label_key or not isinstance(second, str):
            sample = data
            label = np.ravel(second)
    if _has_named_data(sample, inputs):
        label = sample.get(label_key, label)
    columns = _named_columns(sample, inputs)
    if columns is None:
        if is_image(sample):  # for a model that takes texts too
            data_inputs = [spec for spec in data_inputs if spec.name == "image"] or data_inputs
        names = [spec.name for spec in data_inputs]
        columns = dict(zip(names, _unnamed_columns(sample, data_inputs), strict=False))
    if needs_pair and data_inputs[1].name not in columns:
        raise UsageError("a reranker takes pairs. Give each sample as a list of (query, document).")
    return _tensors(inputs, columns, rate), label


def _has_named_data(sample: object, inputs: Sequence[Input]) -> TypeGuard[Mapping[Any, object]]:
    return isinstance(sample, Mapping) and any(spec.name in sample for spec in inputs)


def _named_columns(sample: object, inputs: Sequence[Input]) -> Mapping[str, object] | None:
    """From a mapping of columns or a list of records, by the inputs' names. None for a sample that is neither."""
    if _has_named_data(sample, inputs):
        return sample
    if isinstance(sample, list) and sample and _has_named_data(sample[0], inputs):
        return {spec.name: [row[spec.name] for row in sample] for spec in inputs if spec.name in sample[0]}
    return None


def _unnamed_columns(sample: object, inputs: Sequence[Input]) -> Sequence[object]:
    """In the order of the inputs."""
    if not isinstance(sample, (list, tuple)) or not sample:
        return [sample]
    if len(inputs) > 1 and inputs[1].required:
        is_one_pair = len(sample) == 2 and isinstance(sample[1], str)
        is_two_columns = isinstance(sample, tuple) and isinstance(sample[0], list)
        if is_one_pair or is_two_columns:
            return sample
    if len(inputs) > 1 and isinstance(sample, list) and isinstance(sample[0], (list, tuple)):  # a pair in each row
        return list(zip(*sample, strict=True))
    if isinstance(sample, tuple) and len(sample) == 1:
        return sample
    return [sample]


def _tensors(inputs: Sequence[Input], columns: Mapping[str, object], rate: int) -> Arrays:
    tensors = {spec.name: _tensor(spec, columns[spec.name], rate) for spec in inputs if spec.name in columns}
    for spec in inputs:
        if spec.choices and spec.name in tensors:  # one choice may stand for all rows
            tensors[spec.name] = np.resize(tensors[spec.name], len(next(iter(tensors.values()))))
    return tensors


def _tensor(spec: Input, column: object, rate: int) -> Array:
    if isinstance(column, (list, tuple)) or (isinstance(column, np.ndarray) and column.dtype.kind in "OU"):
        values = list(column)
    else:
        values = [column]  # one item, which may be an array of audio samples
    if spec.dtype == "bytes":
        values = [as_file(value, rate) for value in values]
    return np.array(values, object)


def is_image(sample: object) -> bool:
    """Whether it is a PIL image, or a file's bytes or path, alone or first in a list."""
    while isinstance(sample, (list, tuple)) and sample:
        sample = sample[0]
    return isinstance(sample, (bytes, os.PathLike)) or hasattr(sample, "getbands")


def as_file(value: object, rate: int = 0) -> bytes:
    """A file's bytes, from its name, a PIL image or audio samples."""
    if isinstance(value, (str, os.PathLike)):
        return Path(value).read_bytes()
    if isinstance(value, bytes):
        return value
    content = io.BytesIO()
    if hasattr(value, "save"):
        value.save(content, "PNG")
        return content.getvalue()
    import soundfile

    if isinstance(value, Mapping):
        rate = value["sampling_rate"]
        value = value.get("raw", value.get("array"))
    soundfile.write(content, value, rate, format="WAV", subtype="PCM_32")  # a float file holds the time of writing
    return content.getvalue()


def sweeps(rate: int) -> list[bytes]:
    """Audio files to make samples of."""
    return [as_file(0.3 * np.sin(np.linspace(0, 40 + 9 * n, rate // 2 + n * rate // 8) ** 2), rate) for n in range(6)]


def blurs() -> list[bytes]:
    """Image files to make samples of, each of other proportions."""
    with required("hf", "reading images"):
        from PIL import Image

    grids = np.random.default_rng(0).integers(256, size=(6, 6, 6, 3), dtype=np.uint8)
    return [as_file(Image.fromarray(grid).resize((240, 200 + 20 * number))) for number, grid in enumerate(grids)]


def image_input() -> Input:
    return Input("image", "bytes", (-1,), examples=blurs())
