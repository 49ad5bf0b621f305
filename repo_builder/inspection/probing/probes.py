"""Derive inputs from the user's samples that production may send and the samples do not show: other values."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from repo_builder.accuracy.axes import Axis, resize
from repo_builder.inspection.loading.hints import NO_HINTS, Hints
from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.probing import changes
from repo_builder.inspection.probing.changes import Change
from repo_builder.runtime.rows import rows_of
from repo_builder.runtime.structure import Array, Arrays

WIDE = 8  # with more inputs than this, they are changed in groups
_MOST_FOR_COLUMNS = 32  # probes with NaN in certain columns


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
    """Change the values of a few of the samples. `thorough` is for small models, where probes cost next to nothing."""
    for number, base in enumerate(_bases(samples, axes, thorough)):
        yield from changes_to(base, samples, scalars, hints, thorough=thorough, seed=number)


def changes_to(
    sample: Sample, samples: Sequence[Sample], scalars: set[str], hints: Hints, *, thorough: bool, seed: int = 0
) -> Iterator[Probe]:
    """Change the values of each input of `sample` alone, and of all its float inputs together."""
    inputs = sample.inputs
    rng = np.random.default_rng(seed)
    floats = [name for name, array in inputs.items() if array.dtype.kind == "f" and name not in scalars]
    holds_nan = not all(np.isfinite(array).all() for name in floats for array in _seen(samples[:1], name))

    def changes_of(name: str) -> list[Change]:
        if name in scalars:
            general = changes.of_a_scalar(inputs[name])
        else:
            general = changes.of_an_array(inputs[name], _seen(samples, name), rng, thorough)
        return [*general, *changes.hinted(inputs[name], hints, rng)]

    for names in _groups([name for name, array in inputs.items() if array.size], inputs):
        who = names[0]
        if len(names) > 1:
            who += f" and {len(names) - 1} more inputs"
        for step in itertools.zip_longest(*map(changes_of, names)):
            by_input = {name: change for name, change in zip(names, step, strict=True) if change}
            yield from _applied(sample, who, by_input, holds_nan)
    if len(floats) > 1:
        for change in changes.uniform(thorough):
            yield from _applied(sample, "all float inputs", dict.fromkeys(floats, change), holds_nan)


def _applied(sample: Sample, who: str, by_input: dict[str, Change], holds_nan: bool) -> Iterator[Probe]:
    """The probe that these changes make, unless they change nothing or overflow. The first gives it its title."""
    before = sample.inputs
    first = next(iter(by_input.values()))
    with np.errstate(all="ignore"):
        after = {
            name: np.asarray(change.apply(before[name])).astype(before[name].dtype) for name, change in by_input.items()
        }
    if all(np.array_equal(after[name], before[name]) for name in after):
        return
    meant_non_finite = first.words.endswith((" inf", " nan"))
    if not meant_non_finite and any(np.isinf(after[name]).sum() > np.isinf(before[name]).sum() for name in after):
        return
    title = f"{sample.title} with {who} {first.words}"
    yield Probe(first.kind, title, {**before, **after}, needs_finite=meant_non_finite and not holds_nan)


def nan_probes(samples: Sequence[Sample], axes: Sequence[Axis], thorough: bool) -> Iterator[Probe]:
    """What a maximum makes of NaN can depend on whether it comes first or last."""
    rng = np.random.default_rng(0)
    ways = [
        Change("nan", "holding one NaN", changes.one_value(rng, np.nan)),
        Change("nan", "all NaN", partial(np.multiply, np.nan)),
        Change("nan", "starting with NaN", partial(changes.at_place, 0, np.nan)),
        Change("nan", "ending with NaN", partial(changes.at_place, -1, np.nan)),
    ]
    if thorough:
        ways += [
            Change("nan", f"holding NaN at a {nth} place", changes.one_value(rng, np.nan)) for nth in ("2nd", "3rd")
        ]
    yield from _of_floats(ways, samples, axes, thorough)
    if thorough:
        yield from itertools.islice(_nan_in_each_column(samples), _MOST_FOR_COLUMNS)


def _nan_in_each_column(samples: Sequence[Sample]) -> Iterator[Probe]:
    """A table's columns go their own ways through a model, and NaN in one would cover up that another hides it."""
    sample = max(filter(is_filled, samples), key=lambda item: rows_of(item.inputs), default=None)
    if not sample:
        return
    tables = {name: array for name, array in sample.inputs.items() if array.dtype.kind == "f" and array.ndim == 2}
    for name in sorted(tables, key=lambda name: tables[name].shape[1]):
        rows, width = tables[name].shape
        for first in range(0, width, rows):
            changed = tables[name].copy()
            np.fill_diagonal(changed[:, first:], np.nan)  # each row takes one column
            title = f"{sample.title} with NaN on the diagonal from column {first} of {name}"
            yield Probe("nan", title, sample.inputs | {name: changed})


