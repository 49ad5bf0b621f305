"""Run the user's verify function and metric. These functions run in the worker."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Gate
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.host import Host
from repo_builder.worker.user_code import blame


@dataclass(frozen=True)
class Opinion:
    fault: str | None = None
    scores: dict[str, float] = field(default_factory=dict)


#: What the user's own checks make of these answers to the samples, given by case id.
UserCheck = Callable[[Gate, dict[str, Arrays]], Opinion | None]


def verify(host: Host, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
    if gate.reference.is_chain:
        host = host.whole
    if not hasattr(host, "subject"):
        return Opinion("your verify function or metric judges this model, and a package does not carry it")
    cases = [case for case in gate.reference.samples if case.id in answers]
    served = {case.id: host.present(answers[case.id]) for case in cases}
    expected = {case.id: host.present(gate.store.answer(case)) for case in cases}
    if gate.reference.has_verify and (fault := _verified(host, list(served.values()), list(expected.values()))):
        return Opinion(fault)
    if not gate.uses_metric:
        return Opinion()
    # While fallbacks are chosen, only tuning samples are answered.
    ids = [case.id for case in lossy.held_out(gate.reference) if case.id in answers] or list(served)
    try:
        native, ours = (
            float(host.subject.hooks["get_metric"]([side[id_] for id_ in ids], [host.labels[id_] for id_ in ids]))
            for side in (expected, served)
        )
    except Exception as error:
        return Opinion(f"your metric raised {blame(error)}")
    if not math.isfinite(native - ours):
        return Opinion(f"your metric is {ours} for this model and {native} for the native one; both must be finite")
    limit = gate.options.max_metric_drop or 0.0
    fault = f"your metric falls from {native:.5g} to {ours:.5g}, by more than --max-metric-drop {limit:g}"
    return Opinion(fault if round(native - ours, 12) > limit else None, {"metric_drop": native - ours})


def _verified(host: Host, served: list[Arrays], expected: list[Arrays]) -> str | None:
    try:
        verdict = host.subject.hooks["get_verify_function"](served, expected)
        if verdict is None:
            return "your verify function returned None; it must return True or False"
        return None if verdict else "your verify function returned False"
    except Exception as error:
        return f"your verify function raised {blame(error)}"
