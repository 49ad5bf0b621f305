"""What an original model said in some talks. A model that is kept as written must say the same, wherever it is."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from repo_builder.accuracy.cases import read_arrays, write_arrays
from repo_builder.accuracy.compare import Tolerance, compare, scale_of
from repo_builder.domain import StageCheck, count
from repo_builder.errors import BuildError, brief, describe
from repo_builder.options import GateOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.system import stored
from repo_builder.triton import talks
from repo_builder.triton.client import Client, Model
from repo_builder.triton.talks import Reply, Talk

FORMAT = 1
_FILE = "transcript.json"


@dataclass(frozen=True)
class Entry:
    talk: Talk
    replies: tuple[Reply, ...]  # one for each request


@dataclass(frozen=True)
class Transcript:
    entries: tuple[Entry, ...]
    options: GateOptions
    in_any_order: bool = False  # the original keeps none among a stream's responses

    @property
    def replies(self) -> list[Reply]:
        return [reply for entry in self.entries for reply in entry.replies]

    def __call__(self, model: Model) -> StageCheck:
        """As the samples that are saved with a release."""
        return self.check(model.client, model.name)

    def check(self, client: Client, name: str) -> StageCheck:
        """Hold every talk again, with the model of this name."""
        return StageCheck("served", len(self.replies), fault=next(self._faults(client, name), None))

    def _faults(self, client: Client, name: str) -> Iterator[str]:
        for number, entry in enumerate(self.entries):
            replies = talks.hold(client, name, entry.talk)
            for step, (got, want) in enumerate(zip(replies, entry.replies, strict=True)):
                if fault := self._difference(got, want):
                    yield f"{_title(entry.talk, number, step)}: {fault}"

    def _difference(self, got: Reply, want: Reply) -> str | None:
        """A refusal's words may name the model or a path, so they are not compared."""
        if got.error and not want.error:
            return f"it fails with {brief(got.error, 200).rstrip('.')}"
        if want.error and not got.error:
            return "it answers what the original refuses"
        if len(got.responses) != len(want.responses):
            return f"it sends {count(len(got.responses), 'response')}, expected {len(want.responses)}"
        if self.in_any_order:
            return self._first_missing(got, want)
        for number, (ours, theirs) in enumerate(zip(got.responses, want.responses, strict=True)):
            if fault := self._difference_in(ours, theirs):
                return fault if len(want.responses) == 1 else f"in response {number}, {fault}"
        return None

    def _first_missing(self, got: Reply, want: Reply) -> str | None:
        unmatched = list(got.responses)
        for number, theirs in enumerate(want.responses):
            alike = (place for place, ours in enumerate(unmatched) if not self._difference_in(ours, theirs))
            place = next(alike, None)
            if place is None:
                return f"nothing matches response {number}: {self._difference_in(unmatched[0], theirs)}"
            del unmatched[place]
        return None

    def _difference_in(self, got: Arrays, want: Arrays) -> str | None:
        if got.keys() != want.keys():
            return f"it sends {', '.join(got) or 'nothing'}, expected {', '.join(want) or 'nothing'}"
        for name, array in want.items():
            if fault := compare(name, got[name], array, self._tolerance.allowance(name, array, 0.0)).fault:
                return fault
        return None

    @cached_property
    def _tolerance(self) -> Tolerance:
        sizes: dict[str, list[float]] = {}
        coarsest = "float32"
        for response in (response for reply in self.replies for response in reply.responses):
            for name, array in response.items():
                if array.dtype.kind == "f":
                    sizes.setdefault(name, []).append(scale_of(array))
                if array.dtype.name == "float16":
                    coarsest = "float16"
        scales = {name: statistics.median_low(found) for name, found in sizes.items()}
        return Tolerance(scales, coarsest, self.options.atol, self.options.rtol)


def _title(talk: Talk, number: int, step: int) -> str:
    if talk.sequence is None:
        return f"request {number}, to version {talk.version}"
    return f"step {step} of sequence {number}, to version {talk.version}"


@dataclass(frozen=True)
class _Listed:
    """An entry without its tensors, which are in an archive of the same number."""

    version: str
    sequence: int | str | None
    is_streamed: bool
    responses: tuple[int, ...]  # how many each request got
    errors: tuple[str | None, ...]


@dataclass(frozen=True)
class _Index:
    talks: tuple[_Listed, ...]
    in_any_order: bool


def save(folder: Path, transcript: Transcript) -> None:
    folder.mkdir()
    listed = []
    for number, entry in enumerate(transcript.entries):
        talk = entry.talk
        in_order = [*talk.requests, *(response for reply in entry.replies for response in reply.responses)]
        arrays = {
            json.dumps([place, name]): array
            for place, tensors in enumerate(in_order)
            for name, array in tensors.items()
        }
        write_arrays(folder / f"{number}.npz", arrays)
        responses = tuple(len(reply.responses) for reply in entry.replies)
        errors = tuple(reply.error for reply in entry.replies)
        listed.append(_Listed(talk.version, talk.sequence, talk.is_streamed, responses, errors))
    stored.save(folder / _FILE, _Index(tuple(listed), transcript.in_any_order), FORMAT)


def is_in(folder: Path) -> bool:
    return (folder / _FILE).is_file()


def load(folder: Path, options: GateOptions) -> Transcript:
    index = stored.load(folder / _FILE, _Index, FORMAT)
    try:
        entries = [_entry(listed, folder / f"{number}.npz") for number, listed in enumerate(index.talks)]
    except Exception as error:  # now, or a damaged file would pass for a wrong answer
        raise BuildError(f"the samples in {folder} are damaged ({describe(error, 100)}). Build again.") from error
    return Transcript(tuple(entries), options, index.in_any_order)


def _entry(listed: _Listed, file: Path) -> Entry:
    in_order: list[Arrays] = [{} for _ in range(len(listed.responses) + sum(listed.responses))]
    for key, array in read_arrays(file).items():
        place, name = json.loads(key)
        in_order[place][name] = array
    rest = iter(in_order)

    def take(how_many: int) -> tuple[Arrays, ...]:
        return tuple(next(rest) for _ in range(how_many))

    talk = Talk(take(len(listed.responses)), listed.version, listed.sequence, listed.is_streamed)
    replies = [Reply(take(sent), error) for sent, error in zip(listed.responses, listed.errors, strict=True)]
    return Entry(talk, tuple(replies))
