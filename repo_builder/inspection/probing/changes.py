"""The ways in which a probe changes the values of one input.

A change draws from its generator only when it is applied. So the order in which they are applied decides the probes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from repo_builder.inspection.loading.hints import Hints
from repo_builder.runtime.structure import Array


class Change(NamedTuple):
    kind: str  # of the probe, as --skip-probes names it
    words: str  # for the probe's title
    apply: Callable[[Array], Array]


def is_mask(seen: Sequence[Array]) -> bool:
    return all(((values == 0) | (values == 1)).all() for values in seen)


def of_an_array(array: Array, seen: list[Array], rng: Generator, thorough: bool) -> Iterator[Change]:
    """`seen` is the same input in each of the samples."""
    holds_a_mask = is_mask(seen)
    if holds_a_mask:
        yield from _of_a_mask(array)
    if array.dtype.kind == "f":
        yield from uniform(thorough)
        yield from _of_floats(array, rng, thorough)
    elif array.dtype.kind in "iu" and not (holds_a_mask and array.ndim > 1):
        yield from _of_integers(array, seen, rng)


def _of_a_mask(array: Array) -> Iterator[Change]:
    length = array.shape[-1]
    places = np.broadcast_to(np.arange(length), array.shape)
    yield Change("mask", "all on", np.ones_like)
    yield Change("mask", "all off", np.zeros_like)
    yield Change("mask", "on in its first half only", lambda _: places < (length + 1) // 2)
    yield Change("mask", "on in its second half only", lambda _: places >= length // 2)


def uniform(thorough: bool) -> Iterator[Change]:
    """Those that suit any array of floats, whatever its shape and values."""
    factors = (1e-8, 1e-4, 1e-2, 0.3, 3.0, 10.0, 1e2, 1e4) if thorough else (1e-4, 1e-2, 10.0, 1e3)
    for factor in factors:
        yield Change("scale", f"scaled by {factor:g}", partial(np.multiply, np.float64(factor)))
    yield Change("negate", "negated", np.negative)
    yield Change("zero", "zeroed", np.zeros_like)
    if thorough:
        yield Change("negate", "made positive", np.abs)
        yield Change("negate", "made negative", lambda array: -np.abs(array))


def _of_floats(array: Array, rng: Generator, thorough: bool) -> Iterator[Change]:
    scale = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1.0
    factors = (30, -30, 1e3, -1e3, 1e6, -1e6) if thorough else (1e3, -1e3)
    for factor in factors:
        yield Change("outlier", f"holding one value of {factor * scale:.3g}", one_value(rng, factor * scale))
    if thorough:
        yield Change("zero", "holding one zero", one_value(rng, 0.0))
        yield Change("scale", "replaced by noise", lambda _: rng.standard_normal(array.shape) * scale)
    if array.dtype == np.float64:  # float32 cannot hold a signal on such an offset, so this shows any narrowing
        yield Change("offset", "offset by 1e+09", lambda values: values + 1e9)
    if len(array) > 1 and array.ndim > 1:
        by_row = np.resize([1.0, 0.0, -100.0, 0.01], len(array))
        by_row = np.expand_dims(by_row, tuple(range(1, array.ndim)))
        yield Change("scale", "scaled differently in each row", lambda values: values * by_row)


def _of_integers(array: Array, seen: list[Array], rng: Generator) -> Iterator[Change]:
    seen = [values for values in seen if values.size] or [array]
    low = min(int(values.min()) for values in seen)
    high = max(int(values.max()) for values in seen)
    limits = np.iinfo(array.dtype)

    def between(start: int, stop: int) -> Callable[[Array], Array]:
        return lambda _: rng.integers(start, stop, array.shape, dtype=array.dtype, endpoint=True)

    yield Change("integer", f"drawn from {low} to {high}", between(low, high))
    yield Change("zero", "all 0", between(0, 0))
    for value in dict.fromkeys([low, high]):
        if value != 0:
            yield Change("integer", f"all {value}", between(value, value))
    ranges = [
        (high + 1, 2 * abs(high) + 1),  # just past what the samples show
        (-abs(high) - 1, -1),
        (2**24, 2**25),  # past what float32 can hold
        (2**31, 2**40),  # int32
        (-(2**40), -(2**31)),
        (2**53, 2**62),  # float64
        (limits.min, limits.max),
    ]
    for start, stop in ranges:
        if limits.min <= start <= stop <= limits.max:
            yield Change("integer", f"drawn from {start} to {stop}", between(start, stop))
    for value in (limits.min, limits.max):
        yield Change("integer", f"holding one value of {value}", one_value(rng, value))
    if limits.min < 0:  # as an index, torch's embedding refuses it, and ONNX takes the last entry
        yield Change("integer", "ending with -1", partial(at_place, -1, -1))


def of_a_scalar(array: Array) -> Iterator[Change]:
    value = array.item()
    others: list[float]
    if isinstance(value, bytes):  # text has probes of its own
        others = []
    elif isinstance(value, bool):
        others = [not value]
    elif isinstance(value, int):  # often a count or an index, so these stay small
        limits = np.iinfo(array.dtype)
        nearby = (0, 1, value - 1, value + 1, 2 * value + 1, -value)
        others = [other for other in nearby if limits.min <= other <= limits.max]
    else:
        others = [0.0, 1.0, -value, value / 100, value / 4, value * 0.7, value * 3, value * 100, value + 0.5]
    for other in dict.fromkeys(others):
        yield Change("scalar", f"set to {other}", partial(np.full_like, fill_value=other))


def hinted(array: Array, hints: Hints, rng: Generator) -> Iterator[Change]:
    """Put in the values that the model's own code names, and values just either side of its limits."""

    def holding(kind: str, value: float, shown: str) -> Iterator[Change]:
        yield Change(kind, f"holding one value of {shown}", one_value(rng, value))
        if value in hints.sentinels:  # it may be special in one column only
            yield Change(kind, f"holding {shown} in every column", partial(_in_every_column, value))

    if array.dtype.kind == "f":
        near_floats = [limit * factor for limit in hints.limits for factor in (0.97, 1.03)]
        for value in (*hints.sentinels, *near_floats, *hints.non_finite):
            would_overflow = np.finfo(array.dtype).max < abs(value) < np.inf
            if not would_overflow:
                yield from holding("outlier", value, f"{value:g}")
    elif array.dtype.kind in "iu":
        near_integers = [limit + step for limit in hints.limits for step in (-1, 0, 1)]
        for value in dict.fromkeys([*hints.sentinels, *near_integers]):
            if value == int(value) and np.iinfo(array.dtype).min <= value <= np.iinfo(array.dtype).max:
                yield from holding("integer", value, str(int(value)))


def one_value(rng: Generator, value: float) -> Callable[[Array], Array]:
    """Put this value at one random place."""

    def apply(array: Array) -> Array:
        changed = array.copy()
        changed.flat[int(rng.integers(array.size))] = value
        return changed

    return apply


def at_place(place: int, value: float, array: Array) -> Array:
    changed = array.copy()
    changed.flat[place] = value
    return changed


def _in_every_column(value: float, array: Array) -> Array:
    changed = array.copy()
    changed[(0,) * (array.ndim - 1)] = value
    return changed
