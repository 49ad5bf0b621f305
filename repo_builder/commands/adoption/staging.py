"""Make a release of each model, callees first. None is promoted here."""

import contextlib
import logging
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from repo_builder.commands import single
from repo_builder.commands.adopt import Adoptee
from repo_builder.commands.adoption import keeping, ordering, settings
from repo_builder.commands.adoption.keeping import AS_IT_IS, Heard
from repo_builder.commands.adoption.survey import Survey
from repo_builder.commands.single import Build
from repo_builder.domain import is_native
from repo_builder.errors import BuildError, RepoBuilderError, UsageError, brief
from repo_builder.options import BuildOptions
from repo_builder.release import history, promote
from repo_builder.release.history import Release
from repo_builder.release.transcripts import Transcript
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)
UNPROVED = "could not be shown to be right"
SLOWER = "was slower"
UNORDERED = "could lose the order of its requests or responses"


@dataclass(frozen=True)
class Pin:
    """Why a model is kept as written."""

    caller: str
    fault: str = UNPROVED  # of that caller, when this model was changed
    is_final: bool = True  # if not, it is the one callee that is blamed for now


@dataclass(frozen=True)
class Staged:
    """What has come of one model so far."""

    options: BuildOptions
    release: Release | None = None
    is_promoted: bool = False  # this is the release that the repository has already
    build: Build | None = None  # that made the release, or failed to
    transcript: Transcript | None = None  # for one that is kept as written, and has yet to be judged
    error: RepoBuilderError | None = None
    notes: tuple[str, ...] = ()

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.options.output, self.options.name)

    @property
    def is_improved(self) -> bool:
        return bool(self.release and self.release.manifest.trial)

    @property
    def is_changed(self) -> bool:
        return bool(self.release and self.is_improved and self.release.manifest.candidate != AS_IT_IS)

    @property
    def doubts_its_callees(self) -> bool:
        """Whether nothing shows that it answers rightly with the callees that it has now."""
        if self.release and self.release.manifest.unchecked:
            return not self.is_promoted
        return bool(self.build and _has_failed_the_gate(self.build))


