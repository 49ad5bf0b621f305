"""Guard an ONNX graph: check before the network where that is cheap, else after it, and else merge nothing."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends.guards import (
    FILE,
    GUARD,
    NETWORK,
    VERDICT,
    evidence,
    hazards,
    of_sequences,
    refusals,
    texts,
)
from repo_builder.backends.guards.hazards import Check, Findings
from repo_builder.backends.guards.origins import REFUSED, Origins
from repo_builder.backends.guards.sizes import Sizes
from repo_builder.backends.guards.steps import Cutter
from repo_builder.backends.onnx import graphs, ragged, spec_of
from repo_builder.domain import Artifact, Guard, TensorSpec
from repo_builder.interfaces import INDEXES_SAFELY, Exported, Job, NotApplicable
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, graph_file, open_session
from repo_builder.system import files


def guard(job: Job, artifact: Artifact) -> Guard:
    if ragged.is_ragged(artifact):  # it has a guard as a part of itself
        return Guard()
    model = hazards.prepared(ir.load(graph_file(artifact.folder / FILE)))
    sizes = Sizes(model, job)
    on_texts = texts.add_checks(model, job.options.max_text_bytes)
    found = hazards.with_checks(model, sizes, indexes_safely=bool(artifact.facts.get(INDEXES_SAFELY)))
    found.checks += [Check(refusal, is_fatal=True) for refusal in on_texts]
    cutter = Cutter(model, sizes, job.signature, artifact.folder)
    if job.is_of_a_part:  # so an error harms nobody, and only a crash would
        return Guard(outputs=_with_checks_inside(job, cutter, [check for check in found.checks if check.is_fatal]))
    if job.signature.kind.in_sequences:
        return _for_sequences(job, cutter, found)
    if not (job.signature.batched or _need_stopping(job, found.checks)):
        return Guard()

    before, later = placed(cutter, found.checks)
    handed_on = _evidence_for(job, cutter, later) if job.signature.batched and not found.obstacles else None
    reads = cutter.write_guard([check.refusal for check in before]) if before else ()
    if handed_on is None:
        return Guard(reads, outputs=_with_checks_inside(job, cutter, later), why_alone=why_alone(found, later))
    if later:
        return replace(_with_verdict(job, cutter, before, later, handed_on), reads=reads)
    if raise_when_merged(model, before):
        return Guard(reads, outputs=_without_checks(job, cutter, before, []))
    return Guard(reads)


def unmerged(job: Job) -> Exported:
    """The base's graph as one model with no batcher. Its checks are within it, so each request costs a single call."""
    assert job.base
    job.folder.rmdir()
    files.link_tree(job.base.folder, job.folder)
    for role in (GUARD, NETWORK, VERDICT):
        shutil.rmtree(job.folder / role, ignore_errors=True)
    model = hazards.prepared(ir.load(graph_file(job.folder / FILE)))
    texts.add_checks(model, job.options.max_text_bytes)
    hazards.with_checks(model, Sizes(model, job), indexes_safely=bool(job.base.facts.get(INDEXES_SAFELY)))
    alone = Guard(outputs=_write_network(model, job), why_alone="a guard would cost about as much as the graph does")
    return Exported(optimise=job.base.optimise, guard=alone)


def placed(cutter: Cutter, checks: Sequence[Check]) -> tuple[list[Check], list[Check]]:
    """Those that can come before the network, and the others."""
    before = []
    later = []
    for check in checks:
        if cutter.slice_of([check.refusal]).is_cheap:
            before.append(check)
        else:
            later.append(check)
    return before, later


def raise_when_merged(model: ir.Model, checks: Sequence[Check]) -> list[Check]:
    """The graph's own refusals that requests may pass alone, and yet fail together."""
    origins = Origins(model.graph)
    return [check for check in checks if check.is_stated and not refusals.passes_when_merged(check.refusal, origins)]


def why_alone(found: Findings, unplaced: Sequence[Check]) -> str | None:
    if found.obstacles:
        return found.obstacles[0]
    if unplaced:
        words = str(unplaced[0].refusal.name).removeprefix(REFUSED).strip()
        return f'it can fail with "{words}", which cannot be checked for each request apart'
    return None


def _need_stopping(job: Job, checks: Sequence[Check]) -> bool:
    """Whether they are needed even for a request that runs alone.

    On a GPU a bad index is not always an error, and a TensorRT plan that is made from the graph can refuse no value.
    """
    return any(check.is_fatal or job.server.device == "gpu" for check in checks)


def _for_sequences(job: Job, cutter: Cutter, found: Findings) -> Guard:
    checks = found.checks
    may_merge = job.signature.batched and not found.obstacles
    handed_on = _evidence_for(job, cutter, checks) if checks and may_merge else None
    if handed_on is None:
        unplaced = sorted(checks, key=lambda check: check.can_wait)
        return Guard(outputs=_with_checks_inside(job, cutter, checks), why_alone=why_alone(found, unplaced))
    words = [str(check.refusal.name) for check in checks]
    _make_total(checks)
    of_sequences.keep_failed_states(cutter, [check.refusal for check in checks], handed_on)
    given = _write_network(cutter.model, job, [of_sequences.FIRST_FAULT])
    of_sequences.write_verdict(cutter, words, given)
    return Guard(evidence=given[-1:], outputs=given[:-1])


