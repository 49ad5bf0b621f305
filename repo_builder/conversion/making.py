"""Run the routes, each in a fork of the worker, and check what they make before any server sees it."""

import contextlib
import shutil
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

from pydantic import TypeAdapter

from repo_builder.accuracy.gate import OR_A_RANGE, Gate, skip_advice
from repo_builder.backends import BACKENDS
from repo_builder.conversion import doubts
from repo_builder.conversion.plan import Attempt
from repo_builder.conversion.request import backend_for, routes_of
from repo_builder.domain import Artifact, Candidate, StageCheck
from repo_builder.errors import UnavailableError, brief, describe
from repo_builder.interfaces import Backend, ConversionError, Exported, Job, NotApplicable, Runner
from repo_builder.runtime.loading import lasting_objects
from repo_builder.runtime.structure import Arrays
from repo_builder.sources import SOURCES
from repo_builder.system import files, machine, stored
from repo_builder.system.cache import Cache, key_of
from repo_builder.worker.forks import Lost, Task, isolated
from repo_builder.worker.host import offer, report


@dataclass(frozen=True)
class _Made:
    export: Exported
    artifact: Artifact


def convert(shared: Job, attempts: Sequence[Attempt], cache: Cache, *, quietly: bool = False) -> list[Candidate]:
    """Each attempt's candidate, with its files and log in a folder of its name within `shared.folder`."""
    tasks, gate = [], shared.gate
    for attempt in attempts:
        home, precision = shared.folder / attempt.candidate.name, attempt.candidate.precision
        job = replace(shared, folder=home / "files", scratch=home / "scratch", base=attempt.base, file=attempt.file)
        job = replace(job, gate=gate.at(precision), precision=precision)
        shutil.rmtree(home, ignore_errors=True)
        job.folder.mkdir(parents=True)
        job.scratch.mkdir()
        forks = attempt.derived or job.network.forkable
        tasks.append(Task(partial(map, _make, [attempt], [job], [cache]), home / "log.txt", forks))
    alone = gate.reference.is_large or any(BACKENDS[a.candidate.backend].making.converts_alone for a in attempts)
    made = {}
    for index, result in isolated(tasks, gate.options.step_timeout, width=1 if alone else min(4, machine.cpu_count())):
        log = tasks[index].log
        if isinstance(result, Lost):
            advice = ". --step-timeout raises the limit" if result.hung else ""
            result = attempts[index].candidate.failed("convert", f"the conversion {result.reason}{advice}")
        shutil.rmtree(log.with_name("scratch"), ignore_errors=True)
        made[index] = replace(result, log=log)
        report("" if quietly else f"  {result.name}: {'converted' if result.sound else result.status}")
        offer(made[index])
    return [made[index] for index in sorted(made)]


def recheck(shared: Job, attempt: Attempt, cache: Cache) -> Candidate | None:
    """The candidate, if it fails with every case run before the server."""
    (candidate,) = convert(shared, [attempt], cache, quietly=True)
    return candidate if candidate.status == "failed" else None


def _make(attempt: Attempt, job: Job, cache: Cache) -> Candidate:
    """The cache saves the export. What comes out of it is checked like anything else."""
    candidate = attempt.candidate
    try:
        if record := cache.fetch(key := _key(attempt, job), job.folder):
            print("The files are from the cache.")
            made = TypeAdapter(_Made).validate_python(record)
        else:
            with lasting_objects(), _without_cuda():  # the first for the exporters' own modules, and their graphs
                made = _export(attempt, job)
    except (NotApplicable, UnavailableError) as error:
        return replace(candidate, status="skipped", reason=str(error))
    except Exception as error:
        traceback.print_exc()
        return candidate.failed("convert", _summary(error))
    export = made.export
    artifact = replace(
        made.artifact, folder=job.folder, key=key, optimise=export.optimise, accelerator=export.accelerator
    )
    artifact = replace(artifact, facts=artifact.facts | export.facts, is_base=attempt.is_base)
    candidate = replace(candidate, artifact=artifact, notes=export.notes, fallback_ratio=export.fallback_ratio)
    candidate = _check(candidate, artifact, job, export, samples_only=attempt.server_checks)
    if export.frozen_decision and "trace" not in job.gate.options.skip_probes:
        # Even if a probe has failed too, this is the cause, and the line to look at.
        found = (candidate.reason or "").replace("--skip-probes ", "--skip-probes trace,")
        return candidate.failed("exported", f"{export.frozen_decision}. {found or skip_advice(['trace'])}")
    if not candidate.passing:
        return replace(candidate, reason=". ".join(filter(None, (candidate.reason, export.advice))))
    assert candidate.artifact
    timed = candidate.artifact
    if record:  # so that noise in the timing does not choose another base, and so convert all that follows again
        candidate = replace(candidate, artifact=replace(timed, seconds=made.artifact.seconds))
    else:
        cache.store(key, stored.plain(_Made(export, timed)), job.folder)
    if attempt.only_a_base:
        return replace(candidate, status="skipped", reason="not asked for; it was made for others to start from")
    return candidate


def _never() -> bool:
    return False


def _without_cuda() -> contextlib.AbstractContextManager[object]:
    """The dynamo exporter starts CUDA wherever there is a GPU, which fails in a fork if the user's file has."""
    torch = sys.modules.get("torch")
    return mock.patch.object(torch.cuda, "is_available", _never) if torch else contextlib.nullcontext()


