"""Ragged batching as NVIDIA's native backends do it: one flat tensor in, and outputs cut by an input's shapes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .structure import Array, Arrays


def merged(requests: Sequence[Arrays], ragged: Collection[str]) -> Arrays:
    """The requests as one batch, in which each of the `ragged` inputs is flat."""
    return {
        name: np.concatenate([request[name].ravel() if name in ragged else request[name] for request in requests])
        for name in requests[0]
    }


def batch_input(kind: str, sources: Sequence[Array], dtype: DTypeLike) -> Array:
    """A config's `batch_input`, from each request's `source_input`. Counts are per request, and shapes per row."""
    counts = [source.size for source in sources]
    shapes = [source.shape[1:] for source in sources for _ in source]
    by_kind: dict[str, ArrayLike] = {
        "BATCH_ELEMENT_COUNT": counts,
        "BATCH_ACCUMULATED_ELEMENT_COUNT": np.cumsum(counts),
        "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": np.cumsum([0, *counts]),
        "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": np.zeros(max(counts)),
        "BATCH_ITEM_SHAPE": shapes,
        "BATCH_ITEM_SHAPE_FLATTEN": np.ravel(shapes),
    }
    return np.array(by_kind[kind], dtype)


def scattered(output: Array, dims: Sequence[int], sources: Sequence[Array]) -> list[Array]:
    """Each request takes the next elements, whatever their shape was. So padding left in spoils all but the first."""
    flat = output.ravel()
    pieces = []
    start = 0
    for source in sources:
        shape = [source.shape[axis] if size < 0 else size for axis, size in enumerate([-1, *dims])]
        pieces.append(flat[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return pieces
