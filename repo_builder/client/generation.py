"""Requests to a model that generates text, from Python values."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.runtime.generation_fields import FIELDS
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Model


def request(takes: str, prompt: Any, settings: Mapping[str, Any]) -> Arrays:
    if takes == "audio" and isinstance(prompt, (str, os.PathLike)):
        prompt = Path(prompt).read_bytes()
    if not isinstance(prompt, (str, bytes)):
        wanted = "an audio file's name or bytes" if takes == "audio" else "text"
        raise UsageError(f"the prompt is {type(prompt).__name__}. Pass {wanted}.")
    if unknown := settings.keys() - FIELDS.keys():
        raise UsageError(f"there is no setting {min(unknown)}. Choose from: {', '.join(FIELDS)}.")
    arrays = {takes: _strings(prompt)}
    for name, value in settings.items():
        if value is None or value == []:
            continue
        try:
            arrays[name] = _strings(value) if name == "stop" else _one(value, FIELDS[name])
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{name} cannot be {value!r}. Pass one value that fits {FIELDS[name]}.") from None
    return arrays


def _one(value: Any, dtype: str) -> Any:
    """NumPy would make 2 of 2.7, and True of "false"."""
    array = np.array([value], dtype).reshape(1)
    if array.dtype.kind != "f" and array[0] != value:
        raise ValueError(value)
    return array


def _strings(given: Any) -> Any:
    items = [given] if isinstance(given, (str, bytes)) else given
    return np.array([item.encode() if isinstance(item, str) else item for item in items], object)


def text(model: Model, takes: str, prompts: Any, settings: Mapping[str, Any]) -> Any:
    """A list of prompts gives a list of texts."""
    several, texts = isinstance(prompts, (list, tuple)), []
    for reply in model.generate([request(takes, prompt, settings) for prompt in (prompts if several else [prompts])]):
        if isinstance(reply, Exception):
            raise reply
        texts.append(b"".join(piece["text_output"][0] for piece in reply).decode())
    return texts if several else texts[0]


def pieces(model: Model, inputs: Arrays) -> Iterator[str]:
    yield from filter(
        None, (piece["text_output"][0].decode() for piece in model.client.stream(model.name, model.version, inputs))
    )
