"""TensorRT plans, for Triton's `tensorrt` backend. Each is built from the checked ONNX graph of its precision."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repo_builder.backends import guards, profiles
from repo_builder.backends.onnx import ragged
from repo_builder.domain import Artifact, Guard, Reference, ServingConfig, Settings, TensorSpec
from repo_builder.domain.graph import Servable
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
    Route,
    Start,
    ToServe,
    When,
)
from repo_builder.options import LEAST_CAPABILITY, PRECISIONS
from repo_builder.runtime.onnx_session import graph_file
from repo_builder.tables import later

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

PLAN = "model.plan"
_DECIDING = ("static_shapes", "batch_sizes", "max_gpu_memory_mb")  # the options that decide a plan
_BUILT_FOR = "max_batch"  # a file in the job's scratch folder

Profile = Mapping[str, Sequence[Sequence[int]]]  # the least, typical and greatest shape of each input that can vary


def _build(job: Job, *, precision: str, several_profiles: bool = False, is_ragged: bool = False) -> Exported:
    """Build for the largest batch that the GPU has room for."""
    from repo_builder.backends.tensorrt import tools  # it brings gRPC, which the worker must not have

    assert job.base
    options = job.options
    if several_profiles and (options.static_shapes or not _lengths_spread(job.gate.reference)):
        raise NotApplicable("one profile is enough for these shapes")
    guard = Guard()
    if is_ragged:
        graph, facts = _ragged_graph(job)
        plan = job.folder / ragged.NETWORK / PLAN
    else:
        graph, guard = _graph_and_guard(job)
        plan = job.folder / PLAN
    ceilings = profiles.batch_ceilings(job.gate, static=options.static_shapes)
    for max_batch in ceilings:
        inputs = profiles.profiled_inputs(job.gate, max_batch, static=options.static_shapes)
        if is_ragged:
            shapes = [_flat_profile(inputs, facts["ragged"])]
        else:
            tuned = list(profiles.by_length(job.gate, inputs)) if several_profiles else [inputs]
            shapes = [_profile(specs, job.base) for specs in tuned]
            facts = _profile_facts(tuned)
        # TF32 keeps 10 bits of each product's inputs, which a full-precision candidate's tolerance does not allow.
        order = tools.Order(graph, shapes[0], tf32=precision != "fp32", shorter=shapes[1:])
        try:
            instance_bytes = tools.build(order, job.server, job.scratch, plan, reuse_timings=not options.no_cache)
        except tools.TooLarge as error:
            if max_batch == ceilings[-1]:
                raise ConversionError(str(error)) from None
            continue
        if _leaves_room(job, instance_bytes):
            break
    (job.scratch / _BUILT_FOR).write_text(str(max_batch))
    return Exported(None, tuple(_notes(job, inputs, several_profiles)), facts=facts, guard=guard)


def _graph_and_guard(job: Job) -> tuple[Path, Guard]:
    """A plan answers a bad index with zeros, and cannot refuse a value. So it gets the steps around its base."""
    from repo_builder.backends.guards import of_onnx

    assert job.base
    guard = of_onnx.inherit(job.base, job.folder) or Guard()
    graph = graph_file(guards.network_of(job.base).folder / guards.FILE)
    if guard.reads and not (guard.outputs or guard.why_alone):
        graph = of_onnx.without_refusals(graph, job.scratch)
    return graph, replace(guard, outputs=())


def _leaves_room(job: Job, instance_bytes: int) -> bool:
    """An instance holds the memory for its profile's largest request, and the search tries up to four."""
    memory_mb = job.options.max_gpu_memory_mb or job.server.gpu_memory_mb
    return not memory_mb or instance_bytes >> 20 <= memory_mb / 4


def _notes(job: Job, inputs: Sequence[TensorSpec], several_profiles: bool) -> Iterator[str]:
    server = job.server
    yield f"The plan loads only on TensorRT {server.tensorrt}, at compute capability {server.compute_capability}."
    yield from profiles.limits(inputs, job.signature.batched)
    if several_profiles:
        yield from profiles.shared_length_note(job.gate.reference)


def _bounds(spec: TensorSpec) -> tuple[tuple[int, ...], ...]:
    return spec.min_shape, spec.opt_shape, spec.max_shape


def _profile(inputs: Sequence[TensorSpec], graph: Artifact) -> Profile:
    varying = {spec.name for spec in graph.inputs if -1 in spec.shape}
    return {spec.name: _bounds(spec) for spec in inputs if spec.name in varying}


def _profile_facts(tuned: Sequence[Sequence[TensorSpec]]) -> dict[str, Any]:
    """Each fact has a shape for each profile and input."""
    facts = {"typical": [[spec.opt_shape for spec in profile] for profile in tuned]}
    if len(tuned) > 1:
        facts["least"] = [[spec.min_shape for spec in profile] for profile in tuned]
    return facts


