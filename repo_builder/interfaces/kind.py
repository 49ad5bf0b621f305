"""A kind is the way that clients talk to a model."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from repo_builder.accuracy.gate import Judge
from repo_builder.domain import (
    Case,
    Signature,
    Turn,
)
from repo_builder.domain.graph import Fields, Generated
from repo_builder.runtime.structure import Arrays

if TYPE_CHECKING:
    from tritonclient.grpc.service_pb2 import ModelStatistics

    from repo_builder.triton.client import RequestError


class Served(Protocol):
    def __call__(self, inputs: Arrays) -> Arrays: ...
    def together(self, requests: Sequence[Arrays]) -> list[Arrays]: ...
    def outcomes(self, requests: Sequence[Arrays], turns: Sequence[Turn] = ()) -> list[Arrays | RequestError]: ...
    def statistics(self) -> ModelStatistics: ...
    def is_ragged(self) -> bool: ...
    def generate(self, requests: Sequence[Arrays]) -> list[list[Arrays] | Exception]: ...
    def stream(self, inputs: Arrays) -> Generator[Arrays, None, None]: ...


@dataclass(frozen=True)
class Kind:
    """How a model is talked to."""

    name: str
    #: The config's blocks that say how requests are queued and answered, with any state.
    scheduling: Callable[[Generated], Fields]
    #: The requests that a client would make of one sample.
    requests: Callable[[Arrays], list[Arrays]]
    #: The config's parameters that the model's own code needs for that.
    parameters: Callable[[Generated], dict[str, str]] = lambda _: {}
    #: Writes a small program that calls the model, given its name, its signature, a sample and whether it is batched.
    #: By default, one that sends the sample's tensors.
    client_snippet: Callable[[str, Signature, Arrays, bool], str] | None = None
    #: Judges the model in its own way, rather than case by case, and says whether requests were merged.
    check_session: Callable[[Judge, Served], bool | None] | None = None
    #: Judges cases among other requests, given the largest batch. Whether they were merged; None if none could be.
    check_merged: Callable[[Judge, Served, Sequence[Case], int], bool | None] = lambda *_: None
