"""Derive inputs from the user's samples that production may send and the samples do not show."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from repo_builder.accuracy.axes import Axis, parts, resize
from repo_builder.accuracy.sides import can_run
from repo_builder.inspection.loading.hints import NO_HINTS, Hints
from repo_builder.inspection.loading.samples import Sample
from repo_builder.runtime.structure import Array, Arrays

WIDE = 8  # with more inputs than this, they are changed in groups
Change = tuple[str, str, Callable[[Array], Array]]  # the probe's kind, what it does in words, and the doing


@dataclass(frozen=True)
class Probe:
    kind: str
    title: str
    inputs: Arrays
    outsized: bool = False  # a stage would never pad other requests to its length
    needs_finite: bool = False  # it counts only if the native answer is finite


def value_probes(
    samples: Sequence[Sample], axes: Sequence[Axis], scalars: set[str], thorough: bool, hints: Hints = NO_HINTS
) -> Iterator[Probe]:
    """Change the values of each input alone, and of all float inputs together.

    `thorough` is for small models, where many more probes cost next to nothing.
    """
    hints = hints if thorough else replace(hints, limits=())
    for number, (title, base) in enumerate(_bases(samples, axes, thorough)):
        yield from changes_to(Sample(title, base), samples, scalars, hints, thorough=thorough, seed=number)


def changes_to(
    sample: Sample, samples: Sequence[Sample], scalars: set[str], hints: Hints, *, thorough: bool, seed: int = 0
) -> Iterator[Probe]:
    base, rng = sample.inputs, np.random.default_rng(seed)

    def changes_of(name: str) -> list[Change]:
        array, seen = base[name], _seen(samples, name)
        own = _scalar_changes(array) if name in scalars else _changes(array, seen, rng, thorough)
        return [*own, *_hinted_changes(array, hints, rng)]

    trials: list[tuple[str, dict[str, Change]]] = []
    for names in _together([name for name, array in base.items() if array.size], base):
        who = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more inputs"
        for changes in itertools.zip_longest(*map(changes_of, names)):
            trials.append((who, {name: change for name, change in zip(names, changes, strict=True) if change}))
    floats = [name for name, array in base.items() if array.dtype.kind == "f" and name not in scalars]
    if len(floats) > 1:
        trials += [("all float inputs", dict.fromkeys(floats, change)) for change in _uniform_changes(thorough)]
    holds_nan = not all(np.isfinite(array).all() for name in floats for array in _seen(samples[:1], name))
    for who, trial in trials:
        kind, words, _ = next(iter(trial.values()))
        with np.errstate(all="ignore"):
            changed = {name: np.asarray(do(base[name])).astype(base[name].dtype) for name, (*_, do) in trial.items()}
        special = words.endswith((" inf", " nan"))
        overflowed = not special and any(np.isinf(changed[n]).sum() > np.isinf(base[n]).sum() for n in changed)
        if not overflowed and not all(np.array_equal(array, base[name]) for name, array in changed.items()):
            title = f"{sample.title} with {who} {words}"
            yield Probe(kind, title, {**base, **changed}, needs_finite=special and not holds_nan)


def nan_probes(samples: Sequence[Sample], axes: Sequence[Axis], thorough: bool) -> Iterator[Probe]:
    rng = np.random.default_rng(0)
    for title, base in itertools.islice(_bases(samples, axes, thorough), 2):
        for names in _together([name for name, array in base.items() if array.dtype.kind == "f" and array.size], base):
            for words, change in (("holding one NaN", _one(rng, np.nan)), ("all NaN", partial(np.multiply, np.nan))):
                changed = {name: change(base[name]).astype(base[name].dtype) for name in names}
                yield Probe("nan", f"{title} with {' and '.join(names[:2])} {words}", {**base, **changed})


def _seen(samples: Sequence[Sample], name: str) -> list[Array]:
    return [sample.inputs[name] for sample in samples if name in sample.inputs]


def _together(names: list[str], inputs: Arrays) -> list[list[str]]:
    """Each input alone or, for a wide table, a few groups. Else the work would grow as the square of its width."""
    if len(names) <= WIDE:
        return [[name] for name in names]
    by_type: dict[str, list[str]] = {}
    for name in names:
        by_type.setdefault(inputs[name].dtype.kind, []).append(name)
    return [alike[start::3] for alike in by_type.values() for start in range(min(3, len(alike)))]


def masks_in(samples: Sequence[Sample]) -> frozenset[str]:
    names = {name for sample in samples for name in sample.inputs}
    return frozenset(name for name in names if _is_mask(_seen(samples, name)))


def _bases(samples: Sequence[Sample], axes: Sequence[Axis], thorough: bool) -> Iterator[tuple[str, Arrays]]:
    """One row shows what a row does alone. A whole sample covers models that need several."""
    leading = next((axis for axis in axes if axis.leading), None)
    filled = [sample for sample in samples if all(array.size for array in sample.inputs.values())] or samples
    picks = [filled[index] for index in dict.fromkeys([0, len(filled) // 2, len(filled) - 1])]
    thorough &= len(picks[0].inputs) <= WIDE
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


def _hinted_changes(array: Array, hints: Hints, rng: np.random.Generator) -> Iterator[Change]:
    """Put in the values that the model's own code names, and values just either side of its limits."""
    limits = hints.limits
    if array.dtype.kind == "f":
        near = [limit * factor for limit in limits for factor in (0.97, 1.03)]
        for value in (*hints.sentinels, *near, *hints.non_finite):
            if not np.finfo(array.dtype).max < abs(value) < np.inf:
                yield "outlier", f"holding one value of {value:g}", _one(rng, value)
                if value in hints.sentinels:  # it may be special in one column only
                    yield "outlier", f"holding {value:g} in every column", partial(_in_every_column, value)
    elif array.dtype.kind in "iu":
        for value in dict.fromkeys([*hints.sentinels, *(limit + step for limit in limits for step in (-1, 0, 1))]):
            if value == int(value) and np.iinfo(array.dtype).min <= value <= np.iinfo(array.dtype).max:
                yield "integer", f"holding one value of {int(value)}", _one(rng, value)
                if value in hints.sentinels:
                    yield "integer", f"holding {int(value)} in every column", partial(_in_every_column, value)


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
    seen = [values for values in seen if values.size] or [array]
    low, high = min(int(values.min()) for values in seen), max(int(values.max()) for values in seen)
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
    if isinstance(value, (bool, bytes)):  # text has probes of its own
        others: list[float] = [not value] * isinstance(value, bool)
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


