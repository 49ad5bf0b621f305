"""Talk to an original model in the way that its kind asks for, and write down what it says."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from repo_builder.commands.adoption.calls import Calls
from repo_builder.commands.adoption.originals import Originals
from repo_builder.domain import Turn
from repo_builder.errors import UnavailableError
from repo_builder.release.transcripts import Entry
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.triton import talks, versions
from repo_builder.triton.client import Client
from repo_builder.triton.fields import Fields
from repo_builder.triton.talks import Reply, Talk

_MOST_REQUESTS = 32
_LENGTHS = (3, 1, 8, 2, 13, 5)  # of sequences
_FACTORS = (-1, 10, 0)  # by which floats are scaled, to reach branches that the samples do not
_PATIENCE = 120.0  # seconds for one request; a stream may never be closed


def is_streamed(config: Fields) -> bool:
    """Triton says so of an ensemble with such a step too."""
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def sequence_batchers(originals: Originals, calls: Calls, name: str) -> list[Fields]:
    """Its own, and those of the models that it calls, to which it may hand its sequence on."""
    configs = [originals.configs.get(one, {}) for one in calls.with_callees([name])]
    return [config["sequence_batching"] for config in configs if "sequence_batching" in config]


def talks_for(originals: Originals, calls: Calls, name: str, requests: Sequence[Arrays]) -> list[Talk]:
    """With each version that it serves, lowest first."""
    config = originals.configs[name]
    batchers = sequence_batchers(originals, calls, name)
    most_rows = config.get("max_batch_size", 0)
    if batchers and most_rows:
        most_rows = 1
    fitting = [piece for request in requests for piece in _pieces(request, most_rows)][:_MOST_REQUESTS]
    fitting += _varied(fitting, most_rows)

    groups: list[tuple[tuple[Arrays, ...], int | str | None]] = [((request,), None) for request in fitting]
    if batchers:
        groups = list(zip(_sequences(fitting), _sequence_ids(batchers), strict=False))
    served = versions.served(config, versions.in_folder(originals.repository / name))
    return [Talk(group, str(number), which, is_streamed(config)) for number in served for group, which in groups]


def sample_talks(originals: Originals, calls: Calls, name: str, requests: Sequence[Arrays]) -> list[Talk]:
    """With the latest version, and without the talks after the samples' own, whose values are changed."""
    planned = talks_for(originals, calls, name, requests)
    return [talk for talk in planned if talk.version == planned[-1].version][: min(len(requests), _MOST_REQUESTS)]


def _pieces(request: Arrays, most_rows: int) -> list[Arrays]:
    rows = shared_rows(request) if most_rows and all(array.ndim for array in request.values()) else None
    if not rows:
        return [request]
    return [take_rows(request, start, start + most_rows) for start in range(0, rows, most_rows)]


def _varied(requests: Sequence[Arrays], most_rows: int) -> list[Arrays]:
    """Some with other values, and one with as many rows as they make together."""
    varied = []
    for request, factor in itertools.product(requests[:2], _FACTORS):
        floats = {name: array for name, array in request.items() if array.dtype.kind == "f"}
        if floats:
            with np.errstate(all="ignore"):
                varied.append(request | {name: array * array.dtype.type(factor) for name, array in floats.items()})
    if most_rows > 1 and requests and requests[0]:
        alike = [request for request in requests if _form(request) == _form(requests[0])]
        varied.append(take_rows(join(alike), 0, most_rows))
    return varied


def _form(request: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in request.items()}


def _sequences(requests: Sequence[Arrays]) -> list[tuple[Arrays, ...]]:
    """The requests in their order, over again if they are too few."""
    endless = itertools.cycle(requests)
    lengths = [*_LENGTHS, max(2, len(requests) - sum(_LENGTHS))]
    return [tuple(itertools.islice(endless, length)) for length in lengths]


def _sequence_ids(batchers: Sequence[Fields]) -> Iterator[int | str]:
    """Each is used again, when its state must be gone. They fit the narrowest type that a control input can have."""
    tensors = [tensor for batcher in batchers for tensor in batcher.get("control_input", ())]
    types = {control.get("data_type") for tensor in tensors for control in tensor.get("control", ())}
    first = 1 + Turn.new_sequence() % 2**30
    for number in itertools.cycle(range(first, first + 3)):
        yield f"build-repo-{number}" if "TYPE_STRING" in types else number


def client_of(originals: Originals) -> Client:
    return patient(originals.server.client)


def patient(client: Client) -> Client:
    return client.with_timeout(min(client.timeout, _PATIENCE))


def listen(originals: Originals, name: str, planned: Sequence[Talk]) -> list[Entry]:
    """It stops at a talk that the model never finishes, or that kills the server."""
    entries = []
    client = client_of(originals)
    for talk in planned:
        try:
            entries.append(Entry(talk, tuple(talks.hold(client, name, talk))))
        except (talks.UnfinishedError, UnavailableError) as error:
            if not entries:
                return [Entry(talk, tuple(Reply((), str(error)) for _ in talk.requests))]
            break
    return entries
