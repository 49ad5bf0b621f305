"""Measure what the report shows beyond the search: the benchmark table, and the operators."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from repo_builder.accuracy.gate import Gate
from repo_builder.backends.tensorrt import trtexec
from repo_builder.client import sample
from repo_builder.domain import BuildResult, Candidate, ServerInfo, measurements
from repo_builder.domain.measurements import NATIVE, Benchmark, Measurements, OperatorProfile
from repo_builder.errors import RepoBuilderError, describe
from repo_builder.options import DEFAULT_BUDGET
from repo_builder.profiling import benchmark, operators
from repo_builder.profiling.subjects import Subject
from repo_builder.worker.forks import Lost
from repo_builder.worker.parent import Worker
from repo_builder.workspace import Workspace

T = TypeVar("T")
log = logging.getLogger(__name__)
_BUDGET_SHARE = 0.1


def collect(worker: Worker, gate: Gate, result: BuildResult, *, has_native: bool) -> list[str]:
    """Save the measurements in the build's folder. Whatever goes wrong comes back as a note."""
    ranked = sorted((c for c in result.candidates if c.passing and c.trial), key=lambda c: -(c.throughput or 0))
    if not (ranked and result.folder and result.server_info):
        return []
    profiler = _Profiler(worker, gate, result.server_info, result.folder / measurements.FOLDER)
    try:
        if result.promoted:
            sample.remember(Workspace(result.repository, result.model))
        profiler.folder.mkdir(exist_ok=True)
        best = next((candidate for candidate in ranked if candidate.name == result.chosen), ranked[0])
        native = [Subject(device=result.server_info.device)] if has_native else []
        rows = profiler.benchmarks([*profiler.subjects([*_rivals(ranked, best), best]), *native])
        profiles = profiler.operators([*native, *profiler.subjects([best])]) if gate.options.profile_ops else ()
        measurements.save(result.folder, Measurements(rows, profiles))
    except Exception as error:
        log.debug("profiling failed", exc_info=True)
        profiler.notes.append(f"The report has no benchmark table: {describe(error)}.")
    return list(dict.fromkeys(profiler.notes))


def _rivals(ranked: Sequence[Candidate], best: Candidate) -> list[Candidate]:
    """Each backend's fastest at full precision, unless that is what `best` is."""
    plain = [c for c in reversed(ranked) if c.precision == "fp32" and not _is_accelerated(c)]
    fastest = {candidate.backend: candidate for candidate in plain}
    return [candidate for backend, candidate in fastest.items() if backend != best.backend or best not in plain]


def _speedup(row: Benchmark, rows: Iterable[Benchmark]) -> float | None:
    """Only over the native model on the same device: the GPU's gain is not the conversion's."""
    alike = (other for other in rows if (other.model, other.device, other.shapes) == (NATIVE, row.device, row.shapes))
    return next((native.latency.median_ms / row.latency.median_ms for native in alike), None)


def _is_accelerated(candidate: Candidate) -> bool:
    return bool(candidate.artifact and candidate.artifact.accelerator)


@dataclass(frozen=True)
class _Profiler:
    worker: Worker
    gate: Gate
    server: ServerInfo
    folder: Path
    notes: list[str] = field(default_factory=list)

    def subjects(self, candidates: Iterable[Candidate]) -> list[Subject]:
        subjects = []
        for candidate in candidates:
            if _is_accelerated(candidate):
                self.notes.append(f"{candidate.name} runs only inside the server, so it was measured there alone.")
            elif candidate.backend != "python":  # that one is the native model
                subjects.append(Subject(candidate.name, candidate.backend, candidate.artifact, self.server.device))
        return subjects

    def benchmarks(self, subjects: Sequence[Subject]) -> tuple[Benchmark, ...]:
        log.info("Timing each batch size for the report")
        deadline = time.monotonic() + _BUDGET_SHARE * (self.gate.options.time_budget or DEFAULT_BUDGET[0])
        rows: list[Benchmark] = []
        for done, subject in enumerate(subjects):
            share = max(0.0, deadline - time.monotonic()) / (len(subjects) - done)
            on_plan = partial(trtexec.benchmarks, subject, self.gate, self.server, self.folder)
            in_worker = partial(self.worker.call, benchmark.run, subject, self.gate, share, self.folder / "log.txt")
            rows += self._attempt("The benchmark", subject, on_plan if subject.backend == "tensorrt" else in_worker)
        rows.sort(key=lambda row: (row.latency.batch_size, row.model != NATIVE))
        return tuple(replace(row, speedup=_speedup(row, rows)) for row in rows)

    def operators(self, subjects: Sequence[Subject]) -> tuple[OperatorProfile, ...]:
        log.info("Profiling the operators")
        profiles: list[OperatorProfile] = []
        for subject in subjects:
            trace = self.folder / measurements.TRACES[subject.name != NATIVE]
            on_plan = partial(trtexec.layers, subject, self.gate, self.server, trace)
            in_worker = partial(self.worker.call, operators.run, subject, self.gate, trace, self.folder / "log.txt")
            profiles += self._attempt("The profile", subject, on_plan if subject.backend == "tensorrt" else in_worker)
        return tuple(profiles)

    def _attempt(self, what: str, subject: Subject, work: Callable[[], Iterable[T | Lost]]) -> list[T]:
        items: list[T | Lost] = []
        try:
            items.extend(work())
        except Exception as error:
            items.append(Lost(f"failed: {error if isinstance(error, RepoBuilderError) else describe(error)}"))
        who = "the native model" if subject.name == NATIVE else subject.name
        self.notes.extend(f"{what} of {who} {item.reason.rstrip('.')}." for item in items if isinstance(item, Lost))
        return [item for item in items if not isinstance(item, Lost)]
