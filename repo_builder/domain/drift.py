"""How far a model's answers have moved from those of the release that it replaces."""

from dataclasses import dataclass
from typing import Literal

#: What an output holds, which decides when one of its rows counts as unchanged.
Holds = Literal["classes", "labels", "vectors", "numbers"]


@dataclass(frozen=True)
class OutputDrift:
    output: str
    holds: Holds
    rows: int
    agreement: float  # the share of rows that are unchanged: for classes, whose top-1 answer is
    #: For floats: the mean and the least over the rows. Rows of one number are taken together.
    cosine: float | None = None
    least_cosine: float | None = None


@dataclass(frozen=True)
class MovedRow:
    title: str
    output: str
    change: str  # in words


@dataclass(frozen=True)
class Drift:
    since: str  # what it is measured from, in words
    outputs: tuple[OutputDrift, ...]
    moved_most: tuple[MovedRow, ...] = ()
    #: The user's metric on today's samples.
    metric_before: float | None = None
    metric_after: float | None = None

    @property
    def agreement(self) -> float:
        """That of the output which moved most."""
        return min((output.agreement for output in self.outputs), default=0.0)
