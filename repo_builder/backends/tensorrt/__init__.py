"""TensorRT plans, for Triton's `tensorrt` backend. Each is built from the checked ONNX graph of its precision."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from repo_builder.backends import profiles
from repo_builder.backends.onnx import ragged
from repo_builder.domain import Artifact, Reference, ServingConfig, Settings, TensorSpec
from repo_builder.interfaces import (
    Backend,
    CandidateFiles,
    ConversionError,
    Exported,
    InProcess,
    Job,
    Limits,
    Making,
    NotApplicable,
    OnServer,
    Packaging,
    Part,
    Route,
    Start,
    When,
)
from repo_builder.options import PRECISIONS
from repo_builder.runtime.onnx_session import graph_file
from repo_builder.tables import later

PLAN = "model.plan"
FP8_CAPABILITY = 8.9
_DECIDING = ("static_shapes", "batch_sizes", "max_gpu_memory_mb")  # the options that decide a plan
_BUILT_FOR = "max_batch"  # a file in the job's scratch folder


def _build(job: Job, *, precision: str, several: bool = False, merged: bool = False) -> Exported:
    from repo_builder.backends.tensorrt import tools  # it brings gRPC, which the worker must not have

    assert job.base
    graph, options = graph_file(job.base.folder / "model.onnx"), job.gate.options
    if several and (options.static_shapes or not _lengths_spread(job.gate.reference)):
        raise NotApplicable("one profile is enough for these shapes")
    varying, ceilings = {spec.name for spec in job.base.inputs if -1 in spec.shape}, profiles.batch_ceilings(job.gate)
    plan, facts = job.folder / PLAN, dict[str, Any]()
    if merged:
        graph, facts = _ragged_graph(job)
        plan = job.folder / ragged.NETWORK / PLAN
    # An instance holds the memory for its profile's largest request, so room for large batches must leave some over.
    room = options.max_gpu_memory_mb or job.server.gpu_memory_mb
    for max_batch in ceilings:
        inputs = profiles.profiled_inputs(job.gate, max_batch, static=options.static_shapes)
        tuned = list(profiles.by_length(job.gate, inputs)) if several else [inputs]
        shapes = [{s.name: (s.min_shape, s.opt_shape, s.max_shape) for s in p if s.name in varying} for p in tuned]
        shapes = [_flat(inputs, facts["ragged"])] if merged else shapes
        # TF32 keeps 10 bits of each product's inputs, which a full-precision candidate's tolerance does not allow.
        order = tools.Order(graph, shapes[0], precision != "fp32", shapes[1:])
        try:
            taken = tools.build(order, job.server, job.scratch, plan, reuse_timings=not options.no_cache)
            if not room or taken >> 20 <= room / 4 or max_batch == ceilings[-1]:
                break
        except tools.OutOfMemory as error:
            if max_batch == ceilings[-1]:
                raise ConversionError(f"the GPU's memory ran out: lower --batch-sizes or --shape. {error}") from None
    (job.scratch / _BUILT_FOR).write_text(str(max_batch))
    lock = (
        f"The plan loads only on TensorRT {job.server.tensorrt}, at compute capability {job.server.compute_capability}."
    )
    facts = facts or {"typical": [[spec.opt_shape for spec in profile] for profile in tuned]}
    return Exported(None, (lock, *profiles.limits(inputs, job.signature.batched)), facts=facts)


def _ragged_graph(job: Job) -> tuple[Path, dict[str, Any]]:
    from repo_builder.backends.onnx import rebuilding

    if job.gate.options.static_shapes:
        raise NotApplicable("--static-shapes leaves one length")
    inputs = profiles.profiled_inputs(job.gate, 1)
    made = rebuilding.in_steps(job, max((s.max_shape[1] for s in inputs if -1 in s.shape[1:2]), default=0))
    moved = (job.folder / ragged.NETWORK / ragged.FILE).rename(job.scratch / ragged.FILE)
    return graph_file(moved), made.facts


def _flat(inputs: Sequence[TensorSpec], names: Sequence[str]) -> dict[str, Any]:
    """The profile of a ragged candidate's network."""
    ends = {spec.name: (spec.min_shape, spec.opt_shape, spec.max_shape) for spec in inputs}
    flat = {name: tuple((math.prod(shape),) for shape in ends[name]) for name in names}
    return ends | flat | {ragged.LANE.name: tuple(shape[:2] for shape in ends[names[0]])}


