"""Take a release to a store, a running Triton or both, and put back what was there if it does not hold."""

import contextlib
import logging
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from repo_builder.domain import StageCheck, count
from repo_builder.errors import BuildError, RepoBuilderError, UsageError
from repo_builder.release import history, interface, live, privacy, promote, samples, storage
from repo_builder.release import publication as publications
from repo_builder.release.history import Release
from repo_builder.release.live import LoadError, Serving
from repo_builder.release.manifest import Manifest
from repo_builder.release.publication import Publication
from repo_builder.release.storage import Store
from repo_builder.triton.client import Client, RequestError, TooLargeError
from repo_builder.triton.versions import in_words
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)
_ENDS_SEQUENCES = (
    "Loading a release ends the sequences that are open, since their state stays with the old version. Each gets an "
    "error at its next request, and must start again."
)
_SAME_BUILD = "It was built from the same model, samples and options. To publish this tuning of it too, pass --force."


@dataclass(frozen=True)
class Deployment:
    release: Manifest
    version: int  # the number that it has there
    unchanged: bool = False  # it was there already
    check: StageCheck | None = None  # the server's answers to the saved samples
    notes: tuple[str, ...] = ()


def deploy(workspace: Workspace, client: Client | None, to: str | None, force: bool = False) -> Deployment:
    """Deploy the promoted release."""
    if not workspace.model.exists() and not workspace.root.exists():
        history.promoted(workspace)  # says so, before the lock makes any folder
    with _locked(workspace):
        release = privacy.without_samples(history.promoted(workspace), _scratch(workspace) / "promoted")
        with _reached(workspace, client, to, force) as target:
            return _same_build(target, release, force) or _deliver(target, release, force)


def roll_back(
    workspace: Workspace, client: Client | None, to: str | None, version: int | None, force: bool = False
) -> Deployment:
    """Deploy the release of this version or, with none, the one before the release that is there.

    With a store, its own history says what those are.
    """
    if not workspace.releases.is_dir() and to is None:
        history.to_restore(workspace, None, version)  # says so, before the lock makes any folder
    with _locked(workspace), _reached(workspace, client, to, force) as target:
        served = target.old.release_id if target.old else None
        if publication := target.publication:
            listing = publication.before
            entry = publication.ledger.choose(listing, version, listing.with_id(served) or listing.current)
            return _deliver(target, publication.copy_of(entry), force, entry)
        assert client
        there = history.with_id(target.known, served)
        if there is None and version is None:
            raise UsageError(
                f"{client.url} has no release of {workspace.name} that is in the history here, so the one before it "
                "is unknown. Pass --to-version; build-repo history lists them."
            )
        release = history.to_restore(workspace, there.manifest if there else None, version)
        return _deliver(target, privacy.without_samples(release, target.scratch / "restored"), force)


@dataclass(frozen=True)
class _Target:
    """A server, a store or both, as they were found."""

    client: Client | None
    old: Serving | None
    publication: Publication | None
    known: list[Release]  # the local history
    scratch: Path


def _scratch(workspace: Workspace) -> Path:
    return workspace.root / "fetched"


@contextlib.contextmanager
def _locked(workspace: Workspace) -> Iterator[None]:
    with workspace.lock():
        try:
            promote.recover(workspace)
            yield
        finally:
            shutil.rmtree(_scratch(workspace), ignore_errors=True)


@contextlib.contextmanager
def _reached(workspace: Workspace, client: Client | None, to: str | None, force: bool) -> Iterator[_Target]:
    known, scratch, publication = history.releases(workspace), _scratch(workspace), None
    with contextlib.ExitStack() as stack:
        if to is not None:
            store = storage.open_store(to, workspace)
            publication = stack.enter_context(publications.opened(store, workspace.name, known, scratch, force))
        yield _Target(client, live.serving(client, workspace.name) if client else None, publication, known, scratch)


def _same_build(target: _Target, release: Release, force: bool) -> Deployment | None:
    """What is there already, if it differs from this release only by what timing chose."""
    if force or not target.publication:
        return None
    there = target.publication.before.there
    if target.client and not (target.old and target.old.release_id == there.release_id):
        return None
    if there.record and storage.is_twin(target.publication.store, there, release):
        return Deployment(there.record, there.record.version, unchanged=True, notes=(_SAME_BUILD,))
    return None


def _deliver(target: _Target, release: Release, force: bool, restores: Manifest | None = None) -> Deployment:
    publication = target.publication
    if publication and not force:
        storage.refuse_harm(publication.store, publication.before.there, release)
    if target.client:
        done = _Swap(target.client, release, target, restores).run(force)
    else:
        assert publication
        done = _publish(publication, release, restores)
    return replace(done, notes=(*done.notes, *publication.notes)) if publication else done


