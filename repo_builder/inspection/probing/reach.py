"""Narrow each axis's range to the sizes that the native model takes. TensorRT cannot load a plan built for others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers, is_refusal
from repo_builder.inspection.probing.probes import Probe
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost

Sizes = dict[Axis, int]


def narrowed(
    study: NativeAnswers, axes: Sequence[Axis], answered: Sequence[Answered], batch: Axis | None
) -> tuple[tuple[Axis, ...], list[Probe]]:
    """The axes, and a probe at each end that has moved. The `batch` axis and what --shape states stay as they are."""
    sample, edges = study.samples[0], list[Probe]()
    base = resize(sample.inputs, batch, 1) if batch else sample.inputs
    free = [axis for axis in axes if not (axis is batch or axis.stated) and axis.size(base)]

    def at(sizes: Sizes) -> Arrays:
        inputs = base
        for axis, size in sizes.items():
            inputs = resize(inputs, axis, size)
        return inputs

    def takes(sizes: Sizes) -> bool:
        (answer,) = study.runner.ask(lambda item: study.native.call(item) is None, [at(sizes)])
        return not (isinstance(answer, Lost) and is_refusal(answer))

    def furthest(sure: Sizes, hoped: Sizes) -> Sizes:
        """On the line from sizes that it takes to sizes that it may not."""
        if takes(hoped):
            return hoped
        steps = max(abs(hoped[axis] - size) for axis, size in sure.items())
        strides = {axis: math.gcd(*(axis.size(item.inputs) for item in answered)) or 1 for axis in sure}
        between = partial(_between, sure, hoped, strides, steps)
        found = between(_last(lambda step: takes(between(step)), steps))
        if found != sure:
            sizes = " and ".join(f"{axis} of size {size}" for axis, size in found.items())
            edges.append(Probe("length", f"{sample.title} with {sizes}, where its range ends", at(found)))
        return found

    seen = [tuple(axis.size(item.inputs) for axis in free) for item in answered]
    ends = {end: {axis: getattr(axis, end) for axis in free} for end in ("low", "high")}
    for end, sizes in ends.items():
        pick = min if end == "low" else max
        for number, axis in enumerate(free):
            sure = pick(row[number] for row in seen if axis.low <= row[number] <= axis.high)
            sizes |= {axis: sure} if sure == sizes[axis] else furthest({axis: sure}, {axis: sizes[axis]})
        # Each may go that far alone and not together, as two texts that share 512 positions.
        own = {axis: pick(axis.size(item.inputs) for item in study.samples) for axis in free}
        if len(free) > 1 and tuple(sizes.values()) not in seen and not takes(sizes) and takes(own):
            sizes |= furthest(own, sizes)
    moved = {axis: replace(axis, low=ends["low"][axis], high=ends["high"][axis]) for axis in free}
    return tuple(moved.get(axis, axis) for axis in axes), edges


def _between(start: Sizes, end: Sizes, strides: Sizes, steps: int, step: int) -> Sizes:
    """A model that has taken only multiples of a stride may take no others."""
    moves = {axis: int((end[axis] - size) * step / max(1, steps) / strides[axis]) for axis, size in start.items()}
    return {axis: size + moves[axis] * strides[axis] for axis, size in start.items()}


def _last(holds: Callable[[int], bool], most: int) -> int:
    """The last step from 0 to `most` at which it holds, by bisection. It holds at 0."""
    good, bad = 0, most
    if holds(most):
        return most
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