@dataclass
class Stager:
    survey: Survey
    options: BuildOptions
    main: str | None  # the model that the user has named
    staying: Collection[str]  # their promoted releases are used as they are
    scratch: Path
    stack: contextlib.ExitStack  # keeps the builds open
    #: The models that are kept as written for a caller's sake.
    pinned: dict[str, Pin] = field(default_factory=dict)
    _blamed: set[tuple[str, str]] = field(default_factory=set)  # each caller, with each callee that was pinned alone
    _heard: dict[str, Heard] = field(default_factory=dict)
    _made: dict[object, Staged] = field(default_factory=dict)

    def stage_all(self) -> dict[str, Staged]:
        """What was made before is used again, unless it has been pinned since or its callees have changed."""
        self._pin_what_is_known_early()
        staged: dict[str, Staged] = {}
        for name in self.survey.names:
            callees = {callee: staged[callee].release for callee in self.survey.calls.required_by(name)}
            releases = {callee: release for callee, release in callees.items() if release}
            options = settings.for_model(name, self.main, self.survey, self.options)
            if failed := [callee for callee in callees if callee not in releases]:
                staged[name] = Staged(options, error=BuildError(f"it calls {failed[0]}, which was not adopted."))
                continue
            key = name, name in self.pinned, *_ids(releases).values()
            if key not in self._made:
                self._made[key] = self._stage(name, options, releases)
            staged[name] = self._made[key]
        return staged

    def pin_callees(self, staged: Mapping[str, Staged], callers: Collection[str], fault: str = UNPROVED) -> bool:
        """Have callees of the innermost of these kept as written. Returns whether that changes anything."""
        return any(self._pin_next(staged, caller, fault) for caller in self.survey.names if caller in callers)

    def _pin_next(self, staged: Mapping[str, Staged], caller: str, fault: str) -> bool:
        """Each callee alone in turn, so that the others keep their gains. If no one is to blame, then all."""
        callees = self.survey.calls.required_by(caller)
        improved = [callee for callee in callees if staged[callee].is_improved]
        if not improved:
            return False
        on_trial = [name for name, pin in self.pinned.items() if pin.caller == caller and not pin.is_final]
        changed = [callee for callee in improved if staged[callee].is_changed]
        suspect = next((callee for callee in changed if (caller, callee) not in self._blamed), None)
        if suspect:
            for callee in on_trial:
                del self.pinned[callee]
            self._blamed.add((caller, suspect))
            self.pinned[suspect] = Pin(caller, fault, is_final=False)
        else:
            self.pinned |= dict.fromkeys([*on_trial, *improved], Pin(caller, fault))
        return True

    def _pin_what_is_known_early(self) -> None:
        """No time is spent on improving the callees of a model that cannot be checked, or that needs an order."""
        survey = self.survey
        for name in survey.names:
            callees = survey.calls.required_by(name)
            if not callees:
                continue
            if survey.obstacle(name) or (not survey.is_plain(name) and self._hear(name).obstacle):
                self._pin_all([callee for callee in callees if callee not in self.staying], Pin(name))
            else:
                self._pin_all(ordering.keepers_of_order(survey, name), Pin(name, UNORDERED))

    def _pin_all(self, names: Collection[str], pin: Pin) -> None:
        self.pinned |= {name: pin for name in names if name not in self.pinned}

    def _hear(self, name: str) -> Heard:
        if name not in self._heard:
            self._heard[name] = keeping.hear(self.survey, name)
        return self._heard[name]

    def _stage(self, name: str, options: BuildOptions, callees: dict[str, Release]) -> Staged:
        if name in self.staying and name not in self.pinned:
            return Staged(options, history.promoted(Workspace(options.output, name)), is_promoted=True)
        log.info("Adopting %s", name)
        if self.survey.obstacle(name) or not self.survey.is_plain(name):
            settings.refuse_for_keeping(name, options)
            return self._keep(name, Staged(options), callees)
        if pin := self.pinned.get(name):
            note = f"It is kept as written, since {pin.caller} calls it, and {pin.fault} otherwise."
            settings.refuse_for_keeping(name, options)
            return self._keep(name, Staged(options, notes=(note,)), callees)

        build = self.stack.enter_context(single.started(self._adoptee(name, callees), options))
        if not build.failure:
            return _built(build, options)
        self.survey.originals.stop()  # a probe may have left it busy for good, or changed what it remembers
        if not self._can_be_kept(name, build, options):
            return Staged(options, build=build, error=build.failure)
        note = f"It is kept as written, since it could not be built: {brief(_cause(build), 300)}"
        return self._keep(name, Staged(options, build=build, notes=(note,)), callees)

    def _adoptee(self, name: str, callees: dict[str, Release]) -> Adoptee:
        originals = self.survey.originals
        completed = keeping.with_requires(originals.configs[name], _ids(callees))
        folder = replace(originals.folder(name), configs={name: completed})
        if name not in self.survey.samples.files and (known := self.survey.samples.known.get(name)):
            folder = replace(folder, samples=known.items, made_up=known.made_up)
        return Adoptee(folder, originals.source / name, originals.copies[name].digest, tuple(callees.values()))

    def _can_be_kept(self, name: str, build: Build, options: BuildOptions) -> bool:
        """Not where that would ignore what the user has asked for: a bound on speed, some candidates, or fields."""
        if any(candidate.passing for candidate in build.result.candidates) or options.config or options.max_latency_ms:
            return False
        if name != self.main:
            return True
        allows_the_original = AS_IT_IS in options.only or not (options.only or options.backends or options.candidate)
        return allows_the_original and not isinstance(build.failure, UsageError)

    def _keep(self, name: str, staged: Staged, callees: dict[str, Release]) -> Staged:
        folder = Path(tempfile.mkdtemp(prefix="draft-", dir=self.scratch), "models", staged.options.name)
        heard = self._hear(name)
        notes = (*self.survey.originals.copies[name].notes, *staged.notes)
        if heard.transcript:
            release = keeping.as_written(self.survey, name, folder, _ids(callees), heard.transcript)
            if self.survey.samples.of(name).made_up:
                notes += ("Its samples were made up, so the check is weaker. Give real ones with --dataloader.",)
            return replace(staged, release=release, transcript=heard.transcript, notes=notes)
        assert heard.obstacle
        release = keeping.unchecked(self.survey, name, folder, _ids(callees), heard.obstacle)
        notes = (f"It is carried over untouched and UNCHECKED, since {heard.obstacle}.",)
        return _sparing_a_checked_release(replace(staged, release=release, notes=notes), heard.obstacle)


def _ids(callees: Mapping[str, Release]) -> dict[str, str]:
    return {name: release.manifest.release_id for name, release in callees.items()}


def _built(build: Build, options: BuildOptions) -> Staged:
    if build.result.unchanged:
        return Staged(options, history.promoted(build.stages.workspace), is_promoted=True, build=build)
    return Staged(options, build.stages.held, build=build)


def _has_failed_the_gate(build: Build) -> bool:
    statuses = [candidate.status for candidate in build.result.candidates]
    return "failed" in statuses and not any(candidate.passing for candidate in build.result.candidates)


def _cause(build: Build) -> str:
    natives = [candidate for candidate in build.result.candidates if is_native(candidate.backend)]
    return next((one.reason for one in natives if one.status == "failed" and one.reason), str(build.failure))


def _sparing_a_checked_release(staged: Staged, obstacle: str) -> Staged:
    """A typo in the original, or a machine that lacks something, must not cost a release that works."""
    assert staged.release
    promoted = promote.current(staged.workspace, force=True)
    if not promoted or promoted.unchecked or staged.options.force:
        return staged
    if promoted.adopted_from == staged.release.manifest.adopted_from:
        note = f"It has not changed, so its checked release stays. It cannot be checked here, since {obstacle}."
        return Staged(staged.options, history.promoted(staged.workspace), is_promoted=True, notes=(note,))
    error = BuildError(
        f"{promoted.model} cannot be checked, since {obstacle}. So its checked release stays; --force replaces that."
    )
    return Staged(staged.options, error=error)
