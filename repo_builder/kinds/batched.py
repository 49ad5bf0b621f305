"""A model whose rows do not affect each other, so that Triton may merge its requests."""

import contextlib
import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from repo_builder.accuracy.compare import scale_of
from repo_builder.accuracy.gate import Judge
from repo_builder.domain import Case, ServingConfig
from repo_builder.interfaces import Kind, Served
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.triton.client import RequestError

_MERGED = ", merged with other requests"


def _scheduling(serving: ServingConfig) -> dict[str, dict[str, object]]:
    preferred = [serving.preferred_batch] if serving.preferred_batch else None
    fields = {"preferred_batch_size": preferred, "max_queue_delay_microseconds": serving.queue_delay_us}
    stated: dict[str, object] = {name: value for name, value in fields.items() if value}
    merges = serving.max_batch_size and (serving.stages is None or serving.stages.merge)
    return {"dynamic_batching": stated} if merges else {}


def _check_among_others(judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> bool | None:
    merged = _check_merged(judge, model, cases, max_batch)
    if merged is not None and not judge.fault and not judge.gate.reference.is_chain and model.is_ragged():
        mixed = _check_mixed(judge, model, cases, max_batch)
        merged = merged if mixed is None else mixed
    if merged and judge.gate.lossy and not judge.fault:
        # A lower precision may scale a batch as a whole, so every sample is judged in company too.
        samples = [case for case in cases if case.kind == "sample"]
        for start in range(0, len(samples), 64):
            _burst(judge, model, samples[start : start + 64])
        judge.ask_user(_MERGED)
    if judge.gate.lossy and not judge.fault and max_batch > 1:
        for case in [case for case in cases if case.kind == "sample"][:32]:
            _beside_an_extreme(judge, model, case, max_batch)
    return merged


def _beside_an_extreme(judge: Judge, model: Served, case: Case, max_batch: int) -> None:
    """One client must not spoil another's answer. The two rows go in one request, so they are sure to be merged."""
    inputs = judge.gate.store.inputs(case)
    extreme = {name: array[:1].copy() for name, array in inputs.items()}
    floats = [array for array in extreme.values() if array.dtype.kind == "f" and array.size]
    for array in floats:
        array.flat[0] = min(1000 * max(1.0, scale_of(array)), float(np.finfo(array.dtype).max))
    pieces = [take_rows(inputs, start, start + max_batch - 1) for start in range(0, case.rows, max_batch - 1)]
    with contextlib.suppress(RequestError):  # the model may refuse such a row
        answers = [take_rows(model(join([piece, extreme])), 0, -1) for piece in pieces if floats]
        if answers:
            judge.see(case, join(answers), ", merged with a request that holds a huge value")


def _burst(judge: Judge, model: Served, cases: Sequence[Case]) -> bool:
    try:
        answers = model.together([judge.gate.store.inputs(case) for case in cases])
    except RequestError as error:
        judge.fail(None, f"requests that pass alone fail when sent together: {error}")
        return False
    for case, answer in zip(cases, answers, strict=True):
        judge.see(case, answer, _MERGED)
    return True


def _check_merged(judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> bool | None:
    """Send bursts of small requests with equal shapes, until the statistics show fewer executions than requests."""
    groups: dict[Any, list[Case]] = {}
    for case in cases:
        if case.rows <= min(max_batch // 2, 16) and not case.far:
            apart = judge.gate.lossy and case.is_probe  # a lower precision is judged among the samples
            groups.setdefault((apart, *(shape and (shape[1:],) for shape in case.shapes)), []).append(case)
    chosen = sorted(groups.values(), key=len, reverse=True)[:3]
    if not chosen:
        return None
    merged = False
    for size in (2 * max_batch, 64, 256):
        for group in chosen:
            # From both ends of the list in turn: samples come first in it, and probes last.
            mixed = [case for pair in zip(group, reversed(group), strict=True) for case in pair][: len(group)]
            burst = list(itertools.islice(itertools.cycle(mixed), max(min(size, 256), min(len(mixed), 32))))
            if size == 256:  # a stage gives each text its own length, and Triton merges only neighbours of one shape
                burst = [case for case in burst[:128] for _ in range(2)]
            merged |= _merges(judge, model, burst)
            if judge.fault:
                return merged
        if merged:
            break
    return merged


def _merges(judge: Judge, model: Served, burst: Sequence[Case]) -> bool:
    before = model.statistics()
    if not _burst(judge, model, burst):
        return False
    after = model.statistics()
    served = after.inference_stats.success.count - before.inference_stats.success.count
    return bool(after.execution_count - before.execution_count < served)


def _check_mixed(judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> bool | None:
    """Send every small case in a burst whose shapes all differ, so that any merge is one of different lengths."""
    groups: dict[Any, list[Case]] = {}
    for case in cases:
        if 0 < case.rows <= max_batch // 2 and case.kind not in ("batch", "mixed") and not case.far:
            groups.setdefault(tuple(shape[1:] for shape in case.shapes), []).append(case)
    if len(groups) < 2:
        return None
    merged, shuffler, rounds = False, random.Random(0), max(map(len, groups.values()))
    for number in range(max(rounds, 20)):
        if judge.fault or (merged and number >= rounds):
            break
        due = [group for group in groups.values() if number < len(group)]
        others = [group for group in groups.values() if number >= len(group)]
        company = shuffler.sample(others, min(len(others), max(0, (3 if merged else 16) - len(due))))
        burst = [group[number % len(group)] for group in (*due, *company)]
        merged |= _merges(judge, model, shuffler.sample(burst, len(burst)))
    return merged


KIND = Kind(
    name="batched",
    scheduling=_scheduling,
    requests=lambda inputs: [take_rows(inputs, row, row + 1) for row in range(rows_of(inputs))],  # as perf_analyzer
    check_merged=_check_among_others,
)
