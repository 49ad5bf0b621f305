"""What a build found out, as `build()` returns it and result.json stores it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from repo_builder.domain.candidate import Candidate, is_native
from repo_builder.domain.chain import Chain
from repo_builder.domain.drift import Drift
from repo_builder.domain.kinds import REQUESTS, KindFacts
from repo_builder.domain.signature import Reference
from repo_builder.options import BuildOptions


@dataclass(frozen=True)
class ServerInfo:
    """Which Triton did the checking."""

    kind: str  # "embedded", "local" or "container"
    version: str
    cpus: int
    device: str = "cpu"
    image: str | None = None  # for a container
    engine: str | None = None  # "docker" or "podman"
    home: Path | None = None  # a local Triton's folder
    gpu: str | None = None  # the first GPU's name
    gpus: int = 0
    compute_capability: str | None = None
    tensorrt: str | None = None  # the version that the server's backend runs
    image_id: str | None = None  # what `image` named at the time, since a tag can move
    gpu_memory_mb: int | None = None  # MiB that each GPU has
    #: By Triton's name, the backends that this server is known to be unable to run, and why. It is not stored.
    missing_backends: Mapping[str, str] = field(
        default_factory=dict, compare=False, repr=False, metadata={"exclude": True}
    )


@dataclass(frozen=True)
class SweepPoint:
    """One candidate at one concurrency, as perf_analyzer measured it."""

    candidate: str
    concurrency: int
    throughput: float
    p50_ms: float
    p99_ms: float
    between_tokens_ms: float | None = None  # as in a Trial


@dataclass(frozen=True)
class Sweep:
    """What `build-repo compare` found."""

    points: tuple[SweepPoint, ...]
    folder: Path  # holds perf_analyzer's CSV files
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Searched:
    """The search that chose a candidate and its config. After a retrain, that was for an earlier release."""

    key: str  # of all that decides its outcome, but for the values of the weights and the samples
    throughput: float  # that it won with


@dataclass(frozen=True)
class BuildResult:
    """Everything that a build found out."""

    model: str
    repository: Path
    version: int | None = None
    promoted: str | None = None
    chosen: str | None = None  # the winner, even if --no-promote kept it out of the repository
    tied: tuple[str, ...] = ()  # the other candidates whose speed could not be told from its
    max_batch_size: int | None = None
    unchanged: bool = False  # the version that was promoted already is the winner again
    seconds: float = 0.0
    error: str | None = None
    candidates: tuple[Candidate, ...] = ()
    notes: tuple[str, ...] = ()
    server_info: ServerInfo | None = None
    options: BuildOptions | None = None
    reference: Reference | None = None
    chain: Chain | None = None  # for a model with pre- or post-processing
    fingerprint: str | None = None  # of all that decides the result; None if the model cannot be hashed
    #: perf_analyzer's command line for the promoted model, once `build-repo serve` runs.
    perf_analyzer: tuple[str, ...] = ()
    sweep: Sweep | None = None  # once `build-repo compare` has run
    report: Path | None = None  # report.html
    folder: Path | None = None  # this build's logs, cases and artifacts
    config_difference: str | None = None  # for an adopted folder: a unified diff
    kept_versions: tuple[int, ...] = ()  # and those that it serves, whatever the release's number
    requires: tuple[str, ...] = ()  # and the models that it calls, which have releases of their own
    unchecked: str | None = None  # why it was carried over without a check
    search: Searched | None = None
    labels: tuple[str, ...] = ()  # the model's own classes, in the order of its scores
    drift: Drift | None = None  # from the release that it replaces
    #: For an adoption: the result of each model, after those that it calls. Each is stored by itself.
    models: tuple["BuildResult", ...] = field(default=(), compare=False, repr=False, metadata={"exclude": True})

    @property
    def format_version(self) -> int:
        if not self.reference:
            return 1
        post_has_context = self.chain and self.chain.post and self.chain.post.context
        if self.reference.made_up or post_has_context:
            return max(2, self.reference.signature.format_version)
        return self.reference.signature.format_version

    @property
    def kind(self) -> KindFacts:
        """A build that ended before it knew its model is reported like one of the usual kind."""
        if not self.reference:
            return REQUESTS
        return self.reference.signature.kind

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        if self.unchecked:
            return "unchecked"
        if self.unchanged:
            return "unchanged"
        if self.promoted:
            return "promoted"
        if self.chosen or not any(model.version for model in self.models):
            return "passed"
        return "unchanged" if all(model.unchanged for model in self.models) else "promoted"  # a whole repository

    @property
    def server(self) -> str | None:
        return self.server_info.kind if self.server_info else None

    @property
    def winner(self) -> Candidate | None:
        return next((candidate for candidate in self.candidates if candidate.status == "promoted"), None)

    def speedup(self, candidate: Candidate) -> float | None:
        """Throughput over that of the native code on Triton's Python backend: 1 if the gap is within the noise."""
        native = next((c.trial for c in self.candidates if is_native(c.backend) and c.trial), None)
        if not (native and candidate.trial):
            return None
        return candidate.trial.gain_over(native)

    def untuned_speedup(self, candidate: Candidate) -> float | None:
        """The same, with both under the config that every candidate is first timed with."""
        native = self.baseline
        if not (native and candidate.trials) or len(native.trials[0].windows) < 2:  # one may have been disturbed
            return None
        return candidate.trials[0].gain_over(native.trials[0])

    @property
    def baseline(self) -> Candidate | None:
        return next((c for c in self.candidates if is_native(c.backend) and c.trials), None)
