"""Judge a lower precision by the gates that the user stated: cosine similarity and top-1 agreement."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from repo_builder.accuracy.compare import cosine, distance, scale_of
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


def notes(candidates: Sequence[Candidate], reference: Reference, options: GateOptions, unasked: bool) -> Iterator[str]:
    """What the user should know of the lower precisions in this build. `unasked` ones could have been made."""
    if reference.signature.generates:
        if not options.states_a_gate and not reference.made_up:
            yield "Lower precisions are often faster. To try them, state a gate, such as --min-top1 0.9."
    elif unasked:
        yield "Lower precisions are often faster. To try them, state a gate, such as --min-cosine 0.99."
    elif any(candidate.passing and candidate.precision != "fp32" for candidate in candidates):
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
    lost = ~np.isfinite(got) & (np.isfinite(want) if got.shape == want.shape else np.isfinite(want).all())
    return f"{name} overflows: it holds {got[lost][0]} where the native answer is finite" if lost.any() else None


class Scorecard:
    """Each row counts once, by its worst showing, whether it came alone, in a batch or in merged requests."""

    def __init__(self, reference: Reference, options: GateOptions) -> None:
        self._batched, self._scales, self._options = reference.signature.batched, reference.scales, options
        self._held_out = {case.id for case in held_out(reference)}
        self._unseen: set[bytes] = set()  # rows of the held-out samples
        self._tuned: set[bytes] = set()
        self._agreement: dict[str, dict[bytes, tuple[int, int]]] = {}  # by output and row: how many agree, of how many
        self._values: dict[str, dict[bytes, tuple[float, float]]] = {}  # of outputs with one number a row
        self._cosines: list[float] = []

    def see(self, case: Case, inputs: Arrays, answer: Arrays, expected: Arrays) -> str | None:
        """Take in outputs whose types and shapes are right. Returns a fault if a row misses --min-cosine."""
        sides, fault = (inputs, answer, expected), None
        rows = [[take_rows(side, row, row + 1) for side in sides] for row in range(case.rows)]
        for given, got, want in rows if self._batched else [sides]:
            key = hashlib.sha1(repr([_content(array) for array in given.values()]).encode()).digest()
            if case.kind == "sample":
                (self._unseen if case.id in self._held_out else self._tuned).add(key)
            for name in want:
                fault = self._see_row(key, name, got[name], want[name]) or fault
        return fault

    def _see_row(self, key: bytes, name: str, got: Array, want: Array) -> str | None:
        is_float = want.dtype.kind == "f"
        has_classes = want.ndim > self._batched and want.shape[-1] > 1
        if want.size and (has_classes or not is_float):
            same = got.argmax(-1) == want.argmax(-1) if is_float else got == want
            if want.dtype == object and name in self._scales:  # as JSON, all but its floats must agree
                same = np.array(distance(got, want) < np.inf)
            rows = self._agreement.setdefault(name, {})
            rows[key] = min(rows.get(key, (same.size, same.size)), (int(same.sum()), same.size))
        if not is_float:
            return None
        # Markers such as -1e9 in masked logits would make any two answers look alike.
        ordinary = np.abs(want) <= scale_of(want)
        ours, theirs = (np.nan_to_num(array[ordinary].astype(np.float64)) for array in (got, want))
        if not np.allclose(got[~ordinary], want[~ordinary], rtol=0.05, equal_nan=True):
            similarity = 0.0
        elif want.size == 1 and theirs.size:  # the cosine of two numbers is only their sign, so rows are pooled
            values = self._values.setdefault(name, {})
            values[key] = max(values.get(key, (0, 0)), (ours[0], theirs[0]), key=lambda p: (abs(p[0] - p[1]), any(p)))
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
        """Top-1 must hold on the held-out rows, and on all rows together."""
        faults = [
            self._see_cosine(name, cosine(*np.array(list(pairs.values()), dtype=np.float64).T))
            for name, pairs in self._values.items()
        ]
        scores = {"cosine": min(self._cosines)} if self._cosines else {}
        least = self._options.min_top1
        for name, rows in self._agreement.items():
            unseen = rows.keys() & (self._unseen - self._tuned)
            for which, keys in (("the held-out samples", unseen), ("the samples", rows.keys())):
                if keys:
                    share = _share(rows[key] for key in keys)
                    scores["top1"] = min(scores.get("top1", 1.0), share)
                    if least is not None and share < least:
                        faults.append(
                            f"{name} keeps {share:.1%} of its top-1 answers on {which}, under --min-top1 {least:g}"
                        )
        if least is not None and not self._agreement and self._tuned | self._unseen:
            faults.append("--min-top1 cannot judge it, since no output has classes or labels. State another gate")
        return next(filter(None, faults), None), scores


def _content(array: Array) -> object:
    return array.shape, array.tolist() if array.dtype == object else hashlib.sha1(array.tobytes()).digest()


def _share(counts: Iterable[tuple[int, int]]) -> float:
    agreeing, total = map(sum, zip(*counts, strict=True))
    return float(agreeing / total)
