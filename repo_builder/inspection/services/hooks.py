"""Run the user's verify function and metric. These functions run in the worker."""

import math
from collections.abc import Callable, Mapping

from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.inspection.services import generation
from repo_builder.inspection.services.chain import Inspected
from repo_builder.interfaces import Network
from repo_builder.runtime.structure import Arrays, Node, from_array, tensors
from repo_builder.worker.user_code import blame


def verify(inspected: Inspected | None, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
    """`answers` are the candidate's, by case. A build from a package has nothing `inspected`."""
    scores_tokens = gate.reference.signature.generates and gate.lossy and gate.options.min_top1 is not None
    if not scores_tokens:
        return _ask_hooks(inspected, gate, answers)
    opinion = _ask_hooks(inspected, gate, answers) if gate.asks_user else Opinion()
    if not inspected:
        return opinion
    agreement = generation.agreement(inspected.network, gate, answers)
    return Opinion(opinion.fault, opinion.scores | agreement.scores)


def _ask_hooks(inspected: Inspected | None, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
    if not inspected:
        return Opinion("your verify function or metric judges this model, and a package does not carry it")
    # The user's functions judge end results. So the answers of the model inside a chain are finished first.
    network = inspected.network
    finish = inspected.finish
    if gate.reference.is_chain:
        network = inspected.whole
        finish = None
    if finish and "context" in finish.layout["call"]["keys"]:  # only a whole request can be finished
        return Opinion()
    result = (inspected.whole if finish else network).native.layout["result"]

    def as_the_user_gets_it(answer: Arrays) -> Arrays:
        if finish:
            answer = finish(answer)
        return _with_str(answer, result)

    cases = [case for case in (*gate.reference.samples, *gate.reference.sequences) if case.id in answers]
    served = {case.id: as_the_user_gets_it(answers[case.id]) for case in cases}
    expected = {case.id: as_the_user_gets_it(gate.store.answer(case)) for case in cases}
    if gate.reference.has_verify:
        verify_function = network.loaded_model.code.hooks["get_verify_function"]
        if fault := _verified(verify_function, list(served.values()), list(expected.values())):
            return Opinion(fault)
    if gate.uses_metric:
        return _by_metric(network, gate, served, expected)
    return Opinion()


def has_metric(inspected: Inspected) -> bool:
    return "get_metric" in inspected.whole.loaded_model.code.hooks


def metric(inspected: Inspected, answers: Mapping[str, Arrays]) -> float | str:
    """Of these answers from end to end, which are by case id. A string says why there is no score."""
    network = inspected.whole
    labelled = [case_id for case_id in answers if case_id in network.labels]
    if not labelled:
        return "no sample has a label"
    as_the_user_gets_them = [_with_str(answers[case_id], network.native.layout["result"]) for case_id in labelled]
    try:
        function = network.loaded_model.code.hooks["get_metric"]
        score = float(function(as_the_user_gets_them, [network.labels[case_id] for case_id in labelled]))
    except Exception as error:
        return f"your metric raised {blame(error)}"
    return score if math.isfinite(score) else f"your metric is {score}"


def _with_str(answer: Arrays, result: Node) -> Arrays:
    """Text travels as bytes, and the user's functions get it as the model gave it."""
    decoded = dict(answer)
    for _, node in tensors(result):
        name = node["name"]
        if "holder" in node and name in answer:
            decoded[name] = from_array({**node, "holder": "O", "rank": 1}, answer[name], as_torch=False)
    return decoded


def _verified(verify_function: Callable[..., object], served: list[Arrays], expected: list[Arrays]) -> str | None:
    try:
        verdict = verify_function(served, expected)
        if verdict is None:
            return "your verify function returned None; it must return True or False"
        if not verdict:
            return "your verify function returned False"
    except Exception as error:
        return f"your verify function raised {blame(error)}"
    return None


def _by_metric(network: Network, gate: Gate, served: Mapping[str, Arrays], expected: Mapping[str, Arrays]) -> Opinion:
    ids = []
    if not gate.reference.signature.generates:
        ids = [case.id for case in lossy.held_out(gate.reference) if case.id in served]
    ids = ids or list(served)  # while fallbacks are chosen, only tuning samples are answered

    def score(answers: Mapping[str, Arrays]) -> float:
        metric = network.loaded_model.code.hooks["get_metric"]
        return float(metric([answers[case_id] for case_id in ids], [network.labels[case_id] for case_id in ids]))

    try:
        native = score(expected)
        ours = score(served)
    except Exception as error:
        return Opinion(f"your metric raised {blame(error)}")
    drop = native - ours
    if not math.isfinite(drop):
        return Opinion(f"your metric is {ours} for this model and {native} for the native one; both must be finite")
    limit = gate.options.max_metric_drop or 0.0
    fault = None
    if round(drop, 12) > limit:
        fault = f"your metric falls from {native:.5g} to {ours:.5g}, by more than --max-metric-drop {limit:g}"
    return Opinion(fault, {"metric_drop": drop})
