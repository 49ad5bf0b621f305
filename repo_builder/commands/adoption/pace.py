"""Time each caller from outside, as it was and as it will be. A step that is faster alone may slow the whole."""

import itertools
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from repo_builder.commands.adoption import judging, talking
from repo_builder.commands.adoption.staging import Staged
from repo_builder.commands.adoption.survey import Survey
from repo_builder.domain import Turn
from repo_builder.errors import RepoBuilderError
from repo_builder.triton import talks
from repo_builder.triton.client import Client
from repo_builder.triton.talks import Talk
from repo_builder.tuning import load

log = logging.getLogger(__name__)
_ROUNDS = 4
_SECONDS = 0.4  # of one timing, though each client finishes a talk
_PATIENCE = 10.0  # seconds, after which a timing ends whatever has been answered
_SLOWER = 0.9  # of the old rate, in every round. One round alone may be noise.


def slower(staged: Mapping[str, Staged], survey: Survey, scratch: Path) -> list[str]:
    """The callers that serve less with their new callees than the originals do."""
    changed = {name: _new_callees(name, staged, survey) for name in staged}
    names = [name for name in staged if changed[name]]
    if not names:
        return []
    releases = {name: release for name in survey.calls.with_callees(names) if (release := staged[name].release)}
    needed = list(releases.values())
    with (
        judging.laid_out(needed, scratch) as repository,
        judging.serving(repository, needed, survey, scratch / "timed.log") as server,
    ):
        judging.load(needed, server)
        return [
            name
            for name in names
            if _is_slower(name, releases[name].manifest.model, server.client, changed[name], survey)
        ]


def _new_callees(name: str, staged: Mapping[str, Staged], survey: Survey) -> list[str]:
    """Those that this build has changed, unless the user has chosen their candidates."""
    caller = staged[name]
    if caller.error or not caller.release or caller.release.manifest.unchecked:
        return []
    new = []
    for callee in survey.calls.required_by(name):
        one = staged[callee]
        if one.is_changed and not one.is_promoted and not (one.options.only or one.options.backends):
            new.append(callee)
    return new


def _is_slower(name: str, new_name: str, new: Client, changed: Collection[str], survey: Survey) -> bool:
    log.info("Timing %s beside its original", name)
    planned = talking.sample_talks(survey.originals, survey.calls, name, survey.samples.of(name).items)
    rate = partial(_rate, planned=planned, clients=survey.samples.options.clients)
    timers = {"new": partial(rate, talking.patient(new), new_name)}
    timers["old"] = partial(rate, talking.client_of(survey.originals), name)

    before = new.request_counts()
    timers["new"]()  # it has just been loaded, and the original is warm
    after = new.request_counts()
    if all(before.get(callee) == after.get(callee) for callee in changed):  # its samples reach none of them
        return False
    order = list(timers)
    for _ in range(_ROUNDS):
        order.reverse()  # so that drift favours neither
        rates = {age: timers[age]() for age in order}
        if rates["new"] >= _SLOWER * rates["old"]:
            return False
    return True


def _rate(client: Client, name: str, planned: Sequence[Talk], clients: int) -> float:
    """Requests a second. A model that stops answering has none."""
    try:
        if planned[0].is_streamed or planned[0].sequence is not None:
            return _rate_of_talks(client, name, planned, clients)
        requests = [talk.requests[0] for talk in planned]
        return load.measure(client.model(name), requests, clients, _SECONDS, _PATIENCE).throughput
    except RepoBuilderError:
        return 0.0


def _rate_of_talks(client: Client, name: str, planned: Sequence[Talk], clients: int) -> float:
    started = time.perf_counter()
    first_id = 1 + Turn.new_sequence() % 2**30

    def talk_on(number: int) -> int:
        answered = 0
        for talk in itertools.islice(itertools.cycle(planned), number, None):
            own = talk
            if talk.sequence is not None:
                own = replace(talk, sequence=type(talk.sequence)(first_id + number))
            answered += len(talks.hold(client, name, own))
            if time.perf_counter() - started > _SECONDS:
                break
        return answered

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(talk_on, range(clients))) / (time.perf_counter() - started)
