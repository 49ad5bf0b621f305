"""Find the batch size with the most throughput, in few trials."""

import math
from collections.abc import Callable
from dataclasses import dataclass

GAIN = math.log(1.03)  # less than this from doubling the batch is level


@dataclass(frozen=True)
class Rung:
    score: float  # the logarithm of the throughput
    at_bound: bool = False  # it had to shed load to meet the latency bound, so a larger batch would not fill


def climb(time: Callable[[int], Rung | None], start: int, top: int, patience: int = 2) -> None:
    """Time the sizes that matter. `time` gives None for one that does not fit in the memory, or in the time left.

    It doubles until `patience` sizes in a row are level, and halves if that gained nothing. Where throughput was still
    rising and then fell or did not fit, it bisects.
    """
    scores: dict[int, float] = {}

    def visit(size: int) -> Rung | None:
        rung = time(size)
        scores[size] = rung.score if rung else -math.inf
        return rung

    while not (rung := visit(start)):
        if not (start := start // 2):
            return
    size, level = start, 0
    while rung and not rung.at_bound and size < top and level < patience:
        best, size = max(scores.values()), min(2 * size, top)
        rung = None if size in scores else visit(size)
        level = 0 if scores[size] - best >= GAIN else level + 1
    size, level = start, 0 if max(scores.values()) - scores[start] < GAIN else patience + 1
    while size > 1 and level <= patience:
        best = max(scores.values())
        visit(size := size // 2)
        level = 0 if scores[size] - best >= GAIN else level + 1 if best - scores[size] < 2 * GAIN else patience + 1

    good = max(scores, key=scores.__getitem__)
    below, bad = max((s for s in scores if s < good), default=0), min((s for s in scores if s > good), default=0)
    if below and bad and scores[good] - scores[bad] > GAIN:
        slope = (scores[good] - scores[below]) / math.log(good / below)
        while bad - good > 1 and slope * math.log(bad / good) > GAIN:
            visit(middle := (good + bad) // 2)
            good, bad = (middle, bad) if scores[middle] > scores[good] else (good, middle)