def _ragged_graph(job: Job) -> tuple[Path, dict[str, Any]]:
    """Write a ragged candidate's steps. Returns the graph of its network, and the artifact's facts."""
    from repo_builder.backends.onnx import rebuilding

    if job.options.static_shapes:
        raise NotApplicable("--static-shapes leaves one length")
    inputs = profiles.profiled_inputs(job.gate, 1)
    longest = max((spec.max_shape[1] for spec in inputs if -1 in spec.shape[1:2]), default=0)
    exported = rebuilding.in_steps(job, longest)
    network = (job.folder / ragged.NETWORK / ragged.FILE).rename(job.scratch / ragged.FILE)
    return graph_file(network), exported.facts


def _flat_profile(inputs: Sequence[TensorSpec], ragged_names: Sequence[str]) -> Profile:
    """A ragged candidate's network gets these inputs with one axis, and one more that has the batch's shape."""
    profile = {spec.name: _bounds(spec) for spec in inputs}
    profile[ragged.LANE.name] = tuple(shape[:2] for shape in profile[ragged_names[0]])
    for name in ragged_names:
        profile[name] = tuple((math.prod(shape),) for shape in profile[name])
    return profile


def _served_as(model: ToServe) -> Servable:
    """A ragged network has one profile, over flat inputs, so the settings of the whole are not for it."""
    settings = _settings(model.artifact, model.precision, model.serving)
    return ragged.served_as(model, settings, network_settings=Settings())


def _lengths_spread(reference: Reference) -> bool:
    return len(profiles.length_groups(reference)) > 1


def _takes_padding(reference: Reference) -> bool:
    return bool(reference.padding)


def _describe(job: Job) -> Artifact:
    """Only the server can read a plan that came as a file, and it refuses one that does not fit the config."""
    if job.file:
        return Artifact(job.folder, job.signature.inputs, job.signature.outputs)
    max_batch = int((job.scratch / _BUILT_FOR).read_text())
    inputs = profiles.profiled_inputs(job.gate, max_batch, static=job.options.static_shapes)
    server = job.server
    facts = {"max_batch": max_batch, "tensorrt": server.tensorrt, "compute_capability": server.compute_capability}
    return Artifact(job.folder, inputs, profiles.outputs_for(job.gate, inputs), facts)


def _settings(artifact: Artifact, _precision: str, serving: ServingConfig) -> Settings:
    """The landmarks are shapes that the gate must send: one in each profile, and those that have a CUDA graph.

    Triton captures graphs at a profile's typical shape, for one row and for the preferred and the largest batch.
    """
    typical = [tuple(map(tuple, shapes)) for shapes in artifact.facts.get("typical", ())]
    landmarks = typical if len(typical) > 1 or serving.cuda_graphs else []
    if serving.max_batch_size:
        sizes = sorted({1, serving.batch, serving.max_batch_size})
        landmarks = [tuple((rows, *shape[1:]) for shape in shapes) for shapes in landmarks for rows in sizes]
    return Settings(inputs=artifact.inputs, profiles=max(1, len(typical)), landmarks=tuple(landmarks))


def _routes(precision: str) -> Iterator[Route]:
    when = When(round=3, least_capability=LEAST_CAPABILITY[precision])
    route = partial(Route, precision=precision, start=Start(starts_from="onnx"))
    build = partial(_build, precision=precision)
    yield route("", build, when=when)
    yield route("profiles", partial(build, several_profiles=True), when=replace(when, suits=_lengths_spread))
    yield route("ragged", partial(build, is_ragged=True), when=replace(when, suits=_takes_padding))


def _faults(config: ModelConfig, artifact: Artifact) -> Iterator[str]:
    limit = artifact.facts.get("max_batch", config.max_batch_size)
    if config.max_batch_size > limit:
        yield f"max_batch_size is {config.max_batch_size}, and the plan was built for batches of up to {limit}"
    if any(group.kind != group.KIND_GPU for group in config.instance_group):
        yield "a TensorRT plan runs only in KIND_GPU instances"
    profile_count = len(artifact.facts.get("least", ()))
    every_profile = {str(number) for number in range(profile_count)}
    if any(not every_profile <= set(group.profile) for group in config.instance_group):
        yield f"each of the plan's {profile_count} profiles takes other lengths, so instance_group must list them all"


BACKEND = Backend(
    name="tensorrt",
    triton_name="tensorrt",
    takes="plan",  # no source offers it, so it is always a --candidate file's path
    served_as=_served_as,
    making=Making(
        write_files=lambda job, file: shutil.copyfile(file, job.folder / PLAN),
        derived=tuple(route for precision in PRECISIONS for route in _routes(precision)),
        describe=_describe,
        key=lambda job: (
            job.server,
            job.gate.reference.padding,
            *(getattr(job.options, name) for name in _DECIDING),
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
