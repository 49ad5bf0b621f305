"""Measure what the report shows beyond the search: the benchmark table, and the operators."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

from repo_builder.accuracy.gate import Gate
from repo_builder.backends import BACKENDS
from repo_builder.domain import BuildResult, Candidate, is_native, measurements
from repo_builder.domain.measurements import NATIVE, Benchmark, Measurements, OperatorProfile
from repo_builder.errors import RepoBuilderError, describe
from repo_builder.interfaces import Network
from repo_builder.options import DEFAULT_BUDGET
from repo_builder.profiling import benchmark, operators
from repo_builder.profiling.subjects import Profiled
from repo_builder.worker.forks import Lost
from repo_builder.worker.parent import Worker

T = TypeVar("T")
log = logging.getLogger(__name__)
_BUDGET_SHARE = 0.1


def collect(worker: Worker, network: Network | None, gate: Gate, result: BuildResult) -> list[str]:
    """Save the measurements in the build's folder. Whatever goes wrong comes back as a note."""
    ranked = [candidate for candidate in result.candidates if candidate.passing and candidate.trial]
    ranked.sort(key=lambda candidate: -(candidate.throughput or 0))
    if not (ranked and result.folder and result.server_info and result.options):
        return []
    best = next((candidate for candidate in ranked if candidate.name == result.chosen), ranked[0])
    folder = result.folder / measurements.FOLDER
    native = Profiled(cast(Network, network), None, gate, result.server_info, folder, result.options)
    natives = [native] if network else []
    collector = _Collector(worker, native)
    try:
        folder.mkdir(exist_ok=True)
        log.info("Timing each batch size for the report")
        table = collector.benchmarks([*collector.subjects([*_rivals(ranked, best), best]), *natives])
        profiles: list[OperatorProfile] = []
        if result.options.profile_ops:
            log.info("Profiling the operators")
            for subject in [*natives, *collector.subjects([best])]:
                profiles += collector.attempt("The profile", operators.run, subject)
        measurements.save(result.folder, Measurements(table, tuple(profiles)))
    except Exception as error:
        log.debug("profiling failed", exc_info=True)
        collector.notes.append(f"The report has no benchmark table: {describe(error)}.")
    return list(dict.fromkeys(collector.notes))


@dataclass
class _Collector:
    """Runs measurements in the worker, and keeps a note of each that could not be made."""

    worker: Worker
    native: Profiled
    notes: list[str] = field(default_factory=list)

    def subjects(self, candidates: Iterable[Candidate]) -> list[Profiled]:
        """Those that run with no server, and are not just the native model."""
        subjects = []
        for candidate in candidates:
            if is_native(candidate.backend):
                continue
            if _needs_the_server(candidate):
                self.notes.append(f"{candidate.name} runs only inside the server, so it was measured there alone.")
            else:
                subjects.append(replace(self.native, candidate=candidate))
        return subjects

    def attempt(self, what: str, run: Callable[..., list[T | Lost]], subject: Profiled, *args: float) -> list[T]:
        try:
            items = self.worker.call(run, subject, *args)
        except RepoBuilderError as error:
            items = [Lost(f"failed: {error}")]
        who = subject.name if subject.candidate else "the native model"
        self.notes += [f"{what} of {who} {item.reason.rstrip('.')}." for item in items if isinstance(item, Lost)]
        return [item for item in items if not isinstance(item, Lost)]

    def benchmarks(self, subjects: Sequence[Profiled]) -> tuple[Benchmark, ...]:
        """Each subject gets an equal share of the time that is left."""
        budget = self.native.options.time_budget or DEFAULT_BUDGET[0]
        deadline = time.monotonic() + _BUDGET_SHARE * budget
        rows: list[Benchmark] = []
        for done, subject in enumerate(subjects):
            share = max(0.0, deadline - time.monotonic()) / (len(subjects) - done)
            rows += self.attempt("The benchmark", benchmark.run, subject, share)
        rows.sort(key=lambda row: (row.latency.batch_size, row.model != NATIVE))
        return tuple(replace(row, speedup=_speedup(row, rows)) for row in rows)


def _rivals(ranked: Sequence[Candidate], best: Candidate) -> list[Candidate]:
    """Each backend's fastest at full precision, unless that is what `best` is."""
    slowest_first = [
        candidate for candidate in reversed(ranked) if candidate.precision == "fp32" and not _is_accelerated(candidate)
    ]
    fastest = {candidate.backend: candidate for candidate in slowest_first}
    if best in slowest_first:
        del fastest[best.backend]
    return list(fastest.values())


def _speedup(row: Benchmark, rows: Iterable[Benchmark]) -> float | None:
    """Only over the native model on the same device: the GPU's gain is not the conversion's."""
    for other in rows:
        if other.model == NATIVE and other.device == row.device and other.shapes == row.shapes:
            return other.latency.median_ms / row.latency.median_ms
    return None


def _is_accelerated(candidate: Candidate) -> bool:
    return bool(candidate.artifact and candidate.artifact.accelerator)


def _needs_the_server(candidate: Candidate) -> bool:
    in_process = BACKENDS[candidate.backend].in_process
    return _is_accelerated(candidate) or not (in_process.load or in_process.time)
