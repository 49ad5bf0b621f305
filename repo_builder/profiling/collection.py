"""Measure what the report shows beyond the search: the benchmark table, and the operators."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from repo_builder.accuracy.gate import Gate
from repo_builder.backends import BACKENDS
from repo_builder.domain import BuildResult, Candidate, is_native, measurements
from repo_builder.domain.measurements import NATIVE, Benchmark, Measurements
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
    ranked = sorted((c for c in result.candidates if c.passing and c.trial), key=lambda c: -(c.throughput or 0))
    if not (ranked and result.folder and result.server_info):
        return []
    native = Profiled(cast(Network, network), None, gate, result.server_info, result.folder / measurements.FOLDER)
    natives, notes = [native] if network else [], list[str]()

    def subjects(candidates: Iterable[Candidate]) -> Iterator[Profiled]:
        for candidate in (c for c in candidates if not is_native(c.backend)):
            if _needs_the_server(candidate):
                notes.append(f"{candidate.name} runs only inside the server, so it was measured there alone.")
            else:
                yield replace(native, candidate=candidate)

    def attempt(what: str, run: Callable[..., list[T | Lost]], subject: Profiled, *args: float) -> list[T]:
        try:
            items = worker.call(run, subject, *args)
        except RepoBuilderError as error:
            items = [Lost(f"failed: {error}")]
        who = subject.name if subject.candidate else "the native model"
        notes.extend(f"{what} of {who} {item.reason.rstrip('.')}." for item in items if isinstance(item, Lost))
        return [item for item in items if not isinstance(item, Lost)]

    try:
        native.folder.mkdir(exist_ok=True)
        best = next((candidate for candidate in ranked if candidate.name == result.chosen), ranked[0])
        log.info("Timing each batch size for the report")
        timed, rows, profiles = [*subjects([*_rivals(ranked, best), best]), *natives], [], []
        deadline = time.monotonic() + _BUDGET_SHARE * (gate.options.time_budget or DEFAULT_BUDGET[0])
        for done, subject in enumerate(timed):
            share = max(0.0, deadline - time.monotonic()) / (len(timed) - done)
            rows += attempt("The benchmark", benchmark.run, subject, share)
        rows.sort(key=lambda row: (row.latency.batch_size, row.model != NATIVE))
        if gate.options.profile_ops:
            log.info("Profiling the operators")
            profiles = [p for s in (*natives, *subjects([best])) for p in attempt("The profile", operators.run, s)]
        table = tuple(replace(row, speedup=_speedup(row, rows)) for row in rows)
        measurements.save(result.folder, Measurements(table, tuple(profiles)))
    except Exception as error:
        log.debug("profiling failed", exc_info=True)
        notes.append(f"The report has no benchmark table: {describe(error)}.")
    return list(dict.fromkeys(notes))


def _rivals(ranked: Sequence[Candidate], best: Candidate) -> list[Candidate]:
    """Each backend's fastest at full precision, unless that is what `best` is."""
    plain = [c for c in reversed(ranked) if c.precision == "fp32" and not (c.artifact and c.artifact.accelerator)]
    fastest = {candidate.backend: candidate for candidate in plain}
    return [candidate for backend, candidate in fastest.items() if backend != best.backend or best not in plain]


def _speedup(row: Benchmark, rows: Iterable[Benchmark]) -> float | None:
    """Only over the native model on the same device: the GPU's gain is not the conversion's."""
    alike = (other for other in rows if (other.model, other.device, other.shapes) == (NATIVE, row.device, row.shapes))
    return next((native.latency.median_ms / row.latency.median_ms for native in alike), None)


def _needs_the_server(candidate: Candidate) -> bool:
    backend = BACKENDS[candidate.backend]
    return bool(candidate.artifact and candidate.artifact.accelerator) or not (
        backend.in_process.load or backend.in_process.time
    )
