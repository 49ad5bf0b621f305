"""Check what a route has made, in this process, before any server sees it."""

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from repo_builder.accuracy.gate import OR_A_RANGE, Gate, skip_advice
from repo_builder.accuracy.rules import Rule, Sizes
from repo_builder.backends import BACKENDS
from repo_builder.conversion import doubts, refusing
from repo_builder.conversion.refusing import BadRequest, Outcome
from repo_builder.domain import Artifact, Candidate, StageCheck
from repo_builder.errors import brief, describe
from repo_builder.interfaces import Backend, ConversionError, Exported, Job, Runner


@dataclass
class _Loaded:
    """An artifact that runs in this process."""

    backend: Backend
    artifact: Artifact
    run: Runner = field(init=False)

    def load(self) -> None:
        assert self.backend.in_process.load
        self.run, _ = self.backend.in_process.load(self.artifact, 1)

    def confine(self, rules: Sequence[Rule]) -> None:
        assert self.backend.making.confine
        del self.run  # one copy of the weights at a time
        self.backend.making.confine(self.artifact, rules)
        self.load()


def check(candidate: Candidate, job: Job, export: Exported, *, samples_only: bool) -> Candidate:
    """The candidate with its verdicts, and its artifact with the time that it takes."""
    candidate = _check_stages(candidate, job, export, samples_only=samples_only)
    if export.frozen_decision and "trace" not in job.gate.options.skip_probes:
        # Even if a probe has failed too, this is the cause, and the line to look at.
        probe_fault = (candidate.reason or "").replace("--skip-probes ", "--skip-probes trace,")
        return candidate.failed("exported", f"{export.frozen_decision}. {probe_fault or skip_advice(['trace'])}")
    if not candidate.passing and export.advice:
        return replace(candidate, reason=f"{candidate.reason}. {export.advice}")
    return candidate


def _check_stages(candidate: Candidate, job: Job, export: Exported, *, samples_only: bool) -> Candidate:
    """The last stage runs every case. Earlier ones run the samples, and whichever case failed, to place the blame."""
    gate = job.gate
    artifact = candidate.artifact
    assert artifact
    backend = BACKENDS[candidate.backend]
    cases = [case for case in gate.cases(gate.max_batch) if case.kind == "sample" or not samples_only]
    cases = [case for case in cases if not case.may_refuse]  # those are among the bad requests
    verdicts: list[StageCheck] = []  # from the last stage to the first
    for stage, optimise in reversed(_stages(backend, artifact, job)):
        loaded = _Loaded(backend, replace(artifact, optimise=optimise))
        try:
            loaded.load()
        except Exception as error:
            traceback.print_exc()
            return candidate.failed(stage, f"it does not load: {summary(error)}")
        verdict = gate.check(stage, loaded.run, cases)
        if not verdicts and not verdict.fault:
            verdict = _with_unusual_requests(verdict, loaded, job, export)
            candidate = replace(candidate, artifact=replace(artifact, seconds=_time(loaded.run, gate)))
        verdicts.append(verdict)
        cases = [case for case in cases if case.kind == "sample" or case.id == verdict.failed_case]
        del loaded  # one copy of the weights at a time
    for verdict in reversed(verdicts):
        candidate = candidate.checked(verdict)
        if verdict.fault:
            break
    return candidate


def _stages(backend: Backend, artifact: Artifact, job: Job) -> list[tuple[str, bool]]:
    """Each stage's name, and whether the runtime optimises the artifact there."""
    stages = list(backend.in_process.stages(artifact).items())
    if job.base:  # the stages before the last were checked on what it started from
        return [("converted", optimise) for _, optimise in stages[-1:]]
    return stages


