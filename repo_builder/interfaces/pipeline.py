"""A pipeline as a build is given it: the releases that it joins, and how to load the model behind each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from repo_builder.domain import ServingConfig
from repo_builder.domain.graph import Fields
from repo_builder.domain.pipeline import Wiring
from repo_builder.interfaces.model import LoadedModel
from repo_builder.runtime.structure import Arrays


@dataclass(frozen=True)
class NativeMember:
    """The user's own model behind a member, in the worker."""

    call: Callable[[Arrays], Arrays]  # from end to end, under its release's tensor names
    loaded_model: LoadedModel
    samples: Sequence[tuple[str, Arrays]]  # its own, each after its title


@dataclass(frozen=True)
class Member:
    """A promoted model that a pipeline has as a step, once or more."""

    name: str  # in Triton
    release_id: str
    repository: Path
    configs: Mapping[str, Fields]  # its own and its steps', by their folders in `repository`
    serving: ServingConfig
    seconds_a_row: float  # with the whole machine to itself
    load_native: Callable[[], NativeMember]


@dataclass(frozen=True, eq=False)
class Pipeline:
    wiring: Wiring
    members: Mapping[str, Member]  # by the steps' `model`

    @property
    def is_batched(self) -> bool:
        return all(member.serving.max_batch_size for member in self.members.values())
