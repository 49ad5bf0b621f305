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

# The most, unless the user states a number.
WARMUP_RUNS = 10
TIMED_RUNS = 100
_PATIENCE = 2.0  # seconds that a slow model may spend past its share, to get a figure at every batch size


def run(subject: Profiled, seconds: float) -> list[Benchmark | Lost]:
    if subject.backend and subject.backend.in_process.time:
        return subject.run(partial(_with_its_tool, subject))
    return subject.run(partial(_in_process, subject, seconds))


def _in_process(subject: Profiled, seconds: float) -> Iterator[Benchmark | Lost]:
    options = subject.options
    started = time.monotonic()
    inputs = batches(subject.gate, options.batch_sizes)
    runner, device = subject.load()
    first_calls = 0
    if subject.backend and options.warmup_runs is None:
        first_calls = subject.backend.in_process.first_calls
    for _ in range(first_calls):
        runner(inputs[min(inputs)])
    seconds_left = max(seconds / 2, seconds - (time.monotonic() - started))  # loading may cost half the time at most
    yield from time_sizes(partial(Benchmark, subject.name, device), runner, inputs, options, seconds_left, first_calls)


def _with_its_tool(subject: Profiled) -> Iterator[Benchmark]:
    """For an artifact that only the server's tools can run."""
    assert subject.backend
    tool = subject.backend.in_process.time
    assert tool
    options = subject.options
    warmup_runs = WARMUP_RUNS if options.warmup_runs is None else options.warmup_runs
    runs = warmup_runs + (options.timed_runs or TIMED_RUNS)
    for size, inputs in batches(subject.gate, options.batch_sizes).items():
        timings = tool(subject.artifact, inputs, runs, subject.server, subject.folder)
        latency = summarise(size, warmup_runs, timings[warmup_runs:])
        yield Benchmark(subject.name, subject.server.device, _shapes(inputs), latency)


def _shapes(inputs: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in inputs.items()}


def time_sizes(
    row: Callable[..., Benchmark],
    runner: Runner,
    batches: dict[int, Arrays],
    options: ReportOptions,
    seconds: float,
    earlier_runs: int,
) -> Iterator[Benchmark | Lost]:
    """Larger batches get more of the time, so that each size gets about as many runs.

    `earlier_runs` were made while loading, and count towards the first size's warm-up.
    """
    deadline = time.monotonic() + seconds
    seconds_per_row = 0.0
    for size, inputs in batches.items():
        seconds_left = deadline - time.monotonic()
        if options.timed_runs is None and 2 * size * seconds_per_row > seconds_left + _PATIENCE:
            yield Lost(f"had no time for batches of {size} or more; --timed-runs N would measure them")
            return
        share = max(0.0, seconds_left) * size**0.5 / sum(other**0.5 for other in batches if other >= size)
        call = partial(runner, inputs)
        warmup_ms = _runs(call, options.warmup_runs, 1, WARMUP_RUNS, share / 4)
        seconds_per_run = min(warmup_ms, default=0.0) / 1e3
        least_runs = 1
        if 3 * seconds_per_run < share + _PATIENCE / len(batches):
            least_runs = 3
        timings_ms = _runs(call, options.timed_runs, least_runs, TIMED_RUNS, share - sum(warmup_ms) / 1e3)
        seconds_per_row = min(timings_ms) / 1e3 / size
        yield row(_shapes(inputs), summarise(size, earlier_runs + len(warmup_ms), timings_ms))
        earlier_runs = 0


def _runs(call: Callable[[], object], stated: int | None, least: int, most: int, seconds: float) -> list[float]:
    """The milliseconds of as many runs as the user stated, or else as fit in the time."""
    if stated is None:
        return repeat(call, least, most, seconds)
    return repeat(call, stated, stated)
