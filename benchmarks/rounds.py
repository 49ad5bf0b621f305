"""Compare rates on a machine whose speed drifts."""

import math
import statistics
from dataclasses import dataclass


def interleaved(timers, rounds):
    """Each timer's rate in each round, from {name: function}. The order turns, so that drift favours none."""
    rates = {name: [] for name in timers}
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            rates[name].append(timers[name]())
        order.reverse()
    return rates


def fastest(first, measure, finalists):
    """The fastest key of {key: one rate}. The best of many is also the luckiest, so the leaders are timed again."""
    leaders = sorted(first, key=first.get)[-finalists:]
    again = interleaved({key: lambda key=key: measure(key) for key in leaders}, 3)
    return max(again, key=lambda key: statistics.geometric_mean(again[key]))


@dataclass(frozen=True)
class Ratio:
    """A geometric mean of ratios, which prints with its 95% interval."""

    log: float
    variance: float
    freedom: int

    @classmethod
    def of(cls, over, under):
        logs = [math.log(a / b) for a, b in zip(over, under, strict=True)]
        return cls(statistics.fmean(logs), statistics.variance(logs) / len(logs), len(logs) - 1)

    @classmethod
    def mean(cls, ratios):
        variance = sum(ratio.variance for ratio in ratios) / len(ratios) ** 2
        return cls(statistics.fmean(ratio.log for ratio in ratios), variance, sum(ratio.freedom for ratio in ratios))

    def __str__(self):
        # A series for Student's t.
        student = 1.96 + 2.37 / self.freedom + 2.82 / self.freedom**2 + 3.4 / self.freedom**3
        mean, low, high = (math.exp(self.log + side * student * math.sqrt(self.variance)) for side in (0, -1, 1))
        return f"{mean:.2f} ({low:.2f} to {high:.2f})"
