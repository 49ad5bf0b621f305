"""Join and split named arrays along axis 0."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .structure import Arrays


def rows_of(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def shared_rows(*sides: Arrays) -> int | None:
    """The size of axis 0, if it is the same in all these arrays."""
    sizes = {len(array) for arrays in sides for array in arrays.values()}
    return sizes.pop() if len(sizes) == 1 else None


def join(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def take_rows(arrays: Arrays, start: int, stop: int) -> Arrays:
    return {name: array[start:stop] for name, array in arrays.items()}
