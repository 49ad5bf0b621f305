"""Conditions on a request's inputs, which an artifact can be rewritten to enforce. Each says why it refuses."""

from dataclasses import dataclass

import numpy as np

from repo_builder.accuracy.axes import Member
from repo_builder.domain import Range
from repo_builder.runtime.structure import Arrays

UNLIMITED = 2**62


@dataclass(frozen=True)
class Sizes:
    """One axis of an input must have a size from `low` to `high`."""

    name: str
    axis: int
    low: int
    high: int
    refusal: str

    @classmethod
    def stated(cls, limit: Range) -> "Sizes":
        return cls(limit.name, limit.axis, limit.low, limit.high, limit.refusal)

    @classmethod
    def not_empty(cls, name: str, axis: int) -> "Sizes":
        return cls(name, axis, 1, UNLIMITED, f"refused: axis {axis} of {name} is empty")

    @classmethod
    def at_least(cls, name: str, axis: int, low: int) -> "Sizes":
        return cls(name, axis, low, UNLIMITED, f"refused: axis {axis} of {name} must have size {low} or more")

    @classmethod
    def at_most(cls, name: str, axis: int, high: int) -> "Sizes":
        return cls(name, axis, 0, high, f"refused: axis {axis} of {name} must have size {high} or less")

    def is_broken_by(self, inputs: Arrays) -> bool:
        return not self.low <= inputs[self.name].shape[self.axis] <= self.high


@dataclass(frozen=True)
class SameSize:
    """Two axes must have one size."""

    first: Member
    second: Member

    @property
    def refusal(self) -> str:
        first, second = (f"axis {axis} of {name}" for name, axis in (self.first, self.second))
        return f"refused: {second} must have the same size as {first}"

    def is_broken_by(self, inputs: Arrays) -> bool:
        first, second = (inputs[name].shape[axis] for name, axis in (self.first, self.second))
        return bool(first != second)


@dataclass(frozen=True)
class Finite:
    """A float input must hold no NaN, or no infinity, or neither."""

    name: str
    refuses_nan: bool = True
    refuses_infinity: bool = True

    @property
    def refusal(self) -> str:
        if not self.refuses_infinity:
            return f"refused: {self.name} holds NaN"
        if not self.refuses_nan:
            return f"refused: {self.name} holds infinity"
        return f"refused: {self.name} holds NaN or infinity"

    def is_broken_by(self, inputs: Arrays) -> bool:
        array = inputs[self.name]
        return bool((self.refuses_nan and np.isnan(array).any()) or (self.refuses_infinity and np.isinf(array).any()))


Rule = Sizes | SameSize | Finite
