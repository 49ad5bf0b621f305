"""Put back what a server and its store had, once a release has failed there."""

import contextlib
import logging
from dataclasses import dataclass

from repo_builder.errors import RepoBuilderError
from repo_builder.release import live, storage
from repo_builder.release.history import Release
from repo_builder.release.live import LoadError, Serving
from repo_builder.release.target import Target
from repo_builder.triton.client import Client, RequestError

log = logging.getLogger(__name__)


@dataclass
class Undo:
    """A swap records here how far it got."""

    client: Client
    release: Release
    target: Target
    new_steps: set[str]  # those of the release that the server did not have
    has_published: bool = False
    has_swapped: bool = False  # or begun to

    @property
    def old(self) -> Serving | None:
        return self.target.old

    @property
    def name(self) -> str:
        return self.release.manifest.model

    def run(self, error: BaseException, version: int) -> str:
        """`version` is the number that the release was given. Returns how things stand afterwards, in words."""
        failed = None
        if isinstance(error, LoadError) and "failed to poll" not in str(error):
            failed = error
        model_did_not_load = failed is not None and failed.name == self.name
        # Coming back under the number that failed also ends that failure's hold on /v2/health/ready.
        back_as = version if model_did_not_load else version + 1
        try:
            if failed and not (self.old and model_did_not_load):
                live.forget_failure(self.client, failed.name, failed.versions)
            in_store = ""
            if self.has_published:
                in_store = self._unpublish(back_as)
            on_server = self._as_before()
            if self.has_swapped:
                on_server = self._restore(back_as, always=model_did_not_load)
            live.unload(self.client, self.new_steps)
            return on_server + in_store
        except (RepoBuilderError, OSError) as second:
            return f"Putting back what was there failed too: {second} See what {self.client.url} serves now."

    def _unpublish(self, version: int) -> str:
        """Or the server would come back from its next restart with the release that has just failed."""
        publication = self.target.publication
        assert publication
        store = publication.store
        there = publication.before.there
        entry = publication.before.current
        if storage.look(store, self.name).release_id == there.release_id and there.occupied:
            return ""  # the write did not get as far as replacing it
        if not there.occupied:
            store.retire([self.name, *self.release.manifest.steps])
            return ""
        if entry and publication.ledger.root:
            copy: Release | None = publication.copy_of(entry)
        else:
            copy = self.target.copy_of(there.release_id) or self.target.copy_of(self.target.served_id)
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
        copy = self.target.copy_of(self.old.release_id)
        is_as_before = now and (now.version, now.release_id) == (self.old.version, self.old.release_id)
        if is_as_before and not (always and copy):
            return self._as_before()
        if copy is None:
            return self._from_its_repository()
        log.info("Putting %s back, as version %d", copy, version)
        if self.target.store and storage.look(self.target.store, self.name).release_id == self.old.release_id:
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
        if self.old:
            return f"Version {self.old.version} is still serving."
        return f"{self.name} is not served, as before."
