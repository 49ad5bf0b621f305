"""Give an artifact its guard. If none can be made, or one refuses a good request, its requests are not merged."""

import shutil
import traceback
from collections.abc import Sequence
from dataclasses import replace

from repo_builder.backends import BACKENDS, guards
from repo_builder.conversion.checking import summary
from repo_builder.domain import Artifact, Candidate, Guard
from repo_builder.interfaces import INDEXES_SAFELY, Backend, Job
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.worker.forks import Lost, Task, isolated


def with_guard(candidate: Candidate, job: Job, written: Guard | None = None) -> Candidate:
    """`written` is one that its route has made already."""
    artifact = candidate.artifact
    assert artifact
    facts = dict(artifact.facts)
    if job.base and job.base.facts.get(INDEXES_SAFELY):
        facts[INDEXES_SAFELY] = True
    guard = written or _made(replace(artifact, facts=facts), BACKENDS[candidate.backend], job)
    if not job.signature.batched:
        guard = replace(guard, why_alone=None)
    notes = candidate.notes
    if guard.why_alone:
        notes = (*notes, f"It merges no requests, so that a bad one fails alone: {guard.why_alone}.")
        if job.signature.kind.in_sequences:  # Triton's sequence batcher merges whatever fits
            facts["max_batch"] = 1
    return replace(candidate, artifact=replace(artifact, facts=facts, guard=guard), notes=notes)


def for_packed(shared: Job, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Give guards to the candidates of a package that an earlier build-repo wrote."""
    tasks = [_task(shared, candidate) for candidate in candidates]
    guarded = []
    for index, result in isolated(tasks, shared.options.step_timeout):
        if isinstance(result, Lost):
            result = candidates[index].failed("convert", f"the making of its guard {result.reason}")
        shutil.rmtree(tasks[index].log.with_name("scratch"), ignore_errors=True)
        guarded.append(result)
    return guarded


def _task(shared: Job, candidate: Candidate) -> Task[Candidate]:
    assert candidate.artifact
    folder = candidate.artifact.folder
    job = replace(shared, folder=folder, scratch=folder.with_name("scratch"), precision=candidate.precision)
    job.scratch.mkdir(exist_ok=True)
    return Task(lambda: [with_guard(candidate, job)], folder.with_name("log.txt"))


def _made(artifact: Artifact, backend: Backend, job: Job) -> Guard:
    try:
        guard = backend.making.guard(job, artifact)
        if guard.reads:
            _try_on_good_requests(artifact, guard, job)
    except Exception as error:
        traceback.print_exc()
        for role in (guards.GUARD, guards.NETWORK, guards.VERDICT):
            shutil.rmtree(artifact.folder / role, ignore_errors=True)
        return Guard(why_alone=f"it may fail on a request's values, and no guard could be made ({summary(error)})")
    return guard


def _try_on_good_requests(artifact: Artifact, guard: Guard, job: Job) -> None:
    """One of each shape, since a guard may have learned a size from a few runs."""
    run = runner_of(open_session(artifact.folder / guards.GUARD / guards.FILE, threads=1))
    cases = [case for case in job.gate.reference.cases if not (case.may_refuse or job.gate.may_refuse(case))]
    for case in {case.shapes: case for case in cases}.values():
        inputs = job.gate.store.inputs(case)
        run({name: inputs[name] for name in guard.reads})
