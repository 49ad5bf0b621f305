"""Make a warm-up request up. It is published with the model, so it takes nothing from a sample but its form."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.sources import made_up_media
from repo_builder.triton.client import Model, RequestError

_PATIENCE = 60.0  # seconds for one request; a model may never finish on an input that it was not made for
_TEXTS = (b"This sentence warms the model up.", b"", b"1", b"{}", b"[]")


def taken_by(model: Model, samples: list[Arrays]) -> list[Arrays] | None:
    """Requests in the form of these samples, filled in the first way that the model answers."""
    impatient = replace(model, client=model.client.with_timeout(min(model.client.timeout, _PATIENCE)))
    if model.config.max_batch_size:
        samples = [take_rows(sample, 0, 1) for sample in samples]
    for requests in zip(*map(requests_like, samples), strict=False):
        if _answers_all(impatient, requests):
            return list(requests)
    return None


def _answers_all(model: Model, requests: Iterable[Arrays]) -> bool:
    try:
        for request in requests:
            model(request)
    except RequestError as error:
        if "Deadline Exceeded" in str(error):  # it is stuck, so no further request would tell anything
            raise
        return False
    return True


def requests_like(sample: Arrays) -> Iterator[Arrays]:
    """The likeliest first. 0 is an index of any table, and 1 is a length or a divisor."""
    has_integers = any(array.dtype.kind in "iu" for array in sample.values())
    integers = (0, 1) if has_integers else (0,)
    for content in _contents_like(sample):
        for integer in integers:
            yield {name: _filled(array, integer, content) for name, array in sample.items()}


def _contents_like(sample: Arrays) -> tuple[bytes, ...]:
    """What to try in its tensors of strings."""
    strings = [item for array in sample.values() if array.dtype == object for item in array.flat]
    if not strings:
        return _TEXTS[:1]
    if all(map(_is_text, strings)):
        return _TEXTS
    return made_up_media.picture(), made_up_media.sound(), _TEXTS[0]


def _filled(like: Array, integer: int, content: bytes) -> Array:
    if like.dtype == object:
        strings = np.empty(like.shape, object)
        strings.fill(content)
        return strings
    if like.dtype.kind == "f":
        is_mask = like.size > 1 and bool(np.isin(like, (0, 1)).all())
        if is_mask:
            return np.ones_like(like)
        return np.linspace(0.25, 0.75, like.size, dtype=like.dtype).reshape(like.shape)
    is_mask = like.dtype == bool or (like.size > 0 and like.min() >= 0 and like.max() == 1)
    return np.full_like(like, 1 if is_mask else integer)


def _is_text(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False
