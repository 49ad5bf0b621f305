"""Find the input axes whose size can change, and make inputs of other sizes."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.runtime.structure import Array, Arrays

Member = tuple[str, int]  # an input's name, and one of its axes
Sizes = tuple[int, ...]  # of one axis, in each sample


@dataclass(frozen=True)
class Axis:
    """Axes of the inputs that have the same size in every sample, and so are resized together."""

    members: tuple[Member, ...]
    low: int
    typical: int
    high: int
    stated: bool = False  # the range comes from --shape
    stride: int = 1  # divides its size in every sample

    @property
    def leading(self) -> bool:
        return all(axis == 0 for _, axis in self.members)

    def present(self, inputs: Arrays) -> Member:
        """Its first member among these inputs, which may leave optional ones out."""
        return next((member for member in self.members if member[0] in inputs), self.members[0])

    def size(self, inputs: Arrays) -> int:
        name, axis = self.present(inputs)
        return int(inputs[name].shape[axis]) if name in inputs else 0

    def allows(self, size: int) -> bool:
        """Whether it is within the range that --shape states, if it states one."""
        return not self.stated or self.low <= size <= self.high

    @property
    def in_full(self) -> str:
        return " and ".join(f"axis {axis} of {name}" for name, axis in self.members)

    def __str__(self) -> str:
        name, axis = self.members[0]
        return f"axis {axis} of {name}"


def find_axes(
    samples: Sequence[Arrays],
    scalars: set[str],
    accepts: Callable[[Arrays], bool],
    shapes: Sequence[str],
    max_batch: int,
) -> tuple[Axis, ...]:
    """An axis varies if the samples or --shape say so. Axis 0 also does if the model `accepts` another size."""
    groups = _groups(samples, scalars)
    finder = _Finder(samples, accepts, max_batch)
    axes = [axis for sizes, members in groups.items() for axis in finder.axes_among(members, sizes)]
    for text in shapes:
        axes = _apply_shape(text, axes, samples, groups)
    return tuple(sorted(axes, key=lambda axis: not axis.leading))


@dataclass(frozen=True)
class _Finder:
    samples: Sequence[Arrays]
    accepts: Callable[[Arrays], bool]
    max_batch: int

    def axes_among(self, members: Sequence[Member], sizes: Sizes) -> list[Axis]:
        """Those that vary, among members that all have these sizes in the samples."""
        leading = [member for member in members if member[1] == 0]
        inner = [member for member in members if member[1] > 0]
        if len(set(sizes)) > 1 or not sizes[0]:  # a config cannot fix a size at 0
            # Equal sizes may be chance, as with 2x2 and 3x3 samples. The model knows.
            if leading and inner and self._can_change(self._axis(leading, sizes)):
                return [self._axis(leading, sizes), self._axis(inner, sizes)]
            return [self._axis(members, sizes)]
        if leading and self._can_change(self._axis(leading, sizes)):
            return [self._axis(leading, sizes)]
        if len(leading) > 1:
            return self._some_of(leading, sizes)
        return []

    def _some_of(self, leading: Sequence[Member], sizes: Sizes) -> list[Axis]:
        """Not all of these are the batch: a table or a bias happens to be as long. Each may vary, or all but one."""
        alone = [member for member in leading if self._can_change(self._axis([member], sizes))]
        axes = [self._axis([member], sizes) for member in alone]
        rest = [member for member in leading if member not in alone]
        if len(rest) > 2:
            for members in itertools.combinations(rest, len(rest) - 1):
                axis = self._axis(members, sizes)
                if self._can_change(axis):
                    return [*axes, axis]
        return axes

    def _axis(self, members: Sequence[Member], sizes: Sizes) -> Axis:
        least_high = self.max_batch if members[0][1] == 0 else 2
        return Axis(
            tuple(members),
            low=min(1, *sizes),
            typical=max(1, statistics.median_high(sizes)),
            high=max(2 * max(sizes), least_high),
            stride=math.gcd(*sizes) or 1,
        )

    def _can_change(self, axis: Axis) -> bool:
        base = next((sample for sample in self.samples if axis.size(sample)), None)
        if base is None:
            return False
        return any(self.accepts(resize(base, axis, axis.size(base) + step)) for step in (1, 2))


def _groups(samples: Sequence[Arrays], scalars: set[str]) -> dict[Sizes, list[Member]]:
    """The axes that have the same size wherever they are present, by those sizes."""
    ranks = {name: array.ndim for sample in samples for name, array in sample.items() if name not in scalars}
    groups: dict[Sizes, list[Member]] = {}
    of_required: list[Sizes] = []  # the sizes of the inputs that every sample has
    required_first = sorted(ranks, key=lambda name: not all(name in sample for sample in samples))
    for name in required_first:
        having = [number for number, sample in enumerate(samples) if name in sample]
        for index in range(ranks[name]):
            sizes = tuple(samples[number][name].shape[index] for number in having)
            if len(having) < len(samples):
                # An optional input joins the same axis of a required one, if they match wherever both are sent.
                alike = [other for other in of_required if tuple(other[number] for number in having) == sizes]
                sizes = next((other for other in alike if index in [axis for _, axis in groups[other]]), sizes)
            elif sizes not in groups:
                of_required.append(sizes)
            groups.setdefault(sizes, []).append((name, index))
    return groups


def _apply_shape(
    text: str, axes: list[Axis], samples: Sequence[Arrays], groups: dict[Sizes, list[Member]]
) -> list[Axis]:
    """Apply one NAME:MIN:OPT:MAX. Each bound is a shape such as 3x64x64, with or without axis 0, or one length."""
    name, bounds = _parse_shape(text, samples)
    shapes = [sample[name].shape for sample in samples if name in sample]
    indices = _stated_indices(text, name, len(shapes[0]), len(bounds), axes)
    for index, (low, typical, high) in zip(indices, bounds, strict=True):
        sizes = [shape[index] for shape in shapes]
        if index > 0 and not low <= min(sizes) <= max(sizes) <= high:
            raise _wrong_shape(text, f"the samples have sizes from {min(sizes)} to {max(sizes)} on axis {index}")
        old = next((axis for axis in axes if (name, index) in axis.members), None)
        if old:
            members = old.members
        elif low == high:
            continue
        else:
            # An axis that the samples keep fixed takes along the same axis of like-sized inputs, such as its mask.
            alike = next(group for group in groups.values() if (name, index) in group)
            members = tuple(member for member in alike if member[1] == index)
        axes = [axis for axis in axes if axis is not old]
        axes.append(Axis(members, low, typical, high, stated=True))
    return axes


def _parse_shape(text: str, samples: Sequence[Arrays]) -> tuple[str, list[tuple[int, int, int]]]:
    """The input's name, and the least, typical and largest size of each axis that the text states."""
    name, *shapes = text.rsplit(":", 3)
    try:
        lows, typicals, highs = ([int(size) for size in shape.lower().split("x")] for shape in shapes)
        bounds = list(zip(lows, typicals, highs, strict=True))
    except ValueError:
        raise _wrong_shape(text, "it needs three bounds of the same rank") from None
    if not any(name in sample for sample in samples):
        raise _wrong_shape(text, f"the inputs are {', '.join(samples[0])}")
    if not all(1 <= low <= typical <= high for low, typical, high in bounds):
        raise _wrong_shape(text, "the bounds must rise, from 1 or more")
    return name, bounds


