"""A way to serve the model: its files, its settings, and how it fared."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from repo_builder.domain.signature import TensorSpec

Status = Literal["promoted", "passed", "failed", "skipped"]
NATIVE_BACKEND, ORIGINAL_BACKEND = "python", "original"


def is_native(backend: str) -> bool:
    """Whether this backend serves the user's own code or folder, against which every speed-up is stated."""
    return backend in (NATIVE_BACKEND, ORIGINAL_BACKEND)


@dataclass(frozen=True)
class OutputError:
    """How far one output of one case is from the native answer, over the positions where both are finite."""

    case: str
    output: str
    max_abs: float
    max_rel: float  # max_abs over the output's scale
    l2: float
    cosine: float
    allowed: float | None  # the absolute error that the tolerance allows at the worst position


@dataclass(frozen=True)
class StageCheck:
    """The gate's verdict on one stage: "exported", "optimised", "converted", "served" or "ensemble"."""

    stage: str
    cases: int
    errors: tuple[OutputError, ...] = ()  # for every sample and output
    worst_sample: str | None = None
    fault: str | None = None
    failed_case: str | None = None
    #: Served stage of a batched model: whether the server's statistics show that requests were merged.
    merged: bool | None = None
    #: For a lower precision: the least "cosine", the "top1" agreement and the "metric_drop" that it was judged by.
    scores: dict[str, float] = field(default_factory=dict)
    nan_note: str | None = None  # served stage: how it treats NaN in an input otherwise than the native model
    note: str | None = None  # what was excused, to follow the candidate's name


@dataclass(frozen=True)
class Guard:
    """How an artifact keeps one request's fault from the others. `backends/guards` has the files that this is about."""

    #: The inputs that a step checks before the network. It hands the first one on.
    reads: tuple[str, ...] = ()
    #: The network's further outputs, from which a step after it tells whether to refuse a request.
    evidence: tuple[TensorSpec, ...] = ()
    reads_after: tuple[str, ...] = ()  # the inputs that this later step needs too
    #: If the network has a graph of its own, with the checks taken out: the model's outputs as that states them.
    outputs: tuple[TensorSpec, ...] = ()
    why_alone: str | None = None  # what can fail and cannot be checked, so that requests must not be merged


@dataclass(frozen=True)
class Artifact:
    """A converted model, and what it says about itself."""

    folder: Path  # holds what goes into a version folder
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: Backend-specific facts that the config check needs, such as an ONNX file's opset.
    facts: dict[str, Any] = field(default_factory=dict)
    optimise: bool = True  # whether the runtime may rewrite the graph
    accelerator: str | None = None  # ONNX Runtime's, on a GPU
    device: str = "cpu"  # where it is served; "model" if that chooses for itself
    key: str = ""  # of all that decided its files
    seconds: float = 0.0  # to answer a few samples in process: enough to choose between two exports
    confined: bool = False  # it refuses sizes outside the ranges that --shape states
    is_base: bool = True  # whether routes that do not name it may start from it
    guard: Guard | None = None  # None until it has been searched for what can fail

    @property
    def merges(self) -> bool:
        """False if a bad request would fail those that are merged with it."""
        return not (self.guard and self.guard.why_alone)


@dataclass(frozen=True)
class StageConfig:
    """The serving settings of an ensemble's pre- and post-processing."""

    instances: int = 1
    merge: bool = False  # whether a stage runs several requests as one batch, which pads them to one length
    queue_delay_us: int = 0

    def __str__(self) -> str:
        words = f"stages with {count(self.instances, 'instance')}"
        if self.merge:
            words += ", merging requests"
            if self.queue_delay_us:
                words += f" for {self.queue_delay_us} us"
        return words


@dataclass(frozen=True)
class ServingConfig:
    """The serving settings that the search chooses."""

    max_batch_size: int
    instances: int = 1
    threads: int = 1
    queue_delay_us: int = 0
    stages: StageConfig | None = None
    preferred_batch: int | None = None  # requests are merged up to this size only, though one may hold more rows
    cuda_graphs: bool = False

    @property
    def batch(self) -> int:
        """The most rows that the batcher puts together."""
        return self.preferred_batch or self.max_batch_size or 1

    def __str__(self) -> str:
        return self.in_words()

    def in_words(self, unbatched: str = "no batching") -> str:
        threads = count(self.threads, "thread") if self.threads else "default threads"
        batching = f"max batch {self.max_batch_size}" if self.max_batch_size else unbatched
        words = f"{count(self.instances, 'instance')} of {threads}, {batching}"
        if self.preferred_batch:
            words += f", merging up to {self.preferred_batch}"
        if self.queue_delay_us:
            words += f", queue delay {self.queue_delay_us} us"
        if self.cuda_graphs:
            words += ", CUDA graphs"
        if self.stages:
            words += f"; {self.stages}"
        return words


