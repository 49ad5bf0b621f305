"""Judge a lower precision by the gates that the user stated: cosine similarity and top-1 agreement."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from repo_builder.accuracy.compare import cosine, distance, scale_of
from repo_builder.accuracy.rounding import full_precisions
from repo_builder.domain import Candidate, Case, Reference, count
from repo_builder.options import GateOptions
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays

_MOST_FOR_TUNING = 32
_ENOUGH_ROWS = 100


def tuning_samples(reference: Reference) -> list[Case]:
    """The samples that may calibrate a model and choose its fallbacks: a fixed random half, and at most 32.

    They come in a random order, so that the first few are not all of one class where the samples are sorted.
    """
    samples = reference.samples
    picked = random.Random(0).sample(range(len(samples)), min(len(samples) // 2, _MOST_FOR_TUNING))
    return [samples[index] for index in picked]


def held_out(reference: Reference) -> list[Case]:
    used = {case.id for case in tuning_samples(reference)}
    return [case for case in reference.samples if case.id not in used]


def notes(
    candidates: Sequence[Candidate], reference: Reference, options: GateOptions, could_be_lower: bool
) -> Iterator[str]:
    """What the user should know of the lower precisions in this build, or of those that could have been made."""
    kind = reference.signature.kind
    if not kind.compares_tensors:  # its lower precisions are made from the model, and not from another candidate
        could_be_lower = not options.states_a_gate
    if could_be_lower and not reference.made_up:
        yield f"Lower precisions are often faster. To try them, state a gate, such as {kind.example_gate}."
        return
    full = full_precisions(reference)
    if kind.compares_tensors and any(candidate.passing and candidate.precision not in full for candidate in candidates):
        rows = sum(case.rows for case in held_out(reference))
        if rows < _ENOUGH_ROWS:
            judged = count(rows, "held-out row" if reference.signature.batched else "held-out sample")
            yield f"Lower precisions were judged on only {judged}, which means little. Give {_ENOUGH_ROWS} or more."


def overflow(name: str, got: Array, want: Array) -> str | None:
    """All that a probe asks of a lower precision: the right type and rank, and finite where the native answer is."""
    if (got.dtype, got.ndim) != (want.dtype, want.ndim):
        return f"{name} is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if want.dtype.kind != "f":
        return None
    should_be_finite = np.isfinite(want) if got.shape == want.shape else np.isfinite(want).all()
    overflowed = got[~np.isfinite(got) & should_be_finite]
    if not overflowed.size:
        return None
    return f"{name} overflows: it holds {overflowed[0]} where the native answer is finite"


class _Agreement(NamedTuple):
    """Of one row's top-1 answers."""

    agreeing: int
    total: int


class _Pair(NamedTuple):
    """An output with one number a row."""

    got: float
    want: float

    @property
    def badness(self) -> tuple[float, bool]:
        """Any pair is worse than two zeros."""
        return abs(self.got - self.want), any(self)


