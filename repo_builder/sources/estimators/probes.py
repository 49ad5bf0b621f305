"""Probe an estimator where conversions are known to go wrong: at thresholds, on NaN, and on unseen categories."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from repo_builder.interfaces import Subject
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, rows_of
from repo_builder.runtime.structure import Array, Arrays

_EDGES = 160
_TRIED = 12_000  # rows, in the search for them
_MOST = 320  # rows of missing values, and again of categories
#: A float64 edge is closed in on only this far, so that the last bit of a scaler's arithmetic decides nothing.
_NEAR = 1e-11
Feature = tuple[str, tuple[int, ...]]  # a tensor, and the place in its row
Change = tuple[int, Feature, object]  # a row of the samples, with this value for that feature


def probes(
    subject: Subject, native: NativeModel, samples: Sequence[Arrays], max_batch: int
) -> Iterator[tuple[str, str, Arrays]]:
    if any(array.shape[1:] != samples[0][name].shape[1:] for sample in samples for name, array in sample.items()):
        return
    table = join(samples)
    features = [(name, place) for name, array in table.items() for place in np.ndindex(array.shape[1:])]
    known = {item.name: item.examples for item in subject.inputs if item.shape == (-1,)}

    def typed(kinds: str) -> list[Feature]:
        return [feature for feature in features if table[feature[0]].dtype.kind in kinds]

    def batches(kind: str, words: str, changes: Sequence[Change]) -> Iterator[tuple[str, str, Arrays]]:
        for number, start in enumerate(range(0, len(changes), size := min(8, max_batch))):
            own = changes[start : start + size]
            names = dict.fromkeys(f"{name}{list(place) or ''}" for _, (name, place), _ in own)
            yield kind, f"rows with {words} {', '.join(names)} ({number})", _changed(table, own)

    if subject.stepwise:
        with contextlib.suppress(Exception):  # a value between two that it takes is one that it may refuse
            yield from batches("threshold", "a value beside a threshold of", _edges(native, table, typed("fiu")))
    rows = range(min(8, rows_of(table)))
    for feature in typed("f")[: _MOST // len(rows)] if len(typed("f")) <= 40 else ():
        yield from batches("missing", "NaN for", [(row, feature, np.nan) for row in rows])
    if len(typed("f")) > 40:
        spread = zip(itertools.cycle(rows), typed("f")[:: 1 + len(typed("f")) // _MOST], itertools.repeat(np.nan))
        yield from batches("missing", "NaN for", list(spread))
    coded = [f for f in features if f in typed("O") or len(np.unique(_values(table, f))) <= min(20, rows_of(table) / 3)]
    for feature in coded[:24]:
        seen = _values(table, feature)
        if seen.dtype == object:
            others = {"an unseen": b"never seen", "a differently cased": seen[0].swapcase(), "a missing": b""}
            listed = [value.encode() for value in known.get(feature[0], ()) if isinstance(value, str)]
        else:
            others = {"an unseen": np.nanmax(seen, initial=0) + 7, "a negative": -3} if seen.dtype.kind in "fi" else {}
            listed = []
        for words, value in others.items():
            yield from batches("category", f"{words} category of", [(row, feature, value) for row in rows[:4]])
        listed = [value for value in listed if value not in seen][: _MOST // len(coded)]
        yield from batches(
            "category", "another category of", list(zip(itertools.cycle(rows), itertools.repeat(feature), listed))
        )


def _values(table: Arrays, feature: Feature) -> Array:
    return np.asarray(np.moveaxis(table[feature[0]], 0, -1)[feature[1]])


def _changed(table: Arrays, changes: Sequence[Change]) -> Arrays:
    rows = {name: array[[row for row, *_ in changes]] for name, array in table.items()}
    for number, (_, (name, place), value) in enumerate(changes):
        rows[name][(number, *place)] = value
    return rows


def _edges(native: NativeModel, table: Arrays, features: Sequence[Feature]) -> list[Change]:
    """Pairs of rows with different answers, and next to no difference. Bisection finds them through any pipeline."""

    def answers(changes: Sequence[Change]) -> Array:
        pieces = [native(_changed(table, changes[at : at + 2000])) for at in range(0, len(changes), 2000)]
        answer = list(join(pieces).values())[-1]  # the probabilities, if it has any
        return answer.reshape(len(changes), -1)

    rng, tried = np.random.default_rng(0), list[Change]()
    lines = [(row, feature) for row in range(min(16, rows_of(table))) for feature in features]
    for row, feature in (lines[index] for index in rng.permutation(len(lines))[: _TRIED // 12]):
        seen = np.unique(_values(table, feature))
        seen = seen[np.isfinite(seen)]
        tried += [(row, feature, value) for value in np.sort(rng.permutation(seen)[:12])]
    got = answers(tried)
    steps = [n for n in range(len(tried) - 1) if tried[n][:2] == tried[n + 1][:2] and (got[n] != got[n + 1]).any()]
    steps = sorted(rng.permutation(steps)[:_EDGES].tolist(), key=lambda n: features.index(tried[n][1]))
    pairs, wanted = [[tried[n], tried[n + 1]] for n in steps], got[steps]
    for _ in range(64):
        open_ = [
            (n, middle) for n, (low, high) in enumerate(pairs) if (middle := _between(low[2], high[2])) is not None
        ]
        if not open_:
            break
        middles = [(*pairs[n][0][:2], middle) for n, middle in open_]
        for (n, _), change, answer in zip(open_, middles, answers(middles), strict=True):
            pairs[n][int((answer != wanted[n]).any())] = change
    return [change for pair in pairs for change in pair]


def _between(low: object, high: object) -> object:
    ends = np.array([low, high])
    middle = ends[0] + (ends[1] - ends[0]) // 2 if ends.dtype.kind in "iu" else ends.dtype.type(ends.mean(dtype=float))
    is_near = ends.dtype == np.float64 and ends[1] - ends[0] <= _NEAR * max(1e-3, np.abs(ends).max())
    return None if is_near or middle in ends else middle
