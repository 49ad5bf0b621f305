"""TensorRT plans, for Triton's `tensorrt` backend. Each is built from the checked ONNX graph of its precision."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from repo_builder.backends.tensorrt.shapes import batch_ceilings, outputs_for, profiled_inputs
from repo_builder.domain import Artifact, Settings, TensorSpec
from repo_builder.interfaces import Backend, ConversionError, Exported, Job, Route
from repo_builder.options import PRECISIONS
from repo_builder.runtime.onnx_session import graph_file
from repo_builder.tables import later

PLAN = "model.plan"
_BUILT_FOR = "max_batch"  # a file in the job's scratch folder


def _build(job: Job, *, precision: str) -> Exported:
    from repo_builder.backends.tensorrt import tools  # it brings gRPC, which the worker must not have

    assert job.base
    graph, ceilings = graph_file(job.base.folder / "model.onnx"), batch_ceilings(job.gate)
    varying = {spec.name for spec in job.base.inputs if -1 in spec.shape}
    for max_batch in ceilings:
        inputs = profiled_inputs(job.gate, max_batch)
        shapes = {s.name: (s.min_shape, s.opt_shape, s.max_shape) for s in inputs if s.name in varying}
        # TF32 keeps 10 bits of each product's inputs, which a full-precision candidate's tolerance does not allow.
        order = tools.Order(graph, shapes, tf32=precision != "fp32")
        try:
            reuse = not job.gate.options.no_cache
            tools.build(order, job.server, job.scratch, job.folder / PLAN, reuse_timings=reuse)
            break
        except tools.OutOfMemory as error:
            if max_batch == ceilings[-1]:
                raise ConversionError(f"the GPU's memory ran out: lower --batch-sizes or --shape. {error}") from None
    (job.scratch / _BUILT_FOR).write_text(str(max_batch))
    lock = (
        f"The plan loads only on TensorRT {job.server.tensorrt}, at compute capability {job.server.compute_capability}."
    )
    return Exported(None, (lock, *_limits(inputs, job.signature.batched)))


def _limits(inputs: Sequence[TensorSpec], batched: bool) -> Iterator[str]:
    """The other backends take any size on a varying axis. A plan refuses those beyond its profile."""
    for spec in inputs:
        for axis in (axis for axis in range(batched, len(spec.shape)) if spec.shape[axis] < 0):
            low, high = spec.min_shape[axis], spec.max_shape[axis]
            yield f"The plan takes sizes {low} to {high} on axis {axis} of {spec.name}; --shape sets that range."


def _describe(job: Job) -> Artifact:
    """Only the server can read a plan that came as a file, and it refuses one that does not fit the config."""
    if job.file:
        return Artifact(job.folder, job.signature.inputs, job.signature.outputs)
    max_batch = int((job.scratch / _BUILT_FOR).read_text())
    inputs, server = profiled_inputs(job.gate, max_batch), job.server
    facts = {"max_batch": max_batch, "tensorrt": server.tensorrt, "compute_capability": server.compute_capability}
    return Artifact(job.folder, inputs, outputs_for(job.gate, inputs), facts)


def _faults(config: Any, artifact: Artifact) -> Iterator[str]:
    if config.max_batch_size > (limit := artifact.facts.get("max_batch", config.max_batch_size)):
        yield f"max_batch_size is {config.max_batch_size}, and the plan was built for batches of up to {limit}"
    if any(group.kind != group.KIND_GPU for group in config.instance_group):
        yield "a TensorRT plan runs only in KIND_GPU instances"


BACKEND = Backend(
    name="tensorrt",
    triton_name="tensorrt",
    takes="plan",  # no source offers it, so it is always a --candidate file's path
    adopt=lambda job, file: shutil.copyfile(file, job.folder / PLAN),
    derived=tuple(
        Route("", partial(_build, precision=precision), precision=precision, round=3, starts_from="onnx")
        for precision in PRECISIONS
    ),
    describe=_describe,
    key=lambda job: (job.server, job.gate.options.static_shapes, job.gate.options.batch_sizes),
    settings=lambda artifact, _precision, _serving: Settings(inputs=artifact.inputs),
    faults=_faults,
    time=later(f"{__name__}.trtexec:time"),
    profile=later(f"{__name__}.trtexec:layers"),
    obstacle=later(f"{__name__}.tools:obstacle"),
    dtypes=frozenset(["bool", "float16", "float32", "int8", "int32", "int64", "uint8"]),
    devices=("gpu",),
    suffixes=(".plan", ".engine", ".trt"),
    data_files=r"model\.plan",
    portable=False,
    bounded=True,
    converts_alone=True,  # it picks kernels by timing them
)