class Scorecard:
    """Each row counts once, by its worst showing, whether it came alone, in a batch or in merged requests."""

    def __init__(self, reference: Reference, options: GateOptions) -> None:
        self._batched = reference.signature.batched
        self._scales = reference.scales
        self._options = options
        self._held_out_cases = {case.id for case in held_out(reference)}
        # A row is known by a hash of its inputs.
        self._held_out_rows: set[bytes] = set()
        self._tuning_rows: set[bytes] = set()
        self._agreements: dict[str, dict[bytes, _Agreement]] = {}  # by output and row
        self._pairs: dict[str, dict[bytes, _Pair]] = {}  # likewise
        self._cosines: list[float] = []

    def see(self, case: Case, inputs: Arrays, answer: Arrays, expected: Arrays) -> str | None:
        """Take in outputs whose types and shapes are right. Returns a fault if a row misses --min-cosine."""
        rows = [[inputs, answer, expected]]
        if self._batched:
            rows = [[take_rows(side, row, row + 1) for side in rows[0]] for row in range(case.rows)]
        fault = None
        for given, got, want in rows:
            row = _hash_of(given)
            if case.id in self._held_out_cases:
                self._held_out_rows.add(row)
            elif case.kind == "sample":
                self._tuning_rows.add(row)
            for name in want:
                self._see_top1(row, name, got[name], want[name])
                fault = self._see_floats(row, name, got[name], want[name]) or fault
        return fault

    def _see_top1(self, row: bytes, name: str, got: Array, want: Array) -> None:
        if not want.size:
            return
        if want.dtype.kind == "f":
            least_rank = 2 if self._batched else 1
            if want.ndim < least_rank or want.shape[-1] == 1:  # it has no classes
                return
            same = got.argmax(-1) == want.argmax(-1)
        elif want.dtype == object and name in self._scales:  # as JSON, all but its floats must agree
            same = np.array(distance(got, want) < np.inf)
        else:
            same = got == want
        agreement = _Agreement(int(same.sum()), same.size)
        by_row = self._agreements.setdefault(name, {})
        by_row[row] = min(by_row.get(row, agreement), agreement)

    def _see_floats(self, row: bytes, name: str, got: Array, want: Array) -> str | None:
        if want.dtype.kind != "f":
            return None
        # Markers such as -1e9 in masked logits would make any two answers look alike.
        ordinary = np.abs(want) <= scale_of(want)
        ours = np.nan_to_num(got[ordinary].astype(np.float64))
        theirs = np.nan_to_num(want[ordinary].astype(np.float64))
        if not np.allclose(got[~ordinary], want[~ordinary], rtol=0.05, equal_nan=True):
            similarity = 0.0
        elif want.size == 1 and theirs.size:  # the cosine of two numbers is only their sign, so rows are pooled
            by_row = self._pairs.setdefault(name, {})
            by_row[row] = max(by_row.get(row, _Pair(0, 0)), _Pair(ours[0], theirs[0]), key=lambda pair: pair.badness)
            return None
        else:
            similarity = cosine(ours, theirs)
        fault = self._see_cosine(name, similarity)
        if fault and scale_of(want) < self._scales.get(name, 0.0) / 10:
            return f"{fault}. That row is near zero, where any error turns it, so --atol or --min-top1 may suit better"
        return fault

    def _see_cosine(self, name: str, similarity: float) -> str | None:
        self._cosines.append(similarity)
        least = self._options.min_cosine
        if least is not None and similarity < least:
            return f"the cosine similarity of {name} is {similarity:.5f}, under --min-cosine {least:g}"
        return None

    def verdict(self) -> tuple[str | None, dict[str, float]]:
        """The first fault among the rows taken together, and the least of each score."""
        faults = []
        for name, by_row in self._pairs.items():
            ours, theirs = np.array(list(by_row.values()), dtype=np.float64).T
            faults.append(self._see_cosine(name, cosine(ours, theirs)))
        shares = list(self._top1_shares())
        faults.append(self._top1_fault(shares))
        scores = {}
        if self._cosines:
            scores["cosine"] = min(self._cosines)
        if shares:
            scores["top1"] = min(share for _, _, share in shares)
        return next(filter(None, faults), None), scores

    def _top1_shares(self) -> Iterator[tuple[str, str, float]]:
        """Each output's name, which rows, and their share that agrees: on the held-out rows, and on all together."""
        unseen = self._held_out_rows - self._tuning_rows
        for name, by_row in self._agreements.items():
            if unseen_rows := by_row.keys() & unseen:
                yield name, "the held-out samples", _share([by_row[row] for row in unseen_rows])
            yield name, "the samples", _share(list(by_row.values()))

    def _top1_fault(self, shares: Sequence[tuple[str, str, float]]) -> str | None:
        least = self._options.min_top1
        if least is None:
            return None
        if not shares and (self._tuning_rows or self._held_out_rows):
            return "--min-top1 cannot judge it, since no output has classes or labels. State another gate"
        for name, which, share in shares:
            if share < least:
                return f"{name} keeps {share:.1%} of its top-1 answers on {which}, under --min-top1 {least:g}"
        return None


def _hash_of(inputs: Arrays) -> bytes:
    contents: list[object] = []
    for array in inputs.values():
        content = array.tolist() if array.dtype == object else hashlib.sha1(array.tobytes()).digest()
        contents.append((array.shape, content))
    return hashlib.sha1(repr(contents).encode()).digest()


def _share(agreements: Sequence[_Agreement]) -> float:
    return sum(one.agreeing for one in agreements) / sum(one.total for one in agreements)
