"""Probes that take the varying axes through their ranges, whatever the model's code decides."""

from collections.abc import Iterator, Sequence

import numpy as np

from repo_builder.accuracy.axes import Axis, parts, resize
from repo_builder.accuracy.sides import can_run
from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.probing.probes import WIDE, Probe, is_filled, masks_in


def probes(
    samples: Sequence[Sample], axes: Sequence[Axis], varied: Sequence[Axis], thorough: bool, named: Sequence[int] = ()
) -> Iterator[Probe]:
    """Take each axis in `varied` through its range, to 0 and to the `named` sizes, and then all to each end."""
    fullest = max(samples, key=lambda sample: (len(sample.inputs), min(array.size for array in sample.inputs.values())))
    row_axes = [axis for axis in axes if axis.leading and axis not in varied]
    base = _cut(fullest, row_axes, 2 if thorough else 1)
    partner = None
    if row_axes:
        partner = _partner([sample for sample in samples if sample is not fullest], base, axes, varied)
    masks = masks_in(samples)
    thorough = thorough and len(varied) <= WIDE
    step = 1 + len(varied) // (2 * WIDE)  # of very many axes, only some
    for axis in varied[::step]:
        sizes = _sizes(axis, thorough)
        for size in sizes:
            yield _at_size(base, axis, size)
            if partner and (thorough or size == axis.high):
                yield _at_size(partner, axis, size)
        yield from _beyond_the_range(base, axis, [size for size in (0, *named) if size not in sizes])
        yield from _members_apart(base, axis, masks)
    if len(varied) > 1:
        yield _all_at(base, "low", {axis: axis.low for axis in varied})
        yield _all_at(base, "high", {axis: axis.high for axis in varied})


def _cut(sample: Sample, row_axes: Sequence[Axis], rows: int) -> Sample:
    inputs = sample.inputs
    for axis in row_axes:
        inputs = resize(inputs, axis, min(rows, axis.size(inputs)))
    return Sample(sample.title, inputs)


def _partner(others: Sequence[Sample], base: Sample, axes: Sequence[Axis], varied: Sequence[Axis]) -> Sample | None:
    """A row of another sample, so that batches of unlike rows can be made at the new sizes too."""
    other = next(filter(is_filled, others), None)
    if other is None:
        return None
    inputs = other.inputs
    for axis in axes:
        inputs = resize(inputs, axis, axis.size(base.inputs) if axis in varied else 1)
    return Sample(f"row 0 of {other.title}", inputs)


def _at_size(sample: Sample, axis: Axis, size: int, *, needs_finite: bool = False) -> Probe:
    title = f"{sample.title} with {axis} of size {size}"
    return Probe("length", title, resize(sample.inputs, axis, size), needs_finite=needs_finite)


def _beyond_the_range(base: Sample, axis: Axis, sizes: Sequence[int]) -> Iterator[Probe]:
    if not axis.size(base.inputs):
        return
    for size in sizes:
        if can_run(base.inputs, axis, size):
            yield _at_size(base, axis, size, needs_finite=size == 0)  # the mean of nothing is NaN


def _members_apart(base: Sample, axis: Axis, masks: frozenset[str]) -> Iterator[Probe]:
    """The members of an axis may have matched in every sample by chance."""
    size = axis.size(base.inputs)
    if size <= 1:
        return
    other_size = size + 1 if size < axis.high else axis.high - 1
    most = 24 if len(base.inputs) <= WIDE else 2
    for part in parts(axis, masks)[:most]:
        title = f"{base.title} with only {part.in_full} of size {other_size}"
        yield Probe("length", title, resize(base.inputs, part, other_size))


def _all_at(base: Sample, end: str, sizes: dict[Axis, int]) -> Probe:
    inputs = base.inputs
    for axis, size in sizes.items():
        inputs = resize(inputs, axis, max(1, size))
    return Probe("length", f"{base.title} with every varying axis at the {end} end of its range", inputs)


def _sizes(axis: Axis, thorough: bool) -> list[int]:
    """Every size if that is cheap. Otherwise both ends, and an odd and an even size at steps between."""
    low = max(1, axis.low)
    cheap, step_count = (64, 17) if thorough else (8, 4)
    if axis.high - low < cheap:
        return list(range(low, axis.high + 1))
    steps = np.linspace(low, axis.high, step_count).round().astype(int).tolist()
    steps.append(max(low, axis.typical // 2))
    neighbours = [size + 1 for size in steps]
    # A model may take only multiples of a stride, as the samples all are, and would reject the rest.
    multiples = [size - size % axis.stride or axis.stride for size in steps]
    return sorted({min(max(low, size), axis.high) for size in [*steps, *neighbours, *multiples]})
