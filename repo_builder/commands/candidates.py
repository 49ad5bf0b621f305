"""Make a build's candidates, round by round, and check each on the server."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import cast

from repo_builder.backends import BACKENDS
from repo_builder.commands import split
from repo_builder.commands.model import WorkerHandles
from repo_builder.commands.progress import Progress
from repo_builder.conversion import guarding, making, plan
from repo_builder.conversion.plan import Attempt
from repo_builder.domain import Candidate, ServingConfig, is_native
from repo_builder.interfaces import Backend, Compiled, Job, Network
from repo_builder.lab.admission import ServedChecks
from repo_builder.options import BuildOptions, JobOptions
from repo_builder.servers.server import Launcher
from repo_builder.system.cache import Cache

log = logging.getLogger(__name__)


@dataclass
class CandidateMaker:
    progress: Progress
    options: BuildOptions
    handles: WorkerHandles
    launcher: Launcher
    checks: ServedChecks
    plain: ServingConfig  # that each candidate is first served under
    cache: Cache
    folder: Path  # gets a folder of candidates
    screens: bool = False  # candidates are checked only on a few samples, until one leads
    holds_back: bool = False  # the routes that seldom win are not tried, until the others disappoint
    _bases: dict[str, str] = field(default_factory=dict, init=False)  # what each derived candidate was made from
    #: For a model that is split: its compiled parts in the worker, once they have been looked for.
    _parts: Sequence[Compiled] | None = field(default=None, init=False)
    _why_no_parts: str | None = field(default=None, init=False)
    #: For the candidates that left their probes to the server: finds the earlier stage that a failure is due to.
    _rechecks: dict[str, Callable[[], Candidate | None]] = field(default_factory=dict, init=False)

    def make_all(self) -> None:
        """What needs packages downloaded for the server waits, in case nothing else passes."""
        self._guard_those_packed_without()
        waiting = self._check_or_put_off(self.progress.passing)  # those of a package
        waiting += self.make_new()
        if not waiting:
            return
        if self.progress.passing:
            self.progress.note("The native code was not timed on the server, so the speed-ups have no baseline.")
            return
        self._check(waiting)
        for number in range(1, plan.rounds()):
            if not self.progress.passing:
                self._check(self._convert(number))

    def _guard_those_packed_without(self) -> None:
        unguarded = [one for one in self.progress.result.candidates if one.artifact and not one.artifact.guard]
        if unguarded:
            self.progress.record(self.handles.worker.call(guarding.for_packed, self._job(), unguarded))

    def make_new(self) -> list[Candidate]:
        """Every round's candidates. Returns those that were not checked, since the server lacks their packages."""
        waiting = self._check_or_put_off(self._convert(0))
        converted = [one for one in self.progress.result.candidates if one.sound and not is_native(one.backend)]
        if self.holds_back and not converted:
            self._stop_holding_back()  # before the fallbacks, which cost more and gain less
            waiting += self._check_or_put_off(self._convert(0))
        for number in range(1, plan.rounds()):
            waiting += self._check_or_put_off(self._convert(number))
        return waiting

    @property
    def held_back(self) -> list[str]:
        return [candidate.name for candidate in self.progress.result.candidates if candidate.reason == plan.HELD_BACK]

    def _stop_holding_back(self) -> None:
        self.holds_back = False
        self.progress.forget(self.held_back)

    def make_the_rest(self) -> None:
        """What was held back, and the fallbacks for whatever has failed since."""
        self._stop_holding_back()
        self.make_new()

    def go_on_without(self, failed: Candidate) -> None:
        """After a leader has failed the whole gate. If its base fails too, all that was made of that is made anew."""
        self.progress.record([self._with_the_first_fault(failed)])
        base = self.progress.candidate(self._bases.get(failed.name, ""))
        if base and base.screened:
            base = self._with_the_first_fault(self.checks.first(base, self.plain))
            self.progress.record([base])
        if base and not base.sound:
            derived = [one for one in self.progress.result.candidates if self._bases.get(one.name) == base.name]
            for candidate in derived:
                self.checks.lab.unload(candidate)
            self.progress.forget([candidate.name for candidate in derived])
        self.make_the_rest()

    def _check_or_put_off(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        ready, waiting = [], []
        for candidate in candidates:
            if lacking := self._packages_to_wait_for(candidate):
                advice = f"To add them and try it, name {candidate.backend} in --backends"
                reason = f"the image lacks {', '.join(lacking)}. {advice}"
                self.progress.record([replace(candidate, status="skipped", reason=reason)])
                waiting.append(candidate)
            else:
                ready.append(candidate)
        self._check(ready)
        return waiting

    def _packages_to_wait_for(self, candidate: Candidate) -> Sequence[str]:
        assert candidate.artifact
        backend = BACKENDS[candidate.backend]
        if not backend.packaging.runs_code or self._is_named(candidate):
            return ()
        return self.launcher.lacks(backend.triton_name, candidate.artifact.folder)

    def _is_named(self, candidate: Candidate) -> bool:
        return candidate.backend in self.options.backends or candidate.name in self.options.only

    def _convert(self, number: int) -> list[Candidate]:
        """The candidates of this round that pass before the server."""
        job = self._job()
        reference = job.gate.reference
        done = self.progress.result.candidates
        has_model = self.handles.network is not None
        planned = plan.plan_round(
            number, done, reference, self.options, job.server, has_model=has_model, holds_back=self.holds_back
        )
        attempts = list(planned)
        self._bases |= {one.candidate.name: one.base.folder.parent.name for one in attempts if one.base}
        job, attempts = self._with_parts(job, attempts)
        self.progress.record(attempt.candidate for attempt in attempts)
        attempts = [self._with_checks_left(attempt, job) for attempt in attempts if attempt.candidate.passing]
        if not attempts:
            return []
        log.info("Converting" if number == 0 else "Trying more routes")
        if reference.is_large:  # an exporter holds the weights several times over
            self.checks.lab.restart()
        convert = partial(making.convert, job, attempts, self.cache)
        converted = self.handles.worker.call_meanwhile(convert, self._load_early)
        self.progress.record(converted)
        return [candidate for candidate in converted if candidate.passing]

    def _job(self) -> Job:
        return Job(
            network=cast(Network, self.handles.network),
            user_check=self.handles.user_check,
            gate=self.checks.inner,
            options=self.options.part(JobOptions),
            server=self.launcher.info,
            folder=self.folder / "candidates",
            scratch=self.folder,
        )

    def _with_checks_left(self, attempt: Attempt, job: Job) -> Attempt:
        """The embedded server runs the very runtime that a conversion checks with, so it may do the probes alone."""
        is_same_runtime = job.server.kind == "embedded"
        if not self.screens and (not is_same_runtime or not job.gate.reference.is_costly or attempt.only_a_base):
            return attempt
        recheck = partial(self.handles.worker.call, making.recheck, job, attempt, self.cache)
        self._rechecks[attempt.candidate.name] = recheck
        return replace(attempt, server_checks=True)

    def _load_early(self, candidate: Candidate) -> None:
        """While the others convert."""
        if candidate.passing and self.launcher.info.kind == "embedded" and not self.checks.inner.reference.is_large:
            self.checks.lab.prepare([(candidate, candidate.within_limit(self.plain))], early=True)

    def _with_parts(self, job: Job, attempts: list[Attempt]) -> tuple[Job, list[Attempt]]:
        """A model is split where it cannot be converted whole, or where the user asks for that."""
        splits = [attempt for attempt in attempts if BACKENDS[attempt.candidate.backend].making.of_parts]
        if not splits:
            return job, attempts
        is_named = any(self._is_named(attempt.candidate) for attempt in splits)
        if self._parts is None and any(attempt.candidate.passing for attempt in splits):
            self._parts = self._build_parts(job, BACKENDS[splits[0].candidate.backend], is_named=is_named)
        if self._parts:
            return replace(job, parts=self._parts), attempts
        others = [attempt for attempt in attempts if attempt not in splits]
        first = splits[0].candidate
        if not (is_named or (self._why_no_parts and first.precision == "fp32")):
            return job, others
        reason = first.reason or self._why_no_parts or "the model calls no torch module that can be compiled"
        return job, [*others, Attempt(replace(first, status="skipped", reason=reason))]

    def _build_parts(self, job: Job, backend: Backend, *, is_named: bool) -> Sequence[Compiled]:
        worker = self.handles.worker
        parts_backend = backend.making.of_parts
        assert parts_backend
        candidates = self.progress.result.candidates
        converts_whole = any(candidate.sound and candidate.backend == parts_backend for candidate in candidates)
        needed = is_named or not converts_whole
        found = worker.hold(split.build, job, self.options, parts_backend, self.cache, needed=needed).there
        self._why_no_parts = worker.call(split.Split.why_none, found)
        parts: Sequence[Compiled] = worker.hold(attrgetter("parts"), found).there
        if not worker.call(len, parts):
            return ()
        return parts

    def _check(self, candidates: Sequence[Candidate]) -> None:
        if not candidates:
            return
        log.info("Checking on Triton %s (%s)", self.launcher.info.version, self.launcher.info.kind)
        soon_served = [*candidates, *self.progress.passing]
        self.checks.lab.prepare((candidate, candidate.within_limit(self.plain)) for candidate in soon_served)
        for candidate in candidates:
            checked = self.checks.screened(candidate, self.plain) if self.screens else None
            checked = checked or self._with_the_first_fault(self.checks.first(candidate, self.plain))
            self.progress.record([checked])
            log.info("  %s: %s", checked.name, checked.outcome)

    def _with_the_first_fault(self, checked: Candidate) -> Candidate:
        """One that left its probes to the server may be wrong at an earlier stage already."""
        if checked.status == "failed" and (recheck := self._rechecks.get(checked.name)):
            return recheck() or checked
        return checked
