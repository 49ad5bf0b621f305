"""The worker's end: it holds loaded models, and runs what the parent sends.

A model is loaded once. Risky work runs in forks of this process, so each job sees exactly the same weights,
imports nothing twice, and can crash or hang at no cost to the others.
"""

import contextlib
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Generic, TypeVar, cast

from repo_builder.errors import as_known

T = TypeVar("T")
_kept: list[object] = []  # by the numbers of their handles
_parents: dict[int, Connection] = {}  # by process id, so that a fork finds none


@dataclass(frozen=True)
class Handle(Generic[T]):
    """A value that stays in the worker. Sent there, alone or inside anything else, it turns into that value."""

    number: int

    @property
    def there(self) -> T:
        """The handle itself, typed as what a function in the worker will get."""
        return cast(T, self)

    def __reduce__(self) -> tuple[object, ...]:
        return _fetch, (self.number,)


def _fetch(number: int) -> object:
    return _kept[number]


def keep(make: Callable[[], object]) -> int:
    _kept.append(make())
    return len(_kept) - 1


def set_variable(name: str, value: str) -> None:
    os.environ[name] = value


def report(text: str = "") -> None:
    """Show progress to the user. With no text, only tell the parent that we are still working."""
    if parent := _parents.get(os.getpid()):
        parent.send(("progress", text))


def offer(value: object) -> None:
    """Hand the parent a part of the result early, in case it has a use for the wait."""
    if parent := _parents.get(os.getpid()):
        parent.send(("offer", value))


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = _parents[os.getpid()] = Connection(descriptor)
    # The parent learns of our crash from the closed socket, so a fork must not keep it open.
    os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            work = connection.recv()
            try:
                reply = ("result", work())
            except Exception as error:
                failure = as_known(error)
                failure.details = traceback.format_exc()
                reply = ("error", failure)
            connection.send(reply)
