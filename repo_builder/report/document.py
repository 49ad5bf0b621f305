"""The content of report.json. The HTML and the Markdown are rendered from the same object."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from repo_builder.domain import (
    BuildResult,
    Candidate,
    OutputError,
    ServerInfo,
    StageCheck,
    Status,
    Sweep,
    TensorSpec,
    Trial,
)
from repo_builder.domain.drift import Drift
from repo_builder.domain.measurements import Benchmark, OperatorProfile, load
from repo_builder.options import BuildOptions, GateOptions
from repo_builder.report import releases, snippet, words
from repo_builder.report.releases import Previous
from repo_builder.system import machine
from repo_builder.workspace import Workspace

SCHEMA_VERSION = 1
_LOG_BYTES = 6000
_AS_THEY_ARE = (
    *("name", "backend", "precision", "status", "stage", "reason", "notes", "log", "reproduce", "max_abs_error"),
    *("fallback_ratio", "throughput", "p99_ms", "trial", "trials", "checks", "screened"),
)
_OF_THE_RESULT = (
    *("model", "version", "promoted", "chosen", "tied", "unchanged", "max_batch_size", "error", "notes", "server"),
    *("server_info", "sweep", "drift"),
)
_BEYOND = 1e12  # stands for any error where the gate allows none


@dataclass(frozen=True)
class Entry:
    """One candidate."""

    name: str
    backend: str
    precision: str
    status: Status
    stage: str | None
    reason: str | None
    notes: tuple[str, ...]
    log: Path | None
    log_tail: str | None
    reproduce: str | None
    max_abs_error: float | None
    allowed_error: float | None
    gate_share: float | None
    scores: dict[str, float]
    fallback_ratio: float | None
    throughput: float | None
    p99_ms: float | None
    speedup: float | None
    trial: Trial | None
    trials: tuple[Trial, ...]
    checks: tuple[StageCheck, ...]
    screened: bool

    @property
    def outcome(self) -> str:
        return "screened" if self.screened else self.status


@dataclass(frozen=True, kw_only=True)
class Criteria(GateOptions):
    """What the user asked of the winner. Each field is a flag."""

    objective: str = BuildOptions.objective
    max_latency_ms: float | None = None
    time_budget: float | None = None


@dataclass(frozen=True)
class CheckedCase:
    id: str
    kind: str
    title: str


@dataclass(frozen=True)
class Inspection:
    """What was learned from the native model."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    batch_limit: int
    batching: str
    has_verify: bool
    cases: tuple[CheckedCase, ...]
    dropped_probes: dict[str, str]


@dataclass(frozen=True)
class Report:
    """One build. docs/report.md explains each field."""

    schema_version: int
    model: str
    repository: Path
    verdict: str
    version: int | None
    promoted: str | None
    chosen: str | None
    tied: tuple[str, ...]
    unchanged: bool
    max_batch_size: int | None
    seconds: float
    error: str | None
    notes: tuple[str, ...]
    server: str | None
    server_info: ServerInfo | None
    server_caveat: str | None
    processor: str
    criteria: Criteria
    inspection: Inspection | None
    candidates: tuple[Entry, ...]
    benchmarks: tuple[Benchmark, ...]
    operator_profiles: tuple[OperatorProfile, ...]
    configs: dict[str, str]
    client_snippet: str | None
    perf_analyzer: str | None
    previous: Previous | None
    sweep: Sweep | None
    drift: Drift | None

    @property
    def winner(self) -> Entry | None:
        return next((entry for entry in self.candidates if entry.name == self.chosen), None)


