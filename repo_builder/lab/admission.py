"""All that a candidate must pass on the build's server: its own gate and, within an ensemble, the end-to-end one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from repo_builder.accuracy import landmarks
from repo_builder.accuracy.gate import Gate, Opinion, UserCheck
from repo_builder.backends import BACKENDS
from repo_builder.domain import Candidate, Case, ServingConfig, Settings, StageCheck, is_native
from repo_builder.domain.graph import Generated, Written, core_of
from repo_builder.interfaces import MERGES_AS_WRITTEN
from repo_builder.kinds import check_served
from repo_builder.lab.faults import ServingFault
from repo_builder.lab.lab import Lab
from repo_builder.sources import SOURCES
from repo_builder.triton.client import Model, says_out_of_memory

_FORCING_DELAY_US = 20_000


def is_bounded(model: Model) -> bool:
    """Whether it, or one of its steps, refuses the sizes beyond a profile."""
    for one in (model, *model.steps()):
        backends = [backend for backend in BACKENDS.values() if backend.triton_name == one.config.backend]
        if any(backend.on_server.bounded(one.config) for backend in backends):
            return True
    return False


@dataclass(frozen=True)
class ServedChecks:
    lab: Lab
    inner: Gate
    whole: Gate
    user_check: UserCheck
    older: Mapping[int, Gate] = field(default_factory=dict)  # for the other versions that an adopted folder serves

    def screened(self, candidate: Candidate, plain: ServingConfig) -> Candidate | None:
        """On a few samples, each sent alone. None if it does not pass, which the whole gate then explains."""
        gate = self.whole.at(candidate.precision).on_a_few_samples()
        config = candidate.within_limit(plain)
        try:
            with self.lab.serving(candidate, config) as model:
                check = check_served(gate, model, gate.cases(config.max_batch_size), 0, self.user_check)
        except ServingFault:
            return None
        if check.fault:
            return None
        return replace(candidate.checked(check), screened=True)

    def first(self, candidate: Candidate, plain: ServingConfig) -> Candidate:
        """Under the plain config. Where a GPU's memory runs out, the candidate's largest batch is halved."""
        assert candidate.artifact
        artifact = replace(candidate.artifact, device=self._device_for(candidate))
        candidate = replace(candidate, artifact=artifact)
        if artifact.device == "gpu":
            checked = self._at_the_largest_batch_that_fits(candidate, plain)
        else:
            checked = self.check(candidate, candidate.within_limit(plain))

        caveat = BACKENDS[candidate.backend].on_server.caveat(artifact) if candidate.precision == "fp32" else None
        if caveat:
            checked = replace(checked, notes=(*checked.notes, caveat))
            if checked.status == "failed":
                checked = replace(checked, reason=f"{checked.reason}. {caveat}")
        largest = checked.within_limit(plain).max_batch_size
        if checked.passing and largest < plain.max_batch_size and not _is_adopted(self.lab, candidate, plain):
            note = f"The GPU's memory runs out at larger batches, so it takes at most {largest} rows."
            checked = replace(checked, notes=(*checked.notes, note))
        return checked

    def _device_for(self, candidate: Candidate) -> str:
        """Of the user's own code, only a torch module can be moved to a GPU."""
        runs_code = BACKENDS[candidate.backend].packaging.runs_code
        if runs_code and SOURCES[self.inner.reference.source].tensors != "torch":
            return "cpu"
        return self.lab.info.device

    def _at_the_largest_batch_that_fits(self, candidate: Candidate, plain: ServingConfig) -> Candidate:
        while True:
            config = candidate.within_limit(plain)
            checked, ran_out = self._check_for_memory(candidate, config)
            if ran_out and self.lab.was_crowded:
                self.lab.restart()  # the others may have had the memory
                checked, ran_out = self._check_for_memory(candidate, config)
            if not ran_out or config.max_batch_size <= 1:
                return checked
            smaller = replace(candidate, max_batch=config.max_batch_size // 2)
            if smaller.within_limit(plain) == config:  # an adopted folder that is served as it is
                return checked
            candidate = smaller

    def _check_for_memory(self, candidate: Candidate, config: ServingConfig) -> tuple[Candidate, bool]:
        """Also says whether it failed for want of memory, which the start of the server's message may not."""
        shortages = self.lab.memory_shortages
        checked = self.check(candidate, config)
        if checked.status != "failed":
            return checked, False
        if says_out_of_memory(checked.reason or ""):
            return checked, True
        if self.lab.memory_shortages > shortages:
            return replace(checked, reason=f"the GPU ran out of memory: {checked.reason}"), True
        return checked, False

    def check(self, candidate: Candidate, config: ServingConfig, name: str | None = None) -> Candidate:
        candidate = replace(candidate, screened=False)
        inner = self.inner.at(candidate.precision)
        if not config.stages:
            return check_on_server(self.lab, inner, self.user_check, candidate, config, name, self.older)
        candidate = check_on_server(self.lab, inner, self.user_check, candidate, replace(config, stages=None))
        if not candidate.passing:
            return candidate
        whole = self.whole.at(candidate.precision)
        chained = check_on_server(self.lab, whole, self.user_check, replace(candidate, checks=()), config, name)
        if not chained.checks:  # it did not load
            return replace(chained, checks=candidate.checks)
        return candidate.checked(replace(chained.checks[0], stage="ensemble"))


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
    gate = replace(gate, draws_natively=is_native(candidate.backend) and lab.info.device == "cpu")
    if candidate.artifact and candidate.artifact.facts.get(MERGES_AS_WRITTEN):
        gate = replace(gate, merges_as_written=True)
    try:
        cases = _cases_for(gate, config, _settings(lab, candidate, config))
        visit = _Visit(lab, candidate, gate, cases, user_check, older)
        check = visit.check(config, name)
        if check.merged is False and not check.fault:
            check = _with_merging_forced(check, visit, config)
        checked = candidate.checked(check)
    except ServingFault as fault:
        checked = _not_served(candidate, fault)
    if not checked.passing:
        lab.unload(candidate)
    return checked


def _is_adopted(lab: Lab, candidate: Candidate, config: ServingConfig) -> bool:
    return isinstance(core_of(lab.servable(candidate, config)).config, Written)


def _settings(lab: Lab, candidate: Candidate, config: ServingConfig) -> Settings:
    """Those that say what shapes it takes. They mean nothing for the cases from end to end, which have others."""
    core = core_of(lab.servable(candidate, config)).config
    if isinstance(core, Generated) and not config.stages:
        return core.settings
    return Settings()


def _cases_for(gate: Gate, config: ServingConfig, settings: Settings) -> list[Case]:
    cases = gate.cases(config.max_batch_size)
    if settings.inputs:  # no probe can reach an artifact whose config refuses its shapes
        cases = [case for case in cases if not case.is_probe or case.fits(settings.inputs)]
    is_replay = len(gate.reference.cases) <= 1
    if is_replay:
        return cases
    for shapes in settings.landmarks:
        case = landmarks.case_at(gate, shapes)
        if not case:
            raise ServingFault("served", f"it has kernels for the shapes {list(shapes)}, which no case has")
        if case not in cases:
            cases.append(case)
    return cases


@dataclass(frozen=True)
class _Visit:
    """One candidate and the cases to judge it on, under any config."""

    lab: Lab
    candidate: Candidate
    gate: Gate
    cases: Sequence[Case]
    user_check: UserCheck
    older: Mapping[int, Gate]

    def check(self, config: ServingConfig, name: str | None = None) -> StageCheck:
        with self.lab.serving(self.candidate, config, name) as model:
            cases = self.cases
            if is_bounded(model):
                cases = [case for case in cases if not case.far]
            max_batch = config.max_batch_size if self._should_merge(model, config) else 0
            check = check_served(self.gate, model, cases, max_batch, self.user_check)
            for version, gate in self.older.items():
                if not check.fault:
                    check = _with_version(check, gate, replace(model, version=str(version)), cases, max_batch)
            if check.fault and (death := self.lab.recover()):
                return replace(check, fault=death)
            return check

    def _should_merge(self, model: Model, config: ServingConfig) -> bool:
        """An adopted folder may take batches without merging requests, as does a candidate that cannot be guarded."""
        assert self.candidate.artifact
        if not _is_adopted(self.lab, self.candidate, config):
            return self.candidate.artifact.merges or self.gate.reference.signature.kind.in_sequences
        return any(one.config.HasField("dynamic_batching") for one in (model, *model.steps()))


def _with_version(check: StageCheck, gate: Gate, model: Model, cases: Sequence[Case], max_batch: int) -> StageCheck:
    """The latest version's verdict, with that of an older one."""
    answered = {case.id for case in gate.reference.cases}
    older = check_served(gate, model, [case for case in cases if case.id in answered], max_batch, lambda *_: Opinion())
    if older.fault:
        return replace(check, fault=f"version {model.version}: {older.fault}")
    if older.merged is False:
        return replace(check, merged=False)
    return check


def _with_merging_forced(check: StageCheck, visit: _Visit, config: ServingConfig) -> StageCheck:
    """A very fast model answers before a second request arrives. Under load it will merge, so make it."""
    waiting = visit.check(replace(config, instances=1, queue_delay_us=_FORCING_DELAY_US, preferred_batch=None))
    if waiting.fault:
        return waiting
    if not waiting.merged:
        return replace(waiting, fault="the server's statistics show no merged requests")
    return replace(check, merged=True)


def _not_served(candidate: Candidate, fault: ServingFault) -> Candidate:
    """Skipped if the server lacks something, and else failed."""
    backend = BACKENDS[candidate.backend]
    lacks_an_operator = backend.limits.unsupported and re.search(backend.limits.unsupported, fault.reason)
    if fault.stage != "server" and not lacks_an_operator:
        return candidate.failed(fault.stage, fault.reason)
    # Another backend may still start from a graph that this server cannot load. Python code has a second route.
    artifact = None if backend.packaging.runs_code else candidate.artifact
    return replace(candidate, status="skipped", reason=fault.reason, artifact=artifact)
