"""Compare the winner with the release that it would replace, and refuse it where the user's limits say so."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from repo_builder import kinds
from repo_builder.accuracy import drift
from repo_builder.accuracy.gate import Gate
from repo_builder.commands.candidates import CandidateMaker
from repo_builder.domain import Candidate
from repo_builder.domain.drift import Drift
from repo_builder.errors import BuildError, UsageError
from repo_builder.kinds import answers
from repo_builder.lab.lab import ServingFault
from repo_builder.options import BuildOptions
from repo_builder.release import history, interface, manifest, storage
from repo_builder.release.history import Release
from repo_builder.release.ledger import Ledger
from repo_builder.release.manifest import Manifest
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine
from repo_builder.triton import config
from repo_builder.tuning.regression import slowdown
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)


def last_manifest(workspace: Workspace, promoted: Manifest | None, against: str | None) -> Manifest | None:
    """Of the release that this build would replace: the one in the store that --against names, or the promoted one."""
    if against is None:
        return promoted
    return Ledger.of(storage.open_store(against, workspace), workspace.name).listing().current


def _last_release(workspace: Workspace, against: str | None, scratch: Path) -> Release | None:
    if against is None:
        return history.promoted(workspace) if manifest.read(workspace.model) else None
    ledger = Ledger.of(storage.open_store(against, workspace), workspace.name)
    listing = ledger.listing()
    return ledger.fetch(listing, listing.current, scratch) if listing.current else None


@dataclass(frozen=True)
class Limits:
    """How far the winner may be from the last release."""

    min_agreement: float | None
    max_metric_fall: float | None
    max_slowdown: float | None

    @classmethod
    def of(cls, options: BuildOptions, *, has_metric: bool) -> "Limits":
        """--max-regression is about what the user judges the model by: its metric or, with none, its speed."""
        if has_metric:
            return cls(options.min_agreement, options.max_regression, options.max_slowdown)
        stated = [limit for limit in (options.max_slowdown, options.max_regression) if limit is not None]
        return cls(options.min_agreement, None, min(stated, default=None))

    @property
    def are_stated(self) -> bool:
        return any(limit is not None for limit in (self.min_agreement, self.max_metric_fall, self.max_slowdown))


def check(maker: CandidateMaker, winner: Candidate, workspace: Workspace) -> None:
    """Add the comparison to the build's result. Raises if the winner must not be promoted."""
    options = maker.options
    limits = Limits.of(options, has_metric=maker.handles.metric is not None)
    checked = maker.checks.lab.repository / options.name
    if limits.max_slowdown is not None and limits.max_slowdown > 100:
        raise UsageError("with no get_metric(), --max-regression is a percentage of the speed. Give 100 or less.")
    try:
        old = _last_release(workspace, options.against, maker.checks.lab.repository.with_name("incumbent"))
    except BuildError as error:  # it is damaged, which building again is the cure for
        _cannot_compare(maker, limits, str(error))
        return
    if old is None:
        if limits.are_stated or options.against:
            maker.progress.note(f"{options.against or workspace.repository} has no release yet to compare with.")
    elif old.manifest.release_id != interface.release_id(config.read(checked)):
        _Replacement(maker, winner, old, limits).check(checked)


def _cannot_compare(maker: CandidateMaker, limits: Limits, reason: str) -> None:
    message = f"the last release could not be compared with: {reason.rstrip('.')}"
    if limits.are_stated:
        raise BuildError(
            f"{message}. To replace it all the same, leave out --min-agreement, --max-regression and --max-slowdown."
        )
    maker.progress.note(f"T{message[1:]}.")


