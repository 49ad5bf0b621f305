"""What the profiler measured. It is kept in the build's folder, so that the report can be written again."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from repo_builder.system import stored
from repo_builder.system.latency import Latency

NATIVE = "native"
FOLDER = "profile"
TRACES = ("report.native.trace.json", "report.winner.trace.json")
_FILE = "measurements.json"
_FORMAT = 1
_SHOWN_OPERATORS = 15


@dataclass(frozen=True)
class Benchmark:
    """One model at one batch size, with no server."""

    model: str  # NATIVE, or a candidate's name
    device: str
    shapes: dict[str, tuple[int, ...]]
    latency: Latency
    speedup: float | None = None  # the native model's median time over this one's


@dataclass(frozen=True)
class Spent:
    """What a profiler saw."""

    profiler: str
    runs: int
    entries: list[tuple[str, int, float]]  # names, calls and milliseconds over all the runs; a name may come again


@dataclass(frozen=True)
class Operator:
    name: str
    calls: float  # in one run
    ms: float  # in one run, without the operators that it calls
    share: float


@dataclass(frozen=True)
class OperatorProfile:
    model: str
    profiler: str
    batch_size: int
    runs: int
    total_ms: float  # of all the operators in one run, listed or not
    operators: tuple[Operator, ...]  # the costliest
    trace: str  # a file name


@dataclass(frozen=True)
class Measurements:
    benchmarks: tuple[Benchmark, ...] = ()
    operators: tuple[OperatorProfile, ...] = ()


def rank_operators(model: str, batch_size: int, spent: Spent, trace: Path) -> OperatorProfile:
    calls = Counter[str]()
    times: dict[str, float] = {}
    for name, number, ms in spent.entries:
        calls[name] += number
        times[name] = times.get(name, 0.0) + ms
    total = sum(times.values())
    costliest = sorted(times, key=lambda name: times[name], reverse=True)[:_SHOWN_OPERATORS]
    operators = tuple(
        Operator(name, calls[name] / spent.runs, times[name] / spent.runs, share=times[name] / (total or 1))
        for name in costliest
    )
    return OperatorProfile(model, spent.profiler, batch_size, spent.runs, total / spent.runs, operators, trace.name)


def save(build: Path, measurements: Measurements) -> None:
    stored.save(build / FOLDER / _FILE, measurements, _FORMAT)


def load(build: Path | None) -> Measurements:
    if not (build and (build / FOLDER / _FILE).is_file()):
        return Measurements()
    return stored.load(build / FOLDER / _FILE, Measurements, _FORMAT)
