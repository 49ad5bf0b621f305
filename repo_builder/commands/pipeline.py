"""Build a pipeline from its members' releases."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import TYPE_BF16

from repo_builder.commands.adoption import flow, layout
from repo_builder.commands.build import build
from repo_builder.domain import BuildResult, Signature
from repo_builder.domain.pipeline import Wiring, wire
from repo_builder.errors import BuildError, UsageError
from repo_builder.inspection.loading.model_file import Given
from repo_builder.inspection.services.members import load_native
from repo_builder.interfaces.pipeline import Member, Pipeline
from repo_builder.options import BuildOptions, GateOptions
from repo_builder.options.pipeline import PipelineError, PipelineStep
from repo_builder.release import history, samples
from repo_builder.release.history import Release
from repo_builder.triton import fields, written
from repo_builder.workspace import Workspace

_LEAST_PRECISE_FIRST = ("int8", "fp8", "bf16", "fp16", "tf32", "fp32")


@dataclass(frozen=True)
class BuiltModel:
    """One of a project's models, as this run has built it."""

    source: Path | str
    options: BuildOptions
    result: BuildResult

    @property
    def is_adopted(self) -> bool:
        return layout.is_model_folder(self.source)


def build_pipeline(
    steps: Sequence[PipelineStep], options: BuildOptions, built: Mapping[str, BuiltModel]
) -> BuildResult:
    """`built` has the models whose builds succeeded."""
    for step in steps:
        if step.model not in built:
            raise BuildError(f"{step} failed, so the pipeline is left as it was. Mend that model first.")
        _check_can_be_a_step(step, built[step.model])
    models = {step.model: built[step.model] for step in steps}
    releases = {name: _release_of(model.options) for name, model in models.items()}
    wiring = wire(steps, {name: _signature_of(models[name], release) for name, release in releases.items()})
    options = _within_its_members(options, wiring, models)
    options = _with_rows_that_all_take(options, steps, models, releases)
    options = _at_its_members_precision(options, releases)

    with contextlib.ExitStack() as stack:
        members = {
            name: _member(model, stack.enter_context(_native_source(model)), releases[name])
            for name, model in models.items()
        }
        return build(Pipeline(wiring, members), options)


def _check_can_be_a_step(step: PipelineStep, model: BuiltModel) -> None:
    if layout.is_repository(model.source):
        raise PipelineError(f"{step} is a whole repository. Give it one model of that, as REPOSITORY/NAME.")
    if callees := model.result.requires:
        raise PipelineError(
            f"{step} calls {', '.join(callees)} by name, and a pipeline holds copies under other names. "
            "Make those its steps instead."
        )
    if not model.result.reference:
        raise PipelineError(
            f"{step} was adopted as written, so nothing can judge it as a step. Call it from the client."
        )
    kind = model.result.reference.signature.kind
    if kind.in_sequences:
        raise PipelineError(f"{step} keeps state, and a pipeline's requests stand alone. Call it from the client.")
    if kind.is_decoupled:
        raise PipelineError(f"{step} streams its answers, and a pipeline gives one. Call it from the client.")


def _signature_of(model: BuiltModel, release: Release) -> Signature:
    """An adopted folder may be promoted under its own config, which is narrower than what inspection has proved."""
    assert model.result.reference
    proved = model.result.reference.signature
    if not model.is_adopted:
        return proved
    config = release.config()
    if any(tensor.data_type == TYPE_BF16 for tensor in (*config.input, *config.output)):
        raise PipelineError(
            f"{release.manifest.model} has a tensor in bf16, and a pipeline's cannot be. Call it from the client."
        )
    return replace(written.signature_of(config), layout=proved.layout)


@contextlib.contextmanager
def _native_source(model: BuiltModel) -> Iterator[Given]:
    """An adopted folder's native model is its original, which is served meanwhile."""
    if not model.is_adopted:
        yield model.source
        return
    with (
        tempfile.TemporaryDirectory() as scratch,
        flow.serving_a_copy(Path(model.source), model.options, Path(scratch)) as folder,
    ):
        yield folder


def _release_of(options: BuildOptions) -> Release:
    release = history.promoted(Workspace(options.output, options.name))
    if not release.samples:
        raise UsageError(f"{options.name} came without its history. Build it again with --no-cache.")
    return release


def _member(model: BuiltModel, source: Given, release: Release) -> Member:
    record = release.manifest
    assert release.samples and record.trial  # noqa: PT018
    # The native model is held to its own earlier answers, whatever a lower precision was allowed.
    gate = replace(samples.load(release.samples, record).gate, options=GateOptions(), lossy=False, advises=False)
    options = replace(model.options, for_gpu=record.server.device == "gpu")
    if model.is_adopted and model.result.options:  # out of a folder of samples, it had the file with its name
        options = replace(options, dataloader=model.result.options.dataloader)
    return Member(
        name=record.model,
        release_id=record.release_id,
        repository=release.models,
        configs={name: fields.of(release.config(name)) for name in (record.model, *record.steps)},
        serving=record.serving,
        seconds_a_row=1 / record.trial.throughput,
        load_native=partial(load_native, source, options, gate),
    )


def _with_rows_that_all_take(
    options: BuildOptions,
    steps: Sequence[PipelineStep],
    models: Mapping[str, BuiltModel],
    releases: Mapping[str, Release],
) -> BuildOptions:
    most_rows = {name: _most_rows(models[name], release) for name, release in releases.items()}
    if unbatched := [step for step in steps if not most_rows[step.model]]:
        options = replace(options, unbatched=f"{unbatched[0]} is not batched. The other steps still merge requests")
    batched = [step for step in steps if most_rows[step.model]]
    if not batched:
        return options
    narrowest = min(batched, key=lambda step: most_rows[step.model])
    most = most_rows[narrowest.model]
    if "batch_sizes" not in options.stated:
        smaller = [size for size in models[narrowest.model].options.batch_sizes if size < most]
        return replace(options, batch_sizes=(*smaller, most))
    if options.max_batch > most:
        raise PipelineError(
            f"it is to take {options.max_batch} rows, and {narrowest} takes {most}. Raise that model's batch_sizes."
        )
    return options


def _most_rows(model: BuiltModel, release: Release) -> int:
    """0 if it is not batched. An adopted folder may have kept a smaller batch than its options ask for."""
    return min(model.options.max_batch, release.manifest.serving.max_batch_size)


def _within_its_members(options: BuildOptions, wiring: Wiring, models: Mapping[str, BuiltModel]) -> BuildOptions:
    """A pipeline takes no request that a step would refuse, and is not asked what a step was excused."""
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
