"""The frozen types that pass between the stages."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from repo_builder.options import BuildOptions

Status = Literal["promoted", "passed", "failed", "skipped"]


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as every artifact takes or returns it. A scalar is carried with shape (1,)."""

    name: str
    dtype: str  # NumPy's name for it
    shape: tuple[int, ...]  # batch axis included; -1 where the size varies
    #: For inputs: the smallest and largest sizes that were probed, and the typical ones.
    min_shape: tuple[int, ...] = ()
    opt_shape: tuple[int, ...] = ()
    max_shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Signature:
    """The model as a flat function of named tensors."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: How those tensors map to the native call and result: see `runtime.structure`.
    layout: dict[str, Any]
    #: The largest batch for which rows were shown not to affect each other; 0 if the model must not be batched.
    batch_limit: int
    #: The evidence for batching, or the reason against it.
    batching: str

    @property
    def batched(self) -> bool:
        return self.batch_limit > 0


@dataclass(frozen=True)
class Case:
    """One input with the native model's answer. The arrays themselves are in a `CaseStore`."""

    id: str
    kind: str  # "sample", "batch" (samples merged), "mixed" (probes merged), or one of options.PROBES
    title: str
    rows: int  # 1 for a model that is not batched
    shapes: tuple[tuple[int, ...], ...]  # of the inputs
    #: Per output, how far the native answer moved when its inputs and weights were rounded differently.
    noise: dict[str, float] = field(default_factory=dict)

    @property
    def is_probe(self) -> bool:
        return self.kind not in ("sample", "batch")


@dataclass(frozen=True)
class Reference:
    """What inspection learned: all that later stages know of the native model."""

    source: str  # "module", "function", "torchscript" or "onnx"
    signature: Signature
    cases: tuple[Case, ...]
    scales: dict[str, float]  # each float output's typical magnitude on the samples
    coarsest_float: str  # the least precise float type among the weights, inputs and outputs
    weight_bytes: int
    #: Outputs on which the model disagrees with itself; only the user's verify function can judge their values.
    random_outputs: tuple[str, ...] = ()
    has_verify: bool = False
    is_chain: bool = False  # of the model together with its pre- and post-processing
    dropped_probes: dict[str, str] = field(default_factory=dict)  # title -> why
    notes: tuple[str, ...] = ()

    @property
    def samples(self) -> tuple[Case, ...]:
        return tuple(case for case in self.cases if case.kind == "sample")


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
    device: str = "cpu"  # where it is served
    key: str = ""  # of all that decided its files
    seconds: float = 0.0  # to answer a few samples in process: enough to choose between two exports


@dataclass(frozen=True)
class StageConfig:
    """The serving settings of an ensemble's pre- and post-processing."""

    instances: int = 1
    merge: bool = False  # whether a stage runs several requests as one batch, which pads them to one length
    queue_delay_us: int = 0

    def __str__(self) -> str:
        delay = f" for {self.queue_delay_us} us" if self.queue_delay_us else ""
        return f"stages with {count(self.instances, 'instance')}" + (f", merging requests{delay}" if self.merge else "")


@dataclass(frozen=True)
class ServingConfig:
    """The serving settings that the search chooses."""

    max_batch_size: int
    instances: int = 1
    threads: int = 1
    queue_delay_us: int = 0
    stages: StageConfig | None = None

    def __str__(self) -> str:
        batching = f"max batch {self.max_batch_size}" if self.max_batch_size else "no batching"
        delay = f", queue delay {self.queue_delay_us} us" if self.queue_delay_us else ""
        stages = f"; {self.stages}" if self.stages else ""
        return f"{count(self.instances, 'instance')} of {count(self.threads, 'thread')}, {batching}{delay}{stages}"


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

    @property
    def passing(self) -> bool:
        return self.status in ("passed", "promoted")

    @property
    def sound(self) -> bool:
        """Whether other candidates may start from it. One that was made only for that is listed as skipped."""
        return self.artifact is not None and self.status != "failed"

    @property
    def max_abs_error(self) -> float | None:
        """The worst error on the samples, at the last stage that was checked."""
        return max((error.max_abs for error in self.checks[-1].errors), default=None) if self.checks else None

    @property
    def throughput(self) -> float | None:
        return self.trial.throughput if self.trial else None

    @property
    def p99_ms(self) -> float | None:
        return self.trial.p99_ms if self.trial else None

    def failed(self, stage: str, reason: str) -> Candidate:
        return replace(self, status="failed", stage=stage, reason=reason)

    def checked(self, check: StageCheck) -> Candidate:
        """Record a stage's verdict in place of any earlier one for that stage."""
        candidate = replace(self, checks=(*(old for old in self.checks if old.stage != check.stage), check))
        return candidate.failed(check.stage, check.fault) if check.fault else candidate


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


@dataclass(frozen=True)
class Stage:
    """Pre- or post-processing, as a model for Triton's Python backend."""

    signature: Signature
    artifact: Artifact


@dataclass(frozen=True)
class Chain:
    """What an ensemble has beside its end-to-end reference. Its files are in the build's `chain` folder."""

    reference: Reference  # of the inner model, on the preprocessed samples
    pre: Stage | None
    post: Stage | None
    can_merge: bool  # whether the stages may run several requests as one batch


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

    @property
    def server(self) -> str | None:
        return self.server_info.kind if self.server_info else None

    @property
    def winner(self) -> Candidate | None:
        return next((candidate for candidate in self.candidates if candidate.status == "promoted"), None)

    def speedup(self, candidate: Candidate) -> float | None:
        """Throughput over that of the native code on Triton's Python backend."""
        native = next((c.throughput for c in self.candidates if c.backend == "python" and c.throughput), None)
        return candidate.throughput / native if native and candidate.throughput else None


@dataclass(frozen=True)
class SweepPoint:
    """One candidate at one concurrency, as perf_analyzer measured it."""

    candidate: str
    concurrency: int
    throughput: float
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Sweep:
    """What `build-repo compare` found."""

    points: tuple[SweepPoint, ...]
    folder: Path  # holds perf_analyzer's CSV files
    notes: tuple[str, ...] = ()


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
