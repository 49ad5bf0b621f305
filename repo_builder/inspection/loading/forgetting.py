"""Have a model forget the samples that it has kept, in a cache or a log, before it is pickled for a server."""

import collections
from collections.abc import Iterable, Iterator

import numpy as np

from repo_builder.inspection.loading.snapshot import Snapshot, on_the_host
from repo_builder.runtime.structure import Array, Arrays, is_torch

_LEAST_TEXT = 4  # bytes; a shorter one is found anywhere
_TELLING_BYTES = 32  # at the start of a row
_DEEPEST = 6  # levels of containers that are searched


def forget(untouched: Snapshot, samples: Iterable[Arrays]) -> None:
    """Put back what has changed and holds a sample. What the model only loaded on its first call stays."""
    changes = untouched.changes()
    if not changes:
        return
    marks = {mark for sample in samples for array in sample.values() for mark in _marks_of(array)}
    for slot in changes:
        if slot.key is None and isinstance(slot.holder, dict):  # a table's entries have slots of their own
            continue
        value = slot.holder if slot.key is None else (slot.key, slot.get())
        if any(mark in content for content in _contents(value, _DEEPEST) for mark in marks):
            untouched.put_back(slot)


def _marks_of(array: Array) -> Iterator[bytes]:
    """Bytes by which a copy of one of its rows is known."""
    if array.dtype == object:
        texts = map(_encoded, array.flat)
        yield from (text[: 8 * _TELLING_BYTES] for text in texts if len(text) >= _LEAST_TEXT)
    elif array.size:
        rows = len(array) if array.ndim > 1 else 1
        for row in array.reshape(rows, -1):
            start = row.tobytes()[:_TELLING_BYTES]
            if len(set(start)) > 2:  # zeros and masks are found anywhere
                yield start


def _contents(value: object, depth: int) -> Iterator[bytes]:
    """Of each string and array that it holds."""
    if isinstance(value, (str, bytes)):
        yield _encoded(value)
    elif is_torch(value):
        yield on_the_host(value).tobytes()
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
        yield value.tobytes()
    elif depth:
        for item in _entries(value):
            yield from _contents(item, depth - 1)


def _entries(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return value
    return ()


def _encoded(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else text
