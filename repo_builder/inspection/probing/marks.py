"""Find the value that marks a client's own padding. These are guesses: a graph that skips such places is checked."""

from collections.abc import Collection, Sequence

import numpy as np

from repo_builder.domain import Mark, Signature
from repo_builder.runtime.structure import Array, Arrays

_WORTHWHILE = 0.1  # the share of all places that must be padding
_MOST = 3  # guesses


def marks_in(samples: Sequence[Arrays], masks: Collection[str], signature: Signature) -> tuple[Mark, ...]:
    """Likeliest first: a mask before ids, and the end of a row before its start."""
    if not signature.batched or signature.states:
        return ()
    if any(spec.optional or spec.dtype == "object" for spec in signature.inputs):
        return ()
    marks = []
    for spec in sorted(signature.inputs, key=lambda spec: spec.name not in masks):
        if len(spec.shape) == 2 and (spec.name in masks or np.dtype(spec.dtype).kind in "iu"):
            rows = [row for sample in samples for row in sample[spec.name] if len(row) > 1]
            marks += [Mark(spec.name, value) for value in _repeated_at_an_end(rows)[:_MOST] if _pads(rows, value)]
    return tuple(marks[:_MOST])


def _repeated_at_an_end(rows: Sequence[Array]) -> list[int]:
    at_the_end = [int(row[-1]) for row in rows if row[-1] == row[-2]]
    at_the_start = [int(row[0]) for row in rows if row[0] == row[1]]
    return list(dict.fromkeys(at_the_end + at_the_start))


def _pads(rows: Sequence[Array], value: int) -> bool:
    """Whether it fills one end of the rows, and enough of them."""
    places = [row == value for row in rows]
    share = sum(map(np.count_nonzero, places)) / sum(map(len, places))
    return _WORTHWHILE <= share < 1 and all(np.count_nonzero(row[1:] != row[:-1]) < 2 for row in places)
