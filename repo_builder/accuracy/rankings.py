"""Compare a classifier's ranked labels, where rounding alone decides the order of those that tie."""

import numpy as np

from repo_builder.runtime.structure import Array, Arrays


def with_ties_as_expected(got: Arrays, want: Arrays, allowance: Array | float) -> Arrays:
    """`got`, with the expected label wherever its own has a native score within `allowance` of that one's.

    The scores are left to be compared as they are.
    """
    if any(name not in got or got[name].shape != want[name].shape for name in want):
        return got
    allowed = np.broadcast_to(allowance, want["scores"].shape)
    labels = got["labels"].copy()
    best = got["label"].copy()
    for row, place in np.argwhere(got["labels"] != want["labels"]):
        label = got["labels"][row, place]
        scores = want["scores"][row]
        native = scores[want["labels"][row] == label]
        if not native.size:  # a label past the last one has at most that one's score
            native = scores[-1:]
        is_repeated = np.count_nonzero(got["labels"][row] == label) > native.size
        if not is_repeated and np.abs(native - scores[place]).min() <= allowed[row, place]:
            labels[row, place] = want["labels"][row, place]
    is_first = best == got["labels"][:, 0]
    best[is_first] = labels[is_first, 0]
    return {**got, "labels": labels, "label": best}
