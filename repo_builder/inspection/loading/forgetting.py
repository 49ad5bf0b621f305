"""Have a model forget the samples that it has kept, in a cache or a log, before it is pickled for a server."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from repo_builder.inspection.loading.snapshot import Snapshot, as_array
from repo_builder.runtime.structure import Arrays, is_torch

_LEAST_TEXT, _TELLING_BYTES, _DEEPEST = 4, 32, 6


def forget(untouched: Snapshot, samples: Iterable[Arrays]) -> None:
    """Put back what has changed and holds a sample. What the model only loaded on its first call stays."""
    if not (changes := untouched.changes()):
        return
    marks = {mark for sample in samples for array in sample.values() for mark in _marks_of(array)}
    for slot in changes:
        if slot.key is None and isinstance(slot.holder, dict):  # a table's entries have slots of their own
            continue
        held = slot.holder if slot.key is None else (slot.key, slot.get())
        if any(mark in content for content in _contents(held, _DEEPEST) for mark in marks):
            untouched.put_back(slot)


def _marks_of(array: Any) -> Iterator[bytes]:
    """Bytes by which a copy of one of its rows is known."""
    if array.dtype == object:
        texts = (item.encode(errors="replace") if isinstance(item, str) else item for item in array.flat)
        yield from (text[: 8 * _TELLING_BYTES] for text in texts if len(text) >= _LEAST_TEXT)
    elif array.size:
        for row in array.reshape(len(array) if array.ndim > 1 else 1, -1):
            if len(set(start := row.tobytes()[:_TELLING_BYTES])) > 2:  # zeros and masks are found anywhere
                yield start


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, (str, bytes)):
        yield value.encode(errors="replace") if isinstance(value, str) else value
    elif is_torch(value):
        yield as_array(value.detach().cpu()).tobytes()
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
        yield value.tobytes()
    elif depth and isinstance(value, (dict, list, tuple, set, frozenset, collections.deque, np.ndarray)):
        items = value.flat if isinstance(value, np.ndarray) else value
        for item in items.items() if isinstance(items, dict) else items:
            yield from _contents(item, depth - 1)
