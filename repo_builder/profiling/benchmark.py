"""The benchmark table: one model at each batch size, timed in the worker with no server in the way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from repo_builder.accuracy.gate import Gate
from repo_builder.domain.measurements import Benchmark
from repo_builder.interfaces import Runner
from repo_builder.options import BuildOptions
from repo_builder.profiling import subjects
from repo_builder.profiling.subjects import Subject
from repo_builder.runtime.structure import Arrays
from repo_builder.system.latency import repeat, summarise
from repo_builder.worker.forks import Lost
from repo_builder.worker.host import Host

WARMUP_RUNS, TIMED_RUNS = 10, 100  # the most, unless the user states a number
_PATIENCE = 2.0  # seconds that a slow model may spend past its share, to get a figure at every batch size


def run(host: Host, subject: Subject, gate: Gate, seconds: float, log: Path) -> list[Benchmark | Lost]:
    def work() -> Iterator[Benchmark | Lost]:
        started = time.monotonic()
        inputs = subjects.batches(gate, gate.options.batch_sizes)
        runner, device = subjects.load(host, subject)
        # TorchScript profiles the first call, and compiles during the second. That is part of loading it.
        warmed = 2 if subject.backend == "torchscript" and gate.options.warmup_runs is None else 0
        repeat(partial(runner, inputs[min(inputs)]), warmed, warmed)
        left = max(seconds / 2, seconds - (time.monotonic() - started))
        yield from time_sizes(replace(subject, device=device), runner, inputs, gate.options, left, warmed)

    return subjects.isolated(host, subject, work, log, gate.options.step_timeout / 2)


def time_sizes(
    subject: Subject, runner: Runner, batches: dict[int, Arrays], options: BuildOptions, seconds: float, warmed: int = 0
) -> Iterator[Benchmark | Lost]:
    """Larger batches get more of the time, so that each size gets about as many runs. `warmed` are behind us."""
    deadline, row_seconds = time.monotonic() + seconds, 0.0
    for size, inputs in batches.items():
        left = deadline - time.monotonic()
        if options.timed_runs is None and 2 * size * row_seconds > left + _PATIENCE:
            yield Lost(f"had no time for batches of {size} or more; --timed-runs N would measure them")
            return
        share = max(0.0, left) * size**0.5 / sum(other**0.5 for other in batches if other >= size)
        call = partial(runner, inputs)
        warmup = _runs(call, options.warmup_runs, 1, WARMUP_RUNS, share / 4)
        affordable = 3 if 3 * min(warmup, default=0.0) / 1e3 < share + _PATIENCE / len(batches) else 1
        timings = _runs(call, options.timed_runs, affordable, TIMED_RUNS, share - sum(warmup) / 1e3)
        row_seconds = min(timings) / 1e3 / size
        shapes = {name: array.shape for name, array in inputs.items()}
        yield Benchmark(subject.name, subject.device, shapes, summarise(size, warmed + len(warmup), timings))
        warmed = 0


def _runs(call: Callable[[], object], stated: int | None, least: int, most: int, seconds: float) -> list[float]:
    return repeat(call, least, most, seconds) if stated is None else repeat(call, stated, stated)
