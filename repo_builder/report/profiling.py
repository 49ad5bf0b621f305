"""Measure what the report shows beyond the search: the benchmark table, and the operators."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import BuildResult, Candidate
from repo_builder.errors import describe
from repo_builder.report import benchmark, measurements, operators
from repo_builder.report.measurements import NATIVE, Benchmark, Measurements, OperatorProfile
from repo_builder.report.subjects import Subject
from repo_builder.source.forks import Lost
from repo_builder.source.worker import Worker
from repo_builder.triton import sample
from repo_builder.workspace import Workspace

T = TypeVar("T")
log = logging.getLogger(__name__)
_BUDGET_SHARE = 0.1


def collect(worker: Worker, gate: Gate, result: BuildResult, *, has_native: bool) -> list[str]:
    """Save the measurements in the build's folder. Whatever goes wrong comes back as a note."""
    notes: list[str] = []
    try:
        _collect(worker, gate, result, has_native, notes)
    except Exception as error:
        log.debug("profiling failed", exc_info=True)
        notes.append(f"The report has no benchmark table: {describe(error)}.")
    return notes


def _collect(worker: Worker, gate: Gate, result: BuildResult, has_native: bool, notes: list[str]) -> None:
    assert result.folder
    if result.promoted:
        sample.remember(Workspace(result.repository, result.model))
    measured = sorted((c for c in result.candidates if c.passing and c.trial), key=lambda c: -(c.throughput or 0))
    if not measured:
        return
    folder = result.folder / measurements.FOLDER
    folder.mkdir(exist_ok=True)
    best = next((candidate for candidate in measured if candidate.name == result.chosen), measured[0])
    native = [Subject()] if has_native else []

    def attempt(what: str, subject: Subject, work: Callable[[], Iterable[T | Lost]]) -> list[T]:
        try:
            items = list(work())
        except Exception as error:
            items = [Lost(f"failed with {describe(error)}")]
        who = "the native model" if subject.name == NATIVE else subject.name
        notes.extend(f"{what} of {who} {item.reason.rstrip('.')}." for item in items if isinstance(item, Lost))
        return [item for item in items if not isinstance(item, Lost)]

    log.info("Timing each batch size for the report")
    timed = [*_subjects(_fastest_of_each_kind(measured, best)), *native]
    deadline = time.monotonic() + _BUDGET_SHARE * gate.options.time_budget
    rows: list[Benchmark] = []
    for done, subject in enumerate(timed):
        share = max(0.0, deadline - time.monotonic()) / (len(timed) - done)
        work = partial(worker.call, benchmark.run, subject, gate, share, folder / "log.txt")
        rows += attempt("The benchmark", subject, work)

    profiles: list[OperatorProfile] = []
    if gate.options.profile_ops:
        log.info("Profiling the operators")
        for subject in [*native, *_subjects([best])]:
            trace = folder / measurements.TRACES[subject.name != NATIVE]
            profile = partial(worker.call, operators.run, subject, gate, trace, folder / "log.txt")
            profiles += attempt("The operator profile", subject, profile)
    measurements.save(result.folder, Measurements(_with_speedups(rows), tuple(profiles)))


def _fastest_of_each_kind(ranked: Sequence[Candidate], best: Candidate) -> list[Candidate]:
    """For each backend the fastest at full precision, and the winner whatever it is."""
    kinds = {candidate.backend: candidate for candidate in reversed(ranked) if candidate.precision == "fp32"}
    others = [other for other in kinds.values() if (other.backend, other.precision) != (best.backend, best.precision)]
    return [*others, best]


def _subjects(candidates: Iterable[Candidate]) -> list[Subject]:
    """The Python backend's candidate is the native model."""
    return [Subject(c.name, c.backend, c.artifact) for c in candidates if c.backend != "python"]


def _with_speedups(rows: Sequence[Benchmark]) -> tuple[Benchmark, ...]:
    native = {row.latency.batch_size: row.latency.median_ms for row in rows if row.model == NATIVE}
    return tuple(
        replace(row, speedup=base / row.latency.median_ms) if (base := native.get(row.latency.batch_size)) else row
        for row in sorted(rows, key=lambda row: (row.latency.batch_size, row.model != NATIVE))
    )
