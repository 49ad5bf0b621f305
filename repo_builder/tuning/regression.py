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

    rate(new)  # to warm each up
    rate(old)
    limit = math.log(max(1e-9, 1 - allowed / 100))
    gaps: list[float] = []
    while not _is_settled(gaps, limit):
        if len(gaps) % 2:  # the order turns, so that drift favours neither
            new_rate = rate(new)
            old_rate = rate(old)
        else:
            old_rate = rate(old)
            new_rate = rate(new)
        gaps.append(new_rate - old_rate)
    return 100 * (1 - math.exp(statistics.fmean(gaps)))


def _is_settled(gaps: Sequence[float], limit: float) -> bool:
    if len(gaps) < _LEAST:
        return False
    noise = 3 * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return len(gaps) >= _MOST or abs(statistics.fmean(gaps) - limit) >= noise
