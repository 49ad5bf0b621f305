"""A route makes one candidate: what it works from, what it gives, and when it is tried."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from repo_builder.accuracy.axes import Member
from repo_builder.accuracy.gate import Gate, UserCheck
from repo_builder.domain import (
    Artifact,
    Candidate,
    Case,
    Guard,
    Reference,
    ServerInfo,
    Signature,
)
from repo_builder.interfaces.model import (
    Network,
)
from repo_builder.options import JobOptions
from repo_builder.runtime.structure import Arrays

if TYPE_CHECKING:
    import onnx_ir

    from repo_builder.runtime import parts

#: A fact that an export may state: its source has kept every index and size within bounds, so they need no guard.
INDEXES_SAFELY = "indexes_safely"
#: A fact of an adopted folder's artifact: it merges requests only where the user's own config does.
MERGES_AS_WRITTEN = "merges_as_written"


class ConversionError(Exception):
    """A route's own account of why it cannot go on."""


class NotApplicable(ConversionError):
    """A route has nothing to do for this model. Its candidate is skipped, not failed."""


@dataclass(frozen=True)
class Resized:
    """The example input with another size on these axes."""

    members: tuple[Member, ...]
    size: int


@dataclass(frozen=True)
class Compiled:
    """A submodule that has been built and checked as a model of its own."""

    name: str
    part: parts.Part  # which calls it in the module's place
    signature: Signature
    artifacts: Mapping[str, Artifact]  # by candidate, with the fastest at full precision as ""


@dataclass(frozen=True)
class Job:
    """What a route works from. It runs in a fork of the worker wherever the model survives one."""

    network: Network  # None in a build from a package, where only derived routes run
    user_check: UserCheck
    gate: Gate
    options: JobOptions
    server: ServerInfo
    folder: Path  # where to write the version folder's content
    scratch: Path
    base: Artifact | None = None  # for a route that starts from another candidate
    file: Path | None = None  # from --candidate
    precision: str = "fp32"
    parts: Sequence[Compiled] = ()  # for a backend that is `of_parts`
    is_of_a_part: bool = False  # whose host runs the native module on any call that the part fails

    @property
    def signature(self) -> Signature:
        return self.gate.reference.signature

    def example(self) -> Arrays:
        """The input to export with. Exporters treat size 1 as fixed, and shortcut a mask that is all on."""
        cases = [case for case in self.gate.reference.cases if not case.far]
        best = max(self._merit(case) for case in cases)
        equally_good = [case for case in cases if self._merit(case) == best]
        return max((self.gate.store.inputs(case) for case in equally_good[:16]), key=_masks_partly_on)

    def _merit(self, case: Case) -> tuple[bool, bool, bool, int]:
        """As an example. In order: no varying size is 1, it is the user's own, its sizes differ, and it is small."""
        varying: list[int] = []
        for spec, shape in zip(self.signature.inputs, case.shapes, strict=True):
            varying += [size for dim, size in zip(spec.shape, shape, strict=True) if dim < 0]
        return all(size >= 2 for size in varying), not case.is_probe, len(set(varying)) > 1, -case.rows


def _masks_partly_on(inputs: Arrays) -> int:
    return sum(1 for array in inputs.values() if array.size and array.min() == 0 and array.max() == 1)


@dataclass(frozen=True)
class Exported:
    """What a route made, and what the exporter said while it worked."""

    #: The model in its form, for the backend to adopt. A derived route writes its own files, and leaves this None.
    content: Any = None
    notes: tuple[str, ...] = ()
    #: Why the artifact may be wrong on inputs that no probe tries: a decision on the data became a constant.
    frozen_decision: str | None = None
    #: The places of decisions on sizes that it froze, and that have a side which no case shows. With each, whether
    #: that side is within the range that --shape states.
    unsettled: dict[str, bool] = field(default_factory=dict)
    #: Where something that the exporter assumed does not hold. The artifact is checked there too.
    doubts: tuple[Resized, ...] = ()
    optimise: bool = True
    accelerator: str | None = None
    fallback_ratio: float | None = None
    advice: str | None = None  # what to try if the artifact fails the gate
    facts: dict[str, object] = field(default_factory=dict)  # for the artifact, beside those that can be read from it
    guard: Guard | None = None  # if the route has written one. Otherwise the backend makes it.


@dataclass(frozen=True)
class Recipe:
    """A "callable" that the server makes anew, by calling get_model() in this module."""

    module: ModuleType
    arguments: Mapping[str, object]
    weights: Path | None  # a torch state dict to load into it


@dataclass(frozen=True)
class Trees:
    """A tree ensemble, between two graphs: from the inputs to its features, and from its scores on."""

    before: onnx_ir.Model
    checkpoint: bytes  # Treelite's
    after: onnx_ir.Model
    features: int
    scores: int


@dataclass(frozen=True)
class Start:
    """The artifact that a derived route starts from."""

    #: The backend whose fastest sound artifact this route starts from: its own backend's in fp32, or another's in
    #: the route's precision.
    starts_from: str | None = None
    keeps_precision: bool = False  # it starts from its own backend's artifact in the route's precision
    prefers: str | None = None  # a candidate to start from, if it is sound, rather than the fastest
    needs_export: bool = False  # for a derived route that is not worth trying on a --candidate file or a package
    is_base: bool = True  # False if only a route that prefers its candidate may start from that


@dataclass(frozen=True)
class When:
    """When a route is tried."""

    #: Routes run in rounds. A later one can be a fallback, or start from an earlier one's artifact.
    round: int = 0
    #: Given the backend's candidates so far, whether to try this route.
    wanted: Callable[[Sequence[Candidate]], bool] = lambda _: True
    suits: Callable[[Reference], bool] = lambda _: True  # whether it is worth trying on this model unasked
    #: A candidate that must be sound for this one to be. A lower precision's own gate would not see a frozen path.
    rests_on: str | None = None
    #: Whether, for this model on a CPU, it seldom beats what other routes make. A costly model's build holds it back.
    is_spare: Callable[[Reference], bool] = lambda _: False
    devices: tuple[str, ...] = ("cpu", "gpu")
    least_capability: float = 0.0  # of a GPU


@dataclass(frozen=True)
class Route:
    """One way to make a candidate: a source's export, or a backend's derivation from a checked artifact."""

    label: str  # "" for the default route
    make: Callable[[Job], Exported]
    precision: str = "fp32"
    served: bool = True  # False if it is made only for another backend to start from
    start: Start = field(default_factory=Start)
    when: When = field(default_factory=When)


def always(_: Reference) -> bool:
    return True


def none_passed(candidates: Sequence[Candidate]) -> bool:
    return not any(candidate.sound for candidate in candidates)


def default_is_wrong(candidates: Sequence[Candidate]) -> bool:
    """Both an exporter's optimiser and the runtime's can change an answer, or break a graph."""
    stages = {candidate.stage for candidate in candidates if candidate.name == f"{candidate.backend}-fp32"}
    return none_passed(candidates) and not stages.isdisjoint(("exported", "optimised", "served"))