def _export(attempt: Attempt, job: Job) -> _Made:
    backend = BACKENDS[attempt.candidate.backend]
    if attempt.route is None:
        readers = (source.from_file[backend.takes] for source in SOURCES.values() if backend.takes in source.from_file)
        exported = next(readers, lambda _: Exported(job.file))(job)
    else:
        exported = routes_of(backend, SOURCES[job.gate.reference.source])[attempt.route].make(job)
    if not attempt.derived:
        notes = backend.making.write_files(job, exported.content)
        exported = replace(exported, notes=(*exported.notes, *notes)) if isinstance(notes, list) else exported
    exported = replace(exported, content=None)  # one copy of the weights at a time
    artifact = backend.making.describe(job)
    artifact = replace(artifact, facts=artifact.facts | exported.facts)
    return _Made(exported, _confined(artifact, backend, job, exported, derived=attempt.derived))


def candidate_hashes(file: Path) -> list[str]:
    """Of a --candidate file, and of any external data that it names."""
    with contextlib.suppress(Exception):  # its conversion will say what is wrong with it
        return [files.sha256(part) for part in backend_for(file).candidate_files.parts(file)]
    return [files.sha256(file)]


def _key(attempt: Attempt, job: Job) -> str:
    """All that decides the files, beside the model's fingerprint."""
    options, cases = job.gate.options, job.gate.reference.cases
    return key_of(
        attempt.candidate.name,
        attempt.route,
        job.file and candidate_hashes(job.file),
        job.base and [files.hashes(job.base.folder), job.base.optimise],
        job.signature,
        [(case.id, case.shapes) for case in cases],
        job.gate.reference.ranges and (job.gate.reference.ranges, options.limits(), options.skip_probes),
        (options.limits(), options.max_fallback_ratio) if job.gate.lossy else None,
        BACKENDS[attempt.candidate.backend].making.key(job),
    )


def _check(candidate: Candidate, artifact: Artifact, job: Job, export: Exported, *, samples_only: bool) -> Candidate:
    """The last stage runs every case. Earlier ones run the samples, and whichever case failed, to place the blame."""
    gate, checks = job.gate, list[StageCheck]()
    cases = [case for case in gate.cases(gate.options.max_batch) if case.kind == "sample" or not samples_only]
    backend = BACKENDS[candidate.backend]
    stages = list(backend.in_process.stages(artifact).items())
    if job.base:  # the stages before this one were checked on what it started from
        stages = [("converted", optimise) for _, optimise in stages[-1:]]
    for stage, optimise in reversed(stages):
        assert backend.in_process.load
        try:
            run, _ = backend.in_process.load(replace(artifact, optimise=optimise), 1)
        except Exception as error:
            traceback.print_exc()
            return candidate.failed(stage, f"it does not load: {_summary(error)}")
        check = gate.check(stage, run, cases)
        if not checks and not check.fault:
            found = (f for f in doubts.faults(run, job, export) if f.within or not artifact.confined)
            check = replace(check, fault=next((f"{f.words}. {_size_advice(job)}" for f in found), None))
            candidate = replace(candidate, artifact=replace(artifact, seconds=_time(run, gate)))
        checks.insert(0, check)
        cases = [case for case in cases if case.kind == "sample" or case.id == check.failed_case]
        del run  # one copy of the weights at a time
    for check in checks:
        candidate = candidate.checked(check)
        if check.fault:
            break
    return candidate


def _size_advice(job: Job) -> str:
    return skip_advice(["length"]) + ("" if job.gate.reference.ranges else OR_A_RANGE)


def _confined(artifact: Artifact, backend: Backend, job: Job, export: Exported, *, derived: bool) -> Artifact:
    """One that is not right beyond the ranges that --shape states must refuse those sizes."""
    gate, ranges = job.gate, job.gate.reference.ranges
    if derived and job.base and job.base.confined:
        return replace(artifact, confined=True)
    if not (ranges and backend.making.confine and backend.in_process.load and backend.in_process.stages(artifact)):
        return artifact
    try:
        run, _ = backend.in_process.load(replace(artifact, optimise=export.optimise), 1)
    except Exception:  # the check will say why
        return artifact
    beyond = [case for case in gate.cases(gate.options.max_batch) if gate.reference.is_beyond(case.shapes)]
    unseen = gate.lossy and not derived and job.network.decisions.varying  # its gate does not judge probes' values
    doubted = (not fault.within for fault in doubts.faults(run, job, export))
    if not (unseen or gate.check("exported", run, beyond).fault or any(doubted)):
        return artifact
    backend.making.confine(artifact, ranges)
    return replace(backend.making.describe(job), confined=True)


def _time(run: Runner, gate: Gate) -> float:
    """In processor time, which the conversions running beside this one disturb least."""
    batch: list[Arrays] = [gate.store.inputs(case) for case in gate.reference.samples[:4]]
    times = []
    for _ in range(3):
        started = time.process_time()
        for inputs in batch:
            run(inputs)
        times.append(time.process_time() - started)
        if times[-1] > 0.2:  # the checks have warmed it up, and this is long enough to trust
            break
    return min(times)


def _summary(error: BaseException) -> str:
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
