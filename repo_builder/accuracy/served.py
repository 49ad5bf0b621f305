"""The gate's last stage: a model on a real Triton, asked alone and in requests that the batcher merges."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from repo_builder.accuracy.gate import Gate, Judge
from repo_builder.domain import Case, StageCheck
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import RequestError

#: Given the served and the expected answers to the samples, says why the user's own checks refuse them.
UserCheck = Callable[[list[Arrays], list[Arrays]], str | None]
_MERGED = ", merged with other requests"


class Served(Protocol):
    def __call__(self, inputs: Arrays) -> Arrays: ...
    def together(self, requests: Sequence[Arrays]) -> list[Arrays]: ...
    def statistics(self) -> Any: ...


def check_served(gate: Gate, model: Served, cases: Sequence[Case], max_batch: int, user_check: UserCheck) -> StageCheck:
    """`merged` in the result is False if the server never merged the requests, so that merging is still unchecked."""
    judge = Judge(gate, "served")
    answers = judge.replay(model, cases)
    if not judge.fault and gate.reference.has_verify:
        expected = [gate.store.answer(case) for case in cases if case.kind == "sample"]
        if fault := user_check(answers, expected):
            judge.fail(None, fault)
    merged = None if judge.fault else _check_merged(gate, judge, model, cases, max_batch)
    return judge.verdict(merged)


def _check_merged(gate: Gate, judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> bool | None:
    """Send bursts of small requests with equal shapes, until the statistics show fewer executions than requests."""
    groups: dict[Any, list[Case]] = {}
    for case in cases:
        if case.rows <= max_batch // 2:
            groups.setdefault(tuple(shape[1:] for shape in case.shapes), []).append(case)
    chosen = sorted(groups.values(), key=len, reverse=True)[:3]
    if not chosen:
        return None
    merged = False
    for size in (2 * max_batch, 64, 256):
        for group in chosen:
            # From both ends of the list in turn: samples come first in it, and probes last.
            mixed = [case for pair in zip(group, reversed(group), strict=True) for case in pair][: len(group)]
            burst = list(itertools.islice(itertools.cycle(mixed), max(min(size, 256), min(len(mixed), 32))))
            before = model.statistics()
            try:
                answers = model.together([gate.store.inputs(case) for case in burst])
            except RequestError as error:
                judge.fail(None, f"requests that pass alone fail when sent together: {error}")
                return merged
            after = model.statistics()
            for case, answer in zip(burst, answers, strict=True):
                judge.see(case, answer, _MERGED)
            served = after.inference_stats.success.count - before.inference_stats.success.count
            merged |= after.execution_count - before.execution_count < served
        if merged or judge.fault:
            break
    return merged
