"""Find by bisection the rows at which an estimator's answer jumps or bends. That works through any pipeline."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from repo_builder.runtime.estimator import Estimator
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, rows_of
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.sources.estimators import parts
from repo_builder.sources.estimators.parts import Step, Table

_EDGES = 160
_TRIED = 12_000  # rows, in the search for them
#: A float64 edge is closed in on only this far, so that the last bit of a scaler's arithmetic decides nothing.
_NEAR = 1e-11
_ON_RAMPS = 240  # rows
_STOPS = np.linspace(-6, 7, 27)  # along the line from one sample to another
Feature = tuple[str, tuple[int, ...]]  # a tensor, and the place in its row
Change = tuple[int, Feature, object]  # a row of the samples, with this value for that feature


def values_of(table: Arrays, feature: Feature) -> Array:
    return np.asarray(np.moveaxis(table[feature[0]], 0, -1)[feature[1]])


def changed(table: Arrays, changes: Sequence[Change]) -> Arrays:
    rows = {name: array[[row for row, *_ in changes]] for name, array in table.items()}
    for number, (_, (name, place), value) in enumerate(changes):
        rows[name][(number, *place)] = value
    return rows


def thresholds(native: NativeModel, table: Arrays, features: Sequence[Feature]) -> list[Change]:
    """Pairs of rows with different answers, and next to no difference."""

    def answers(changes: Sequence[Change]) -> Array:
        pieces = [native(changed(table, changes[at : at + 2000])) for at in range(0, len(changes), 2000)]
        answer = list(join(pieces).values())[-1]  # the probabilities, if it has any
        return answer.reshape(len(changes), -1)

    rng = np.random.default_rng(0)
    tried = _along_features(table, features, rng)
    tried_answers = answers(tried)
    jumps = [
        number
        for number in range(len(tried) - 1)
        if tried[number][:2] == tried[number + 1][:2] and (tried_answers[number] != tried_answers[number + 1]).any()
    ]
    jumps = sorted(rng.permutation(jumps)[:_EDGES].tolist(), key=lambda number: features.index(tried[number][1]))
    pairs = [[tried[number], tried[number + 1]] for number in jumps]
    wanted = tried_answers[jumps]
    with contextlib.suppress(ValueError):  # an encoder may refuse a number between two of its categories
        _close_in(pairs, wanted, answers)
    return [change for pair in pairs for change in pair]


def _along_features(table: Arrays, features: Sequence[Feature], rng: np.random.Generator) -> list[Change]:
    """Some rows, each with one feature taking up to 12 of the samples' values in rising order."""
    lines = [(row, feature) for row in range(min(16, rows_of(table))) for feature in features]
    changes: list[Change] = []
    for index in rng.permutation(len(lines))[: _TRIED // 12]:
        row, feature = lines[index]
        seen = np.unique(values_of(table, feature))
        seen = seen[np.isfinite(seen)]
        changes += [(row, feature, value) for value in np.sort(rng.permutation(seen)[:12])]
    return changes


def _close_in(pairs: list[list[Change]], wanted: Array, answers: Callable[[Sequence[Change]], Array]) -> None:
    """The first of each pair keeps its `wanted` answer, and the second keeps another."""
    for _ in range(64):
        middles = {number: _between(low[2], high[2]) for number, (low, high) in enumerate(pairs)}
        changes = {number: (*pairs[number][0][:2], middle) for number, middle in middles.items() if middle is not None}
        if not changes:
            return
        for (number, change), answer in zip(changes.items(), answers(list(changes.values())), strict=True):
            side = 0 if (answer == wanted[number]).all() else 1
            pairs[number][side] = change


def _between(low: object, high: object) -> object:
    """The middle of two numbers, in their type. None if they are as near as they need be."""
    ends = np.array([low, high])
    middle = ends[0] + (ends[1] - ends[0]) // 2 if ends.dtype.kind in "iu" else ends.dtype.type(ends.mean(dtype=float))
    is_near = ends.dtype == np.float64 and ends[1] - ends[0] <= _NEAR * max(1e-3, np.abs(ends).max())
    if is_near or middle in ends:
        return None
    return middle


def knots(model: Step, native: NativeModel, table: Arrays) -> Arrays | None:
    """Rows whose scores lie at the knots of an isotonic calibration, and on the narrow ramps between them."""
    *steps, last = parts.steps_of(model)
    if getattr(last, "method", None) != "isotonic" or not any(array.dtype.kind == "f" for array in table.values()):
        return None
    folds = last.calibrated_classifiers_
    rows = []
    for fold in folds:
        for number, calibrator in enumerate(fold.calibrators):
            targets = _on_ramps(calibrator, _ON_RAMPS // (len(folds) * len(fold.calibrators)))
            with contextlib.suppress(ValueError):  # the model refuses rows that far from the samples
                rows.append(_scored_at(targets, _scorer(native, steps, fold.estimator, number), table))
    if rows:
        return join(rows)
    return None


def _on_ramps(calibrator: Step, most: int) -> Array:
    """Each end of a ramp, and two places on it. The steepest come first."""
    scores = calibrator.X_thresholds_
    heights = calibrator.y_thresholds_
    widths = np.diff(scores)
    rises = np.diff(heights)
    ramps = np.argsort(-rises / widths)[: max(1, min(most // 4, np.count_nonzero(rises)))]
    return np.ravel(scores[ramps, None] + widths[ramps, None] * np.array([0, 0.3, 0.7, 1]))


def _scorer(native: NativeModel, steps: Sequence[Step], estimator: Step, number: int) -> Callable[[Arrays], Array]:
    """What one calibrator is given for these rows."""
    served = native.model

    def score(*args: Table, **kwargs: Table) -> Array:
        given = [*args, *kwargs.values()]
        rows = given[0]
        if isinstance(served, Estimator):
            rows = served.table(dict(zip(served.names, given, strict=True)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in steps:
                rows = step.transform(rows)
            scores = (getattr(estimator, "decision_function", None) or estimator.predict_proba)(rows)
        scores = np.reshape(scores, (len(scores), -1))
        if scores.shape[1] <= 2:  # of two classes, the second's
            return np.asarray(scores[:, -1])
        return np.asarray(scores[:, number])

    return replace(native, model=score).call


def _scored_at(targets: Array, score: Callable[[Arrays], Array], table: Arrays) -> Arrays:
    """Each target that some line through two samples passes is closed in on along that line."""
    lines = np.repeat(np.arange(min(16, rows_of(table))), len(_STOPS))
    stops = np.resize(_STOPS, len(lines))
    above = score(_along(table, lines, stops))[None] > targets[:, None]
    crossings = (above[:, 1:] != above[:, :-1]) & (lines[1:] == lines[:-1])
    is_passed = crossings.any(1)
    first = crossings.argmax(1)[is_passed]
    lines = lines[first]
    low = stops[first]
    high = stops[first + 1]
    starts_above = above[np.flatnonzero(is_passed), first]
    for _ in range(36):
        middle = (low + high) / 2
        is_like_start = (score(_along(table, lines, middle)) > targets[is_passed]) == starts_above
        low = np.where(is_like_start, middle, low)
        high = np.where(is_like_start, high, middle)
    return _along(table, lines, low)


def _along(table: Arrays, rows: Array, stops: Array) -> Arrays:
    """These rows, with their floats moved this share of the way to the next row's."""
    moved = {}
    for name, array in table.items():
        moved[name] = array[rows]
        if array.dtype.kind == "f":
            way = np.nan_to_num(array[(rows + 1) % len(array)] - array[rows])
            moved[name] = (array[rows] + way * stops.reshape(-1, *[1] * (array.ndim - 1))).astype(array.dtype)
    return moved
