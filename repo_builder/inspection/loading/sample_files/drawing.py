"""Draw some rows from all of a file, in one pass. The choice depends only on their number and their labels.

The file is cut into as many stretches as there are draws, and each stretch gives one. So a file that is sorted by class
gives every class that fills two stretches, which a plain random draw does not promise. A known label gives the rest.
"""

import collections
import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from repo_builder.inspection.loading.samples import MAX_BYTES
from repo_builder.options import ModelOptions
from repo_builder.worker.host import report

T = TypeVar("T")
#: A random number, a place in the file, and the run of rows there. Among any tickets, the lowest wins.
#: It is a plain tuple, since one is made and compared for every row of the file.
Ticket = tuple[float, int, tuple[T, ...]]
_REPORT_EVERY = 4096  # runs


@dataclass(frozen=True)
class Quota:
    rows: int
    run: int = 1  # this many neighbours are drawn together

    def fitting(self, row_bytes: float) -> "Quota":
        """No more rows of this size than may be held in memory."""
        runs = max(1, int(MAX_BYTES / max(1, row_bytes * self.run)))
        return replace(self, rows=min(self.rows, runs * self.run))


def draw(rows: Iterable[T], quota: Quota, label_of: Callable[[T], Hashable] | None = None) -> tuple[list[T], int]:
    """The drawn rows in their order, and how many there were to draw from."""
    count = math.ceil(quota.rows / quota.run)
    stretches = _Stretches[T](count)
    classes = _Classes(count, label_of)
    chance = random.Random(0).random
    total = 0
    for place, run in enumerate(_runs(iter(rows), quota.run)):
        ticket = (chance(), place, run)
        stretches.add(ticket)
        classes.add(ticket)
        total += len(run)
        if place % _REPORT_EVERY == 0:
            report()
    winners = sorted(classes.completed(stretches.winners()), key=lambda ticket: ticket[1])
    return [row for _, _, run in winners for row in run][: quota.rows], total


def from_frame(frame: Any, options: ModelOptions) -> Any:
    """A DataFrame may be sorted, as a file may. It gives one row too many, so the build can say that it was cut."""
    most = options.max_samples + 1
    if options.state or len(frame) <= most:
        return frame.head(most)
    places, _ = draw(range(len(frame)), Quota(most))
    return frame.iloc[places]


def _runs(rows: Iterator[T], length: int) -> Iterator[tuple[T, ...]]:
    if length == 1:
        return zip(rows)
    return iter(lambda: tuple(itertools.islice(rows, length)), ())


class _Stretches(Generic[T]):
    """The file's length is not known until its end, so neighbouring stretches merge whenever there are too many."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._length = 1
        self._lowest: list[Ticket[T]] = []

    def add(self, ticket: Ticket[T]) -> None:
        _, place, _ = ticket
        if place % self._length:  # within the last stretch
            if ticket < self._lowest[-1]:
                self._lowest[-1] = ticket
            return
        if len(self._lowest) == 2 * self._count:
            self._lowest = self.winners()
            self._length *= 2
        self._lowest.append(ticket)

    def winners(self) -> list[Ticket[T]]:
        edges = [step * len(self._lowest) // self._count for step in range(self._count + 1)]
        return [min(self._lowest[start:stop]) for start, stop in itertools.pairwise(edges) if start < stop]


class _Classes(Generic[T]):
    """One run for each label. It gives up on more labels than there are draws, such as prices."""

    def __init__(self, count: int, label_of: Callable[[T], Hashable] | None) -> None:
        self._count = count
        self._label_of = label_of
        self._lowest: dict[Hashable, Ticket[T]] = {}

    def add(self, ticket: Ticket[T]) -> None:
        if self._label_of is None:
            return
        _, _, run = ticket
        for label in map(self._label_of, run):
            if ticket < self._lowest.setdefault(label, ticket):
                self._lowest[label] = ticket
        if len(self._lowest) > self._count:
            self._label_of = None

    def completed(self, winners: Sequence[Ticket[T]]) -> list[Ticket[T]]:
        """A label that has no winner takes the place of one whose labels are the commonest."""
        label_of = self._label_of
        if label_of is None:
            return list(winners)

        def labels_of(ticket: Ticket[T]) -> set[Hashable]:
            _, _, run = ticket
            return set(map(label_of, run))

        chosen = list(winners)
        labels = [labels_of(ticket) for ticket in chosen]
        counts = collections.Counter(itertools.chain.from_iterable(labels))
        for label, ticket in self._lowest.items():
            if not counts[label]:
                spare = max(range(len(chosen)), key=lambda index: min(counts[other] for other in labels[index]))
                counts.subtract(labels[spare])
                chosen[spare] = ticket
                labels[spare] = labels_of(ticket)
                counts.update(labels[spare])
        return chosen
