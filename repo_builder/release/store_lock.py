"""Keep other writers out of a store, from whatever machine they come."""

import contextlib
import errno
import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from repo_builder.errors import BuildError, UnavailableError
from repo_builder.release import ledger
from repo_builder.release.bucket import Bucket, explained
from repo_builder.release.install import Folder
from repo_builder.release.lease import Lease

log = logging.getLogger(__name__)

PATIENCE = 900.0  # seconds to wait for other publications
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS)


@dataclass(frozen=True)
class Held:
    has_place: bool  # whether the place beside the repository, where its history goes, can be written to
    check: Callable[[], None] = lambda: None  # raises if the lock was lost


def held(store: Folder | Bucket, name: str, force: bool) -> contextlib.AbstractContextManager[Held]:
    return _leased(store, name, force) if isinstance(store, Bucket) else _locked(store, name)


def _busy(store: Folder | Bucket) -> BuildError:
    return BuildError(f"other publications have kept {store} locked for {PATIENCE / 60:g} minutes. Try again later.")


@contextlib.contextmanager
def _leased(store: Bucket, name: str, force: bool) -> Iterator[Held]:
    lease, place = None, ledger.place_beside(store, name)
    with explained(store.url):
        if place:
            with contextlib.suppress(PermissionError):
                lease = _taken(store, f"{place}/lock.")
        has_place = lease is not None
        lease = lease or _taken(store, f"{store.root}/.build-repo.{name}.lock.")  # Triton ignores a file there
    with lease.kept():
        with explained(store.url):
            if not (lease.excludes_others() or force):
                raise UnavailableError(
                    f"{store} ignores conditional writes, so it cannot be locked. Upgrade that server, or pass --force "
                    "if nothing else publishes there."
                )
        yield Held(has_place, lease.check)


def _taken(store: Bucket, prefix: str) -> Lease:
    lease = Lease(store.store, prefix)
    if not lease.take(PATIENCE):
        raise _busy(store)
    return lease


@contextlib.contextmanager
def _locked(store: Folder, name: str) -> Iterator[Held]:
    """The system frees such locks when their holder dies, so they need no lease.

    There are two. NFS locks only a file that is open for writing, and not every writer may make one beside the
    repository. Any writer can lock the repository's own folder, on any other file system.
    """
    place = Path(str(ledger.place_beside(store, name)))
    with contextlib.ExitStack() as stack:
        store.repository.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            stack.enter_context(_flocked(os.open(store.repository, os.O_RDONLY), store))
        try:
            place.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_flocked(os.open(place / "published.lock", os.O_RDWR | os.O_CREAT, 0o666), store))
        except OSError as error:
            if error.errno not in _NO_ACCESS:
                raise
            has_place = False
        else:
            has_place = True
        yield Held(has_place)


@contextlib.contextmanager
def _flocked(descriptor: int, store: Folder) -> Iterator[None]:
    try:
        deadline = time.monotonic() + PATIENCE
        if not _try_lock(descriptor):
            log.info("Waiting for another publication to end")
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise _busy(store)
                time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
