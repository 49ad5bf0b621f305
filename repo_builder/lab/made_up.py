"""Make a warm-up request up. It is published with the model, so it takes nothing from a sample but its form."""

import io
import wave
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.triton.client import Client, Model, RequestError

_PATIENCE = 60.0  # seconds for one request; a model may never finish on an input that it was not made for
_TEXTS = (b"This sentence warms the model up.", b"", b"1", b"{}", b"[]")


def taken_by(model: Model, samples: list[Arrays]) -> list[Arrays] | None:
    """Requests in the form of these samples, filled in the first way that the model answers."""
    client = Client(model.client.url, min(model.client.timeout, _PATIENCE))
    impatient = replace(model, client=client)
    samples = [take_rows(sample, 0, 1) if model.config.max_batch_size else sample for sample in samples]
    try:
        for requests in zip(*map(requests_like, samples), strict=False):
            try:
                for request in requests:
                    impatient(request)
            except RequestError as error:
                if "Deadline Exceeded" in str(error):
                    raise
            else:
                return list(requests)
    finally:
        client.close()
    return None


def requests_like(sample: Arrays) -> Iterator[Arrays]:
    """The likeliest first. 0 is an index of any table, and 1 is a length or a divisor."""
    strings = [item for array in sample.values() if array.dtype == object for item in array.flat]
    contents: tuple[bytes, ...]
    if all(map(_is_text, strings)):
        contents = _TEXTS if strings else _TEXTS[:1]
    else:
        contents = (_picture(), _sound(), *_TEXTS[:1])
    has_integers = any(array.dtype.kind in "iu" for array in sample.values())
    for content in contents:
        for integer in (0, 1) if has_integers else (0,):
            yield {name: _filled(array, integer, content) for name, array in sample.items()}


def _filled(like: Array, integer: int, content: bytes) -> Array:
    if like.dtype == object:
        strings = np.empty(like.shape, object)
        strings.fill(content)
        return strings
    if like.dtype.kind == "f":
        is_mask = like.size > 1 and bool(np.isin(like, (0, 1)).all())
        return (
            np.ones_like(like) if is_mask else np.linspace(0.25, 0.75, like.size, dtype=like.dtype).reshape(like.shape)
        )
    is_mask = like.dtype == bool or (like.size > 0 and like.min() >= 0 and like.max() == 1)
    return np.full_like(like, 1 if is_mask else integer)


def _is_text(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False


def _picture() -> bytes:
    from PIL import Image

    content = io.BytesIO()
    Image.linear_gradient("L").convert("RGB").save(content, "PNG")
    return content.getvalue()


def _sound(rate: int = 16_000) -> bytes:
    """A second of one tone."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)).astype("<i2").tobytes())
    return content.getvalue()
