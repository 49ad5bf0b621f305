"""Derive inputs from the user's samples that production may send and the samples do not show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from repo_builder.accuracy.axes import Axis, parts, resize
from repo_builder.inspection.hints import NO_HINTS, Hints
from repo_builder.inspection.samples import Sample
from repo_builder.runtime.structure import Array, Arrays

Change = tuple[str, str, Callable[[Array], Array]]  # the probe's kind, what it does in words, and the doing


@dataclass(frozen=True)
class Probe:
    kind: str
    title: str
    inputs: Arrays
    outsized: bool = False  # a stage would never pad other requests to its length


def value_probes(
    samples: Sequence[Sample], axes: Sequence[Axis], scalars: set[str], thorough: bool, hints: Hints = NO_HINTS
) -> Iterator[Probe]:
    """Change the values of each input alone, and of all float inputs together.

    `thorough` is for small models, where many more probes cost next to nothing.
    """
    first = samples[0].inputs
    floats = [name for name, array in first.items() if array.dtype.kind == "f" and name not in scalars]
    for number, (title, base) in enumerate(_bases(samples, axes, thorough)):
        rng = np.random.default_rng(number)
        targets: list[tuple[list[str], list[Change]]] = []
        for name, array in base.items():
            seen = [sample.inputs[name] for sample in samples]
            if array.size:
                own = _scalar_changes(array) if name in scalars else _changes(array, seen, rng, thorough)
                targets.append(([name], [*own, *_hinted_changes(array, hints, rng, thorough)]))
        if len(floats) > 1:
            targets.append((floats, list(_uniform_changes(thorough))))
        for names, changes in targets:
            for kind, words, change in changes:
                with np.errstate(all="ignore"):
                    changed = {name: np.asarray(change(base[name])).astype(base[name].dtype) for name in names}
                overflowed = not words.endswith(" inf") and any(
                    np.isinf(changed[name]).sum() > np.isinf(base[name]).sum() for name in names
                )
                if not overflowed and not all(np.array_equal(changed[name], base[name]) for name in names):
                    who = names[0] if len(names) == 1 else "all float inputs"
                    yield Probe(kind, f"{title} with {who} {words}", {**base, **changed})


def _bases(samples: Sequence[Sample], axes: Sequence[Axis], thorough: bool) -> Iterator[tuple[str, Arrays]]:
    """One row shows what a row does alone. A whole sample covers models that need several."""
    leading = next((axis for axis in axes if axis.leading), None)
    filled = [sample for sample in samples if all(array.size for array in sample.inputs.values())] or samples
    picks = [filled[index] for index in dict.fromkeys([0, len(filled) // 2, len(filled) - 1])]
    for sample in picks if thorough else picks[:1]:
        cut = leading is not None and leading.size(sample.inputs) > 1
        yield (
            (f"row 0 of {sample.title}", resize(sample.inputs, leading, 1))
            if leading and cut
            else (sample.title, sample.inputs)
        )
    if thorough and leading and leading.size(picks[0].inputs) > 1:
        yield picks[0].title, resize(picks[0].inputs, leading, min(4, leading.size(picks[0].inputs)))


def _is_mask(seen: Sequence[Array]) -> bool:
    return all(((values == 0) | (values == 1)).all() for values in seen)


def _hinted_changes(array: Array, hints: Hints, rng: np.random.Generator, thorough: bool) -> Iterator[Change]:
    """Put in the values that the model's own code names, and values just either side of its limits."""
    limits = hints.limits if thorough else ()
    if array.dtype.kind == "f":
        near = [limit * factor for limit in limits for factor in (0.97, 1.03)]
        for value in (*hints.sentinels, *near, *hints.non_finite):
            if not np.finfo(array.dtype).max < abs(value) < np.inf:
                yield "outlier", f"holding one value of {value:g}", _one(rng, value)
    elif array.dtype.kind in "iu":
        for value in dict.fromkeys([*hints.sentinels, *(limit + step for limit in limits for step in (-1, 0, 1))]):
            if value == int(value) and np.iinfo(array.dtype).min <= value <= np.iinfo(array.dtype).max:
                yield "integer", f"holding one value of {int(value)}", _one(rng, value)


def _changes(array: Array, seen: list[Array], rng: np.random.Generator, thorough: bool) -> Iterator[Change]:
    is_mask = _is_mask(seen)
    if is_mask:
        yield "mask", "all on", np.ones_like
        yield "mask", "all off", np.zeros_like
        steps = np.broadcast_to(np.arange(array.shape[-1]), array.shape)
        yield "mask", "on in its first half only", lambda _: steps < (array.shape[-1] + 1) // 2
        yield "mask", "on in its second half only", lambda _: steps >= array.shape[-1] // 2
    if array.dtype.kind == "f":
        yield from _uniform_changes(thorough)
        yield from _float_changes(array, rng, thorough)
    elif array.dtype.kind in "iu" and not (is_mask and array.ndim > 1):
        yield from _integer_changes(array, seen, rng)


def _uniform_changes(thorough: bool) -> Iterator[Change]:
    for factor in (1e-8, 1e-4, 1e-2, 0.3, 3.0, 10.0, 1e2, 1e4) if thorough else (1e-4, 1e-2, 10.0, 1e3):
        yield "scale", f"scaled by {factor:g}", partial(np.multiply, np.float64(factor))
    yield "negate", "negated", np.negative
    yield "zero", "zeroed", np.zeros_like
    if thorough:
        yield "negate", "made positive", np.abs
        yield "negate", "made negative", lambda array: -np.abs(array)