def make(result: BuildResult, workspace: Workspace) -> Report:
    options = result.options or BuildOptions(result.model)
    measured = load(result.folder)
    configs, previous = releases.configs_and_previous(result, workspace)
    return Report(
        **{name: getattr(result, name) for name in _OF_THE_RESULT},
        schema_version=SCHEMA_VERSION,
        repository=result.repository.absolute(),
        verdict=_verdict(result),
        seconds=round(result.seconds, 1),
        server_caveat=words.server_caveat(result),
        processor=machine.cpu_name(),
        criteria=options.part(Criteria),
        inspection=_inspection(result),
        candidates=tuple(_entry(candidate, result, options) for candidate in words.ranked(result)),
        benchmarks=measured.benchmarks,
        operator_profiles=measured.operators,
        configs=configs,
        client_snippet=snippet.client(result) if result.promoted else None,
        perf_analyzer=shlex.join(result.perf_analyzer) or None,
        previous=previous,
    )


def _verdict(result: BuildResult) -> str:
    if result.promoted and result.unchanged:
        return f"{result.promoted} stays promoted as {words.promoted_as(result)}"
    if result.promoted:
        return f"Promoted {result.promoted} as {words.promoted_as(result)}"
    if result.chosen:
        return f"{result.chosen} won, and was not promoted"
    return "Nothing was promoted"


def _inspection(result: BuildResult) -> Inspection | None:
    reference = result.reference
    if not reference:
        return None
    signature = reference.signature
    probed = result.chain.reference if result.chain else reference
    return Inspection(
        inputs=signature.on_the_wire(signature.inputs),
        outputs=signature.on_the_wire(signature.outputs),
        batch_limit=signature.batch_limit,
        batching=signature.batching,
        has_verify=reference.has_verify or probed.has_verify,
        cases=tuple(CheckedCase(case.id, case.kind, case.title) for case in (*probed.cases, *probed.sequences)),
        dropped_probes=probed.dropped_probes,
    )


def _entry(candidate: Candidate, result: BuildResult, options: BuildOptions) -> Entry:
    allowed_error = None
    if _errors(candidate) and _has_tolerance(candidate, options):
        allowed_error = max(_errors(candidate), key=lambda error: error.max_abs).allowed
    return Entry(
        **{name: getattr(candidate, name) for name in _AS_THEY_ARE},
        log_tail=_log_tail(candidate),
        allowed_error=allowed_error,
        gate_share=gate_share(candidate, options),
        scores=words.scores_of(candidate),
        speedup=result.speedup(candidate),
    )


def _errors(candidate: Candidate) -> tuple[OutputError, ...]:
    """At the last stage that it reached."""
    if not candidate.checks:
        return ()
    return candidate.checks[-1].errors


def _has_tolerance(candidate: Candidate, options: BuildOptions) -> bool:
    """A lower precision that is judged by scores alone may be off by any amount."""
    by_scores = words.scores_of(candidate) and options.states_a_gate
    return not by_scores or options.atol is not None or options.rtol is not None


def gate_share(candidate: Candidate, options: BuildOptions) -> float | None:
    """How much of the tightest bound the samples used up: 0 is exact, and over 1 fails."""
    shares = []
    for error in _errors(candidate):
        if error.allowed is not None and _has_tolerance(candidate, options):
            shares.append(_share(error.max_abs, error.allowed))
        if options.max_l2 is not None:
            shares.append(_share(error.l2, options.max_l2))
    for key, score in words.scores_of(candidate).items():
        _, option = words.SCORES.get(key, (key, ""))
        bound = getattr(options, option, None)
        if bound is not None and key == "metric_drop":
            shares.append(_share(score, bound))
        elif bound is not None:  # a similarity, which is perfect at 1
            shares.append(_share(1 - score, 1 - bound))
    return max(shares, default=None)


def _share(used: float, allowed: float) -> float:
    if used <= 0:
        return 0.0
    if not allowed:
        return _BEYOND
    return min(_BEYOND, used / allowed)


def _log_tail(candidate: Candidate) -> str | None:
    """The report outlives the build's folder, and travels without it."""
    log = candidate.log
    if candidate.status != "failed" or not log or not log.is_file():
        return None
    with log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        tail = file.read().decode(errors="replace").strip()
    if start:
        return f"...{tail}"
    return tail
