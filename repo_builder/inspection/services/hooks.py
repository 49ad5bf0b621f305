"""Run the user's verify function and metric. These functions run in the worker."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.inspection.services import generation
from repo_builder.inspection.services.chain import Inspected
from repo_builder.runtime.structure import Arrays, from_array, tensors
from repo_builder.worker.user_code import blame


def verify(inspected: Inspected | None, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
    if not (gate.reference.signature.generates and gate.lossy and gate.options.min_top1 is not None):
        return _ask_hooks(inspected, gate, answers)
    opinion = _ask_hooks(inspected, gate, answers) if gate.asks_user else Opinion()
    scores = generation.agreement(inspected.network.loaded_model.model, gate, answers).scores if inspected else {}
    return Opinion(opinion.fault, opinion.scores | scores)


def _ask_hooks(inspected: Inspected | None, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
    if not inspected:
        return Opinion("your verify function or metric judges this model, and a package does not carry it")
    network = inspected.whole if gate.reference.is_chain else inspected.network
    finish, hooks = None if gate.reference.is_chain else inspected.finish, network.loaded_model.code.hooks
    result = (inspected.whole if finish else network).native.layout["result"]
    texts = {node["name"]: {**node, "holder": "O", "rank": 1} for _, node in tensors(result) if "holder" in node}
    if finish and "context" in finish.layout["call"]["keys"]:  # only a whole request can be finished
        return Opinion()

    def present(answer: Arrays) -> Arrays:
        """As the user's functions get it: the end result, with text as str."""
        answer = finish(answer) if finish else answer
        return answer | {
            name: from_array(node, answer[name], as_torch=False) for name, node in texts.items() if name in answer
        }

    cases = [case for case in (*gate.reference.samples, *gate.reference.sequences) if case.id in answers]
    served = {case.id: present(answers[case.id]) for case in cases}
    expected = {case.id: present(gate.store.answer(case)) for case in cases}
    if gate.reference.has_verify and (fault := _verified(hooks, list(served.values()), list(expected.values()))):
        return Opinion(fault)
    if not gate.uses_metric:
        return Opinion()
    # While fallbacks are chosen, only tuning samples are answered.
    unseen = [] if gate.reference.signature.generates else lossy.held_out(gate.reference)
    ids = [case.id for case in unseen if case.id in answers] or list(served)
    try:
        native, ours = (
            float(hooks["get_metric"]([side[id_] for id_ in ids], [network.labels[id_] for id_ in ids]))
            for side in (expected, served)
        )
    except Exception as error:
        return Opinion(f"your metric raised {blame(error)}")
    if not math.isfinite(native - ours):
        return Opinion(f"your metric is {ours} for this model and {native} for the native one; both must be finite")
    limit = gate.options.max_metric_drop or 0.0
    fault = f"your metric falls from {native:.5g} to {ours:.5g}, by more than --max-metric-drop {limit:g}"
    return Opinion(fault if round(native - ours, 12) > limit else None, {"metric_drop": native - ours})


def _verified(hooks: Mapping[str, Callable[..., Any]], served: list[Arrays], expected: list[Arrays]) -> str | None:
    try:
        verdict = hooks["get_verify_function"](served, expected)
        if verdict is None:
            return "your verify function returned None; it must return True or False"
        return None if verdict else "your verify function returned False"
    except Exception as error:
        return f"your verify function raised {blame(error)}"