def _float_changes(array: Array, rng: np.random.Generator, thorough: bool) -> Iterator[Change]:
    scale = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1.0
    for factor in (30, -30, 1e3, -1e3, 1e6, -1e6) if thorough else (1e3, -1e3):
        yield "outlier", f"holding one value of {factor * scale:.3g}", _one(rng, factor * scale)
    if thorough:
        yield "zero", "holding one zero", _one(rng, 0.0)
        yield "scale", "replaced by noise", lambda _: rng.standard_normal(array.shape) * scale
    if array.dtype == np.float64:  # float32 cannot hold a signal on such an offset, so this shows any narrowing
        yield "offset", "offset by 1e+09", lambda values: values + 1e9
    if len(array) > 1 and array.ndim > 1:
        factors = np.resize([1.0, 0.0, -100.0, 0.01], len(array)).reshape(-1, *[1] * (array.ndim - 1))
        yield "scale", "scaled differently in each row", lambda values: values * factors


def _integer_changes(array: Array, seen: list[Array], rng: np.random.Generator) -> Iterator[Change]:
    low, high = min(int(a.min()) for a in seen if a.size), max(int(a.max()) for a in seen if a.size)
    limits = np.iinfo(array.dtype)

    def between(start: int, stop: int) -> Callable[[Array], Array]:
        return lambda _: rng.integers(start, stop, array.shape, dtype=array.dtype, endpoint=True)

    yield "integer", f"drawn from {low} to {high}", between(low, high)
    for value in dict.fromkeys([0, low, high]):
        yield "zero" if value == 0 else "integer", f"all {value}", between(value, value)
    # Just past what the samples show, then past what float32, int32 and float64 can hold.
    ranges = [(high + 1, 2 * abs(high) + 1), (-abs(high) - 1, -1), (2**24, 2**25), (2**31, 2**40), (-(2**40), -(2**31))]
    for start, stop in [*ranges, (2**53, 2**62), (limits.min, limits.max)]:
        if limits.min <= start <= stop <= limits.max:
            yield "integer", f"drawn from {start} to {stop}", between(start, stop)
    for value in (limits.min, limits.max):
        yield "integer", f"holding one value of {value}", _one(rng, value)


def _scalar_changes(array: Array) -> Iterator[Change]:
    value = array.item()
    if isinstance(value, bool):
        others: list[float] = [not value]
    elif isinstance(value, int):  # often a count or an index, so these stay small
        limits = np.iinfo(array.dtype)
        others = [v for v in (0, 1, value - 1, value + 1, 2 * value + 1, -value) if limits.min <= v <= limits.max]
    else:
        others = [0.0, 1.0, -value, value / 100, value / 4, value * 0.7, value * 3, value * 100, value + 0.5]
    for other in dict.fromkeys(others):
        yield "scalar", f"set to {other}", partial(np.full_like, fill_value=other)


def _one(rng: np.random.Generator, value: float) -> Callable[[Array], Array]:
    def change(array: Array) -> Array:
        changed = array.copy()
        changed.flat[int(rng.integers(array.size))] = value
        return changed

    return change


def size_probes(
    samples: Sequence[Sample], axes: Sequence[Axis], varied: Sequence[Axis], thorough: bool
) -> Iterator[Probe]:
    """Take each axis in `varied` through its range, and then all of them to each end of it."""
    sample = max(samples, key=lambda sample: min(array.size for array in sample.inputs.values()))
    base = sample.inputs
    if not all(array.size for array in base.values()):
        return
    for axis in axes:
        if axis.leading and axis not in varied:
            base = resize(base, axis, min(2 if thorough else 1, axis.size(base)))
    # A row of another sample, so that batches of unlike rows can be made at the new sizes too.
    other = next((s for s in samples if s is not sample and all(array.size for array in s.inputs.values())), None)
    partner = other.inputs if other and any(axis.leading and axis not in varied for axis in axes) else None
    for axis in axes:
        partner = partner and resize(partner, axis, axis.size(base) if axis in varied else 1)
    masks = {name for name in base if _is_mask([s.inputs[name] for s in samples])}
    for axis in varied:
        for size in _sizes(axis, thorough):
            yield Probe("length", f"{sample.title} with {axis} of size {size}", resize(base, axis, size))
            if other and partner and (thorough or size == axis.high):
                yield Probe("length", f"row 0 of {other.title} with {axis} of size {size}", resize(partner, axis, size))
        for part in parts(axis, masks) if axis.size(base) > 1 else ():
            size = axis.size(base) + 1 if axis.size(base) < axis.high else axis.high - 1
            yield Probe("length", f"{sample.title} with only {part.in_full} of size {size}", resize(base, part, size))
    for end in ("low", "high") if len(varied) > 1 else ():
        inputs = base
        for axis in varied:
            inputs = resize(inputs, axis, max(1, getattr(axis, end)))
        yield Probe("length", f"{sample.title} with every varying axis at the {end} end of its range", inputs)


def _sizes(axis: Axis, thorough: bool) -> list[int]:
    """Every size if that is cheap. Otherwise both ends, and an odd and an even size at steps between."""
    low = max(1, axis.low)
    if axis.high - low < (64 if thorough else 8):
        return list(range(low, axis.high + 1))
    steps = np.linspace(low, axis.high, 17 if thorough else 4).round().astype(int).tolist()
    steps.append(max(low, axis.typical // 2))
    # A model may take only multiples of a stride, as the samples all are, and would reject the rest.
    strides = {size - size % axis.stride or axis.stride for size in steps}
    return sorted({min(max(low, size), axis.high) for size in [*steps, *(step + 1 for step in steps), *strides]})
