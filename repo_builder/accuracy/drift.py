"""Measure how far answers have moved between two releases, and put that in words."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from repo_builder.accuracy.compare import cosine, distance
from repo_builder.domain import Case, Reference, count
from repo_builder.domain.drift import Drift, Holds, MovedRow, OutputDrift
from repo_builder.errors import brief
from repo_builder.runtime.structure import Array, Arrays

SAME_DIRECTION = 0.99  # a vector is unchanged from this cosine on
_SAME_NUMBER = 0.1  # and a number within this share of the spread of the old answers
_ROUNDING = 0.9999  # above this cosine, nothing has moved that a conversion would not move too
_ROWS_SHOWN = 5
_NAMED_AS_VECTORS = re.compile("embed|vector|hidden|pool", re.IGNORECASE)
_LEAST_WIDTH = 8  # of a vector that is known only by its length of 1


@dataclass(frozen=True)
class _Row:
    title: str
    before: Array
    after: Array

    @property
    def has_its_shape(self) -> bool:
        return self.before.shape == self.after.shape


@dataclass(frozen=True)
class _Change:
    unchanged: float  # the share of the row's answers: a row of tokens has one for each
    size: float  # by which rows are ranked
    words: str


def measure(reference: Reference, since: str, before: Mapping[str, Arrays], after: Mapping[str, Arrays]) -> Drift:
    """The answers are by case id. Only the cases and outputs that both have are compared."""
    cases = [case for case in (*reference.samples, *reference.sequences) if case.id in before and case.id in after]
    first = cases[0].id
    names = [name for name in after[first] if name in before[first] and name not in reference.random_outputs]
    outputs = []
    moved: list[tuple[tuple[float, float], MovedRow]] = []
    for name in names:
        rows = [row for case in cases for row in _rows(case, before[case.id][name], after[case.id][name])]
        if not rows:
            continue
        holds = _what_it_holds(name, rows)
        changes = _changes(holds, rows)
        agreement = float(np.mean([change.unchanged for change in changes]))
        outputs.append(OutputDrift(name, holds, len(rows), agreement, *_cosines(holds, rows)))
        for row, change in zip(rows, changes, strict=True):
            if change.unchanged < 1:
                moved.append(((change.unchanged, -change.size), MovedRow(row.title, name, change.words)))
    moved.sort(key=lambda ranked: ranked[0])
    by_title: dict[str, MovedRow] = {}
    for _, moved_row in moved:
        by_title.setdefault(moved_row.title, moved_row)
    return Drift(since, tuple(outputs), tuple(by_title.values())[:_ROWS_SHOWN])


def _rows(case: Case, before: Array, after: Array) -> list[_Row]:
    """A model that is not batched has one row for each sample."""
    if not before.size and not after.size:
        return []
    if case.rows == 1 or not len(before) == len(after) == case.rows:
        return [_Row(case.title, before, after)]
    part = "step" if case.kind == "sequence" else "row"
    return [
        _Row(f"{part} {row} of {case.title}", before[row : row + 1], after[row : row + 1]) for row in range(case.rows)
    ]


def _what_it_holds(name: str, rows: Sequence[_Row]) -> Holds:
    if any(array.dtype.kind != "f" for array in (rows[0].before, rows[0].after)):
        return "labels"
    if all(row.after.size == 1 or row.after.shape[-1] == 1 for row in rows):
        return "numbers"
    if _NAMED_AS_VECTORS.search(name):
        return "vectors"
    lengths = np.concatenate([np.linalg.norm(_finite(row.after), axis=-1).ravel() for row in rows])
    sums = np.concatenate([_finite(row.after).sum(axis=-1).ravel() for row in rows])
    # A sure classifier's probabilities have a length of 1 too.
    is_normalised = np.allclose(lengths, 1, atol=0.01) and not np.allclose(sums, 1, atol=0.01)
    if is_normalised and rows[0].after.shape[-1] >= _LEAST_WIDTH:
        return "vectors"
    return "classes"


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)


def _changes(holds: Holds, rows: Sequence[_Row]) -> list[_Change]:
    allowed = 0.0
    if holds == "numbers":
        old = np.concatenate([_finite(row.before).ravel() for row in rows])
        allowed = max(_SAME_NUMBER * float(old.std()), 1e-3 * float(np.abs(old).max(initial=0)))
    changes = []
    for row in rows:
        if not row.has_its_shape:
            changes.append(_Change(0, np.inf, f"shape {list(row.before.shape)}, now {list(row.after.shape)}"))
        elif holds == "labels":
            changes.append(_of_labels(row))
        elif holds == "numbers":
            changes.append(_of_numbers(row, allowed))
        elif holds == "vectors":
            similarity = cosine(_finite(row.before), _finite(row.after))
            changes.append(_Change(float(similarity >= SAME_DIRECTION), 1 - similarity, f"cosine {similarity:.3f}"))
        else:
            changes.append(_of_classes(row))
    return changes


def _of_classes(row: _Row) -> _Change:
    before, after = (array.argmax(axis=-1).ravel() for array in (row.before, row.after))
    size = 1 - cosine(_finite(row.before), _finite(row.after))
    words = f"{count(int((before != after).sum()), 'top-1 answer')} of {before.size} changed"
    if before.size == 1:
        words = f"top-1 was {before[0]}, now {after[0]}"
    return _Change(float(np.mean(before == after)), size, words)


def _of_numbers(row: _Row, allowed: float) -> _Change:
    gaps = np.abs(_finite(row.after) - _finite(row.before)).ravel()
    place = int(gaps.argmax())
    words = f"was {row.before.flat[place]:.4g}, now {row.after.flat[place]:.4g}"
    return _Change(float(np.mean(gaps <= allowed)), float(gaps[place]), words)


def _of_labels(row: _Row) -> _Change:
    same = [_is_same_label(old, new) for old, new in zip(row.before.flat, row.after.flat, strict=True)]
    if all(same):
        return _Change(1, 0, "")
    place = same.index(False)
    words = f"was {_quoted(row.before.flat[place])}, now {_quoted(row.after.flat[place])}"
    return _Change(float(np.mean(same)), 0, words)


def _is_same_label(old: object, new: object) -> bool:
    """A result in JSON is the same if only its floats have moved."""
    if old == new:
        return True
    if not (isinstance(old, bytes) and isinstance(new, bytes) and new[:1] in (b"[", b"{")):
        return False
    return distance(np.array([new], object), np.array([old], object)) < np.inf


def _quoted(label: object) -> str:
    if isinstance(label, bytes):
        return brief(repr(label.decode(errors="replace")), 60)
    return str(label)


def _cosines(holds: Holds, rows: Sequence[_Row]) -> tuple[float | None, float | None]:
    """The mean and the least."""
    pairs = [(row.before.ravel(), row.after.ravel()) for row in rows if row.has_its_shape]
    if holds == "labels" or not pairs:
        return None, None
    if holds == "numbers":
        pairs = [(np.concatenate([old for old, _ in pairs]), np.concatenate([new for _, new in pairs]))]
    cosines = [cosine(_finite(old), _finite(new)) for old, new in pairs]
    return float(np.mean(cosines)), min(cosines)


def moved_vectors(drift: Drift) -> str | None:
    """The warning for an embedding model whose vectors no longer match those that were stored."""
    for output in drift.outputs:
        if output.holds == "vectors" and (output.cosine is None or output.cosine < _ROUNDING):
            how_far = "to another size" if output.cosine is None else f"to a mean cosine of {output.cosine:.4f}"
            return (
                f"THE VECTORS IN {output.output} HAVE MOVED, {how_far} with those of {drift.since}. "
                "VECTORS THAT YOU HAVE STORED NO LONGER MATCH THE NEW ONES, so embed your documents again."
            )
    return None


def in_words(drift: Drift) -> Iterator[str]:
    if drift.outputs:
        yield f"Compared with {drift.since}: {'; '.join(map(_output_in_words, drift.outputs))}."
    if drift.metric_before is not None and drift.metric_after is not None:
        yield f"Your metric goes from {drift.metric_before:.4g} to {drift.metric_after:.4g}."
    if drift.moved_most:
        rows = [f"{row.title} ({row.output}: {row.change})" for row in drift.moved_most]
        yield f"Moved most: {'; '.join(rows)}."
    if warning := moved_vectors(drift):
        yield warning


def _output_in_words(output: OutputDrift) -> str:
    changed = f"{1 - output.agreement:.1%} of"
    rows = count(output.rows, "row")
    words = {
        "classes": f"{changed} top-1 answers changed in {rows}",
        "labels": f"{changed} answers changed in {rows}",
        "vectors": f"{changed} {rows} turned to a cosine under {SAME_DIRECTION}",
        "numbers": f"{changed} {rows} moved by over a tenth of their spread",
    }[output.holds]
    if output.cosine is not None:
        words += f", cosine {output.cosine:.4f}"
        if output.least_cosine != output.cosine:
            words += f" (least {output.least_cosine:.4f})"
    return f"in {output.output}, {words}"


def too_far(drift: Drift, min_agreement: float | None) -> str | None:
    """Why --min-agreement refuses it."""
    if min_agreement is None or drift.agreement >= min_agreement:
        return None
    agreeing = f"{drift.agreement:.1%} of its answers agree with {drift.since}"
    return f"only {agreeing}, under --min-agreement {min_agreement:g}"
