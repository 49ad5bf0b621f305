"""A model whose rows do not affect each other, so that Triton may merge its requests."""

import contextlib
import itertools
import random
from collections.abc import Hashable, Sequence

import numpy as np

from repo_builder.accuracy.compare import scale_of
from repo_builder.accuracy.gate import Judge
from repo_builder.domain import Case, ServingConfig
from repo_builder.domain.graph import Fields, Generated
from repo_builder.interfaces import Kind, Served
from repo_builder.kinds import neighbours
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.triton.client import RequestError

_MERGED = ", merged with other requests"
_LARGEST_BURST = 256


def waiting(serving: ServingConfig) -> Fields:
    """The fields that say how long a batcher waits for more requests."""
    fields: Fields = {}
    if serving.preferred_batch:
        fields["preferred_batch_size"] = [serving.preferred_batch]
    if serving.queue_delay_us:
        fields["max_queue_delay_microseconds"] = serving.queue_delay_us
    return fields


def _scheduling(generated: Generated) -> Fields:
    if generated.max_batch_size and generated.merges:
        return {"dynamic_batching": waiting(generated.serving)}
    return {}


def _check_among_others(judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> bool | None:
    merged = _check_merged(judge, model, cases, max_batch)
    if merged is not None and not judge.fault and not judge.gate.reference.is_chain and model.is_ragged():
        merged_across_lengths = _check_mixed(judge, model, cases, max_batch)
        if merged_across_lengths is not None:
            merged = merged_across_lengths
    if merged and not judge.fault:
        neighbours.check(judge, model, cases, max_batch)
    if not judge.gate.lossy:
        return merged

    # A lower precision may scale a batch as a whole, so every sample is judged in company too.
    samples = [case for case in cases if case.kind == "sample"]
    if merged and not judge.fault:
        for start in range(0, len(samples), 64):
            _burst(judge, model, samples[start : start + 64])
        judge.ask_user(_MERGED)
    if max_batch > 1 and not judge.fault:
        for case in samples[:32]:
            _beside_an_extreme(judge, model, case, max_batch)
    return merged


def _beside_an_extreme(judge: Judge, model: Served, case: Case, max_batch: int) -> None:
    """One client must not spoil another's answer. The two rows go in one request, so they are sure to be merged."""
    inputs = judge.gate.store.inputs(case)
    extreme = {name: array[:1].copy() for name, array in inputs.items()}
    floats = [array for array in extreme.values() if array.dtype.kind == "f" and array.size]
    if not floats:
        return
    for array in floats:
        array.flat[0] = min(1000 * max(1.0, scale_of(array)), float(np.finfo(array.dtype).max))
    pieces = [take_rows(inputs, start, start + max_batch - 1) for start in range(0, case.rows, max_batch - 1)]
    with contextlib.suppress(RequestError):  # the model may refuse such a row
        answers = [take_rows(model(join([piece, extreme])), 0, -1) for piece in pieces]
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
    groups = _largest_groups_of_one_shape(cases, min(max_batch // 2, 16), probes_apart=judge.gate.lossy)
    if not groups:
        return None
    merged = False
    for size in (2 * max_batch, 64, _LARGEST_BURST):
        for group in groups:
            merged |= _merges(judge, model, _burst_of(group, size))
            if judge.fault:
                return merged
        if merged:
            break
    return merged


def _largest_groups_of_one_shape(cases: Sequence[Case], most_rows: int, *, probes_apart: bool) -> list[list[Case]]:
    """A lower precision is judged among the samples, so there the probes stay apart from them."""
    groups: dict[Hashable, list[Case]] = {}
    for case in cases:
        if case.rows <= most_rows and not case.far:
            row_shapes = tuple(shape[1:] if shape else None for shape in case.shapes)  # None for an input left out
            groups.setdefault((probes_apart and case.is_probe, row_shapes), []).append(case)
    return sorted(groups.values(), key=len, reverse=True)[:3]


def _burst_of(group: Sequence[Case], size: int) -> list[Case]:
    # From both ends of the list in turn: samples come first in it, and probes last.
    alternating = [case for pair in zip(group, reversed(group), strict=True) for case in pair][: len(group)]
    length = max(min(size, _LARGEST_BURST), min(len(group), 32))
    burst = list(itertools.islice(itertools.cycle(alternating), length))
    if size == _LARGEST_BURST:  # a stage gives each text its own length, and Triton merges only neighbours of one shape
        return [case for case in burst[: _LARGEST_BURST // 2] for _ in range(2)]
    return burst


def _merges(judge: Judge, model: Served, burst: Sequence[Case]) -> bool:
    before = model.statistics()
    if not _burst(judge, model, burst):
        return False
    after = model.statistics()
    served = after.inference_stats.success.count - before.inference_stats.success.count
    return bool(after.execution_count - before.execution_count < served)


def _check_mixed(judge: Judge, model: Served, cases: Sequence[Case], max_batch: int) -> bool | None:
    """Send every small case in a burst whose shapes all differ, so that any merge is one of different lengths."""
    groups: dict[Hashable, list[Case]] = {}
    for case in cases:
        if 0 < case.rows <= max_batch // 2 and case.kind not in ("batch", "mixed") and not case.far:
            groups.setdefault(tuple(shape[1:] for shape in case.shapes), []).append(case)
    if len(groups) < 2:
        return None
    shuffler = random.Random(0)
    rounds = max(len(group) for group in groups.values())  # until each case has been sent
    merged = False
    for number in range(max(rounds, 20)):
        if judge.fault or (merged and number >= rounds):
            break
        due = [group for group in groups.values() if number < len(group)]
        others = [group for group in groups.values() if number >= len(group)]
        wanted = 3 if merged else 16  # requests in a burst
        company = shuffler.sample(others, min(len(others), max(0, wanted - len(due))))
        burst = [group[number % len(group)] for group in (*due, *company)]
        merged |= _merges(judge, model, shuffler.sample(burst, len(burst)))
    return merged


KIND = Kind(
    name="batched",
    scheduling=_scheduling,
    requests=lambda inputs: [take_rows(inputs, row, row + 1) for row in range(rows_of(inputs))],  # as perf_analyzer
    check_merged=_check_among_others,
)
