"""The user's samples, from the forms that the Hugging Face libraries take to a task's tensors."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input
from repo_builder.system.extras import required


def as_tensors(inputs: Sequence[Input], rate: int, stated: str | None, sample: Any, label: Any) -> tuple[Any, Any]:
    """From one item or a list, a mapping, and for two texts a pair or pairs. `stated` names the label."""
    data = [item for item in inputs if not item.choices]
    needs_pair = len(data) > 1 and data[1].required
    if isinstance(sample, tuple) and len(sample) == 2 and not needs_pair and (stated or not isinstance(sample[1], str)):
        sample, label = sample[0], np.ravel(sample[1])
    if isinstance(sample, Mapping) and inputs[0].name in sample:
        columns, label = sample, sample.get(stated, label)
    elif isinstance(sample, list) and sample and isinstance(sample[0], Mapping) and inputs[0].name in sample[0]:
        columns = {item.name: [row[item.name] for row in sample] for item in inputs if item.name in sample[0]}
    else:
        columns = dict(zip((item.name for item in data), _unnamed_columns(sample, data), strict=False))
    if needs_pair and data[1].name not in columns:
        raise UsageError("a reranker takes pairs. Give each sample as a list of (query, document).")
    tensors = {item.name: _tensor(item, columns[item.name], rate) for item in inputs if item.name in columns}
    for name in (item.name for item in inputs if item.choices and item.name in tensors):
        tensors[name] = np.resize(tensors[name], len(tensors[inputs[0].name]))  # one name may stand for all rows
    return tensors, label


def _unnamed_columns(sample: Any, inputs: Sequence[Input]) -> list[Any]:
    if not isinstance(sample, (list, tuple)) or not sample:
        return [sample]
    if len(inputs) > 1 and inputs[1].required:
        is_one_pair = len(sample) == 2 and isinstance(sample[1], str)
        if is_one_pair or (isinstance(sample, tuple) and isinstance(sample[0], list)):
            return list(sample)
    if len(inputs) > 1 and isinstance(sample, list) and isinstance(sample[0], (list, tuple)):
        return list(zip(*sample, strict=True))
    return [sample[0] if isinstance(sample, tuple) and len(sample) == 1 else sample]


def _tensor(item: Input, column: Any, rate: int) -> Any:
    is_many = isinstance(column, (list, tuple)) or (isinstance(column, np.ndarray) and column.dtype.kind in "OU")
    values = list(column) if is_many else [column]
    if item.dtype == "bytes":
        values = [as_file(value, rate) for value in values]
    return np.array(values, object)


def as_file(value: Any, rate: int = 0) -> bytes:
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
        value, rate = value.get("raw", value.get("array")), value["sampling_rate"]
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
