"""The gate's check that a bad request fails alone: it is sent among good ones, which must not notice."""

import itertools
from collections.abc import Hashable, Sequence

from repo_builder.accuracy.gate import Judge
from repo_builder.domain import Case
from repo_builder.interfaces import Served

_BURST = 48  # requests, of which every third is bad
_MOST_BURSTS = 4
_AMONG_BAD = ", sent among bad requests"


def check(judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> None:
    """The bad ones are those that the native model refuses, and those that this candidate has refused alone."""
    gate = judge.gate
    most_rows = max_batch // 2
    refused_here = [case for case in (*gate.odd(most_rows), *gate.cases(most_rows)) if case.id in judge.refused]
    good = [case for case in cases if 0 < case.rows <= most_rows and not case.far and case.id not in judge.refused]
    bursts = _bursts([*gate.refused(most_rows), *refused_here], good, any_shapes=model.is_ragged())
    for bad, company in bursts[:_MOST_BURSTS]:
        if not judge.fault:
            _send(judge, model, bad, company)


def _row_shapes(case: Case) -> Hashable:
    return tuple(shape[1:] if shape else None for shape in case.shapes)


def _bursts(bad: Sequence[Case], good: Sequence[Case], *, any_shapes: bool) -> list[tuple[list[Case], list[Case]]]:
    """Bad requests with the good ones that they can be merged with, from the largest group."""
    groups: dict[Hashable, list[Case]] = {}
    for case in bad:
        groups.setdefault(None if any_shapes else _row_shapes(case), []).append(case)
    bursts = []
    for shapes, alike in sorted(groups.items(), key=lambda group: -len(group[1])):
        company = [case for case in good if any_shapes or _row_shapes(case) == shapes]
        if company:
            bursts += [(alike[start : start + _BURST], company[:4]) for start in range(0, len(alike), _BURST)]
    return bursts


def _send(judge: Judge, model: Served, bad: Sequence[Case], good: Sequence[Case]) -> None:
    company = itertools.cycle(good)
    in_turn = itertools.islice(itertools.cycle(bad), max(len(bad), min(4 * len(bad), _BURST // 3)))
    burst = [case for one in in_turn for case in (next(company), next(company), one)]
    outcomes = model.outcomes([judge.gate.store.inputs(case) for case in burst])
    for case, outcome in zip(burst, outcomes, strict=True):
        if case in bad:
            if case.refusal and not isinstance(outcome, Exception):
                judge.fail(case, "it is refused alone, and gets an answer", ", merged with other requests")
        elif isinstance(outcome, Exception):
            _see_failure(judge, case, outcome)
        else:
            judge.see(case, outcome, _AMONG_BAD)


def _see_failure(judge: Judge, good: Case, error: Exception) -> None:
    if judge.gate.merges_as_written:
        judge.note = "merges requests as its own config says, and there a bad request fails those that are beside it."
    else:
        judge.fail(None, f"{good.title} fails when it is merged with a bad request: {error}")
