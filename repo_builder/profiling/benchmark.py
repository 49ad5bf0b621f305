"""The benchmark table: one model at each batch size, timed in the worker with no server in the way."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from repo_builder.domain.measurements import Benchmark
from repo_builder.interfaces import Runner
from repo_builder.options import ReportOptions
from repo_builder.profiling.subjects import Profiled, batches
from repo_builder.runtime.structure import Arrays
from repo_builder.system.latency import repeat, summarise
from repo_builder.worker.forks import Lost

WARMUP_RUNS, TIMED_RUNS = 10, 100  # the most, unless the user states a number
_PATIENCE = 2.0  # seconds that a slow model may spend past its share, to get a figure at every batch size


def run(subject: Profiled, seconds: float) -> list[Benchmark | Lost]:
    options, backend = subject.gate.options, subject.backend

    def in_process() -> Iterator[Benchmark | Lost]:
        started = time.monotonic()
        inputs, (runner, device) = batches(subject.gate, options.batch_sizes), subject.load()
        warmed = backend.in_process.first_calls if backend and options.warmup_runs is None else 0
        repeat(partial(runner, inputs[min(inputs)]), warmed, warmed)
        left = max(seconds / 2, seconds - (time.monotonic() - started))
        yield from time_sizes(partial(Benchmark, subject.name, device), runner, inputs, options, left, warmed)

    def with_its_tool() -> Iterator[Benchmark]:
        assert backend and backend.in_process.time  # noqa: PT018
        warmup = WARMUP_RUNS if options.warmup_runs is None else options.warmup_runs
        runs = warmup + (options.timed_runs or TIMED_RUNS)
        for size, inputs in batches(subject.gate, options.batch_sizes).items():
            timings = backend.in_process.time(subject.artifact, inputs, runs, subject.server, subject.folder)[warmup:]
            yield Benchmark(subject.name, subject.server.device, _shapes(inputs), summarise(size, warmup, timings))

    return subject.run(with_its_tool if backend and backend.in_process.time else in_process)


def _shapes(inputs: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in inputs.items()}


def time_sizes(
    row: Callable[..., Benchmark],
    runner: Runner,
    batches: dict[int, Arrays],
    options: ReportOptions,
    seconds: float,
    warmed: int,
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
        yield row(_shapes(inputs), summarise(size, warmed + len(warmup), timings))
        warmed = 0


def _runs(call: Callable[[], object], stated: int | None, least: int, most: int, seconds: float) -> list[float]:
    return repeat(call, least, most, seconds) if stated is None else repeat(call, stated, stated)
