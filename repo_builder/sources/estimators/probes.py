"""Probe an estimator where conversions are known to go wrong, with values from the model's own content."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from repo_builder.interfaces import LoadedModel
from repo_builder.runtime import frames
from repo_builder.runtime.estimator import Estimator
from repo_builder.runtime.frames import Form
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays, StructureError
from repo_builder.sources.estimators import edges, learned, parts, vocabulary
from repo_builder.sources.estimators.edges import Change, Feature
from repo_builder.sources.estimators.learned import Learned

_ROWS = 8  # of a probe, and of the samples that are changed
_MOST_GAPS, _MOST_CATEGORIES, _MOST_EDGES = 320, 640, 320  # rows, over all the columns
_MOST_CODED = 24  # columns that get categories which the model has not seen


@dataclass(frozen=True)
class _Column:
    feature: Feature
    form: Form
    learned: Learned
    seen: np.ndarray  # in the samples


Group = tuple[str, str, Sequence[Change]]  # a kind of probe, what its rows have, and those rows


def probes(
    loaded_model: LoadedModel, native: NativeModel, samples: Sequence[Arrays], max_batch: int
) -> Iterator[tuple[str, str, Arrays]]:
    if any(array.shape[1:] != samples[0][name].shape[1:] for sample in samples for name, array in sample.items()):
        return  # the samples are no table
    table = join(samples)
    size = min(_ROWS, max_batch)
    columns = _columns(loaded_model, table)
    rows = range(min(_ROWS, rows_of(table)))
    groups = [*_gaps(columns, rows), *_categories(columns, rows), *_own_edges(columns, rows), *_words(columns, rows)]
    if loaded_model.judging.stepwise:
        with contextlib.suppress(Exception):  # a value between two that it takes is one that it may refuse
            numbers = [column.feature for column in columns if column.seen.dtype.kind in "fiu"]
            groups.insert(0, ("threshold", "a value beside a threshold of", edges.thresholds(native, table, numbers)))
    for kind, words, changes in groups:
        for number, start in enumerate(range(0, len(changes), size)):
            of_probe = changes[start : start + size]
            names = dict.fromkeys(f"{name}{list(place) or ''}" for _, (name, place), _ in of_probe)
            yield kind, f"rows with {words} {', '.join(names)} ({number})", edges.changed(table, of_probe)
    on_ramps = edges.knots(parts.fitted(loaded_model.model), native, table)
    if on_ramps is not None:
        for number, start in enumerate(range(0, rows_of(on_ramps), size)):
            title = f"rows that are scored at a knot of the calibration, or on a ramp ({number})"
            yield "threshold", title, take_rows(on_ramps, start, start + size)


def _columns(loaded_model: LoadedModel, table: Arrays) -> list[_Column]:
    served = loaded_model.model
    if isinstance(served, Estimator):
        forms = dict(zip(table, served.forms.values(), strict=True))
    else:
        forms = {name: Form(array.dtype.name) for name, array in table.items()}
    features = [(name, place) for name, array in table.items() for place in np.ndindex(array.shape[1:])]
    learned_columns = learned.of_columns(parts.fitted(served), len(features))
    return [
        _Column(feature, forms[feature[0]], column, edges.values_of(table, feature))
        for feature, column in zip(features, learned_columns, strict=True)
    ]


def _with_each(column: _Column, cells: Sequence[object], rows: range) -> list[Change]:
    """A row for each of the cells that the column's tensor can hold."""
    values = []
    for cell in cells:
        holder = np.empty(1, object)
        holder[0] = cell
        with contextlib.suppress(StructureError):
            (value,) = frames.to_tensor(holder, replace(column.form, tensor=column.seen.dtype.name), "")
            values.append(value.encode() if isinstance(value, str) else value)
    return [(row, column.feature, value) for row, value in zip(itertools.cycle(rows), values)]