def _ensemble(artifact: Artifact, _: str, serving: ServingConfig) -> list[Part]:
    return ragged.parts(artifact, Settings(), serving, BACKEND.triton_name) if ragged.is_ragged(artifact) else []


def _lengths_spread(reference: Reference) -> bool:
    return len(profiles.length_groups(reference)) > 1


def _describe(job: Job) -> Artifact:
    """Only the server can read a plan that came as a file, and it refuses one that does not fit the config."""
    if job.file:
        return Artifact(job.folder, job.signature.inputs, job.signature.outputs)
    max_batch = int((job.scratch / _BUILT_FOR).read_text())
    inputs, server = profiles.profiled_inputs(job.gate, max_batch, static=job.gate.options.static_shapes), job.server
    facts = {"max_batch": max_batch, "tensorrt": server.tensorrt, "compute_capability": server.compute_capability}
    return Artifact(job.folder, inputs, profiles.outputs_for(job.gate, inputs), facts)


def _settings(artifact: Artifact, _precision: str, serving: ServingConfig) -> Settings:
    """Triton runs a batch on the profile whose typical shape is nearest. It captures CUDA graphs at that shape, for
    one row and for the preferred and the largest batch."""
    typical = [tuple(map(tuple, shapes)) for shapes in artifact.facts.get("typical", ())]
    landmarks = typical if len(typical) > 1 or serving.cuda_graphs else []
    if serving.max_batch_size:
        sizes = sorted({1, serving.batch, serving.max_batch_size})
        landmarks = [tuple((rows, *shape[1:]) for shape in shapes) for shapes in landmarks for rows in sizes]
    return Settings(inputs=artifact.inputs, profiles=max(1, len(typical)), landmarks=tuple(landmarks))


def _routes(precision: str) -> Iterator[Route]:
    when = When(round=3, least_capability=FP8_CAPABILITY if precision == "fp8" else 0)
    route = partial(Route, precision=precision, start=Start(starts_from="onnx"))
    build = partial(_build, precision=precision)
    yield route("", build, when=when)
    yield route("profiles", partial(build, several=True), when=replace(when, suits=_lengths_spread))
    yield route("ragged", partial(build, merged=True), when=replace(when, suits=lambda known: bool(known.padding)))


def _faults(config: Any, artifact: Artifact) -> Iterator[str]:
    if config.max_batch_size > (limit := artifact.facts.get("max_batch", config.max_batch_size)):
        yield f"max_batch_size is {config.max_batch_size}, and the plan was built for batches of up to {limit}"
    if any(group.kind != group.KIND_GPU for group in config.instance_group):
        yield "a TensorRT plan runs only in KIND_GPU instances"


BACKEND = Backend(
    name="tensorrt",
    triton_name="tensorrt",
    takes="plan",  # no source offers it, so it is always a --candidate file's path
    settings=_settings,
    ensemble=_ensemble,
    making=Making(
        write_files=lambda job, file: shutil.copyfile(file, job.folder / PLAN),
        derived=tuple(route for precision in PRECISIONS for route in _routes(precision)),
        describe=_describe,
        key=lambda job: (
            job.server,
            job.gate.reference.padding,
            *(getattr(job.gate.options, name) for name in _DECIDING),
        ),
        converts_alone=True,  # it picks kernels by timing them
    ),
    on_server=OnServer(faults=_faults, bounded=lambda _: True, has_cuda_graphs=True),
    in_process=InProcess(time=later(f"{__name__}.trtexec:time"), profile=later(f"{__name__}.trtexec:layers")),
    limits=Limits(
        obstacle=later(f"{__name__}.tools:obstacle"),
        dtypes=frozenset(["bool", "float16", "float32", "int8", "int32", "int64", "uint8"]),
        devices=("gpu",),
    ),
    candidate_files=CandidateFiles(suffixes=(".plan", ".engine", ".trt")),
    packaging=Packaging(data_files=r"model\.plan", portable=False),
)
