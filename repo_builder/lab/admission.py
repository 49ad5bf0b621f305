"""All that a candidate must pass on the build's server: its own gate and, within an ensemble, the end-to-end one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from repo_builder.accuracy import landmarks
from repo_builder.accuracy.gate import Gate, Opinion, UserCheck
from repo_builder.backends import BACKENDS
from repo_builder.domain import Candidate, Case, ServingConfig, Settings, StageCheck, is_native
from repo_builder.kinds import check_served
from repo_builder.lab import gpu_memory
from repo_builder.lab.lab import Lab, ServingFault
from repo_builder.sources import SOURCES
from repo_builder.triton.client import Model


def is_bounded(model: Model) -> bool:
    """Whether it, or one of its steps, refuses the sizes beyond a profile."""
    configs = [one.config for one in (model, *model.steps())]
    return any(
        b.triton_name == config.backend and b.on_server.bounded(config) for b in BACKENDS.values() for config in configs
    )


@dataclass(frozen=True)
class ServedChecks:
    lab: Lab
    inner: Gate
    whole: Gate
    user_check: UserCheck
    older: Mapping[int, Gate] = field(default_factory=dict)  # for the other versions that an adopted folder serves

    def first(self, candidate: Candidate, plain: ServingConfig) -> Candidate:
        """Under the plain config. Where a GPU's memory runs out, the candidate's largest batch is halved."""
        assert candidate.artifact
        # Of the user's own code, only a torch module can be moved to a GPU.
        movable = (
            not BACKENDS[candidate.backend].packaging.runs_code
            or SOURCES[self.inner.reference.source].tensors == "torch"
        )
        artifact = replace(candidate.artifact, device=self.lab.info.device if movable else "cpu")
        candidate = replace(candidate, artifact=artifact)
        while True:
            config = candidate.within_limit(plain)
            checked = self.check(candidate, config)
            if artifact.device == "gpu" and gpu_memory.ran_out(checked.reason) and self.lab.was_crowded:
                self.lab.restart()  # the others may have had the memory
                checked = self.check(candidate, config)
            if not (artifact.device == "gpu" and gpu_memory.ran_out(checked.reason) and config.max_batch_size > 1):
                break
            candidate = replace(candidate, max_batch=config.max_batch_size // 2)
        if candidate.precision == "fp32" and (caveat := BACKENDS[candidate.backend].on_server.caveat(artifact)):
            reason = f"{checked.reason}. {caveat}" if checked.status == "failed" else checked.reason
            checked = replace(checked, notes=(*checked.notes, caveat), reason=reason)
        if checked.passing and config.max_batch_size < plain.max_batch_size and not BACKENDS[candidate.backend].lay_out:
            note = f"The GPU's memory runs out at larger batches, so it takes at most {config.max_batch_size} rows."
            return replace(checked, notes=(*checked.notes, note))
        return checked

    def check(self, candidate: Candidate, config: ServingConfig, name: str | None = None) -> Candidate:
        inner, whole = self.inner.at(candidate.precision), self.whole.at(candidate.precision)
        if not config.stages:
            return check_on_server(self.lab, inner, self.user_check, candidate, config, name, self.older)
        alone = replace(config, stages=None)
        candidate = check_on_server(self.lab, inner, self.user_check, candidate, alone)
        if not candidate.passing:
            return candidate
        chained = check_on_server(self.lab, whole, self.user_check, replace(candidate, checks=()), config, name)
        if not chained.checks:  # it did not load
            return replace(chained, checks=candidate.checks)
        return candidate.checked(replace(chained.checks[0], stage="ensemble"))


def _with_version(check: StageCheck, gate: Gate, model: Model, cases: Sequence[Case], max_batch: int) -> StageCheck:
    """The latest version's verdict, with that of an older one."""
    answered = {case.id for case in gate.reference.cases}
    own = check_served(gate, model, [case for case in cases if case.id in answered], max_batch, lambda *_: Opinion())
    if own.fault:
        return replace(check, fault=f"version {model.version}: {own.fault}")
    return replace(check, merged=False) if own.merged is False else check


def check_on_server(
    lab: Lab,
    gate: Gate,
    user_check: UserCheck,
    candidate: Candidate,
    config: ServingConfig,
    name: str | None = None,
    older: Mapping[int, Gate] = {},
) -> Candidate:
    """With `name`, the model is served under it, and its folder in the lab's repository can be promoted as it is."""
    assert candidate.artifact
    backend = BACKENDS[candidate.backend]
    gate = replace(gate, draws_natively=is_native(candidate.backend) and lab.info.device == "cpu")
    # No probe can reach an artifact whose config refuses its shapes. An ensemble's cases have other shapes.
    settings = Settings() if config.stages else backend.settings(candidate.artifact, candidate.precision, config)
    taken = settings.inputs
    cases = [case for case in gate.cases(config.max_batch_size) if not (taken and case.is_probe) or case.fits(taken)]
    for shapes in settings.landmarks if len(gate.reference.cases) > 1 else ():  # not in a replay
        if not (case := landmarks.case_at(gate, shapes)):
            return candidate.failed("served", f"it has kernels for the shapes {list(shapes)}, which no case has")
        cases += [] if case in cases else [case]

    def run(config: ServingConfig, name: str | None) -> StageCheck:
        with lab.serving(candidate, config, name) as model:
            within = [case for case in cases if not case.far] if is_bounded(model) else cases
            merges = not backend.lay_out or any(m.config.HasField("dynamic_batching") for m in (model, *model.steps()))
            max_batch = config.max_batch_size if merges else 0
            check = check_served(gate, model, within, max_batch, user_check)
            for version, own_gate in older.items():
                if not check.fault:
                    check = _with_version(check, own_gate, replace(model, version=str(version)), within, max_batch)
            return check

    try:
        check = run(config, name)
        if check.merged is False and not check.fault:
            # A very fast model answers before a second request arrives. Under load it will merge, so make it.
            waiting = run(replace(config, instances=1, queue_delay_us=20_000, preferred_batch=None), None)
            fault = waiting.fault or (None if waiting.merged else "the server's statistics show no merged requests")
            check = replace(waiting, fault=fault) if fault else replace(check, merged=True)
        if check.fault and (death := lab.recover()):
            check = replace(check, fault=death)
        checked = candidate.checked(check)
    except ServingFault as error:
        # Another backend may still start from a graph that this server cannot load. Python code has a second route.
        artifact = None if backend.packaging.runs_code else candidate.artifact
        skipped = replace(candidate, status="skipped", reason=error.reason, artifact=artifact)
        lacks = error.stage == "server" or (
            backend.limits.unsupported and re.search(backend.limits.unsupported, error.reason)
        )
        checked = skipped if lacks else candidate.failed(error.stage, error.reason)
    if not checked.passing:
        lab.unload(candidate)
    return checked
