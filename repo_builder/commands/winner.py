"""Time the candidates that passed, and check the fastest as it will be promoted."""

import logging
from collections.abc import Callable, Iterator

from repo_builder import kinds
from repo_builder.commands.candidates import CandidateMaker
from repo_builder.domain import Candidate, ServingConfig, count
from repo_builder.errors import UnavailableError
from repo_builder.release.manifest import Manifest
from repo_builder.system import machine
from repo_builder.tuning import verdict
from repo_builder.tuning.search import Search

log = logging.getLogger(__name__)
_BUSY = 0.4  # the share of the processors that other work may take without a note


def _search(maker: CandidateMaker, promoted: Manifest | None) -> Search:
    gate = maker.checks.whole
    incumbent = (promoted.candidate, promoted.serving) if promoted else None
    workload = kinds.workload(gate)
    lab = maker.checks.lab
    signature = gate.reference.signature
    return Search(lab, signature, workload, maker.options, maker.plain, incumbent, maker.cache, brief=maker.screens)


def time_once(maker: CandidateMaker) -> Search:
    """Each candidate that passed, under the config that it was checked with, and no other."""
    search = _search(maker, None)
    passing = maker.progress.passing
    search.time_as_they_are(passing)
    maker.progress.record(search.measured(candidate) for candidate in passing)
    return search


class _LeaderFailed(Exception):
    def __init__(self, leader: Candidate) -> None:
        self.leader = leader


def fastest(maker: CandidateMaker, promoted: Manifest | None) -> tuple[Candidate, tuple[str, ...]]:
    """As `confirm`, after a search. A screened leader that fails makes way for fallbacks, so the search starts anew."""

    def give_up(leader: Candidate) -> None:
        if maker.screens:
            raise _LeaderFailed(leader)

    while True:
        try:
            return confirm(maker, _measure(maker, promoted), give_up)
        except _LeaderFailed as failure:
            log.info("  %s: failed", failure.leader.name)
            maker.go_on_without(failure.leader)


def _measure(maker: CandidateMaker, promoted: Manifest | None) -> Search:
    progress = maker.progress
    search = _search(maker, promoted)
    passing = progress.passing
    if not passing:
        return search
    log.info("Measuring %s", count(len(passing), "candidate"))
    busy_before = machine.busy_share()
    chain = progress.result.chain
    stages_can_merge = bool(chain and chain.can_merge)
    if not search.run(passing, stages_can_merge=stages_can_merge, needs_a_clear_gain=bool(maker.held_back)):
        log.info("  None is far ahead of the native model")
        maker.make_the_rest()
        return _measure(maker, promoted)
    if search.cut_short:
        progress.note("There was no time to try other serving settings. A larger --time-budget would.")
    if min(busy_before, machine.busy_share()) > _BUSY:
        progress.note("Other work kept this machine busy, so the speeds may mislead. --no-cache measures again.")
    progress.record(search.measured(candidate) for candidate in passing)
    return search


def confirm(
    maker: CandidateMaker, search: Search, give_up: Callable[[Candidate], None] = lambda _: None
) -> tuple[Candidate, tuple[str, ...]]:
    """The winner, whose folder in the lab's repository has passed the gate, and the candidates that it tied with."""
    progress = maker.progress
    checks = maker.checks
    made = [
        candidate for candidate in progress.result.candidates if candidate.status != "skipped" or candidate.artifact
    ]
    if made and all(candidate.status == "skipped" for candidate in made):
        raise UnavailableError(f"no candidate could be served. {made[-1].name}: {made[-1].reason}.")
    has_warmup: dict[str, bool] = {}

    def check(candidate: Candidate, config: ServingConfig) -> Candidate:
        has_warmup[candidate.name] = checks.lab.make_up_warmups(candidate, config)
        return checks.check(candidate, config, name=maker.options.name)

    winner, rivals = verdict.confirm(search, maker.options, check, lambda one: progress.record([one]), give_up)
    if not has_warmup[winner.name] and not checks.lab.overlay.warmups:
        progress.note(
            "Part or all of the model has no warm-up: it takes no made-up request, and your samples are never "
            "published. To have one, give a model_warmup of your own with --config."
        )
    progress.note(*_notes_from_the_gate(winner))
    progress.note(*verdict.notes(winner, maker.options, checks.inner.reference.signature.batch_limit))
    if rivals:
        progress.note(f"{winner.name} tied with {', '.join(rivals)}: the gap is within this machine's noise.")
    return winner, rivals


def _notes_from_the_gate(winner: Candidate) -> Iterator[str]:
    for check in winner.checks:
        if check.note:
            yield f"{winner.name} {check.note}"
    if winner.artifact and winner.artifact.confined:
        yield f"{winner.name} is right only for the sizes that --shape states, and refuses all others."
