"""Time one call at a time, and sum the timings up."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Latency:
    """Repeated runs of one input."""

    batch_size: int
    warmup_runs: int
    timed_runs: int
    mean_throughput: float  # samples a second
    median_throughput: float
    mean_ms: float
    median_ms: float
    p90_ms: float
    p99_ms: float
    std_ms: float | None  # None after a single run
    timings_ms: tuple[float, ...]


def summarise(batch_size: int, warmup_runs: int, timings_ms: Sequence[float]) -> Latency:
    mean = statistics.fmean(timings_ms)
    median, p90, p99 = (float(value) for value in np.percentile(timings_ms, (50, 90, 99)))
    return Latency(
        batch_size=batch_size,
        warmup_runs=warmup_runs,
        timed_runs=len(timings_ms),
        mean_throughput=1e3 * batch_size / mean,  # all the samples over all the time, not a mean of rates
        median_throughput=1e3 * batch_size / median,
        mean_ms=mean,
        median_ms=median,
        p90_ms=p90,
        p99_ms=p99,
        std_ms=statistics.stdev(timings_ms) if len(timings_ms) > 1 else None,
        timings_ms=tuple(timings_ms),
    )


def repeat(call: Callable[[], object], least: int, most: int, seconds: float = 0.0) -> list[float]:
    """Each call's milliseconds. After `least` calls, it stops before one that would end past `seconds`."""
    timings: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(timings) < most:
        started = time.perf_counter()
        if len(timings) >= least and started + min(timings, default=0.0) / 1e3 >= deadline:
            break
        call()
        timings.append(max(1e-6, round(1e3 * (time.perf_counter() - started), 6)))
    return timings
