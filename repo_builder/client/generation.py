"""Requests to a model that generates text, from Python values."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.runtime.generation_fields import FIELDS, JSON_FIELDS
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.triton.client import Model


def request(takes: str, prompt: object, settings: Mapping[str, object]) -> Arrays:
    if takes == "audio" and isinstance(prompt, (str, os.PathLike)):
        prompt = Path(prompt).read_bytes()
    if not isinstance(prompt, (str, bytes)):
        wanted = "an audio file's name or bytes" if takes == "audio" else "text"
        raise UsageError(f"the prompt is {type(prompt).__name__}. Pass {wanted}.")
    if unknown := settings.keys() - {*FIELDS, *JSON_FIELDS}:
        raise UsageError(f"there is no setting {min(unknown)}. Choose from: {', '.join([*FIELDS, *JSON_FIELDS])}.")
    arrays = {takes: _strings(prompt)}
    for name, value in _with_json(settings).items():
        try:
            if FIELDS[name] == "object":
                arrays[name] = _strings(value)
            else:
                arrays[name] = _one(value, FIELDS[name])
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{name} cannot be {value!r}. Pass one value that fits {FIELDS[name]}.") from None
    return arrays


def _with_json(settings: Mapping[str, object]) -> dict[str, object]:
    """Those that are stated. The ones that travel as JSON are gathered in `sampling_parameters`."""
    stated = {name: value for name, value in settings.items() if value is not None and value != []}
    within = {name: stated.pop(name) for name in JSON_FIELDS if name in stated}
    if not within:
        return stated
    if "sampling_parameters" in stated:
        raise UsageError(f"{min(within)} belongs within sampling_parameters. Move it there, or leave that out.")
    try:
        return stated | {"sampling_parameters": json.dumps(within)}
    except (TypeError, ValueError) as error:
        raise UsageError(f"{' or '.join(within)} cannot be sent: {error}. Pass plain lists and dicts.") from None


def _one(value: object, dtype: str) -> Array:
    """NumPy would make 2 of 2.7, and True of "false"."""
    array = np.array([value], dtype).reshape(1)
    if array.dtype.kind != "f" and array[0] != value:
        raise ValueError(value)
    return array


def _strings(given: Any) -> Array:
    items = [given] if isinstance(given, (str, bytes)) else given
    return np.array([item.encode() if isinstance(item, str) else item for item in items], object)


def text(model: Model, takes: str, prompts: object, settings: Mapping[str, object]) -> str | list[str]:
    """A list of prompts gives a list of texts."""
    if isinstance(prompts, (list, tuple)):
        return _texts(model, [request(takes, prompt, settings) for prompt in prompts])
    return _texts(model, [request(takes, prompts, settings)])[0]


def _texts(model: Model, requests: list[Arrays]) -> list[str]:
    texts = []
    for reply in model.generate(requests):
        if isinstance(reply, Exception):
            raise reply
        texts.append(b"".join(piece["text_output"][0] for piece in reply).decode())
    return texts


def pieces(model: Model, inputs: Arrays) -> Iterator[str]:
    for response in model.client.stream(model.name, model.version, inputs):
        if piece := response["text_output"][0].decode():
            yield piece