def _in_every_column(value: float, array: Array) -> Array:
    changed = array.copy()
    changed[(0,) * (array.ndim - 1)] = value
    return changed


def size_probes(
    samples: Sequence[Sample], axes: Sequence[Axis], varied: Sequence[Axis], thorough: bool, named: Sequence[int] = ()
) -> Iterator[Probe]:
    """Take each axis in `varied` through its range, to 0 and to the `named` sizes, and then all to each end."""
    sample = max(samples, key=lambda sample: (len(sample.inputs), min(array.size for array in sample.inputs.values())))
    base = sample.inputs
    for axis in axes:
        if axis.leading and axis not in varied:
            base = resize(base, axis, min(2 if thorough else 1, axis.size(base)))
    # A row of another sample, so that batches of unlike rows can be made at the new sizes too.
    other = next((s for s in samples if s is not sample and all(array.size for array in s.inputs.values())), None)
    partner = other.inputs if other and any(axis.leading and axis not in varied for axis in axes) else None
    for axis in axes:
        partner = partner and resize(partner, axis, axis.size(base) if axis in varied else 1)
    masks = masks_in(samples)
    thorough &= len(varied) <= WIDE
    for axis in varied[:: 1 + len(varied) // (2 * WIDE)]:
        for size in _sizes(axis, thorough):
            yield Probe("length", f"{sample.title} with {axis} of size {size}", resize(base, axis, size))
            if other and partner and (thorough or size == axis.high):
                yield Probe("length", f"row 0 of {other.title} with {axis} of size {size}", resize(partner, axis, size))
        for size in (0, *named) if axis.size(base) else ():
            title = f"{sample.title} with {axis} of size {size}"
            if size not in _sizes(axis, thorough) and can_run(base, axis, size):
                yield Probe("length", title, resize(base, axis, size), needs_finite=not size)
        for part in parts(axis, masks)[: 24 if len(base) <= WIDE else 2] if axis.size(base) > 1 else ():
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
