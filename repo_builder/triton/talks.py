"""Talk to a served model of any kind: by single requests, in sequences, or for streams of any tensors."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritonclient.grpc.model_config_pb2 import TYPE_BF16, ModelConfig
from tritonclient.utils import triton_to_np_dtype

from repo_builder.errors import BuildError, UsageError
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Client, Place, RequestError

MOST_RESPONSES = 10_000  # of one stream; one that goes on is cancelled there
_BF16 = triton_to_np_dtype("BF16")


class UnfinishedError(BuildError):
    """A request has run out of time, so the model may be stuck."""


@dataclass(frozen=True)
class Reply:
    """All that came back for one request. A stream may fail after some responses."""

    responses: tuple[Arrays, ...]
    error: str | None = None


@dataclass(frozen=True)
class Talk:
    """Requests that are sent one after another."""

    requests: tuple[Arrays, ...]
    version: str = ""
    sequence: int | str | None = None  # the id, if they are one sequence
    is_streamed: bool = False  # each gets any number of responses

    def place(self, number: int) -> Place:
        if self.sequence is None:
            return {}
        is_last = number == len(self.requests) - 1
        return {"sequence_id": self.sequence, "sequence_start": number == 0, "sequence_end": is_last}


def hold(client: Client, name: str, talk: Talk) -> Sequence[Reply]:
    """A reply for each request. What the model refuses is a reply too."""
    if talk.is_streamed and client.http:
        raise UsageError(f"{name} streams tensors, which Triton sends only over gRPC. Give --url its gRPC address.")
    talk = replace(talk, requests=_for_the_wire(talk.requests, client.model(name, talk.version).config))
    return [_ask(client, name, talk, number) for number in range(len(talk.requests))]


def _for_the_wire(requests: Sequence[Arrays], config: ModelConfig) -> tuple[Arrays, ...]:
    """NumPy lacks bf16, so that is float32 everywhere else."""
    in_bf16 = {tensor.name for tensor in config.input if tensor.data_type == TYPE_BF16}
    return tuple(
        request | {name: request[name].astype(_BF16) for name in in_bf16 & request.keys()} for request in requests
    )


def _from_the_wire(response: Arrays) -> Arrays:
    return {name: array.astype("float32") if array.dtype == _BF16 else array for name, array in response.items()}


def _ask(client: Client, name: str, talk: Talk, number: int) -> Reply:
    request = name, talk.version, talk.requests[number], talk.place(number)
    responses = []
    try:
        if not talk.is_streamed:
            return Reply((_from_the_wire(client.response(*request)),))
        with contextlib.closing(client.responses(*request)) as arriving:
            for response in itertools.islice(arriving, MOST_RESPONSES):
                responses.append(_from_the_wire(response))
    except RequestError as error:
        if "deadline exceeded" in str(error).lower():
            raise UnfinishedError(f"{name} has not finished a request within {client.timeout:g} s") from error
        return Reply(tuple(responses), str(error))
    return Reply(tuple(responses))
