"""Run work in forks of the worker, so that a crash or a hang costs only that piece of work."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from repo_builder.errors import RepoBuilderError, describe
from repo_builder.system.processes import how_it_ended
from repo_builder.worker.host import report

T = TypeVar("T")


@dataclass(frozen=True)
class Lost:
    """Stands in for a result that did not come."""

    reason: str
    hung: bool = False


@dataclass(frozen=True)
class Task(Generic[T]):
    work: Callable[[], Iterable[T]]
    log: Path  # for what it prints
    forks: bool = True  # False if it runs a model that does not work after a fork, as JAX and TensorFlow do not


def isolated(
    tasks: Sequence[Task[T]], timeout: float, *, lead: float = 0, width: int = 1
) -> Iterator[tuple[int, T | Lost]]:
    """Yield each task's index with each item of its work, running `width` at a time.

    The last item of a task that stops short says why. An item may take `timeout` seconds, and the first `lead` more.
    """
    yield from _in_forks({index: task for index, task in enumerate(tasks) if task.forks}, timeout, lead, width)
    for index, task in enumerate(tasks):
        if task.forks:
            continue
        with task.log.open("a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            for item in _guarded(task):
                report()
                yield index, item


def _in_forks(tasks: Mapping[int, Task[T]], timeout: float, lead: float, width: int) -> Iterator[tuple[int, T | Lost]]:
    waiting = list(tasks)
    running: dict[int, _Fork[T]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < width:
                index = waiting.pop(0)
                running[index] = _Fork(tasks[index], timeout + lead)
            ready = wait([fork.connection for fork in running.values()], timeout=min(1.0, timeout / 4))
            report()
            for index, fork in list(running.items()):
                if fork.connection in ready or time.monotonic() > fork.deadline:
                    yield from ((index, item) for item in fork.receive(timeout))
                if fork.connection.closed:
                    del running[index]
    finally:
        for fork in running.values():
            fork.end()


def _guarded(task: Task[T]) -> Iterator[T | Lost]:
    try:
        yield from task.work()
    except RepoBuilderError as error:
        traceback.print_exc()
        yield Lost(f"failed: {error}")
    except Exception as error:
        traceback.print_exc()
        yield Lost(f"raised {describe(error, 200)}")


class _Fork(Generic[T]):
    """A child process that sends back each item of a task in a list of one, and then an empty list."""

    def __init__(self, task: Task[T], timeout: float) -> None:
        self.connection, childs_end = multiprocessing.Pipe(duplex=False)
        self._started = time.monotonic()
        self.deadline = self._started + timeout
        sys.stdout.flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of any fork with threads
            self._pid = os.fork()
        if not self._pid:
            _child(task, childs_end)
        childs_end.close()

    def receive(self, timeout: float) -> list[T | Lost]:
        """What has come by now. The child is ended once it is done, dead or late."""
        if not self.connection.poll():
            self.end()
            return [Lost(f"hung, and was stopped after {time.monotonic() - self._started:.0f} s", hung=True)]
        try:
            items: list[T | Lost] = self.connection.recv()
        except (EOFError, OSError):
            return [Lost(f"crashed: its process {how_it_ended(self.end())}")]
        self.deadline = time.monotonic() + timeout
        if not items:
            self.end()
        return items

    def end(self) -> int:
        if self.connection.closed:
            return 0
        os.kill(self._pid, signal.SIGKILL)
        self.connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _child(task: Task[T], connection: Connection) -> NoReturn:
    def run() -> None:
        try:
            for item in _guarded(task):
                connection.send([item])
            connection.send([])
            os._exit(0)
        except BaseException:
            traceback.print_exc()

    try:
        output = os.open(task.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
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
