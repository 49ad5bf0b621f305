"""The gate's last stage: a model on a real Triton, asked alone and in requests that the batcher merges."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from repo_builder.accuracy.gate import Gate, Judge
from repo_builder.domain import Case, StageCheck
from repo_builder.inspection.hooks import UserCheck
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import RequestError

_MERGED = ", merged with other requests"


class Served(Protocol):
    def __call__(self, inputs: Arrays) -> Arrays: ...
    def together(self, requests: Sequence[Arrays]) -> list[Arrays]: ...
    def statistics(self) -> Any: ...


def check_served(gate: Gate, model: Served, cases: Sequence[Case], max_batch: int, user_check: UserCheck) -> StageCheck:
    """`merged` in the result is False if the server never merged the requests, so that merging is still unchecked."""
    judge = Judge(gate, "served")
    answers = judge.replay(model, cases)

    def ask_user(answers: dict[str, Arrays], how: str = "") -> None:
        if answers and not judge.fault and (opinion := user_check(gate, answers)):
            for name, score in opinion.scores.items():
                judge.scores[name] = max(score, judge.scores.get(name, score))
            if opinion.fault:
                judge.fail(None, opinion.fault + how)

    ask_user(answers)
    merged = None if judge.fault else _check_merged(gate, judge, model, cases, max_batch)
    if merged and gate.lossy and not judge.fault:
        # Dynamic quantisation scales a batch as a whole, so every sample is judged in company too.
        samples = [case for case in cases if case.kind == "sample"]
        for start in range(0, len(samples), 64):
            for case, answer in _burst(gate, judge, model, samples[start : start + 64]):
                if gate.asks_user:
                    answers[case.id] = answer
        ask_user(answers, _MERGED)
    return judge.verdict(merged)


def _burst(gate: Gate, judge: Judge, model: Served, cases: Sequence[Case]) -> list[tuple[Case, Arrays]]:
    try:
        answered = list(zip(cases, model.together([gate.store.inputs(case) for case in cases]), strict=True))
    except RequestError as error:
        judge.fail(None, f"requests that pass alone fail when sent together: {error}")
        return []
    for case, answer in answered:
        judge.see(case, answer, _MERGED)
    return answered


def _check_merged(gate: Gate, judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> bool | None:
    """Send bursts of small requests with equal shapes, until the statistics show fewer executions than requests."""
    groups: dict[Any, list[Case]] = {}
    for case in cases:
        if case.rows <= max_batch // 2:
            apart = gate.lossy and case.is_probe  # a lower precision is judged on the samples, in their own company
            groups.setdefault((apart, *(shape[1:] for shape in case.shapes)), []).append(case)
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
            if not _burst(gate, judge, model, burst):
                return merged
            after = model.statistics()
            served = after.inference_stats.success.count - before.inference_stats.success.count
            merged |= after.execution_count - before.execution_count < served
        if merged or judge.fault:
            break
    return merged
