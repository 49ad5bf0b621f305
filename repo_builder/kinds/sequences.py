"""A model whose state the server keeps between the requests of a sequence."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from repo_builder.accuracy.gate import Judge
from repo_builder.domain import Case, ServingConfig, Signature, Turn
from repo_builder.interfaces import Kind, Served
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import RequestError

_IDLE_SECONDS = 60  # Triton's own default drops a sequence after one
_OPEN = 512  # sequences for each instance; any more wait until one ends


def kind(signature: Signature) -> Kind:
    return Kind("sequences", _scheduling, partial(_requests, signature), check_session=_check_session)


def _scheduling(serving: ServingConfig) -> dict[str, dict[str, object]]:
    fields: dict[str, object] = {"max_candidate_sequences": max(_OPEN, 2 * serving.max_batch_size)}
    fields |= {"preferred_batch_size": [serving.preferred_batch]} if serving.preferred_batch else {}
    fields |= {"max_queue_delay_microseconds": serving.queue_delay_us} if serving.queue_delay_us else {}
    oldest = " ".join(f"{name}: {value}" for name, value in fields.items())
    return {"sequence_batching": {"max_sequence_idle_microseconds": _IDLE_SECONDS * 10**6, "oldest": f"{{ {oldest} }}"}}


def _requests(signature: Signature, inputs: Arrays) -> list[Arrays]:
    sent = {name: array for name, array in inputs.items() if name not in signature.states}
    has_rows = signature.layout["sequence_rows"]
    return [take_rows(sent, row, row + 1) for row in range(rows_of(sent))] if has_rows else [sent]


def _check_session(judge: Judge, model: Served) -> bool | None:
    """All sequences at once, and then some under ids that others have used, whose state must be gone."""
    cases, first, before = judge.gate.reference.sequences, Turn.new_sequence(), model.statistics()
    _interleave(judge, model, cases, first)
    if not judge.fault:
        _interleave(judge, model, cases[:-5:-1], first)
    judge.ask_user()
    if judge.fault or not judge.gate.reference.signature.batched:
        return None
    after = model.statistics()
    return bool(after.execution_count - before.execution_count < after.inference_count - before.inference_count)


def _interleave(judge: Judge, model: Served, cases: Sequence[Case], first: int) -> None:
    """They start at different times, so that each batch has sequences of all ages."""
    steps = [
        [
            dict(zip(inputs, row, strict=True))
            for row in zip(*(np.split(a, case.rows) for a in inputs.values()), strict=True)
        ]
        for case, inputs in zip(cases, map(judge.gate.store.inputs, cases), strict=True)
    ]
    answers: list[list[Arrays]] = [[] for _ in cases]
    for tick in itertools.count():
        if not (waiting := [n for n, case in enumerate(cases) if len(answers[n]) < case.rows]):
            break
        due = [n for n in waiting if n % 7 <= tick and (n + tick) % 11]
        turns = [Turn(first + n, not answers[n], len(answers[n]) == cases[n].rows - 1) for n in due]
        try:
            replies = model.in_sequences([steps[n][len(answers[n])] for n in due], turns)
        except RequestError as error:
            judge.fail(cases[due[0]], f"it, or a sequence beside it, failed: {error}")
            return
        for number, reply in zip(due, replies, strict=True):
            answers[number].append(reply)
    for case, own in zip(cases, answers, strict=True):
        judge.see(case, join(own), ", among other sequences")