def _evidence_for(job: Job, cutter: Cutter, later: Sequence[Check]) -> dict[ir.Value, TensorSpec] | None:
    """What the network must give for these checks to be made after it. None if they cannot be."""
    if not later:
        return {}
    if not all(check.can_wait for check in later):
        return None
    wanted = [check.refusal for check in later]
    computed = {value for node in cutter.slice_of(wanted).nodes for value in node.outputs}
    costly = [value for value in graphs.computed_values(cutter.model.graph) if value in computed & cutter.costly]
    by_row = evidence.by_row(cutter.model, costly, job)
    part = cutter.slice_of(wanted, by_row)
    if not part.is_cheap:
        return None
    values = [value for value in part.ends if value in by_row]
    return dict(zip(values, evidence.numbered([by_row[value] for value in values]), strict=True))


def _with_verdict(
    job: Job, cutter: Cutter, before: Sequence[Check], later: Sequence[Check], handed_on: dict[ir.Value, TensorSpec]
) -> Guard:
    checks = cutter.cut_verdict([check.refusal for check in later], handed_on)
    cutter.model.graph.outputs.extend(handed_on)
    given = _without_checks(job, cutter, before, later, tuple(handed_on.values()))
    outputs = given[: len(job.signature.outputs)]
    further = given[len(outputs) :]
    return Guard(evidence=further, reads_after=cutter.write_verdict(checks, further, outputs), outputs=outputs)


def _without_checks(
    job: Job, cutter: Cutter, before: Sequence[Check], later: Sequence[Check], further: Sequence[TensorSpec] = ()
) -> tuple[TensorSpec, ...]:
    """Write a network that raises on nothing that the guard lets through. Returns its outputs."""
    _make_total(later)
    for check in before:
        refusals.bypass(check.refusal)
    return _write_network(cutter.model, job, further)


def _make_total(checks: Sequence[Check]) -> None:
    """Have their graph run to its end on what they would refuse."""
    for check in checks:
        if check.gate:
            check.gate.gated.replace_all_uses_with(check.gate.harmless, replace_graph_outputs=True)
    for check in checks:
        refusals.bypass(check.refusal)


def _with_checks_inside(job: Job, cutter: Cutter, checks: Sequence[Check]) -> tuple[TensorSpec, ...]:
    """Write a network for requests that run alone, if the artifact's own graph would not refuse these safely."""
    if not _need_stopping(job, checks):
        return ()
    return _write_network(cutter.model, job)


def _write_network(model: ir.Model, job: Job, further: Sequence[TensorSpec] = ()) -> tuple[TensorSpec, ...]:
    passes.RemoveUnusedNodesPass()(model)
    path = job.folder / NETWORK / FILE
    path.parent.mkdir()
    graphs.save_as(model, replace(job.signature, outputs=(*job.signature.outputs, *further)), path)
    if job.precision == "bf16" and job.base:  # there are no CPU kernels for it
        return (*job.base.outputs, *further)
    return tuple(map(spec_of, open_session(path, level=NO_OPTIMISATION, threads=1).get_outputs()))


def with_checks_inside(job: Job, path: Path) -> bool:
    """Rewrite a cheap graph whose indices are safe, so that it can be its own guard. Whether it can fail at all."""
    checks: list[object] = []

    def add_checks(model: ir.Model) -> None:
        checks.extend(texts.add_checks(model, job.options.max_text_bytes))
        checks.extend(hazards.with_checks(model, Sizes(model, job), indexes_safely=True).checks)

    graphs.rewrite(path, add_checks)
    return bool(checks)


def require_checks_before(base: Artifact) -> None:
    """For a route that moves tokens about, after which no value is a row's own."""
    if base.guard and base.guard.why_alone:
        raise NotApplicable(f"requests cannot be merged, since {base.guard.why_alone}")
    if base.guard and base.guard.evidence:
        raise NotApplicable("a request can be checked only after the network, which needs its rows as they came")


def as_for_the_base(job: Job, model: ir.Model) -> Guard | None:
    """For a graph that fails where its base does, and has been saved. Its own additions are safe."""
    assert job.base
    inherited = inherit(job.base, job.folder)
    if not (inherited and inherited.outputs):
        return inherited
    refusals.take_out(model)
    return replace(inherited, outputs=_write_network(model, job))


def without_refusals(graph: Path, folder: Path) -> Path:
    """The graph's file, or a copy in this folder if it has refusals that its guard has too."""
    model = ir.load(graph)
    count = len(model.graph)
    refusals.take_out(model)
    if len(model.graph) == count:
        return graph
    folder.mkdir(exist_ok=True)
    graphs.write(model, folder / FILE)
    return graph_file(folder / FILE)


def for_an_accelerator(job: Job) -> Guard | None:
    """For a copy of the base, which TensorRT will run. It gets a network without the refusals that its guard has."""
    assert job.base
    guard = job.base.guard
    if not guard or not guard.reads or guard.outputs or guard.why_alone:
        return guard
    network = without_refusals(graph_file(job.folder / FILE), job.folder / NETWORK)
    if not network.is_relative_to(job.folder / NETWORK):
        return guard
    return replace(guard, outputs=job.base.outputs)


def inherit(base: Artifact, folder: Path) -> Guard | None:
    """Give another artifact the same steps around its network."""
    for role in (GUARD, VERDICT):
        if (base.folder / role).is_dir():
            files.link_tree(base.folder / role, folder / role)
    return base.guard
