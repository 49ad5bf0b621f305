"""Judge a model with state on a server: whole sequences side by side, and then with bad steps among them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from repo_builder.accuracy.gate import Gate, Judge
from repo_builder.domain import Case, Signature, Turn
from repo_builder.interfaces import Served
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import RequestError

_MOST_ODD_STEPS = 96
_NEIGHBOURS = 4  # sequences of odd steps that are open at a time
_REPEATS = 3  # of its step in each of those, so that its state gets odd too
_INTERRUPTED = 8  # steps of a sequence that each follow a bad one


@dataclass(frozen=True)
class _OddStep:
    """A step that the model may refuse, or answer with NaN."""

    case: Case  # the probe that it is from
    inputs: Arrays


def steps_in(signature: Signature, inputs: Arrays) -> list[Arrays]:
    """The requests that a client would make of these inputs: one for each row, with no state."""
    sent = {name: array for name, array in inputs.items() if name not in signature.states}
    if not signature.layout["sequence_rows"]:
        return [sent]
    return [take_rows(sent, row, row + 1) for row in range(rows_of(sent))]


def check_session(judge: Judge, model: Served) -> bool | None:
    """All sequences at once, and then the last four under ids that others have used, whose state must be gone."""
    cases = judge.gate.reference.sequences
    first_id = Turn.new_sequence()
    before = model.statistics()
    _interleave(judge, model, cases, first_id)
    if not judge.fault:
        _interleave(judge, model, cases[::-1][:4], first_id)
    judge.ask_user()
    after = model.statistics()
    if not judge.fault:
        _check_bad_steps(judge, model)
    if judge.fault or not judge.gate.reference.signature.batched:
        return None
    return bool(after.execution_count - before.execution_count < after.inference_count - before.inference_count)


def _check_bad_steps(judge: Judge, model: Served) -> None:
    """One must change no other sequence, and leave its own as it was or end it."""
    odd_steps = list(itertools.islice(_odd_steps(judge.gate), _MOST_ODD_STEPS))
    if not odd_steps:
        return
    first_id = Turn.new_sequence()
    turns = [Turn(first_id + number, start=True, end=True) for number in range(len(odd_steps))]
    refused, answered = [], []
    for step, outcome in zip(odd_steps, model.outcomes([step.inputs for step in odd_steps], turns), strict=True):
        if isinstance(outcome, RequestError):
            refused.append(step.inputs)
            continue
        answered.append(step.inputs)
        if step.case.refusal and _is_a_first_step(judge.gate, step.case):
            judge.fail(step.case, f"it answers what the native model refuses with {step.case.refusal}")
            return

    longest_first = sorted(judge.gate.reference.sequences, key=lambda case: -case.rows)
    in_turns = [step for pair in itertools.zip_longest(refused, answered) for step in pair if step]
    _interleave(judge, model, longest_first[:8], first_id, in_turns)
    if refused and not judge.fault:
        _interrupt(judge, model, longest_first[0], refused)


def _odd_steps(gate: Gate) -> Iterator[_OddStep]:
    """From the probes that the native model refuses, those with NaN, and those with huge values, taking turns."""
    reference = gate.reference
    huge = [case for case in reference.cases if case.kind in ("outlier", "scale")]
    for cases in itertools.zip_longest(gate.refused(gate.max_batch), gate.odd(gate.max_batch), huge):
        for case in filter(None, cases):
            for inputs in steps_in(reference.signature, gate.store.inputs(case))[:4]:
                yield _OddStep(case, inputs)


def _is_a_first_step(gate: Gate, case: Case) -> bool:
    """Only then does the server run just what the native model was asked."""
    signature = gate.reference.signature
    inputs = gate.store.inputs(case)
    return len(steps_in(signature, inputs)) == 1 and not any(inputs[name].any() for name in signature.states)


def _interleave(
    judge: Judge, model: Served, cases: Sequence[Case], first_id: int, odd_steps: Sequence[Arrays] = ()
) -> None:
    """Send the sequences side by side, a step of each at a time. Other sequences send any `odd_steps` among them."""
    company = ", beside a sequence with bad steps" if odd_steps else ", among other sequences"
    steps = [_steps(judge.gate, case) for case in cases]
    answers: list[list[Arrays]] = [[] for _ in cases]
    for tick in itertools.count():
        unfinished = [number for number, case in enumerate(cases) if len(answers[number]) < case.rows]
        neighbours_are_open = bool(odd_steps) and tick % _REPEATS > 0
        if not unfinished and not neighbours_are_open:
            break
        burst: list[tuple[Arrays, Turn]] = []
        for number in unfinished:
            if _is_due(number, tick):
                step = len(answers[number])
                turn = Turn(first_id + number, start=step == 0, end=step == cases[number].rows - 1)
                burst.append((steps[number][step], turn))
        for place, neighbour in enumerate(_neighbours(odd_steps, first_id + len(cases), tick)):
            burst.insert(2 * place + 1, neighbour)

        turns = [turn for _, turn in burst]
        for turn, outcome in zip(turns, model.outcomes([inputs for inputs, _ in burst], turns), strict=True):
            number = turn.sequence - first_id
            if number >= len(cases):
                continue
            if isinstance(outcome, RequestError):
                judge.fail(cases[number], f"a step failed: {outcome}", company)
                return
            answers[number].append(outcome)
    for case, replies in zip(cases, answers, strict=True):
        judge.see(case, join(replies), company)


def _neighbours(odd_steps: Sequence[Arrays], first_id: int, tick: int) -> Iterator[tuple[Arrays, Turn]]:
    """What the sequences of odd steps send at this time."""
    if not odd_steps:
        return
    sequences_before, step = divmod(tick, _REPEATS)
    for number in range(_NEIGHBOURS):
        inputs = odd_steps[(sequences_before * _NEIGHBOURS + number) % len(odd_steps)]
        yield inputs, Turn(first_id + number, start=step == 0, end=step == _REPEATS - 1)


def _interrupt(judge: Judge, model: Served, case: Case, bad_steps: Sequence[Arrays]) -> None:
    """Send a sequence with bad steps before its own. The first starts it, under the id of one that is still open."""
    steps = _steps(judge.gate, case)
    sequence = Turn.new_sequence()

    def send(inputs: Arrays, *, start: bool = False, end: bool = False) -> Arrays | RequestError:
        return model.outcomes([inputs], [Turn(sequence, start, end)])[0]

    send(steps[-1], start=True)
    answers = []
    for number, step in enumerate(steps):
        if number < _INTERRUPTED:
            outcome = send(bad_steps[number % len(bad_steps)], start=number == 0)
            if not isinstance(outcome, RequestError):  # it is not bad in this state, so it has moved the state on
                send(step, end=True)
                return
        outcome = send(step, end=number == len(steps) - 1)
        if isinstance(outcome, RequestError):  # the bad step has ended the sequence, as it may
            return
        answers.append(outcome)
    judge.see(case, join(answers), ", after steps of its own that failed")


def _steps(gate: Gate, case: Case) -> list[Arrays]:
    """A stored sequence has its steps' tensors joined along axis 0."""
    pieces = {name: np.split(array, case.rows) for name, array in gate.store.inputs(case).items()}
    return [{name: pieces[name][step] for name in pieces} for step in range(case.rows)]


def _is_due(number: int, tick: int) -> bool:
    """Sequences start at different times and now and then sit a turn out, so that each batch has some of all ages."""
    has_started = number % 7 <= tick
    sits_out = (number + tick) % 11 == 0
    return has_started and not sits_out
