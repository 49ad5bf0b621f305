"""Put a release on a running Triton without losing a request, and check its answers there."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

from repo_builder.domain import StageCheck, count
from repo_builder.errors import BuildError, RepoBuilderError, UsageError
from repo_builder.release import history, interface, live, samples, storage, transcripts
from repo_builder.release.history import Release
from repo_builder.release.live import Serving
from repo_builder.release.manifest import Manifest
from repo_builder.release.target import ENDS_SEQUENCES, Deployment, Target, needed_packages
from repo_builder.release.undo import Undo
from repo_builder.triton.client import Client, Model, RequestError, TooLargeError, keeps_state
from repo_builder.triton.versions import in_words

log = logging.getLogger(__name__)
_Replay = Callable[[Model], StageCheck]


@dataclass
class HotSwap:
    client: Client
    release: Release
    target: Target
    restores: Manifest | None  # the store's entry that the release is a copy of

    @property
    def old(self) -> Serving | None:
        return self.target.old

    @property
    def name(self) -> str:
        return self.release.manifest.model

    @property
    def trial_name(self) -> str:
        return f"{self.name}.trial-{self.release.manifest.release_id[:8]}"

    def run(self, force: bool) -> Deployment:
        record = self.release.manifest
        replay = self._saved_samples()
        live.require_control(self.client, self.trial_name)
        publication = self.target.publication
        is_stored = bool(publication and storage.has(publication.store, publication.before.there, self.release))
        if self.old and self.old.release_id == record.release_id and (is_stored or not publication):
            check = replay(self.client.model(self.name, str(self.old.version)))
            if not check.fault:
                return Deployment(record, self.old.version, unchanged=True, check=check)
        notes = []
        if record.unchecked:
            notes.append(f"{self.name} is unchecked, so only its loading was tried.")
        if self.old:
            self._refuse_harm(self.old, force)
            if keeps_state(self.old.config):
                log.warning("%s", ENDS_SEQUENCES)
                notes.append(ENDS_SEQUENCES)

        version, must_publish = self._number(is_stored)
        check = self._swap_or_undo(version, replay, publish=must_publish)
        self._retire()
        notes += needed_packages(record, version)
        if not publication:
            notes.append(
                "An upload does not survive a restart of the server. To make it last, add --to with its repository."
            )
        return Deployment(record, version, check=check, notes=tuple(notes))

    def _saved_samples(self) -> _Replay:
        if self.release.manifest.unchecked:
            return lambda _: StageCheck("served", cases=0)
        if self.release.samples is None:
            raise UsageError(
                f"the saved samples of {self.release} are not here, so no server's answers can be checked. Bring the "
                ".build-repo folder along with the repository, or publish with --to alone."
            )
        if transcripts.is_in(self.release.samples):
            return transcripts.load(self.release.samples, self.release.manifest.gate)
        return samples.load(self.release.samples, self.release.manifest)

    def _number(self, is_stored: bool) -> tuple[int, bool]:
        """The version that the release gets, and whether the store has yet to get it under that number.

        Triton keeps the old weights when a loaded version's number comes again under the same config. An adopted
        folder's numbers do come again, but the release's id is part of its config.
        """
        serving = self.old.version if self.old else 0
        version = max(self.release.manifest.version, serving + 1)
        publication = self.target.publication
        if not publication:
            return version, False
        if is_stored and publication.before.there.version > serving:
            return publication.before.there.version, False
        return max(version, publication.last_version + 1), True

    def _swap_or_undo(self, version: int, replay: _Replay, *, publish: bool) -> StageCheck:
        new_steps = self.release.manifest.steps.keys() - self.client.loaded().keys()
        undo = Undo(self.client, self.release, self.target, new_steps)
        try:
            if self.old:
                self._try_aside(self.trial_name, replay)
            undo.has_swapped = True
            if self.target.publication and publish:
                undo.has_published = True
                self.target.publication.publish(self.release, version, self.restores)
            return self._swap(version, replay)
        except (RepoBuilderError, OSError, KeyboardInterrupt) as error:
            outcome = undo.run(error, version)
            if not isinstance(error, RepoBuilderError):
                log.warning("%s", outcome)
                raise
            kind = BuildError if isinstance(error, RequestError) else type(error)
            raise kind(f"{self._why(error)} {outcome}") from error

    def _refuse_harm(self, old: Serving, force: bool) -> None:
        if self.target.copy_of(old.release_id) is None:
            risk = (
                f"{self.client.url} serves a {self.name} of which there is no copy here, so it could not be put back."
            )
            if not force:
                raise BuildError(f"{risk} Pass --force to replace it all the same.")
            log.warning("%s", risk)
        if not force:
            interface.refuse_changes(old.config, self.release.config(), f"{self.name} at {self.client.url}")

    def _try_aside(self, trial: str, replay: _Replay) -> None:
        """A version takes requests from the moment it loads. So it first answers under a name that no client uses."""
        if self.release.manifest.needs_its_name:
            log.warning("%s answers only under its own name, so it takes requests while it is checked.", self.name)
            return
        log.info("Trying %s on %s, away from its clients", self.release, self.client.url)
        try:
            live.upload(self.client, self.release, trial, 1)
            self._check(trial, 1, replay)
        except TooLargeError:
            if not self.target.store:
                raise
            log.warning("It is too large to upload for a trial, so it takes requests while it is checked.")
        finally:
            live.unload(self.client, [trial])

    def _swap(self, version: int, replay: _Replay) -> StageCheck:
        log.info("Loading %s as %s of %s", self.release, in_words(self.release.manifest.served_as(version)), self.name)
        if self.target.store:
            live.load(self.client, self.release, version)
        else:
            live.upload(self.client, self.release, self.name, version)
        return self._check(self.name, version, replay)

    def _check(self, name: str, version: int, replay: _Replay) -> StageCheck:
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
            live.unload(self.client, (ours & self.client.loaded().keys()) - self.release.manifest.needs)
            if self.target.store:
                storage.tidy(self.target.store, self.name)
        except (RepoBuilderError, OSError) as error:
            log.warning("The release is serving, but what it replaced was not cleared away: %s", error)

    def _why(self, error: RepoBuilderError) -> str:
        record = self.release.manifest
        if isinstance(error, TooLargeError):
            message = f"{self.release} is too large to upload ({error}). Name the server's repository with --to."
            if self.client.http:
                message += " Or use its gRPC address, or raise its --http-max-input-size."
            return message
        if not isinstance(error, RequestError):
            return str(error)
        if self.target.store and re.search("failed to poll|found no version|one version must be available", str(error)):
            way = f"Check that the server's --model-repository is {self.target.store}."
        elif record.fetched_bytes and self.old:
            way = (
                "Its engine claims most of the GPU, so it cannot load beside the release that is serving. Publish it "
                "with --to alone, and restart the server."
            )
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
        return f"{self.client.url} cannot load {self.release}: {str(error).rstrip('. ')}. {way}"