def _stated_indices(text: str, name: str, rank: int, count: int, axes: Sequence[Axis]) -> list[int]:
    """Which of the input's axes are meant by `count` bounds."""
    varying = [index for axis in axes for owner, index in axis.members if owner == name and index > 0]
    if count == 1 and len(varying) == 1:
        return varying
    if count in (rank, rank - 1):
        return list(range(rank - count, rank))
    raise _wrong_shape(text, f"{name} has {rank} axes, and it is not clear which are meant")


def _wrong_shape(text: str, cause: str) -> UsageError:
    return UsageError(f"--shape {text}: {cause}. Write NAME:MIN:OPT:MAX, as in x:1:16:64 or x:3x8x8:3x32x32:3x64x64.")


def resize(inputs: Arrays, axis: Axis, size: int) -> Arrays:
    """Cut or repeat along an axis. An input that seems to hold each row's length on that axis follows."""
    resized = dict(inputs)
    old_size = axis.size(inputs)
    for name, index in axis.members:
        if name in inputs:
            resized[name] = _stretch(resized[name], index, size)
    if not axis.leading:
        for name, array in resized.items():
            if _could_hold_lengths(array, old_size) and size <= np.iinfo(array.dtype).max:
                resized[name] = np.where(array == old_size, size, np.minimum(array, size)).astype(array.dtype)
    return resized


def _could_hold_lengths(array: Array, longest: int) -> bool:
    if array.dtype.kind not in "iu" or array.ndim != 1 or not array.size:
        return False
    return bool(array.min() >= 0 and array.max() <= longest)


def _stretch(array: Array, index: int, size: int) -> Array:
    old = array.shape[index]
    if not old:
        shape = (*array.shape[:index], size, *array.shape[index + 1 :])
        return np.full(shape, b"" if array.dtype == object else 1, array.dtype)
    result: Array = np.take(array, np.arange(size) % old, axis=index)
    if size > old and array.dtype.kind == "f" and np.any(array != np.round(array)):
        # Exact repeats would hide a dropped or swapped element, and make ties in sorts.
        where = [slice(None)] * array.ndim
        where[index] = slice(old, None)
        added = result[tuple(where)]
        added *= np.random.default_rng(size).uniform(0.7, 1.0, added.shape).astype(array.dtype)
    return result


def empty_axes(inputs: Arrays) -> set[Member]:
    return {(name, index) for name, array in inputs.items() for index, size in enumerate(array.shape) if not size}


def row_axis(axes: Sequence[Axis], names: Sequence[str]) -> Axis | None:
    """The axis that could be the batch: axis 0 of every input."""
    return next((axis for axis in axes if axis.leading and len(axis.members) == len(names)), None)


def parts(axis: Axis, masks: Collection[str]) -> list[Axis]:
    """The members that may match the rest only by chance, as a square image's sides or two texts' lengths may.

    A mask is never parted from everything else: some models put up with one of the wrong length.
    """
    chosen = (members for size in (1, 2) for members in itertools.combinations(axis.members, size))
    data = {member for member in axis.members if member[0] not in masks}
    apart = (members for members in chosen if 0 < len(data.intersection(members)) < len(data))
    return [replace(axis, members=members) for members in itertools.islice(apart, 24)]
