"""All that Triton serves under one name, as one value: a `Servable`. `repo_builder.folders` writes it to disk."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from repo_builder.domain.candidate import ServingConfig, Settings
from repo_builder.domain.signature import Signature, TensorSpec

if TYPE_CHECKING:
    from repo_builder.runtime.structure import Arrays

#: A Triton config, or a part of one, in protobuf's JSON form.
Fields = dict[str, Any]
#: In a config: the models that it calls which are releases of their own.
REQUIRES_PARAMETER = "build_repo.requires"


@dataclass(frozen=True)
class Warmup:
    """A request that Triton sends to a model as it loads."""

    name: str
    inputs: Arrays  # one row, if the model is batched
    rows: int = 1  # Triton repeats it
    count: int = 3

    def file(self, number: int) -> str:
        """Of the input at this place, within the model's warmup folder."""
        stem = "input" if self.name == "sample" else self.name
        return f"{stem}_{number}"


@dataclass(frozen=True)
class Generated:
    """What a config of ours is made from. The model's `files` become its version 1."""

    backend: str  # Triton's name for it
    serving: ServingConfig
    settings: Settings = field(default_factory=Settings)
    #: A "candidate" is the user's model, so its config tells `connect` how to call it. A "part" is one piece of a
    #: candidate, and a "stage" stands before or after one.
    purpose: Literal["candidate", "part", "stage"] = "part"
    device: str = "cpu"
    precision: str = "fp32"
    outputs: tuple[TensorSpec, ...] = ()  # as its files state them, if that may differ from the signature
    merges: bool = True  # False if it must see each request alone
    state_keeper: str | None = "triton"  # as in a backend's `Limits`
    warmups: tuple[Warmup, ...] = ()

    @property
    def max_batch_size(self) -> int:
        return self.serving.max_batch_size


@dataclass(frozen=True)
class Written:
    """A config that exists already, by hand or in a release. The model's `files` are its whole folder."""

    fields: Fields
    is_candidate: bool = False  # so it has yet to be told what `connect` needs to know
    precision: str = "fp32"

    @property
    def max_batch_size(self) -> int:
        return int(self.fields.get("max_batch_size", 0))


@dataclass(frozen=True)
class TritonModel:
    """One model on one of Triton's backends."""

    signature: Signature
    files: Path
    config: Generated | Written
    calls: tuple[Step, ...] = ()  # from its own code, so Triton does not load them with it
    left_out: tuple[str, ...] = ()  # the folders within `files` that belong to other steps


@dataclass(frozen=True)
class Graph:
    """An ensemble: steps that hand each other named tensors."""

    signature: Signature  # from end to end
    steps: tuple[Step, ...]
    #: The candidate or folder that the steps were made from, as one model. None for steps that were put around another.
    origin: TritonModel | None = None


Servable = TritonModel | Graph


@dataclass(frozen=True)
class Step:
    role: str  # it is served as PARENT.HASH.ROLE
    model: Servable
    #: In a graph: its own name for each tensor, and the name that the steps share for it.
    takes: dict[str, str] = field(default_factory=dict)
    gives: dict[str, str] = field(default_factory=dict)
    tuned: bool = False  # it does the work, so it gets the user's config fields, and its batches are counted


def steps_in(servable: Servable) -> tuple[Step, ...]:
    """The models that it calls directly."""
    return servable.steps if isinstance(servable, Graph) else servable.calls


def models_in(servable: Servable) -> Iterator[TritonModel]:
    """Every model that runs on a backend, however deep it lies."""
    if isinstance(servable, TritonModel):
        yield servable
    for step in steps_in(servable):
        yield from models_in(step.model)


def core_of(servable: Servable) -> TritonModel:
    """The candidate as one model, whatever it was split into and whatever was put around it."""
    if isinstance(servable, TritonModel):
        return servable
    if servable.origin:
        return servable.origin
    return core_of(next(step.model for step in servable.steps if step.tuned))


def same_names(specs: Iterable[TensorSpec]) -> dict[str, str]:
    """`takes` or `gives`, for a step whose own names are the shared ones."""
    return {spec.name: spec.name for spec in specs}


def around(
    inner: Servable,
    *,
    before: Step | None = None,
    after: Step | None = None,
    signature: Signature | None = None,
    context: Mapping[str, tuple[str, str]] | None = None,
) -> Graph:
    """Put a step before a servable, or after it, or both. Their tensors are joined up here.

    `before` takes the request and gives the inner inputs, and `after` takes the inner outputs and gives the answer.
    `signature` is from end to end, if they change it. `context` has what else `after` takes, as in `Stage`.
    """
    signature = signature or inner.signature
    request = same_names(signature.inputs)
    answer = same_names(signature.outputs)
    prefix = "model."
    while any(name.startswith(prefix) for name in (*request, *answer)):
        prefix = f"_{prefix}"

    def internal(specs: Iterable[TensorSpec]) -> dict[str, str]:
        return {spec.name: prefix + spec.name for spec in specs}

    steps = []
    prepared = {}
    takes = internal(inner.signature.inputs)
    if before:
        prepared = internal(before.model.signature.outputs)
        steps.append(replace(before, takes=request, gives=prepared))
    else:
        takes = dict(zip(takes, request, strict=True))

    gives = internal(inner.signature.outputs) if after else answer
    steps.append(Step("model", inner, takes, gives, tuned=True))

    if after:
        shared = {"request": request, "pre": prepared}
        further = {name: shared[side][theirs] for name, (side, theirs) in (context or {}).items()}
        steps.append(replace(after, takes=gives | further, gives=answer))
    return Graph(signature, tuple(steps))
