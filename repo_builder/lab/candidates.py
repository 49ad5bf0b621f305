"""Put one candidate through the served stage of the gate, on the build's server."""

from __future__ import annotations

from dataclasses import replace

from repo_builder.accuracy.gate import Gate
from repo_builder.backends.tensorrt.shapes import has_shapes
from repo_builder.domain import Candidate, Case, ServingConfig, StageCheck
from repo_builder.inspection.hooks import UserCheck
from repo_builder.kinds.served import check_served
from repo_builder.lab.lab import Lab, ServingFault


def check_on_server(
    lab: Lab, gate: Gate, user_check: UserCheck, candidate: Candidate, config: ServingConfig, name: str | None = None
) -> Candidate:
    """With `name`, the model is served under it, and its folder in the lab's repository can be promoted as it is."""

    def run(config: ServingConfig, name: str | None) -> StageCheck:
        with lab.serving(candidate, config, name) as model:
            cases = [case for case in gate.cases(config.max_batch_size) if _is_taken(case, candidate, gate, config)]
            return check_served(gate, model, cases, config.max_batch_size, user_check)

    try:
        check = run(config, name)
        if check.merged is False and not check.fault:
            # A very fast model answers before a second request arrives. Under load it will merge, so make it.
            waiting = run(replace(config, instances=1, queue_delay_us=20_000), None)
            fault = waiting.fault or (None if waiting.merged else "the server's statistics show no merged requests")
            check = replace(waiting, fault=fault) if fault else replace(check, merged=True)
        if check.fault and (death := lab.recover()):
            check = replace(check, fault=death)
        checked = candidate.checked(check)
    except ServingFault as error:
        # Another backend may still start from a graph that this server cannot load. Python code has a second route.
        artifact = None if candidate.backend == "python" else candidate.artifact
        skipped = replace(candidate, status="skipped", reason=error.reason, artifact=artifact)
        checked = skipped if error.stage == "server" else candidate.failed(error.stage, error.reason)
    if not checked.passing:
        lab.unload(candidate)
    return checked


def _is_taken(case: Case, candidate: Candidate, gate: Gate, config: ServingConfig) -> bool:
    """A plan built with --static-shapes has a config that refuses other shapes, so probes of them cannot reach it."""
    if not (case.is_probe and gate.options.static_shapes and candidate.backend == "tensorrt" and candidate.artifact):
        return True
    # An ensemble's cases have the shapes of its own inputs, not the plan's.
    return bool(config.stages) or has_shapes(case, candidate.artifact.inputs)
