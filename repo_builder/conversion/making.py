"""Run the routes, each in a fork of the worker, and keep what they make in the cache."""

import contextlib
import shutil
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from pydantic import TypeAdapter

from repo_builder.backends import BACKENDS
from repo_builder.conversion import checking, guarding
from repo_builder.conversion.checking import summary
from repo_builder.conversion.plan import Attempt
from repo_builder.conversion.request import backend_for, routes_of
from repo_builder.domain import Artifact, Candidate
from repo_builder.errors import UnavailableError
from repo_builder.interfaces import Backend, Exported, Job, NotApplicable
from repo_builder.runtime.loading import lasting_objects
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
    tasks = [_task(shared, attempt, cache) for attempt in attempts]
    candidates = {}
    for index, result in isolated(tasks, shared.options.step_timeout, width=_width(shared, attempts)):
        if isinstance(result, Lost):
            advice = ". --step-timeout raises the limit" if result.hung else ""
            result = attempts[index].candidate.failed("convert", f"the conversion {result.reason}{advice}")
        log = tasks[index].log
        shutil.rmtree(log.with_name("scratch"), ignore_errors=True)
        candidates[index] = replace(result, log=log)
        outcome = "converted" if result.sound else result.status
        report("" if quietly else f"  {result.name}: {outcome}")
        offer(candidates[index])
    return [candidates[index] for index in sorted(candidates)]


def _task(shared: Job, attempt: Attempt, cache: Cache) -> Task[Candidate]:
    home = shared.folder / attempt.candidate.name
    precision = attempt.candidate.precision
    job = replace(
        shared,
        gate=shared.gate.at(precision),
        folder=home / "files",
        scratch=home / "scratch",
        base=attempt.base,
        file=attempt.file,
        precision=precision,
    )
    shutil.rmtree(home, ignore_errors=True)
    job.folder.mkdir(parents=True)
    job.scratch.mkdir()
    forks = attempt.derived or job.network.forkable
    return Task(lambda: [_make(attempt, job, cache)], home / "log.txt", forks)


def _width(job: Job, attempts: Sequence[Attempt]) -> int:
    """How many conversions run side by side."""
    backends = [BACKENDS[attempt.candidate.backend] for attempt in attempts]
    if job.gate.reference.is_large or any(backend.making.converts_alone for backend in backends):
        return 1
    return min(4, machine.cpu_count())


def recheck(shared: Job, attempt: Attempt, cache: Cache) -> Candidate | None:
    """The candidate, if it fails with every case run before the server."""
    (candidate,) = convert(shared, [attempt], cache, quietly=True)
    if candidate.status == "failed":
        return candidate
    return None


def _make(attempt: Attempt, job: Job, cache: Cache) -> Candidate:
    """The cache saves the export. What comes out of it is checked like anything else."""
    try:
        key = _key(attempt, job)
        cached = cache.fetch(key, job.folder)
        made = _from_the_cache(cached) if cached else _export(attempt, job)
    except (NotApplicable, UnavailableError) as error:
        return replace(attempt.candidate, status="skipped", reason=str(error))
    except Exception as error:
        traceback.print_exc()
        return attempt.candidate.failed("convert", summary(error))
    export = made.export
    artifact = replace(
        made.artifact,
        folder=job.folder,
        key=key,
        optimise=export.optimise,
        accelerator=export.accelerator,
        facts=made.artifact.facts | export.facts,
        is_base=attempt.is_base,
    )
    candidate = replace(attempt.candidate, artifact=artifact, notes=export.notes, fallback_ratio=export.fallback_ratio)
    candidate = checking.check(candidate, job, export, samples_only=attempt.server_checks)
    if not candidate.passing:
        return candidate
    if not cached:  # last, since the check may have added refusals
        candidate = guarding.with_guard(candidate, job, export.guard)
        export = replace(export, notes=candidate.notes)
    timed = candidate.artifact
    assert timed
    if cached:  # so that noise in the timing does not choose another base, and so convert all that follows again
        candidate = replace(candidate, artifact=replace(timed, seconds=made.artifact.seconds))
    else:
        cache.store(key, stored.plain(_Made(export, timed)), job.folder)
    if attempt.only_a_base:
        return replace(candidate, status="skipped", reason="not asked for; it was made for others to start from")
    return candidate


def _from_the_cache(record: object) -> _Made:
    print("The files are from the cache.")
    return TypeAdapter(_Made).validate_python(record)


def _never() -> bool:
    return False


def _without_cuda() -> contextlib.AbstractContextManager[object]:
    """The dynamo exporter starts CUDA wherever there is a GPU, which fails in a fork if the user's file has."""
    if torch := sys.modules.get("torch"):
        return mock.patch.object(torch.cuda, "is_available", _never)
    return contextlib.nullcontext()


def _export(attempt: Attempt, job: Job) -> _Made:
    backend = BACKENDS[attempt.candidate.backend]
    with lasting_objects(), _without_cuda():  # the first for the exporters' own modules, and their graphs
        export = _run_route(attempt, backend, job)
        if not attempt.derived:  # a derived route has written its own files
            notes = backend.making.write_files(job, export.content)
            if isinstance(notes, list):
                export = replace(export, notes=(*export.notes, *notes))
        export = replace(export, content=None)  # one copy of the weights at a time
        artifact = backend.making.describe(job)
        artifact = replace(artifact, facts=artifact.facts | export.facts)
        return _Made(export, checking.confined(artifact, backend, job, export, derived=attempt.derived))


def _run_route(attempt: Attempt, backend: Backend, job: Job) -> Exported:
    if attempt.route is not None:
        routes = routes_of(backend, SOURCES[job.gate.reference.source])
        return routes[attempt.route].make(job)
    for source in SOURCES.values():
        if read_file := source.from_file.get(backend.takes):
            return read_file(job)
    return Exported(job.file)


def candidate_hashes(file: Path) -> list[str]:
    """Of a --candidate file, and of any external data that it names."""
    with contextlib.suppress(Exception):  # its conversion will say what is wrong with it
        return [files.sha256(part) for part in backend_for(file).candidate_files.parts(file)]
    return [files.sha256(file)]


def _key(attempt: Attempt, job: Job) -> str:
    """All that decides the files, beside the model's fingerprint."""
    gate = job.gate
    reference = gate.reference
    return key_of(
        attempt.candidate.name,
        attempt.route,
        job.file and candidate_hashes(job.file),
        job.base and [files.hashes(job.base.folder), job.base.optimise],
        job.signature,
        [(case.id, case.shapes) for case in reference.all_cases],
        job.server.device,
        reference.ranges and (reference.ranges, gate.options.limits(), gate.options.skip_probes),
        job.precision != "fp32" and (gate.options.limits(), job.options.max_fallback_ratio),
        any(spec.dtype == "object" for spec in job.signature.inputs) and job.options.request_limits,
        BACKENDS[attempt.candidate.backend].making.key(job),
    )
