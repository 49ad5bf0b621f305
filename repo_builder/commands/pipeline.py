"""Build a pipeline from its members' releases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from repo_builder.commands.adoption import layout
from repo_builder.commands.build import build
from repo_builder.domain import BuildResult, Reference
from repo_builder.domain.pipeline import Wiring, wire
from repo_builder.errors import BuildError, UsageError
from repo_builder.inspection.services.members import load_native
from repo_builder.interfaces.pipeline import Member, Pipeline
from repo_builder.options import BuildOptions, GateOptions
from repo_builder.options.pipeline import PipelineError, PipelineStep
from repo_builder.release import history, samples
from repo_builder.release.history import Release
from repo_builder.triton import fields
from repo_builder.workspace import Workspace

_LEAST_PRECISE_FIRST = ("int8", "fp8", "bf16", "fp16", "tf32", "fp32")


@dataclass(frozen=True)
class BuiltModel:
    """One of a project's models, as this run has built it."""

    source: Path | str
    options: BuildOptions
    reference: Reference


def build_pipeline(
    steps: Sequence[PipelineStep], options: BuildOptions, built: Mapping[str, BuiltModel]
) -> BuildResult:
    """`built` has the models whose builds succeeded."""
    for step in steps:
        if step.model not in built:
            raise BuildError(f"{step} failed, so the pipeline is left as it was. Mend that model first.")
        _check_can_be_a_step(step, built[step.model])
    models = {step.model: built[step.model] for step in steps}
    wiring = wire(steps, {name: model.reference.signature for name, model in models.items()})
    releases = {name: _release_of(model.options) for name, model in models.items()}
    pipeline = Pipeline(wiring, {name: _member(models[name], release) for name, release in releases.items()})

    options = _within_its_members(options, wiring, models)
    options = _at_its_members_precision(options, releases)
    if not pipeline.is_batched:
        unbatched = next(step for step in steps if not pipeline.members[step.model].serving.max_batch_size)
        options = replace(options, unbatched=f"{unbatched} is not batched. The other steps still merge requests")
    return build(pipeline, options)


def _check_can_be_a_step(step: PipelineStep, model: BuiltModel) -> None:
    kind = model.reference.signature.kind
    if kind.in_sequences:
        raise PipelineError(f"{step} keeps state, and a pipeline's requests stand alone. Call it from the client.")
    if kind.is_decoupled:
        raise PipelineError(f"{step} streams its answers, and a pipeline gives one. Call it from the client.")
    if layout.is_model_folder(model.source):
        raise PipelineError(f"{step} is an adopted folder. Build the model's own file instead, and make that the step.")


def _release_of(options: BuildOptions) -> Release:
    release = history.promoted(Workspace(options.output, options.name))
    if not release.samples:
        raise UsageError(f"{options.name} came without its history. Build it again with --no-cache.")
    return release


def _member(model: BuiltModel, release: Release) -> Member:
    record = release.manifest
    assert release.samples and record.trial  # noqa: PT018
    # The native model is held to its own earlier answers, whatever a lower precision was allowed.
    gate = replace(samples.load(release.samples, record).gate, options=GateOptions(), lossy=False, advises=False)
    options = replace(model.options, for_gpu=record.server.device == "gpu")
    return Member(
        name=record.model,
        release_id=record.release_id,
        repository=release.models,
        configs={name: fields.of(release.config(name)) for name in (record.model, *record.steps)},
        serving=record.serving,
        seconds_a_row=1 / record.trial.throughput,
        load_native=partial(load_native, model.source, options, gate),
    )


def _within_its_members(options: BuildOptions, wiring: Wiring, models: Mapping[str, BuiltModel]) -> BuildOptions:
    """A pipeline takes no request that a step would refuse, and is not asked what a step was excused."""
    batched = [step.step for step in wiring.steps if models[step.step.model].reference.signature.batched]
    if batched:
        narrowest = min(batched, key=lambda step: models[step.model].options.max_batch)
        its_options = models[narrowest.model].options
        if "batch_sizes" not in options.stated:
            options = replace(options, batch_sizes=its_options.batch_sizes)
        elif options.max_batch > its_options.max_batch:
            raise PipelineError(
                f"it is to take {options.max_batch} rows, and {narrowest} takes {its_options.max_batch}. "
                "Raise that model's batch_sizes."
            )

    first_takers = [models[port.step.model].options for port in wiring.inputs.values()]
    limits: dict[str, Any] = {}
    for name in options.request_limits:
        stated = [taker.request_limits[name] for taker in first_takers]
        limits[name] = min(filter(None, stated), default=None)
    options = replace(options, **limits)

    skipped = [kind for model in models.values() for kind in model.options.skip_probes]
    return replace(options, skip_probes=tuple(dict.fromkeys([*options.skip_probes, *skipped])))


def _at_its_members_precision(options: BuildOptions, releases: Mapping[str, Release]) -> BuildOptions:
    """A member's own gate says nothing of how far its error may move the pipeline's answers."""
    for name, release in releases.items():
        record = release.manifest
        if record.precision != "fp32" and record.gate.states_a_gate and not options.states_a_gate:
            raise PipelineError(
                f"{name} is served in {record.precision}, so the pipeline needs a gate of its own for that. "
                "Give it min_cosine, min_top1 or atol."
            )
    precision = min((release.manifest.precision for release in releases.values()), key=_LEAST_PRECISE_FIRST.index)
    return replace(options, only=(f"pipeline-{precision}", f"pipeline-tuned-{precision}"))
