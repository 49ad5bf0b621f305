"""A model whose state the server keeps between the requests of a sequence."""

import itertools
import json
from collections.abc import Sequence
from functools import partial

import numpy as np

from repo_builder.accuracy.gate import Judge
from repo_builder.domain import Case, Signature, Turn
from repo_builder.domain.graph import Fields, Generated
from repo_builder.interfaces import Kind, Served
from repo_builder.kinds import batched
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.triton import config
from repo_builder.triton.client import RequestError

_IDLE_SECONDS = 60  # Triton's own default drops a sequence after one
_OPEN = 512  # sequences for each instance; any more wait until one ends


def kind(signature: Signature) -> Kind:
    return Kind(
        name="sequences",
        scheduling=partial(_scheduling, signature),
        parameters=partial(_parameters, signature),
        requests=partial(_requests, signature),
        check_session=_check_session,
    )


def _scheduling(signature: Signature, generated: Generated) -> Fields:
    oldest = {"max_candidate_sequences": max(_OPEN, 2 * generated.max_batch_size), **batched.waiting(generated.serving)}
    batching: Fields = {"max_sequence_idle_microseconds": _IDLE_SECONDS * 10**6, "oldest": oldest}
    if generated.state_keeper == "triton":
        batching["state"] = [_starting_from_zeros(state) for state in _states(signature)]
    return {"sequence_batching": batching}


def _parameters(signature: Signature, generated: Generated) -> dict[str, str]:
    """Code that keeps the state itself finds its list here."""
    if generated.state_keeper == "triton":
        return {}
    return {config.STATE_PARAMETER: json.dumps(_states(signature))}


def _states(signature: Signature) -> list[Fields]:
    """As `sequence_batching` lists them. A sequence has one row."""
    specs = {spec.name: spec for spec in signature.inputs}
    states = []
    for taken, returned in signature.states.items():
        rows, *dims = specs[taken].opt_shape
        if not signature.batched:
            dims.insert(0, 1 if signature.layout["sequence_rows"] else rows)
        data_type = config.data_type(specs[taken].dtype)
        states.append({"input_name": taken, "output_name": returned, "data_type": data_type, "dims": dims})
    return states


def _starting_from_zeros(state: Fields) -> Fields:
    """Without an initial state, a sequence starts from whatever was in memory."""
    zeros = {"name": "zeros", "data_type": state["data_type"], "dims": state["dims"], "zero_data": True}
    return state | {"initial_state": [zeros]}


def _requests(signature: Signature, inputs: Arrays) -> list[Arrays]:
    sent = {name: array for name, array in inputs.items() if name not in signature.states}
    if not signature.layout["sequence_rows"]:
        return [sent]
    return [take_rows(sent, row, row + 1) for row in range(rows_of(sent))]


def _check_session(judge: Judge, model: Served) -> bool | None:
    """All sequences at once, and then the last four under ids that others have used, whose state must be gone."""
    cases = judge.gate.reference.sequences
    first_id = Turn.new_sequence()
    before = model.statistics()
    _interleave(judge, model, cases, first_id)
    if not judge.fault:
        _interleave(judge, model, cases[::-1][:4], first_id)
    judge.ask_user()
    if judge.fault or not judge.gate.reference.signature.batched:
        return None
    after = model.statistics()
    return bool(after.execution_count - before.execution_count < after.inference_count - before.inference_count)


def _interleave(judge: Judge, model: Served, cases: Sequence[Case], first_id: int) -> None:
    """Send the sequences side by side, a step of each at a time."""
    steps = [_steps(judge.gate.store.inputs(case), case.rows) for case in cases]
    answers: list[list[Arrays]] = [[] for _ in cases]
    for tick in itertools.count():
        unfinished = [number for number, case in enumerate(cases) if len(answers[number]) < case.rows]
        if not unfinished:
            break
        due = [number for number in unfinished if _is_due(number, tick)]
        requests, turns = [], []
        for number in due:
            step = len(answers[number])
            requests.append(steps[number][step])
            turns.append(Turn(first_id + number, start=step == 0, end=step == cases[number].rows - 1))
        try:
            replies = model.in_sequences(requests, turns)
        except RequestError as error:
            judge.fail(cases[due[0]], f"it, or a sequence beside it, failed: {error}")
            return
        for number, reply in zip(due, replies, strict=True):
            answers[number].append(reply)
    for case, replies in zip(cases, answers, strict=True):
        judge.see(case, join(replies), ", among other sequences")


def _steps(joined: Arrays, count: int) -> list[Arrays]:
    """A stored sequence has its steps' tensors joined along axis 0."""
    pieces = {name: np.split(array, count) for name, array in joined.items()}
    return [{name: pieces[name][step] for name in pieces} for step in range(count)]


def _is_due(number: int, tick: int) -> bool:
    """Sequences start at different times and now and then sit a turn out, so that each batch has some of all ages."""
    has_started = number % 7 <= tick
    sits_out = (number + tick) % 11 == 0
    return has_started and not sits_out
