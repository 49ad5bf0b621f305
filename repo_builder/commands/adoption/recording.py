"""Record the tensors that each step or callee really gets. They become its samples."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from repo_builder.commands.adoption import talking, walking, watching
from repo_builder.commands.adoption.samples import Requests
from repo_builder.commands.adoption.survey import Survey
from repo_builder.runtime.rows import shared_rows, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.triton import config
from repo_builder.triton.talks import Talk

log = logging.getLogger(__name__)
_T = TypeVar("_T")


def record(survey: Survey) -> None:
    """Outermost first, so that a model in the middle is run on what its own callers have sent it."""
    recorded: dict[str, list[Requests]] = {}
    for name in reversed(survey.names):
        if survey.obstacle(name):
            continue
        if requests := _as_samples(survey, name, recorded.get(name, ())):
            survey.samples.known[name] = requests
        if survey.calls.required_by(name):
            log.info("Recording what %s sends", name)
            made_up = survey.samples.of(name).made_up
            for callee, sent in _sent_by(survey, name).items():
                recorded.setdefault(callee, []).append(Requests(tuple(sent), made_up))


def _sent_by(survey: Survey, name: str) -> dict[str, list[Arrays]]:
    """By callee. Each of its own requests has an equal share, however many calls that leads to."""
    originals = survey.originals
    planned = talking.sample_talks(originals, survey.calls, name, survey.samples.of(name).items)
    by_talk: Iterable[list[tuple[str, Arrays]]]
    if originals.copies[name].steps:
        by_talk = (walking.calls_of(survey, name, talk) for talk in planned)
    else:
        by_talk = watching.calls_of(originals, name, planned)

    share = max(1, survey.samples.options.max_samples // len(planned))
    sent: dict[str, list[Arrays]] = {}
    rows: dict[str, dict[int | None, set[int | None]]] = {}  # by callee, then by the rows of the caller's request
    for calls, talk in zip(by_talk, planned, strict=False):
        for callee in dict.fromkeys(callee for callee, _ in calls):
            its_own = [request for other, request in calls if other == callee]
            sent.setdefault(callee, []).extend(_spread(its_own, share))
            seen = rows.setdefault(callee, {}).setdefault(shared_rows(talk.requests[0]), set())
            seen.update(map(shared_rows, its_own))
    for callee, requests in sent.items():
        # Where the data decide the rows, as a detector's crops do, some day there are none.
        if any(len(seen) > 1 for seen in rows[callee].values()):
            requests += _with_no_rows(survey, callee, requests)
    return sent


def _with_no_rows(survey: Survey, name: str, requests: Sequence[Arrays]) -> list[Arrays]:
    """One such request that the model answers, if there is any. Some of these it may refuse with their rows too."""
    if name not in survey.originals.configs or not survey.is_plain(name):
        return []
    for request in filter(shared_rows, requests):
        empty = take_rows(request, 0, 0)
        if _is_answered(survey, name, empty):
            return [empty]
    return []


def _as_samples(survey: Survey, name: str, recorded: Sequence[Requests]) -> Requests | None:
    """What came of made-up requests counts only if there is nothing else."""
    real = [requests for requests in recorded if not requests.made_up]
    items = [request for requests in real or recorded for request in requests.items]
    most = survey.samples.options.max_samples
    if survey.is_plain(name):
        items = list({_content(request): request for request in items}.values())  # two callers may send the same
        empty = [request for request in items if shared_rows(request) == 0][:1]
        filled = [request for request in items if shared_rows(request) != 0]
        items = [*_spread(filled, max(1, most - len(empty))), *empty]
        items = [request for request in items if _is_answered(survey, name, request)]  # a caller may handle a refusal
    return Requests(tuple(items[:most]), made_up=not real) if items else None


def _content(request: Arrays) -> Hashable:
    return frozenset((name, array.shape, config.raw_bytes(array)) for name, array in request.items())


def _is_answered(survey: Survey, name: str, request: Arrays) -> bool:
    """A request that hangs the model, or kills its server, must not end the adoption."""
    (entry,) = talking.listen(survey.originals, name, [Talk((request,))])
    return not entry.replies[0].error


def _spread(items: Sequence[_T], most: int) -> list[_T]:
    """From the first to the last, since a loop's last call is often its largest."""
    if len(items) <= most:
        return list(items)
    last = len(items) - 1
    return [items[last - number * last // max(1, most - 1)] for number in reversed(range(most))]