def _with_unusual_requests(verdict: StageCheck, loaded: _Loaded, job: Job, export: Exported) -> StageCheck:
    """Add the verdict on sizes that are in doubt, and on bad requests."""
    doubted = doubts.examined(job, export)
    for fault in doubts.faults(loaded.run, job.gate, export, doubted):
        if fault.within or not loaded.artifact.confined:
            advice = skip_advice(["length"])
            if not job.gate.reference.ranges:
                advice += OR_A_RANGE
            return replace(verdict, fault=f"{fault.words}. {advice}")

    wrong = _wrong_though_confined(loaded, refusing.bad_requests(job.gate, doubted), job)
    if not wrong:
        return verdict
    first = wrong[0]
    advice = skip_advice(dict.fromkeys(outcome.request.kind for outcome in wrong))
    fault_words = f'probe "{first.request.title}": {first.fault}. {advice}'
    return replace(verdict, fault=fault_words, failed_case=first.request.case_id)


def _wrong_though_confined(loaded: _Loaded, requests: Sequence[BadRequest], job: Job) -> list[Outcome]:
    """The requests that it still gets wrong, once it has been rewritten to refuse those that it can."""
    making = loaded.backend.making
    outcomes = refusing.outcomes(loaded.run, requests, job)
    to_refuse = [outcome.request for outcome in outcomes if outcome.fault or (outcome.is_obscure and not job.base)]
    if making.differs_on_a_gpu and job.server.device == "gpu":  # what it has just answered here says nothing of that
        to_refuse += [outcome.request for outcome in outcomes if outcome.error is None]
    if making.confine and (rules := refusing.rules_against(to_refuse, job)):
        print("It is rewritten to give these errors:", *(rule.refusal for rule in rules), sep="\n  ")
        loaded.confine(rules)
        outcomes = refusing.outcomes(loaded.run, requests, job)
    return [outcome for outcome in outcomes if outcome.fault]


def confined(artifact: Artifact, backend: Backend, job: Job, export: Exported, *, derived: bool) -> Artifact:
    """An artifact that is not right beyond the ranges that --shape states is rewritten to refuse those sizes."""
    if derived and job.base and job.base.confined:
        return replace(artifact, confined=True)
    ranges = job.gate.reference.ranges
    if not (ranges and backend.making.confine and backend.in_process.load and backend.in_process.stages(artifact)):
        return artifact
    try:
        run, _ = backend.in_process.load(replace(artifact, optimise=export.optimise), 1)
    except Exception:  # the check will say why
        return artifact
    if _is_right_beyond_the_ranges(run, job, export, derived=derived):
        return artifact
    backend.making.confine(artifact, list(map(Sizes.stated, ranges)))
    return replace(backend.making.describe(job), confined=True)


def _is_right_beyond_the_ranges(run: Runner, job: Job, export: Exported, *, derived: bool) -> bool:
    gate = job.gate
    if gate.lossy and not derived and job.network.decisions.varying:  # its gate does not judge the values of probes
        return False
    beyond = [case for case in gate.cases(gate.max_batch) if gate.reference.is_beyond(case.shapes)]
    beyond = [case for case in beyond if not case.may_refuse]
    if gate.check("exported", run, beyond).fault:
        return False
    return all(fault.within for fault in doubts.faults(run, gate, export, doubts.examined(job, export)))


def _time(run: Runner, gate: Gate) -> float:
    """In processor time, which the conversions running beside this one disturb least."""
    samples = [gate.store.inputs(case) for case in gate.reference.samples[:4]]
    times = []
    for _ in range(3):
        started = time.process_time()
        for inputs in samples:
            run(inputs)
        times.append(time.process_time() - started)
        if times[-1] > 0.2:  # the checks have warmed it up, and this is long enough to trust
            break
    return min(times)


def summary(error: BaseException) -> str:
    """Exporters wrap the cause in pages of advice. The log has it all; this is how the cause begins."""
    if isinstance(error, ConversionError):
        return brief(str(error))
    while error.__cause__:
        error = error.__cause__
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        return "the model branches on its input's values, which this exporter cannot follow"
    if isinstance(error, OSError) and "source code" in str(error):
        return "TorchScript cannot compile a class or function that has no source, such as a generated one"
    if "conflicts between user-specified ranges" in str(error):
        return "the exporter fixed the size of an axis that varies, as it does for a Python loop over that axis"
    return describe(error, 200)
