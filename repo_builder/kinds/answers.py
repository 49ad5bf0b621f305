"""Ask any release of a model for its answers to a gate's samples, with no judgement of them."""

import numpy as np

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Case, Turn
from repo_builder.runtime.rows import join, take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Model, RequestError

_AT_ONCE = 16
_MOST_TEXTS = 32  # each takes seconds to generate


def of_the_native_model(gate: Gate) -> dict[str, Arrays]:
    """As `of_a_served_model` gives them, by case id."""
    answers = {case.id: gate.store.answer(case) for case in _cases(gate)}
    if gate.reference.signature.kind.counts_tokens:
        return {case_id: {"text_output": answer["text_output"]} for case_id, answer in answers.items()}
    return answers


def of_a_served_model(gate: Gate, model: Model) -> dict[str, Arrays]:
    """By case id. A sample that it refuses is left out, since an old release may not know a new category or token.

    If it refuses them all, that error is raised.
    """
    cases = _cases(gate)
    outcomes: list[Arrays | Exception] = []
    kind = gate.reference.signature.kind
    for start in range(0, len(cases), _AT_ONCE):
        group = cases[start : start + _AT_ONCE]
        if kind.counts_tokens:
            outcomes += map(_text_of, model.generate([gate.store.inputs(case) for case in group]))
        else:
            outcomes += [_outcome(model, case, gate.store.inputs(case)) for case in group]
    answers = {case.id: outcome for case, outcome in zip(cases, outcomes, strict=True) if isinstance(outcome, dict)}
    if not answers:
        raise RequestError(str(outcomes[0]))
    return answers


def _cases(gate: Gate) -> list[Case]:
    reference = gate.reference
    if reference.signature.kind.in_sequences:
        return list(reference.sequences)
    if reference.signature.kind.counts_tokens:
        written = [case for case in reference.samples if "text_output" in gate.store.answer(case)]
        return written[:_MOST_TEXTS]
    return list(reference.samples)


def _text_of(reply: list[Arrays] | Exception) -> Arrays | Exception:
    if isinstance(reply, Exception):
        return reply
    return {"text_output": np.array([b"".join(piece["text_output"][0] for piece in reply)], object)}


def _outcome(model: Model, case: Case, inputs: Arrays) -> Arrays | Exception:
    try:
        if case.kind == "sequence":
            return _step_by_step(model, inputs, case.rows)
        most = model.config.max_batch_size
        if 0 < most < case.rows:
            return join([model(take_rows(inputs, start, start + most)) for start in range(0, case.rows, most)])
        return model(inputs)
    except RequestError as error:
        return error


def _step_by_step(model: Model, joined: Arrays, steps: int) -> Arrays:
    sequence = Turn.new_sequence()
    pieces = {name: np.split(array, steps) for name, array in joined.items()}
    answers = []
    for step in range(steps):
        request = {name: pieces[name][step] for name in pieces}
        answers += model.in_sequences([request], [Turn(sequence, start=step == 0, end=step == steps - 1)])
    return join(answers)
