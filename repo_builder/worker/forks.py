"""Run work in forks of the worker, so that a crash or a hang costs only that piece of work."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar, cast

from repo_builder.system.processes import how_it_ended

T = TypeVar("T")


@dataclass(frozen=True)
class Lost:
    """Stands in for a result that did not come."""

    reason: str


class Fork(Generic[T]):
    """A child process that sends back each item of `work()`, and prints to `log`."""

    def __init__(self, work: Callable[[], Iterable[T]], log: Path) -> None:
        self.connection, theirs = multiprocessing.Pipe(duplex=False)
        self.started = time.monotonic()
        sys.stdout.flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of any fork with threads
            self._pid = os.fork()
        if not self._pid:
            _child(work, log, theirs)
        theirs.close()

    def receive(self, timeout: float) -> T | Lost:
        """The next item. After a `Lost`, the child is gone."""
        if not self.connection.poll(timeout):
            self.end()
            return Lost(f"hung, and was stopped after {time.monotonic() - self.started:.0f} s")
        try:
            return cast(T, self.connection.recv())
        except (EOFError, OSError):
            return Lost(f"crashed: its process {how_it_ended(self.end())}")

    def end(self) -> int:
        if self.connection.closed:
            return 0
        os.kill(self._pid, signal.SIGKILL)
        self.connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _child(work: Callable[[], Iterable[Any]], log: Path, connection: Any) -> NoReturn:
    def run() -> None:
        try:
            for item in work():
                connection.send(item)
            os._exit(0)
        except BaseException:
            traceback.print_exc()

    try:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        faulthandler.enable(2)
        # OpenMP keeps a pool of threads for each thread that uses it. This thread's pool did not survive the
        # fork, and using it would hang; a new thread gets a new pool.
        threading.stack_size(64 << 20)
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    finally:
        os._exit(1)


def stream(
    work: Callable[[int], Iterable[T]], count: int, *, timeout: float, first_timeout: float, log: Path
) -> Iterator[T | Lost]:
    """Yield `count` results. `work(i)` yields those from the i-th on, and starts afresh after each that is lost."""
    done = 0
    while done < count:
        fork, limit = Fork(partial(work, done), log), first_timeout
        try:
            while done < count and not fork.connection.closed:
                yield fork.receive(limit)
                done, limit = done + 1, timeout
        finally:
            fork.end()


def pool(
    jobs: Sequence[tuple[Callable[[], T], Path]], *, timeout: float, width: int, pulse: Callable[[], None]
) -> Iterator[tuple[int, T | Lost]]:
    """Run each (job, log) in a fork of its own, `width` at a time. Yield (index, result) as they finish."""
    waiting = list(enumerate(jobs))
    running: dict[int, Fork[T]] = {}
    while waiting or running:
        while waiting and len(running) < width:
            index, (job, log) = waiting.pop(0)
            running[index] = Fork(partial(_once, job), log)
        ready = wait([fork.connection for fork in running.values()], timeout=min(1.0, timeout / 4))
        pulse()
        for index, fork in list(running.items()):
            if fork.connection in ready or time.monotonic() - fork.started > timeout:
                result = running.pop(index).receive(0)
                fork.end()
                yield index, result


def _once(job: Callable[[], T]) -> Iterator[T]:
    yield job()