def _gaps(columns: Sequence[_Column], rows: range) -> Iterator[Group]:
    """A column at a time, since the model may refuse a gap in one. With many, a row for each."""
    numbers = [column for column in columns if column.seen.dtype.kind == "f" or column.form.gap == frames.LOWEST]
    if len(numbers) * len(rows) <= _MOST_GAPS:
        for column in numbers:
            yield "missing", "NaN for", _with_each(column, [np.nan] * len(rows), rows)
    else:
        changes: list[Change] = []
        for row, column in zip(itertools.cycle(rows), numbers[:: 1 + len(numbers) // _MOST_GAPS]):
            changes += _with_each(column, [np.nan], range(row, row + 1))
        yield "missing", "NaN for", changes
    texts = [column for column in columns if column.seen.dtype == object and column.learned.is_used]
    for column in texts[:_MOST_CODED]:
        for words, cell in {"NaN for": np.nan, "None for": None, "an empty string for": ""}.items():
            yield "missing", words, _with_each(column, [cell] * min(4, len(rows)), rows)


def _categories(columns: Sequence[_Column], rows: range) -> Iterator[Group]:
    coded = [column for column in columns if _is_coded(column)]
    for column in coded[:_MOST_CODED]:
        for words, cell in _strangers(column).items():
            yield "category", f"{words} category of", _with_each(column, [cell] * min(4, len(rows)), rows)
    cells_by_column = {number: _known_to(column) for number, column in enumerate(coded)}
    room = _MOST_CATEGORIES
    for done, number in enumerate(sorted(cells_by_column, key=lambda number: len(cells_by_column[number]))):
        share = room // (len(cells_by_column) - done)  # what a small column leaves goes to the larger ones
        cells = cells_by_column[number][:share]
        room -= len(cells)
        yield "category", "each category of", _with_each(coded[number], cells, rows)


def _is_coded(column: _Column) -> bool:
    if column.learned.vectorisers or not column.learned.is_used:
        return False
    if column.seen.dtype == object or column.learned.values or column.form.categories is not None:
        return True
    return len(np.unique(column.seen)) <= min(20, len(column.seen) / 3)


def _known_to(column: _Column) -> list[object]:
    cells = column.learned.cells
    if column.form.categories is not None:
        cells += column.form.categories.categories.tolist()
    return list(dict.fromkeys(cells))


def _strangers(column: _Column) -> dict[str, object]:
    if column.seen.dtype == object:
        first = max(column.seen[:_ROWS], key=len).decode()
        return {"an unseen": "never seen", "a differently cased": first.swapcase(), "a padded": f" {first} "}
    return {"an unseen": float(np.nanmax(column.seen, initial=0)) + 7, "a negative": -3, "a fractional": -0.5}


def _own_edges(columns: Sequence[_Column], rows: range) -> Iterator[Group]:
    """Such as the edges of bins, or the number that stands for a gap: each itself, and the values next to it."""
    changes: list[Change] = []
    for column in columns:
        if column.seen.dtype.kind not in "fiu":
            continue
        for edge in dict.fromkeys(column.learned.edges):
            changes += _with_each(column, _around(edge, column.seen), range(len(changes) % len(rows), len(rows)))
    yield "threshold", "a value at an edge of", changes[:: 1 + len(changes) // _MOST_EDGES]


def _around(edge: float, seen: np.ndarray) -> list[object]:
    """The edge and its neighbours, in the samples' type."""
    if seen.dtype.kind != "f":
        return [round(edge) - 1, round(edge), round(edge) + 1]
    exact = seen.dtype.type(edge)
    if not edge:
        return [exact]
    return [exact, *np.nextafter(exact, np.array([-np.inf, np.inf], exact.dtype))]


def _words(columns: Sequence[_Column], rows: range) -> Iterator[Group]:
    for column in columns:
        for number, vectoriser in enumerate(column.learned.vectorisers[:3]):
            for words, texts in vocabulary.variations(vectoriser):
                yield "text", f"{words}{' again' * number} in", _with_each(column, texts, rows)
