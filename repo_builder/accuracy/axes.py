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
    """An axis varies if the samples or --shape say so. Axis 0 also does if the model takes another size."""
    groups = _groups(samples, scalars)

    def axis_of(members: Sequence[Member], sizes: tuple[int, ...]) -> Axis:
        high = max(2 * max(sizes), max_batch if members[0][1] == 0 else 2)
        return Axis(
            tuple(members), min(1, *sizes), max(1, statistics.median_high(sizes)), high, stride=math.gcd(*sizes) or 1
        )

    def can_change(axis: Axis) -> bool:
        base = next((sample for sample in samples if axis.size(sample)), None)
        return base is not None and any(accepts(resize(base, axis, axis.size(base) + step)) for step in (1, 2))

    axes = []
    for sizes, members in groups.items():
        leading, inner = [m for m in members if m[1] == 0], [m for m in members if m[1] > 0]
        if len(set(sizes)) > 1 or not sizes[0]:  # a config cannot fix a size at 0
            # Equal sizes may be chance, as with 2x2 and 3x3 samples. The model knows.
            apart = leading and inner and can_change(axis_of(leading, sizes))
            axes += [axis_of(part, sizes) for part in ([leading, inner] if apart else [members])]
        elif leading and can_change(axis_of(leading, sizes)):
            axes.append(axis_of(leading, sizes))
        elif len(leading) > 1:
            # Not all of these are the batch: a table or a bias happens to be as long. Each may vary, or all but it.
            singly = list(filter(can_change, (axis_of([member], sizes) for member in leading)))
            rest = [member for member in leading if all(axis.members != (member,) for axis in singly)]
            most = itertools.combinations(rest, len(rest) - 1) if len(rest) > 2 else ()
            axes += [*singly, *itertools.islice(filter(can_change, (axis_of(members, sizes) for members in most)), 1)]
    for text in shapes:
        axes = _apply_shape(text, axes, samples, groups)
    return tuple(sorted(axes, key=lambda axis: not axis.leading))


def _groups(samples: Sequence[Arrays], scalars: set[str]) -> dict[tuple[int, ...], list[Member]]:
    """The axes that have the same size wherever they are present, by those sizes."""
    ranks = {name: array.ndim for sample in samples for name, array in sample.items() if name not in scalars}
    groups: dict[tuple[int, ...], list[Member]] = {}
    whole: list[tuple[int, ...]] = []  # the sizes of the inputs that every sample has
    for name in sorted(ranks, key=lambda name: not all(name in sample for sample in samples)):
        having = [number for number, sample in enumerate(samples) if name in sample]
        for index in range(ranks[name]):
            sizes = tuple(samples[number][name].shape[index] for number in having)
            if len(having) < len(samples):
                alike = [other for other in whole if tuple(other[number] for number in having) == sizes]
                sizes = next((other for other in alike if any(i == index for _, i in groups[other])), sizes)
            elif sizes not in groups:
                whole.append(sizes)
            groups.setdefault(sizes, []).append((name, index))
    return groups


def _apply_shape(
    text: str, axes: list[Axis], samples: Sequence[Arrays], groups: dict[tuple[int, ...], list[Member]]
) -> list[Axis]:
    """Apply one NAME:MIN:OPT:MAX. Each bound is a shape such as 3x64x64, with or without axis 0, or one length."""

    def wrong(cause: str) -> UsageError:
        return UsageError(
            f"--shape {text}: {cause}. Write NAME:MIN:OPT:MAX, as in x:1:16:64 or x:3x8x8:3x32x32:3x64x64."
        )

    name, *parts = text.rsplit(":", 3)
    try:
        low, typical, high = ([int(size) for size in part.lower().split("x")] for part in parts)
        bounds = list(zip(low, typical, high, strict=True))
    except ValueError:
        raise wrong("it needs three bounds of the same rank") from None
    if not (having := [sample for sample in samples if name in sample]):
        raise wrong(f"the inputs are {', '.join(samples[0])}")
    if not all(1 <= low <= typical <= high for low, typical, high in bounds):
        raise wrong("the bounds must rise, from 1 or more")
    rank = having[0][name].ndim
    inner = [index for axis in axes for owner, index in axis.members if owner == name and index > 0]
    if len(bounds) == 1 and len(inner) == 1:
        indices = inner
    elif len(bounds) in (rank, rank - 1):
        indices = list(range(rank - len(bounds), rank))
    else:
        raise wrong(f"{name} has {rank} axes, and it is not clear which are meant")

    for index, (low_, typical_, high_) in zip(indices, bounds, strict=True):
        sizes = tuple(sample[name].shape[index] for sample in having)
        if index > 0 and not low_ <= min(sizes) <= max(sizes) <= high_:
            raise wrong(f"the samples have sizes from {min(sizes)} to {max(sizes)} on axis {index}")
        old = next((axis for axis in axes if (name, index) in axis.members), None)
        if old is None and low_ == high_:
            continue
        # An axis that the samples keep fixed takes along the same axis of like-sized inputs, such as its mask.
        alike = next(members for members in groups.values() if (name, index) in members)
        members = old.members if old else tuple(member for member in alike if member[1] == index)
        axes = [axis for axis in axes if axis is not old] + [Axis(members, low_, typical_, high_, stated=True)]
    return axes


def resize(inputs: Arrays, axis: Axis, size: int) -> Arrays:
    """Cut or repeat along an axis."""
    resized, old = dict(inputs), axis.size(inputs)
    for name, index in (member for member in axis.members if member[0] in inputs):
        resized[name] = _stretch(resized[name], index, size)
    if not axis.leading:
        for name, array in resized.items():
            holds_lengths = array.dtype.kind in "iu" and array.ndim == 1 and array.size and array.min() >= 0
            if holds_lengths and array.max() <= old and size <= np.iinfo(array.dtype).max:
                resized[name] = np.where(array == old, size, np.minimum(array, size)).astype(array.dtype)
    return resized


def _stretch(array: Array, index: int, size: int) -> Array:
    old = array.shape[index]
    if not old:
        shape = (*array.shape[:index], size, *array.shape[index + 1 :])
        return np.full(shape, b"" if array.dtype == object else 1, array.dtype)
    result: Array = np.take(array, np.arange(size) % old, axis=index)
    if size > old and array.dtype.kind == "f" and np.any(array != np.round(array)):
        # Exact repeats would hide a dropped or swapped element, and make ties in sorts.
        added = result[(slice(None),) * index + (slice(old, None),)]
        added *= np.random.default_rng(size).uniform(0.7, 1.0, added.shape).astype(array.dtype)
    return result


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