def infinity_probes(samples: Sequence[Sample], axes: Sequence[Axis], thorough: bool) -> Iterator[Probe]:
    rng = np.random.default_rng(1)
    ways = [
        Change("nan", "holding one infinity", changes.one_value(rng, np.inf)),
        Change("nan", "holding one negative infinity", changes.one_value(rng, -np.inf)),
    ]
    return _of_floats(ways, samples, axes, thorough)


def _of_floats(
    ways: Sequence[Change], samples: Sequence[Sample], axes: Sequence[Axis], thorough: bool
) -> Iterator[Probe]:
    for base in _bases(samples, axes, thorough)[:2]:
        inputs = base.inputs
        floats = [name for name, array in inputs.items() if array.dtype.kind == "f" and array.size]
        for names in _groups(floats, inputs):
            for kind, words, apply in ways:
                changed = {name: apply(inputs[name]).astype(inputs[name].dtype) for name in names}
                yield Probe(kind, f"{base.title} with {' and '.join(names[:2])} {words}", {**inputs, **changed})


def masks_in(samples: Sequence[Sample]) -> frozenset[str]:
    names = {name for sample in samples for name in sample.inputs}
    return frozenset(name for name in names if changes.is_mask(_seen(samples, name)))


def is_filled(sample: Sample) -> bool:
    """Whether none of its inputs is empty."""
    return all(array.size for array in sample.inputs.values())


def _seen(samples: Sequence[Sample], name: str) -> list[Array]:
    """This input, in each sample that has it."""
    return [sample.inputs[name] for sample in samples if name in sample.inputs]


def _groups(names: list[str], inputs: Arrays) -> list[list[str]]:
    """Each input alone or, for a wide table, a few groups. Else the work would grow as the square of its width."""
    if len(names) <= WIDE:
        return [[name] for name in names]
    by_type: dict[str, list[str]] = {}
    for name in names:
        by_type.setdefault(inputs[name].dtype.kind, []).append(name)
    return [alike[start::3] for alike in by_type.values() for start in range(min(3, len(alike)))]


def _bases(samples: Sequence[Sample], axes: Sequence[Axis], thorough: bool) -> list[Sample]:
    """The inputs to change. One row shows what a row does alone. A whole sample covers models that need several."""
    leading = next((axis for axis in axes if axis.leading), None)
    filled = list(filter(is_filled, samples)) or samples
    first = filled[0]
    takes_more = thorough and len(first.inputs) <= WIDE
    picks = [0, len(filled) // 2, len(filled) - 1] if takes_more else [0]
    bases = []
    for index in dict.fromkeys(picks):
        sample = filled[index]
        if leading and leading.size(sample.inputs) > 1:
            sample = Sample(f"row 0 of {sample.title}", resize(sample.inputs, leading, 1))
        bases.append(sample)
    if takes_more and leading and leading.size(first.inputs) > 1:
        bases.append(Sample(first.title, resize(first.inputs, leading, min(4, leading.size(first.inputs)))))
    return bases
