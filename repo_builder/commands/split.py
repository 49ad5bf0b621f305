"""Build the largest submodules that export soundly, each as a model of its own. This runs in the worker."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.conversion import making, plan, request
from repo_builder.domain import Candidate
from repo_builder.errors import RepoBuilderError, brief
from repo_builder.interfaces import Compiled, Job
from repo_builder.options import BuildOptions, GateOptions
from repo_builder.system.cache import Cache, key_of
from repo_builder.worker.host import report

_MOST = 48
_COSINE = 0.99  # for a part in a lower precision, where the user's gate is of the whole alone


def build(job: Job, backend: str, cache: Cache, *, needed: bool) -> list[Compiled]:
    """Unless they are `needed`, only if the model file names them."""
    if not sys.modules.get("torch"):
        return []
    from repo_builder.inspection.services import parts

    known = parts.modules_in(job.network.loaded_model.model)
    stated = parts.stated(job.network.loaded_model, known)
    if not (known and (needed or stated)):
        return []
    callees: dict[str | None, list[str]] = {None: stated} if stated else parts.callees(job.network, job.gate, known)
    level, tried, built = callees.get(None, []), set[str](), list[Compiled]()
    while level := [name for name in dict.fromkeys(level) if name not in tried][: _MOST - len(built)]:
        records, below = parts.recorded(job.network, job.gate, {name: known[name] for name in level}), list[str]()
        for name in level:
            tried.add(name)
            folder, options = job.scratch / "parts" / str(len(tried)), _options(job, backend)
            try:
                if name not in records:
                    raise RepoBuilderError("it is not called, changes its inputs or itself, or takes more than tensors")
                report(f"Building the part {name}")
                network, reference, part = parts.inspected(
                    known[name], records.pop(name), options, CaseStore.of(folder)
                )
                own = replace(job, network=network, gate=Gate(reference, CaseStore.of(folder), options), folder=folder)
                scope = cache.scope and key_of(cache.scope, name)
                sound = _convert(replace(own, user_check=_no_opinion), replace(cache, scope=scope))
            except RepoBuilderError as error:
                report(f"  {name} stays native: {brief(str(error), 200)}")
                below += callees.get(name, [])
                continue
            exact = (c.artifact for c in sound if c.artifact and c.precision == "fp32")
            artifacts = {"": min(exact, key=lambda artifact: artifact.seconds)}
            artifacts |= {c.name: c.artifact for c in sound if c.artifact and c.precision != "fp32"}
            built.append(Compiled(name, part, reference.signature, artifacts))
        level = below
    return built


def _no_opinion(*_: object) -> Opinion:
    return Opinion()


def _options(job: Job, backend: str) -> BuildOptions:
    """The whole is judged again, by the user's own gate."""
    whole = job.gate.options
    lossy = "int8" in request.precisions(whole, job.server) or any(name.endswith("int8") for name in whole.only)
    gate = vars(GateOptions(skip_probes=whole.skip_probes, min_cosine=(whole.min_cosine or _COSINE) if lossy else None))
    plain: dict[str, Any] = {
        "only": (),
        "candidate": (),
        "shape": (),
        "state": (),
        "label": "none",
        "batch_limit": None,
    }
    return replace(whole, **gate, **plain, backends=(backend,), precisions=("fp32", *["int8"] * lossy))


def _convert(job: Job, cache: Cache) -> Sequence[Candidate]:
    """By the routes that a whole model takes."""
    done, (reference, options) = list[Candidate](), (job.gate.reference, job.gate.options)
    for number in range(plan.rounds()):
        attempts = plan.plan_round(number, done, reference, options, job.server)
        wanted = [a for a in attempts if a.candidate.passing and not (a.derived and a.candidate.precision == "fp32")]
        done += making.convert(job, wanted, cache, quietly=True)
    if not (sound := [candidate for candidate in done if candidate.sound]):
        raise RepoBuilderError(done[0].reason if done else "no route takes its tensors")
    return sound
