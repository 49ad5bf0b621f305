"""Narrow each axis's range to the sizes that the native model takes. TensorRT cannot load a plan built for others."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers, is_refusal
from repo_builder.inspection.probing.probes import Probe
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost

Sizes = dict[Axis, int]


def narrowed(
    answers: NativeAnswers, axes: Sequence[Axis], answered: Sequence[Answered], batch: Axis | None
) -> tuple[tuple[Axis, ...], list[Probe]]:
    """The axes, and a probe at each end that has moved. The `batch` axis and what --shape states stay as they are."""
    base = answers.samples[0].inputs
    if batch:
        base = resize(base, batch, 1)
    free = [axis for axis in axes if not (axis is batch or axis.stated) and axis.size(base)]
    search = _Search(answers, base, answered)
    lows = search.end({axis: axis.low for axis in free}, min)
    highs = search.end({axis: axis.high for axis in free}, max)
    moved = {axis: replace(axis, low=lows[axis], high=highs[axis]) for axis in free}
    return tuple(moved.get(axis, axis) for axis in axes), search.edges


class _Search:
    """Resizes `base`, to see how far the model goes beyond the inputs that it has `answered`."""

    def __init__(self, answers: NativeAnswers, base: Arrays, answered: Sequence[Answered]) -> None:
        self._answers = answers
        self._base = base
        self._answered = answered
        self.edges: list[Probe] = []

    def end(self, hoped: Sizes, outermost: Callable[[Iterable[int]], int]) -> Sizes:
        """One end of the ranges: the `hoped` sizes, or the nearest that the model takes. `outermost` is min or max."""
        seen = [{axis: axis.size(item.inputs) for axis in hoped} for item in self._answered]
        reached: Sizes = {}
        for axis, size in hoped.items():
            sure = outermost(sizes[axis] for sizes in seen if axis.low <= sizes[axis] <= axis.high)
            if sure == size:
                reached[axis] = size
            else:
                reached |= self._furthest({axis: sure}, {axis: size})
        # Each may go that far alone and not together, as two texts that share 512 positions.
        of_samples = {axis: outermost(axis.size(item.inputs) for item in self._answers.samples) for axis in hoped}
        if len(hoped) > 1 and reached not in seen and not self._takes(reached) and self._takes(of_samples):
            return self._furthest(of_samples, reached)
        return reached

    def _furthest(self, sure: Sizes, hoped: Sizes) -> Sizes:
        """On the line from sizes that the model takes to sizes that it may not."""
        if self._takes(hoped):
            return hoped
        steps = max(abs(hoped[axis] - size) for axis, size in sure.items())
        strides = {axis: math.gcd(*(axis.size(item.inputs) for item in self._answered)) or 1 for axis in sure}
        at_step = partial(_between, sure, hoped, strides, steps)
        furthest = at_step(_last(lambda step: self._takes(at_step(step)), steps))
        if furthest != sure:
            sizes = " and ".join(f"{axis} of size {size}" for axis, size in furthest.items())
            title = f"{self._answers.samples[0].title} with {sizes}, where its range ends"
            self.edges.append(Probe("length", title, self._resized(furthest)))
        return furthest

    def _takes(self, sizes: Sizes) -> bool:
        native = self._answers.native
        (answer,) = self._answers.runner.ask(lambda item: native.call(item) is None, [self._resized(sizes)])
        return not (isinstance(answer, Lost) and is_refusal(answer))

    def _resized(self, sizes: Sizes) -> Arrays:
        inputs = self._base
        for axis, size in sizes.items():
            inputs = resize(inputs, axis, size)
        return inputs


def _between(start: Sizes, end: Sizes, strides: Sizes, steps: int, step: int) -> Sizes:
    """A model that has taken only multiples of a stride may take no others."""
    moves = {axis: int((end[axis] - size) * step / max(1, steps) / strides[axis]) for axis, size in start.items()}
    return {axis: size + moves[axis] * strides[axis] for axis, size in start.items()}


def _last(holds: Callable[[int], bool], most: int) -> int:
    """The last step from 0 to `most` at which it holds, by bisection. It holds at 0."""
    if holds(most):
        return most
    good = 0
    bad = most
    while bad - good > 1:
        middle = (good + bad) // 2
        if holds(middle):
            good = middle
        else:
            bad = middle
    return good
