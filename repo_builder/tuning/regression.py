"""Time a new model beside the one that it would replace."""

import math
import statistics
from collections.abc import Sequence

from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Model
from repo_builder.tuning import load

_LEAST, _MOST, _SECONDS = 4, 16, 0.5


def slowdown(new: Model, old: Model, requests: Sequence[Arrays], clients: int, allowed: float) -> float:
    """The percentage of throughput that is lost. Rounds go on while noise could put it either side of `allowed`."""

    def rate(model: Model) -> float:
        return math.log(load.measure(model, requests, clients, _SECONDS, 60).throughput)

    rate(new), rate(old)
    gaps, limit = list[float](), math.log(max(1e-9, 1 - allowed / 100))
    while len(gaps) < _LEAST or (
        len(gaps) < _MOST and abs(statistics.fmean(gaps) - limit) < 3 * statistics.stdev(gaps) / math.sqrt(len(gaps))
    ):
        gaps.append(rate(new) - rate(old) if len(gaps) % 2 else -rate(old) + rate(new))
    return 100 * (1 - math.exp(statistics.fmean(gaps)))