@dataclass(frozen=True)
class _Replacement:
    maker: CandidateMaker
    winner: Candidate
    old: Release
    limits: Limits

    @property
    def _gate(self) -> Gate:
        return self.maker.checks.whole

    def check(self, checked: Path) -> None:
        self._check_clients(checked)
        log.info("Comparing it with %s", self.old)
        try:
            before, after, lost = self._measure()
        except ServingFault as fault:
            _cannot_compare(self.maker, self.limits, fault.reason)
            return
        moved = self._with_metric(drift.measure(self._gate.reference, str(self.old), before, after), before, after)
        progress = self.maker.progress
        progress.result = replace(progress.result, drift=moved)
        progress.note(*drift.in_words(moved), *self._notes_on_speed(lost))
        if refused := len(after) - len(before):
            progress.note(f"{self.old} refuses {refused} of today's samples, which were left out of that.")
        if faults := list(self._faults(moved, lost)):
            raise BuildError(f"{self.winner.name} was not promoted: {'; and '.join(faults)}.")

    def _check_clients(self, checked: Path) -> None:
        options = self.maker.options
        labels = self.maker.progress.result.labels
        of_tensors = interface.changes(self.old.config(), config.read(checked))
        of_files = interface.changed_label_files(self.old.models / self.old.manifest.model, checked)
        of_labels = of_files or interface.changed_labels(self.old.manifest.labels, labels)
        if not (of_tensors or of_labels):
            return
        breakage = f"the clients of {self.old}: {'; '.join(filter(None, (of_tensors, of_labels)))}"
        if not (options.force or options.no_promote):
            raise BuildError(f"this would break {breakage}. Pass --force if they are ready for it.")
        if of_labels or options.no_promote:  # a promotion has its own note on tensors
            self.maker.progress.note(f"This breaks {breakage}.")

    def _measure(self) -> tuple[dict[str, Arrays], dict[str, Arrays], float | None]:
        """The old and new answers and, if it is limited, the percentage of throughput that is lost."""
        record = self.old.manifest
        if not record.trial or record.requires or record.needs_its_name:
            raise ServingFault("served", "it cannot be served under another name, beside the new one")
        lab = self.maker.checks.lab
        trial = self.winner.trial
        assert trial
        with lab.serving(self.winner, trial.config, record.model) as new:
            theirs = lab.load_beside(self.old.models / record.model)
            before = answers.of_a_served_model(self._gate, theirs)
            if self._gate.at(self.winner.precision).lossy:
                after = answers.of_a_served_model(self._gate, new)
            else:  # the gate has just shown that it gives these
                after = answers.of_the_native_model(self._gate)
            if self.limits.max_slowdown is None:
                return before, after, None
            lost = slowdown(new, theirs, kinds.workload(self._gate), trial.clients, self.limits.max_slowdown)
            return before, after, lost

    def _with_metric(self, moved: Drift, before: dict[str, Arrays], after: dict[str, Arrays]) -> Drift:
        """Both on the samples that both answer."""
        handles = self.maker.handles
        if not handles.metric:
            return moved
        shared = before.keys() & after.keys()
        both = [{case: answer for case, answer in side.items() if case in shared} for side in (before, after)]
        scores = [handles.worker.call(handles.metric, answered) for answered in both]
        if reason := next((score for score in scores if isinstance(score, str)), None):
            if self.limits.max_metric_fall is not None:
                raise BuildError(f"--max-regression cannot judge it: {reason}. Mend that, or leave the flag out.")
            self.maker.progress.note(f"The two could not be compared by your metric: {reason}.")
            return moved
        return replace(moved, metric_before=float(scores[0]), metric_after=float(scores[1]))

    def _notes_on_speed(self, lost: float | None) -> Iterator[str]:
        if lost is not None:
            yield f"{self._speed_in_words(lost)}, timed side by side."
            return
        record = self.old.manifest
        assert record.trial and self.winner.trial  # noqa: PT018
        server = self.maker.launcher.info
        hardware = machine.cpu_name(), server.cpus, server.gpu
        is_same_hardware = (record.hardware.get("cpu"), record.server.cpus, record.server.gpu) == hardware
        where = "in its own build" if is_same_hardware else "on other hardware"
        yield (
            f"It serves {self.winner.trial.throughput:,.1f} {record.signature.kind.rate_unit}, and {self.old} served "
            f"{record.trial.throughput:,.1f} {where}."
        )

    def _speed_in_words(self, lost: float) -> str:
        return f"{self.winner.name} is {abs(lost):.1f}% {'slower' if lost > 0 else 'faster'} than {self.old}"

    def _faults(self, moved: Drift, lost: float | None) -> Iterator[str]:
        if fault := drift.too_far(moved, self.limits.min_agreement):
            yield fault
        most_fall = self.limits.max_metric_fall
        if most_fall is not None and moved.metric_before is not None and moved.metric_after is not None:
            fall = moved.metric_before - moved.metric_after
            if fall > most_fall and not math.isclose(fall, most_fall):
                yield (
                    f"your metric falls from {moved.metric_before:.4g} to {moved.metric_after:.4g}, by more than "
                    f"--max-regression {most_fall:g}"
                )
        if lost is not None and self.limits.max_slowdown is not None and lost > self.limits.max_slowdown:
            yield f"{self._speed_in_words(lost)}, and {self.limits.max_slowdown:g}% is allowed"