def _publish(publication: Publication, release: Release, restores: Manifest | None) -> Deployment:
    there = publication.before.there
    if storage.has(publication.store, there, release):
        return Deployment(release.manifest, there.version, unchanged=True)
    version = max(release.manifest.version, publication.last_version + 1)
    if there.config and there.config.HasField("sequence_batching"):
        log.warning("%s", _ENDS_SEQUENCES)
    publication.publish(release, version, restores)
    return Deployment(release.manifest, version, notes=_needs(release.manifest, version))


@dataclass
class _Swap:
    client: Client
    release: Release
    target: _Target
    restores: Manifest | None  # the store's entry that the release is a copy of
    steps: set[str] = field(default_factory=set)  # those of the release that the server did not have
    published: bool = False

    @property
    def old(self) -> Serving | None:
        return self.target.old

    @property
    def store(self) -> Store | None:
        return self.target.publication.store if self.target.publication else None

    @property
    def name(self) -> str:
        return self.release.manifest.model

    def run(self, force: bool) -> Deployment:
        record, old = self.release.manifest, self.old
        trial = f"{self.name}.trial-{record.release_id[:8]}"
        if self.release.samples is None:
            raise UsageError(
                f"the saved samples of {self.release} are not here, so no server's answers can be checked. Bring the "
                ".build-repo folder along with the repository, or publish with --to alone."
            )
        replay = samples.load(self.release.samples, record)
        live.require_control(self.client, trial)
        publication = self.target.publication
        stored = bool(publication and storage.has(publication.store, publication.before.there, self.release))
        if old and old.release_id == record.release_id and (stored or not self.store):
            check = replay(self.client.model(self.name, str(old.version)))
            if not check.fault:
                return Deployment(record, old.version, unchanged=True, check=check)
        if old:
            self._refuse_harm(old, force)
        ending = (_ENDS_SEQUENCES,) if old and old.config.HasField("sequence_batching") else ()
        for warning in ending:
            log.warning("%s", warning)

        # Triton keeps the old weights when a loaded version's number comes again under the same config. An adopted
        # folder's numbers do come again, but the release's id is part of its config.
        serving = old.version if old else 0
        version = max(record.version, serving + 1)
        if publication:
            held = publication.before.there.version
            stored = stored and held > serving
            version = held if stored else max(version, publication.last_version + 1)
        self.steps = record.steps.keys() - self.client.loaded().keys()
        swapping = False
        try:
            if old:
                self._try_aside(trial, replay)
            swapping = True
            check = self._swap(version, replay, publish=not stored)
        except (RepoBuilderError, OSError, KeyboardInterrupt) as error:
            outcome = self._undo(error, version, swapping)
            if not isinstance(error, RepoBuilderError):
                log.warning("%s", outcome)
                raise
            kind = BuildError if isinstance(error, RequestError) else type(error)
            raise kind(f"{self._why(error)} {outcome}") from error
        self._retire()
        notes = (*ending, *_needs(record, version))
        if not self.store:
            notes += (
                "An upload does not survive a restart of the server. To make it last, add --to with its repository.",
            )
        return Deployment(record, version, check=check, notes=notes)

    def _copy_of(self, release_id: str | None) -> Release | None:
        for release in reversed(self.target.known):
            if release.manifest.release_id == release_id and not release.damage():
                return privacy.without_samples(release, self.target.scratch / f"copy-{release_id}")
        return None

    def _refuse_harm(self, old: Serving, force: bool) -> None:
        if self._copy_of(old.release_id) is None:
            risk = (
                f"{self.client.url} serves a {self.name} of which there is no copy here, so it could not be put back."
            )
            if not force:
                raise BuildError(f"{risk} Pass --force to replace it all the same.")
            log.warning("%s", risk)
        if not force:
            interface.refuse_changes(old.config, self.release.config(), f"{self.name} at {self.client.url}")

    def _try_aside(self, trial: str, replay: samples.Replay) -> None:
        """A version takes requests from the moment it loads. So it first answers under a name that no client uses."""
        log.info("Trying %s on %s, away from its clients", self.release, self.client.url)
        try:
            live.upload(self.client, self.release, trial, 1)
            self._check(trial, 1, replay)
        except TooLargeError:
            if not self.store:
                raise
            log.warning("It is too large to upload for a trial, so it takes requests while it is checked.")
        finally:
            live.unload(self.client, [trial])

    def _swap(self, version: int, replay: samples.Replay, *, publish: bool) -> StageCheck:
        if self.target.publication and publish:
            self.published = True
            self.target.publication.publish(self.release, version, self.restores)
        log.info("Loading %s as %s of %s", self.release, in_words(self.release.manifest.served_as(version)), self.name)
        if self.store:
            live.load(self.client, self.release, version)
        else:
            live.upload(self.client, self.release, self.name, version)
        return self._check(self.name, version, replay)

    def _check(self, name: str, version: int, replay: samples.Replay) -> StageCheck:
        check = replay(self.client.model(name, str(self.release.manifest.served_as(version)[-1])))
        if check.fault:
            self.client.server_version()  # a server that went away is not a wrong model
            raise BuildError(f"{self.release} answers wrongly on {self.client.url}: {check.fault}.")
        log.info("  %s pass", count(check.cases, "saved case"))
        return check

    def _retire(self) -> None:
        ours = history.steps_of(self.target.known)
        if self.old and self.old.release_id:
            ours |= {step for step in interface.steps(self.old.config) if step.startswith(f"{self.name}.")}
        try:
            live.unload(self.client, (ours & self.client.loaded().keys()) - self.release.manifest.steps.keys())
            if self.store:
                storage.tidy(self.store, self.name)
        except (RepoBuilderError, OSError) as error:
            log.warning("The release is serving, but what it replaced was not cleared away: %s", error)

    def _undo(self, error: BaseException, version: int, swapping: bool) -> str:
        """Say how things stand afterwards."""
        failed = error if isinstance(error, LoadError) and "failed to poll" not in str(error) else None
        try:
            if failed and not (self.old and failed.name == self.name):
                live.forget_failure(self.client, failed.name, failed.versions)
            # Coming back under the number that failed also ends that failure's hold on /v2/health/ready.
            again = bool(failed and failed.name == self.name)
            in_store = self._unpublish(version + (not again)) if self.published else ""
            outcome = self._restore(version + (not again), always=again) if swapping else self._as_before()
            live.unload(self.client, self.steps)
            return outcome + in_store
        except (RepoBuilderError, OSError) as second:
            return f"Putting back what was there failed too: {second} See what {self.client.url} serves now."

    def _unpublish(self, version: int) -> str:
        """Or the server would come back from its next restart with the release that has just failed."""
        publication = self.target.publication
        assert publication
        store, there, entry = publication.store, publication.before.there, publication.before.current
        if storage.look(store, self.name).release_id == there.release_id and there.occupied:
            return ""  # the write did not get as far as replacing it
        if not there.occupied:
            store.retire([self.name, *self.release.manifest.steps])
            return ""
        if entry and publication.ledger.root:
            copy: Release | None = publication.copy_of(entry)
        else:
            copy = self._copy_of(there.release_id) or self._copy_of(self.old.release_id if self.old else None)
        if not copy:
            return f" {store} has the release that failed: publish another before the server restarts."
        publication.publish(copy, version, entry)
        storage.tidy(store, self.name)
        return ""

    def _restore(self, version: int, *, always: bool) -> str:
        now = live.serving(self.client, self.name)
        if self.old is None:
            live.unload(self.client, [self.name])
            return self._as_before()
        copy = self._copy_of(self.old.release_id)
        is_as_before = now and (now.version, now.release_id) == (self.old.version, self.old.release_id)
        if is_as_before and not (always and copy):
            return self._as_before()
        if copy is None:
            return self._from_its_repository()
        log.info("Putting %s back, as version %d", copy, version)
        if self.store and storage.look(self.store, self.name).release_id == self.old.release_id:
            with contextlib.suppress(RequestError):
                live.load(self.client, copy, version)
                return f"{self.name} serves {copy} again."
        live.upload(self.client, copy, self.name, version)
        return f"{self.name} serves {copy} again."

    def _from_its_repository(self) -> str:
        """The last resort. No answer is better than a wrong one."""
        with contextlib.suppress(RequestError):
            self.client.load(self.name)
        now = live.serving(self.client, self.name)
        if now and now.release_id != self.release.manifest.release_id:
            return f"{self.name} was loaded again from the server's own repository."
        live.unload(self.client, [self.name])
        return f"There was no copy of the old {self.name} to put back, so it is unloaded and answers nothing."

    def _as_before(self) -> str:
        return f"Version {self.old.version} is still serving." if self.old else f"{self.name} is not served, as before."

    def _why(self, error: RepoBuilderError) -> str:
        record, url = self.release.manifest, self.client.url
        if isinstance(error, TooLargeError):
            way = " Or use its gRPC address, or raise its --http-max-input-size." if self.client.http else ""
            return f"{self.release} is too large to upload ({error}). Name the server's repository with --to.{way}"
        if not isinstance(error, RequestError):
            return str(error)
        if self.store and re.search("failed to poll|found no version|one version must be available", str(error)):
            way = f"Check that the server's --model-repository is {self.store}."
        elif record.server.device == "gpu" and re.search(r"TensorRT|engine|\bplan\b|GPU|CUDA", str(error)):
            built = record.server
            way = (
                f"It was built for {built.gpu} (compute capability {built.compute_capability}) and TensorRT "
                f"{built.tensorrt}, and a plan runs on no other. Run build-repo pack here, and build-repo --package "
                "on that server's kind of GPU with its --image."
            )
        elif record.runs_code:
            way = "The server needs this Python version, and the packages in the model's requirements.txt."
        else:
            way = f"It was checked on Triton {record.server.version}; build it again with that server's --image."
        return f"{url} cannot load {self.release}: {str(error).rstrip('. ')}. {way}"


def _needs(record: Manifest, version: int) -> tuple[str, ...]:
    lists = record.numbered(version).requirements
    return (f"It runs Python code, so every server needs the packages in {', '.join(lists)}.",) if lists else ()
