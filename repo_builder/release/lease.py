"""A lock in an object store, which its holder keeps renewing, so that a dead holder's lapses.

The lock is a numbered object. Taking it, renewing it and taking it over are all the same step: create the next number
by a write that fails if the object exists. No clocks are compared: a waiter times for itself how long nothing changed.
"""

import contextlib
import logging
import posixpath
import random
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from repo_builder.errors import BuildError

log = logging.getLogger(__name__)

LEASE = 20.0  # seconds without a renewal, after which a holder counts as dead
Objects = dict[int, bytes]  # those of the lock, by number, each with its writer's token


class Lease:
    def __init__(self, system: Any, prefix: str) -> None:
        """`system` is an fsspec file system, and the lock's objects are named `prefix` and a number."""
        self._system, self._prefix = system, prefix
        self._token = uuid.uuid4().hex.encode()
        self._number = 0
        self._renewed = 0.0
        self._is_lost = False
        self._renewing = threading.Lock()

    def take(self, patience: float) -> bool:
        """False if others held it for that long."""
        started = changed = time.monotonic()
        seen: Objects = {}
        while True:
            found = self._objects()
            if found != seen:
                if not seen:
                    log.info("Waiting for another publication to end")
                seen, changed = found, time.monotonic()
            if (not seen or time.monotonic() - changed > LEASE) and self._succeed(seen):
                return True
            if time.monotonic() - started > patience:
                return False
            time.sleep(random.uniform(0.5, 1) * LEASE / 40)

    def excludes_others(self) -> bool:
        """An old S3 server ignores the condition on a write."""
        return not self._create(self._number)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Renew it during the block, and give it up afterwards."""
        done = threading.Event()

        def keep() -> None:
            while not done.wait(LEASE / 5):
                with contextlib.suppress(Exception):  # `check` tries again, before the next write
                    self._renew()

        keeper = threading.Thread(target=keep, daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join()
            with contextlib.suppress(Exception):  # it lapses
                self._remove(number for number, token in self._objects().items() if token == self._token)

    def check(self) -> None:
        """Before each write. A process that was suspended, or cut off, may have been taken for dead."""
        if time.monotonic() - self._renewed > LEASE / 2:
            self._renew()
        if self._is_lost:
            raise BuildError("this publication stalled, so another has taken the store over. See its history.")

    def _succeed(self, seen: Objects) -> bool:
        number, started = max(seen, default=0) + 1, time.monotonic()
        if not self._create(number):
            return False
        if self._objects() != {**seen, number: self._token}:  # the lock changed hands since it was seen
            self._remove([number])
            return False
        self._remove(seen)
        self._number, self._renewed = number, started
        return True

    def _renew(self) -> None:
        with self._renewing:
            if self._is_lost:
                return
            number, started = self._number + 1, time.monotonic()
            self._create(number)  # a reply may have been lost, so what counts is whose object is there
            found = self._objects()
            if found.get(number) == found.get(self._number) == self._token:
                previous, self._number, self._renewed = self._number, number, started
                self._remove([previous])
            else:
                self._is_lost = True

    def _create(self, number: int) -> bool:
        path = f"{self._prefix}{number}"
        try:
            self._system.pipe_file(path, self._token, mode="create")
        except FileExistsError:
            return False
        except Exception:  # each store's package has its own error for a condition that failed
            if self._system.exists(path):
                return False
            raise
        return True

    def _objects(self) -> Objects:
        folder, start = posixpath.split(self._prefix)
        found: Objects = {}
        paths = []
        with contextlib.suppress(FileNotFoundError):
            paths = self._system.ls(folder, detail=False)
        for name in map(posixpath.basename, paths):
            if name.startswith(start) and name.removeprefix(start).isdecimal():
                number = int(name.removeprefix(start))
                try:
                    found[number] = bytes(self._system.cat_file(f"{folder}/{name}"))
                except FileNotFoundError:  # it has just been renewed or given up, which is not to say that it is free
                    found[number] = uuid.uuid4().bytes
        return found

    def _remove(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(f"{self._prefix}{number}")
