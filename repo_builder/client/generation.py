"""Requests to a model that generates text, from Python values."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.runtime.generation import SETTINGS
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Model


def request(takes: str, prompt: Any, settings: Mapping[str, Any]) -> Arrays:
    if takes == "audio" and isinstance(prompt, (str, os.PathLike)):
        prompt = Path(prompt).read_bytes()
    if not isinstance(prompt, (str, bytes)):
        wanted = "an audio file's name or bytes" if takes == "audio" else "text"
        raise UsageError(f"the prompt is {type(prompt).__name__}. Pass {wanted}.")
    if unknown := settings.keys() - SETTINGS.keys():
        raise UsageError(f"there is no setting {min(unknown)}. Choose from: {', '.join(SETTINGS)}.")
    arrays = {takes: _strings(prompt)}
    for name, value in ((name, value) for name, value in settings.items() if value is not None and value != []):
        try:
            arrays[name] = _strings(value) if name == "stop" else np.array([value], SETTINGS[name]).reshape(1)
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{name} cannot be {value!r}. Pass one value that fits {SETTINGS[name]}.") from None
    return arrays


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