@dataclass(frozen=True)
class Settings:
    """What a backend puts in a model's config."""

    parameters: dict[str, str] = field(default_factory=dict)
    accelerators: dict[str, dict[str, str]] = field(default_factory=dict)  # for a GPU, in the order to try them
    graph_level: int | None = None
    inputs: tuple[TensorSpec, ...] = ()  # where the artifact takes less than the model does
    platform: str | None = None  # where the backend does not imply it
    ragged: tuple[str, ...] = ()  # the inputs that merge whatever their shapes
    scattered: dict[str, str] = field(default_factory=dict)  # outputs, each with the input whose shapes cut it
    squeezed: tuple[str, ...] = ()  # the outputs whose axes of size 1 the backend drops, for Triton to put back
    profiles: int = 1  # how many of a plan's optimisation profiles each instance uses
    #: The inputs' shapes for each kind of request that runs other kernels than the rest, which the gate must so reach.
    landmarks: tuple[tuple[tuple[int, ...], ...], ...] = ()


@dataclass(frozen=True)
class Trial:
    """One candidate measured under one config."""

    config: ServingConfig
    clients: int
    throughput: float  # samples a second
    interval: tuple[float, float]  # about 95%, for the throughput
    p50_ms: float
    p99_ms: float
    windows: tuple[float, ...]  # the throughput in each timed window
    requests: int
    mean_batch: float  # rows per execution, from the server's statistics
    #: Mean time per request in "queue", "input", "compute" and "output", from the server's statistics.
    server_ms: dict[str, float] = field(default_factory=dict)
    gpu_memory_mb: int | None = None  # MiB of each GPU, under load
    #: For generated text. Its throughput is then in tokens, and its latencies are to the first.
    between_tokens_ms: float | None = None
    noise: float = 0.0  # how far chance may have moved the logarithm of the throughput; 0 if that was not recorded

    def gain_over(self, baseline: Trial) -> float:
        """The ratio of their rates, or exactly 1 where noise alone could have made the difference."""
        ratio = self.throughput / baseline.throughput
        if abs(math.log(ratio)) > math.hypot(self.noise, baseline.noise):
            return ratio
        return 1.0

    @property
    def config_in_words(self) -> str:
        if self.between_tokens_ms is None:
            return str(self.config)
        return self.config.in_words("batched by its engine")


@dataclass(frozen=True)
class Candidate:
    """One way to serve the model, and how it fared. A failed candidate is a value, not an exception."""

    name: str
    backend: str
    precision: str
    status: Status = "passed"
    stage: str | None = None  # where it failed
    reason: str | None = None
    log: Path | None = None
    reproduce: str | None = None  # a command that shows the failure again
    notes: tuple[str, ...] = ()
    fallback_ratio: float | None = None  # for a lower precision: the share of its nodes that stayed in fp32
    max_batch: int | None = None  # if it cannot take as many rows as the model can
    artifact: Artifact | None = None
    checks: tuple[StageCheck, ...] = ()
    trial: Trial | None = None  # under its best config
    trials: tuple[Trial, ...] = ()
    screened: bool = False  # it has passed only on a few samples, which is enough to be ranked

    @property
    def passing(self) -> bool:
        return self.status in ("passed", "promoted")

    @property
    def outcome(self) -> str:
        """Its status, as tables give it."""
        return "screened" if self.screened else self.status

    @property
    def from_file(self) -> bool:
        return self.name.startswith(f"{self.backend}-file-")

    @property
    def sound(self) -> bool:
        """Whether other candidates may start from it. One that was made only for that is listed as skipped."""
        return self.artifact is not None and self.status != "failed"

    @property
    def max_abs_error(self) -> float | None:
        """The worst error on the samples, at the last stage that was checked."""
        if not self.checks:
            return None
        return max((error.max_abs for error in self.checks[-1].errors), default=None)

    @property
    def throughput(self) -> float | None:
        return self.trial.throughput if self.trial else None

    @property
    def p99_ms(self) -> float | None:
        return self.trial.p99_ms if self.trial else None

    def within_limit(self, config: ServingConfig) -> ServingConfig:
        """Where it cannot take batches this large, the largest that it can. An adopted folder may have one config."""
        facts = self.artifact.facts if self.artifact else {}
        if facts.get("serving"):
            return ServingConfig(**facts["serving"])
        if not config.max_batch_size:
            return config
        if self.artifact and not self.artifact.merges:
            config = replace(config, queue_delay_us=0, preferred_batch=None)
        limits = (config.max_batch_size, self.max_batch, facts.get("max_batch"))
        return replace(config, max_batch_size=min(limit for limit in limits if limit))

    def failed(self, stage: str, reason: str) -> Candidate:
        return replace(self, status="failed", stage=stage, reason=reason, screened=False)

    def checked(self, check: StageCheck) -> Candidate:
        """Record a stage's verdict in place of any earlier one for that stage."""
        others = [old for old in self.checks if old.stage != check.stage]
        candidate = replace(self, checks=(*others, check))
        if check.fault:
            return candidate.failed(check.stage, check.fault)
        return candidate


def count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    if noun.endswith("ch"):
        return f"{number} {noun}es"
    return f"{number} {noun}s"
