"""Build the largest submodules that export soundly, each as a model of its own. This runs in the worker."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, Opinion
from repo_builder.conversion import making, plan, request
from repo_builder.domain import Artifact, Candidate, ServerInfo
from repo_builder.errors import RepoBuilderError, brief
from repo_builder.interfaces import Compiled, Job
from repo_builder.options import BuildOptions, GateOptions, JobOptions
from repo_builder.system.cache import Cache, key_of
from repo_builder.worker.host import report

if TYPE_CHECKING:
    import torch

    from repo_builder.inspection.services.parts import Record

_MOST = 48
_COSINE = 0.99  # for a part in a lower precision, where the user's gate is of the whole alone


@dataclass
class Split:
    parts: list[Compiled] = field(default_factory=list)
    stays_native: dict[str, str] = field(default_factory=dict)  # by module, why

    def why_none(self) -> str | None:
        """If modules were tried, and none became a part."""
        if self.parts or not self.stays_native:
            return None
        return "no part could be compiled. " + " ".join(f"{name}: {why}." for name, why in self.stays_native.items())


def build(job: Job, options: BuildOptions, backend: str, cache: Cache, *, needed: bool) -> Split:
    """Unless they are `needed`, only if the model file names them. Where one fails, those that it calls are tried."""
    if not sys.modules.get("torch"):
        return Split()
    from repo_builder.inspection.services import parts

    modules = parts.modules_in(job.network.loaded_model.model)
    stated = parts.stated(job.network.loaded_model, modules)
    if not modules or not (needed or stated):
        return Split()
    callees: dict[str | None, list[str]] = {None: stated or []}  # by caller, with the model itself as None
    if not stated:
        callees = parts.callees(job.network, job.gate, modules)
    options = _options_of_a_part(options, job.server, backend)
    tried: set[str] = set()
    split = Split()
    waiting = callees.get(None, [])
    while level := [name for name in dict.fromkeys(waiting) if name not in tried][: _MOST - len(split.parts)]:
        records = parts.recorded(job.network, job.gate, {name: modules[name] for name in level})
        waiting = []
        for name in level:
            tried.add(name)
            part_job = replace(job, folder=job.scratch / "parts" / str(len(tried)))
            try:
                split.parts.append(_build_part(name, modules[name], records.pop(name, None), part_job, options, cache))
            except RepoBuilderError as error:
                split.stays_native[name] = brief(str(error), 200).removesuffix(".")
                report(f"  {name} stays native: {split.stays_native[name]}")
                waiting += callees.get(name, [])
    return split


def _build_part(
    name: str, module: torch.nn.Module, record: Record | None, job: Job, options: BuildOptions, cache: Cache
) -> Compiled:
    from repo_builder.inspection.services import parts

    if record is None:
        raise RepoBuilderError("it is not called, changes its inputs or itself, or takes more than tensors")
    report(f"Building the part {name}")
    store = CaseStore.of(job.folder)
    network, reference, part = parts.inspected(module, record, options, store)
    gate = Gate.of(reference, store, options)
    job = replace(job, network=network, gate=gate, options=options.part(JobOptions), user_check=_no_opinion)
    job = replace(job, is_of_a_part=True)
    cache = replace(cache, scope=cache.scope and key_of(cache.scope, name))
    return Compiled(name, part, reference.signature, _artifacts(_convert(job, options, cache)))


def _no_opinion(*_: object) -> Opinion:
    return Opinion()


def _options_of_a_part(whole: BuildOptions, server: ServerInfo, backend: str) -> BuildOptions:
    """The whole is judged again, by the user's own gate."""
    gate = GateOptions(skip_probes=whole.skip_probes)
    precisions: tuple[str, ...] = ("fp32",)
    if "int8" in request.precisions(whole, server) or any(name.endswith("int8") for name in whole.only):
        gate = replace(gate, min_cosine=whole.min_cosine or _COSINE)
        precisions = ("fp32", "int8")
    return replace(
        whole,
        **vars(gate),
        backends=(backend,),
        precisions=precisions,
        only=(),
        candidate=(),
        shape=(),
        state=(),
        label="none",
        batch_limit=None,
    )


def _convert(job: Job, options: BuildOptions, cache: Cache) -> list[Candidate]:
    """The sound candidates, by the routes that a whole model takes."""
    done: list[Candidate] = []
    for number in range(plan.rounds()):
        attempts = plan.plan_round(number, done, job.gate.reference, options, job.server)
        done += making.convert(job, list(filter(_is_for_a_part, attempts)), cache, quietly=True)
    if not done:
        raise RepoBuilderError("no route takes its tensors")
    sound = [candidate for candidate in done if candidate.sound]
    if not sound:
        raise RepoBuilderError(done[0].reason)
    return sound


def _is_for_a_part(attempt: plan.Attempt) -> bool:
    """Of the routes that start from another graph, a part takes only those that lower its precision."""
    return attempt.candidate.passing and not (attempt.derived and attempt.candidate.precision == "fp32")


def _artifacts(sound: Sequence[Candidate]) -> dict[str, Artifact]:
    """Each lower precision by its candidate's name, and the fastest at full precision as ""."""
    exact = [candidate.artifact for candidate in sound if candidate.artifact and candidate.precision == "fp32"]
    lower = {
        candidate.name: candidate.artifact
        for candidate in sound
        if candidate.artifact and candidate.precision != "fp32"
    }
    return {"": min(exact, key=lambda artifact: artifact.seconds), **lower}
