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
    ladder = _Ladder(time, patience)
    while not (rung := ladder.visit(start)):
        start //= 2
        if not start:
            return
    ladder.double(start, rung, top)
    if ladder.best - ladder.scores[start] < GAIN:
        ladder.halve(start)
    ladder.bisect()


class _Ladder:
    """The sizes that have been timed so far."""

    def __init__(self, time: Callable[[int], Rung | None], patience: int) -> None:
        self._time = time
        self._patience = patience
        self.scores: dict[int, float] = {}

    @property
    def best(self) -> float:
        return max(self.scores.values())

    def visit(self, size: int) -> Rung | None:
        rung = self._time(size)
        self.scores[size] = rung.score if rung else -math.inf
        return rung

    def double(self, size: int, rung: Rung | None, top: int) -> None:
        level_in_a_row = 0
        while rung and not rung.at_bound and size < top and level_in_a_row < self._patience:
            best_before = self.best
            size = min(2 * size, top)
            if size in self.scores:  # it did not fit
                return
            rung = self.visit(size)
            if self.scores[size] - best_before >= GAIN:
                level_in_a_row = 0
            else:
                level_in_a_row += 1

    def halve(self, size: int) -> None:
        level_in_a_row = 0
        while size > 1 and level_in_a_row <= self._patience:
            best_before = self.best
            size //= 2
            self.visit(size)
            gain = self.scores[size] - best_before
            if gain >= GAIN:
                level_in_a_row = 0
            elif gain > -2 * GAIN:
                level_in_a_row += 1
            else:
                return

    def bisect(self) -> None:
        """Between the best size and the next larger one, for as long as the rise up to the best promises a gain."""
        scores = self.scores
        good = max(scores, key=scores.__getitem__)
        below = max((size for size in scores if size < good), default=0)
        bad = min((size for size in scores if size > good), default=0)
        if not (below and bad and scores[good] - scores[bad] > GAIN):
            return
        slope = (scores[good] - scores[below]) / math.log(good / below)
        while bad - good > 1 and slope * math.log(bad / good) > GAIN:
            middle = (good + bad) // 2
            self.visit(middle)
            if scores[middle] > scores[good]:
                good = middle
            else:
                bad = middle
