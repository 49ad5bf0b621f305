"""What a backend states about itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Artifact, Candidate, Case, ServerInfo, Signature
from repo_builder.runtime.structure import DTYPES, Arrays
from repo_builder.worker.host import Host

Runner = Callable[[Arrays], Arrays]
ANY_SOURCE = ("module", "function", "torchscript", "onnx")


class ConversionError(Exception):
    """A route's own account of why it cannot go on."""


class NotApplicable(ConversionError):
    """A route has nothing to do for this model. Its candidate is skipped, not failed."""


@dataclass(frozen=True)
class Job:
    """What a route works from. It runs in a fork of the worker, so it may change the model freely."""

    host: Host
    gate: Gate
    server: ServerInfo
    folder: Path  # where to write the version folder's content
    scratch: Path
    base: Artifact | None = None  # for a route that starts from another candidate
    file: Path | None = None  # from --candidate
    precision: str = "fp32"

    @property
    def signature(self) -> Signature:
        return self.gate.reference.signature

    def example(self) -> Arrays:
        """The input to export with. Exporters treat size 1 as fixed, and shortcut a mask that is all on."""

        def merit(case: Case) -> tuple[Any, ...]:
            pairs = zip(self.signature.inputs, case.shapes, strict=True)
            sizes = [size for spec, shape in pairs for dim, size in zip(spec.shape, shape, strict=True) if dim < 0]
            return min(sizes, default=2) >= 2, not case.is_probe, min(len(set(sizes)), 2), -case.rows

        best = max(map(merit, self.gate.reference.cases))
        choices = [self.gate.store.inputs(case) for case in self.gate.reference.cases if merit(case) == best][:16]
        return max(choices, key=lambda inputs: sum(a.min() == 0 and a.max() == 1 for a in inputs.values() if a.size))


@dataclass(frozen=True)
class Export:
    """What the exporter said while it worked."""

    notes: tuple[str, ...] = ()
    #: Why the artifact may be wrong on inputs that no probe tries: a decision on the data became a constant.
    frozen_decision: str | None = None
    #: Sizes that the model's code compares an axis with. The artifact is also checked on each side of them.
    thresholds: tuple[int, ...] = ()
    optimise: bool = True
    accelerator: str | None = None
    fallback_ratio: float | None = None
    advice: str | None = None  # what to try if the artifact fails the gate


@dataclass(frozen=True)
class Route:
    """One way to make a backend's artifact. Each gives one candidate."""

    label: str  # "" for the backend's default route
    export: Callable[[Job], Export]
    sources: tuple[str, ...] = ANY_SOURCE
    precision: str = "fp32"
    #: Routes run in rounds. A later one can be a fallback, or start from an earlier one's artifact.
    round: int = 0
    #: Given this backend's candidates so far, whether to try this route.
    wanted: Callable[[Sequence[Candidate]], bool] = lambda _: True
    #: The backend whose fastest sound artifact this route starts from: its own backend's in fp32, or another's in
    #: the route's precision.
    starts_from: str | None = None
    devices: tuple[str, ...] = ("cpu", "gpu")


def none_passed(candidates: Sequence[Candidate]) -> bool:
    return not any(candidate.sound for candidate in candidates)


@dataclass(frozen=True)
class Backend:
    name: str
    triton_name: str
    routes: tuple[Route, ...]
    #: Reads what the artifact says about its own tensors.
    describe: Callable[[Job], Artifact]
    #: The stages at which the artifact is run before it is served, in order, each with a way to load it.
    stages: Callable[[Artifact], Sequence[tuple[str, Callable[[], Runner]]]] = lambda _: ()
    #: What NVIDIA's backend would reject or misread in a parsed config, beyond the rules that all backends share.
    faults: Callable[[Any, Artifact], Iterable[str]] = lambda _config, _artifact: ()
    thread_parameter: str | None = None
    instance_bytes: int = 250 << 20  # its runtime and working memory, beside the weights
    dtypes: frozenset[str] = DTYPES
    devices: tuple[str, ...] = ("cpu", "gpu")
    #: Why its routes cannot work for this server, as with a missing tool.
    obstacle: Callable[[ServerInfo], str | None] = lambda _: None
    #: File endings that --candidate accepts, and the route that takes such a file.
    suffixes: tuple[str, ...] = ()
    from_file: Callable[[Job], Export] | None = None


def as_signed(job: Job) -> Artifact:
    """Describe an artifact that has no account of its own tensors."""
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs)
