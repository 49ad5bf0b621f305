"""ONNX, for Triton's `onnxruntime` backend."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder import profilers
from repo_builder.backends import profiles
from repo_builder.backends.onnx import ragged
from repo_builder.domain import Artifact, Candidate, ServerInfo, ServingConfig, Settings, TensorSpec
from repo_builder.domain.graph import Servable
from repo_builder.domain.measurements import Spent
from repo_builder.interfaces import (
    INDEXES_SAFELY,
    Backend,
    CandidateFiles,
    Exported,
    InProcess,
    Job,
    Limits,
    Making,
    NotApplicable,
    OnServer,
    Packaging,
    Route,
    Runner,
    Start,
    ToServe,
    When,
    always,
)
from repo_builder.options import LEAST_CAPABILITY
from repo_builder.runtime import onnx_session
from repo_builder.runtime.onnx_session import CUDA, NO_OPTIMISATION, graph_file, open_session, runner_of
from repo_builder.runtime.structure import DTYPES, Arrays
from repo_builder.system import files
from repo_builder.tables import later

if TYPE_CHECKING:
    import onnx
    import onnxruntime
    from tritonclient.grpc.model_config_pb2 import ModelConfig

FILE = ragged.FILE
MAX_IR, MAX_OPSET = 10, 21  # what ONNX Runtime 1.19, in Triton 24.10, can load
_PROFILE_KEYS = {end: f"trt_profile_{end}_shapes" for end in ("min", "opt", "max")}
_CHEAP_SECONDS = 0.01  # for a few samples
_ACCELERATED_BATCH = 64  # its engine is built as it loads, too late to settle for less if memory runs out


def _same_graph(job: Job) -> Exported:
    """The very graph that the route starts from, to be served under other settings of the runtime."""
    assert job.base
    job.folder.rmdir()
    files.link_tree(job.base.folder, job.folder)
    return Exported(optimise=job.base.optimise, guard=job.base.guard)


def _unoptimised(job: Job) -> Exported:
    return replace(_same_graph(job), optimise=False)


def _accelerated(job: Job) -> Exported:
    """Without a profile, ONNX Runtime builds its engine anew inside any request that is larger than those before."""
    from repo_builder.backends.guards import of_onnx

    if reason := job.server.missing_backends.get("tensorrt"):
        raise NotApplicable(reason)
    if job.precision == "fp32" and float(job.server.compute_capability or 0) >= LEAST_CAPABILITY["tf32"]:
        raise NotApplicable("on this GPU the TensorRT accelerator always uses TF32, so it is tried as onnx-trt-tf32")
    max_batch = 0
    if job.signature.batched:
        max_batch = max(job.gate.max_batch, min(job.signature.batch_limit, _ACCELERATED_BATCH))
    inputs = [spec for spec in profiles.profiled_inputs(job.gate, max_batch) if -1 in spec.shape]
    return replace(
        _same_graph(job),
        guard=of_onnx.for_an_accelerator(job),
        accelerator="tensorrt",
        notes=tuple(profiles.limits(inputs, job.signature.batched)),
        facts={"max_batch": max_batch, "profile": _profile_parameters(inputs)},
    )


def _profile_parameters(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """The accelerator's parameters for these inputs' least, typical and greatest shapes, each as in "x:1x16,y:1"."""
    for spec in inputs:
        if re.search("[,:]", spec.name):
            raise NotApplicable(f"ONNX Runtime cannot be given a profile for {spec.name!r}, with its comma or colon")
    if not inputs:
        return {}
    parameters = {}
    for end, key in _PROFILE_KEYS.items():
        shapes = {spec.name: "x".join(map(str, getattr(spec, f"{end}_shape"))) for spec in inputs}
        parameters[key] = ",".join(f"{name}:{shape}" for name, shape in shapes.items())
    return parameters


def _is_bounded(config: ModelConfig) -> bool:
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    return any(_PROFILE_KEYS["max"] in accelerator.parameters for accelerator in accelerators)


def _describe(job: Job) -> Artifact:
    """NVIDIA's backend holds a config to the shapes that ONNX Runtime infers, so those are what we report."""
    if job.base and not (job.folder / FILE).exists():  # it is ragged, and clients see the tensors of its base
        return Artifact(job.folder, job.base.inputs, job.base.outputs, job.base.facts | _tf32_fact(job))
    needs_gpu = job.base is not None and job.precision == "bf16"  # there are no CPU kernels for it
    facts = _facts_of(graph_file(job.folder / FILE)) | {"needs_gpu": needs_gpu} | _tf32_fact(job)
    if job.base and needs_gpu:
        return Artifact(job.folder, job.base.inputs, job.base.outputs, facts)
    session = open_session(job.folder / FILE, level=NO_OPTIMISATION, threads=1)
    inputs = tuple(map(spec_of, session.get_inputs()))
    outputs = tuple(map(spec_of, session.get_outputs()))
    return Artifact(job.folder, inputs, outputs, facts)


def _tf32_fact(job: Job) -> dict[str, object]:
    """For `_load`, which is not told the precision."""
    if job.server.device == "gpu":
        return {"tf32": job.precision != "fp32"}
    return {}


def _facts_of(file: Path) -> dict[str, object]:
    import onnx

    model = onnx.load(file, load_external_data=False)
    opsets = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    facts: dict[str, object] = {"ir_version": model.ir_version, "opset": max(opsets, default=0)}
    if _has_attention(model.graph):
        facts["attention"] = True
    return facts


def spec_of(tensor: onnxruntime.NodeArg) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return TensorSpec(tensor.name, onnx_session.numpy_dtype(tensor.type), shape)


def _load(artifact: Artifact, threads: int) -> tuple[Runner, str]:
    network = ragged.network_of(artifact) if ragged.is_ragged(artifact) else artifact
    session = open_session(
        network.folder / FILE,
        level=_level(artifact),
        threads=threads,
        gpu=artifact.device == "gpu",
        cuda_options={"use_tf32": str(int(artifact.facts.get("tf32", False)))},
    )
    device = "gpu" if CUDA in session.get_providers() else "cpu"
    if not ragged.is_ragged(artifact):
        return runner_of(session), device
    together = ragged.in_process(artifact, runner_of(session))
    return lambda inputs: together([inputs])[0], device


def _profile(artifact: Artifact, inputs: Arrays, _: ServerInfo, trace: Path) -> Spent:
    artifact, inputs = ragged.as_one_graph(artifact, inputs)
    graph = artifact.folder / FILE
    return profilers.with_onnxruntime(graph, inputs, trace, level=_level(artifact), gpu=artifact.device == "gpu")


def _level(artifact: Artifact) -> int:
    """Of graph optimisation, as Triton numbers it."""
    if artifact.optimise:
        return 0
    return NO_OPTIMISATION


def _stages(artifact: Artifact) -> dict[str, bool]:
    if artifact.facts.get("needs_gpu"):
        return {}
    if artifact.optimise:
        return {"exported": False, "optimised": True}
    return {"exported": False}


def _settings(artifact: Artifact, precision: str, serving: ServingConfig) -> Settings:
    threads = {"intra_op_thread_count": str(serving.threads)}
    return Settings(threads, _accelerators(artifact, precision), _level(artifact) or None)


def _accelerators(artifact: Artifact, precision: str) -> dict[str, dict[str, str]]:
    """The CUDA provider uses TF32 unless it is told not to, which would cost fp32 thirteen bits."""
    accelerators: dict[str, dict[str, str]] = {}
    if artifact.device != "gpu":
        return accelerators
    if artifact.accelerator:
        accelerators[artifact.accelerator] = {"precision_mode": "FP32", **artifact.facts.get("profile", {})}
    if precision == "fp32":
        accelerators["cuda"] = {"use_tf32": "0"}
    elif precision == "tf32":
        accelerators["cuda"] = {"use_tf32": "1"}
    return accelerators


def _served_as(model: ToServe) -> Servable:
    return ragged.served_as(model, _settings(model.artifact, model.precision, model.serving))


def _faults(config: ModelConfig, artifact: Artifact) -> Iterator[str]:
    for what, key, limit in (("IR version", "ir_version", MAX_IR), ("opset", "opset", MAX_OPSET)):
        if artifact.facts[key] > limit:
            yield f"the graph has {what} {artifact.facts[key]}, and Triton 24.10 loads up to {limit}"
    inferred = {spec.name: spec.shape for spec in artifact.outputs}
    if config.max_batch_size:
        inferred = {name: shape[1:] for name, shape in inferred.items()}
    for output in config.output:
        dims = tuple(output.reshape.shape if output.HasField("reshape") else output.dims)
        if dims != inferred.get(output.name, dims):
            yield f"output {output.name} has dims {list(dims)}, but ONNX Runtime infers {list(inferred[output.name])}"
    if config.max_batch_size and any(tensor.optional for tensor in config.input):
        yield "the ONNX Runtime backend refuses optional inputs with batching"


def _precision_of(file: Path) -> str:
    import onnx_ir as ir

    graphs = list(ir.load(file).graphs())
    nodes = [node for graph in graphs for node in graph]
    types = {value.dtype for graph in graphs for value in graph.initializers.values()}
    if ir.DataType.FLOAT8E4M3FN in types:
        return "fp8"
    if any(re.search("Quantize|QLinear|Integer|NBits|^Q[A-Z]", node.op_type) for node in nodes):
        return "int8"
    types |= {ir.DataType(node.attributes.get_int("to", 0)) for node in nodes if node.op_type == "Cast"}
    if ir.DataType.BFLOAT16 in types:
        return "bf16"
    if ir.DataType.FLOAT16 in types:
        return "fp16"
    return "fp32"


def _all_optimised(candidates: Sequence[Candidate]) -> bool:
    return all(candidate.artifact.optimise for candidate in candidates if candidate.artifact)


def _attends(candidates: Sequence[Candidate]) -> bool:
    """Without attention, ONNX Runtime fuses as much by itself when it loads a graph."""
    return any(candidate.artifact.facts.get("attention") for candidate in candidates if candidate.artifact)


def _has_attention(graph: onnx.GraphProto) -> bool:
    """Whether a Softmax weighs the rows of a product."""
    weights: set[str] = set()
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[0] in weights:
            return True
        if node.op_type == "Softmax" or (node.op_type in ("Where", "Cast") and not weights.isdisjoint(node.input)):
            weights.update(node.output)
    return False


_half = partial(later, f"{__name__}.lowering:to_half")
_int8 = partial(later, f"{__name__}.lowering:to_int8")
_fp8 = partial(later, f"{__name__}.lowering:to_fp8")
_FROM_A_GRAPH = Start(starts_from="onnx")
_ANYWHERE = ("cpu", "gpu")
_CPU = ("cpu",)
_GPU = ("gpu",)
_WITH_TF32 = When(round=2, devices=_GPU, least_capability=LEAST_CAPABILITY["tf32"])


def _is_as_cheap_as_its_guard(candidates: Sequence[Candidate]) -> bool:
    """An estimator's graph, which takes microseconds for a row. Merging saves it less than one more step costs."""
    for candidate in candidates:
        artifact = candidate.artifact
        if candidate.sound and artifact and artifact.guard and artifact.guard.reads:
            return bool(artifact.facts.get(INDEXES_SAFELY)) and artifact.seconds < _CHEAP_SECONDS
    return False


def _lowered(label: str, make: Callable[[Job], Exported], precision: str, devices: tuple[str, ...]) -> Route:
    return Route(label, make, precision, start=_FROM_A_GRAPH, when=When(round=2, devices=devices))


def _fused(make: Callable[[Job], Exported], precision: str, devices: tuple[str, ...]) -> Route:
    start = replace(_FROM_A_GRAPH, prefers="onnx-fused-fp32", is_base=False)
    return Route("fused", make, precision, start=start, when=When(round=3, rests_on="onnx-fused-fp32", devices=devices))


def _ragged(precision: str, in_round: int, devices: tuple[str, ...] = _ANYWHERE) -> Route:
    start = replace(_FROM_A_GRAPH, keeps_precision=True, is_base=False)
    when = When(round=in_round, devices=devices, suits=lambda reference: bool(reference.padding))
    return Route("ragged", later(f"{__name__}.rebuilding:to_ragged"), precision, start=start, when=when)


def _packed(precision: str, in_round: int, prefers: str | None = None) -> Route:
    start = replace(_FROM_A_GRAPH, keeps_precision=True, is_base=False, prefers=prefers)
    # A ragged graph skips those places too.
    when = When(round=in_round, suits=lambda reference: bool(reference.marks and not reference.padding))
    return Route("packed", later(f"{__name__}.masked:to_packed"), precision, start=start, when=when)


def _in_tf32(label: str) -> Route:
    """The graph of the fp32 candidate with this label."""
    twin = f"onnx-{label}-fp32"
    start = replace(_FROM_A_GRAPH, prefers=twin, is_base=False)
    return Route(label, _same_graph, "tf32", start=start, when=replace(_WITH_TF32, round=3, rests_on=twin))


_OTHER_SETTINGS = (
    Route(
        "unoptimised",
        _unoptimised,
        start=replace(_FROM_A_GRAPH, needs_export=True),
        when=When(round=2, wanted=_all_optimised, is_spare=always),
    ),
    Route(
        "unmerged",
        later("repo_builder.backends.guards.of_onnx:unmerged"),
        start=replace(_FROM_A_GRAPH, is_base=False),
        when=When(round=2, wanted=_is_as_cheap_as_its_guard, devices=("cpu",)),
    ),
    Route("trt", _accelerated, start=_FROM_A_GRAPH, when=When(round=2, devices=_GPU)),
)
_IN_TF32 = (
    Route("", _same_graph, "tf32", start=_FROM_A_GRAPH, when=_WITH_TF32),
    Route("trt", _accelerated, "tf32", start=replace(_FROM_A_GRAPH, is_base=False), when=_WITH_TF32),
    *map(_in_tf32, ("fused", "ragged", "packed")),
)
_LOWERED = (
    _lowered("", _half(precision="fp16"), "fp16", _ANYWHERE),
    _lowered("", _half(precision="bf16"), "bf16", _GPU),
    _lowered("dynamic", _int8(calibrated=False), "int8", _CPU),
    _lowered("static", _int8(calibrated=True), "int8", _ANYWHERE),
    replace(_lowered("", _fp8(), "fp8", _GPU), served=False),  # ONNX Runtime has no fast kernels for it
)
_FUSED = (
    Route(
        "fused",
        later(f"{__name__}.fusing:to_fused"),
        start=replace(_FROM_A_GRAPH, prefers="onnx-fp32", is_base=False),
        # On a CPU it gains a few percent, and skipping the padding gains far more.
        when=When(round=2, wanted=_attends, is_spare=lambda reference: bool(reference.padding or reference.marks)),
    ),
    _fused(_half(precision="fp16"), "fp16", _ANYWHERE),
    _fused(_half(precision="bf16"), "bf16", _GPU),
    _fused(_int8(calibrated=False), "int8", _CPU),
)
_RAGGED = (_ragged("fp32", 2), _ragged("fp16", 3), _ragged("bf16", 3, _GPU), _ragged("int8", 3))
_PACKED = (
    _packed("fp32", 2),
    _packed("fp16", 3),
    _packed("int8", 3, prefers="onnx-static-int8"),  # a scale for each row reads all its places
)

BACKEND = Backend(
    name="onnx",
    triton_name="onnxruntime",
    takes="onnx",
    served_as=_served_as,
    making=Making(
        write_files=later(f"{__name__}.exported:save"),
        derived=(*_OTHER_SETTINGS, *_IN_TF32, *_LOWERED, *_FUSED, *_RAGGED, *_PACKED),
        describe=_describe,
        guard=later("repo_builder.backends.guards.of_onnx:guard"),
        # int8 is laid out differently for a GPU
        key=lambda job: (job.server.device, job.gate.reference.padding, job.gate.reference.marks),
        confine=later(f"{__name__}.refusals:confine"),
        differs_on_a_gpu=True,
    ),
    limits=Limits(unsupported=r"com\.microsoft:\S+ is not a registered function/op", dtypes=DTYPES | {"object"}),
    on_server=OnServer(faults=_faults, bounded=_is_bounded, instance_bytes=100 << 20),
    in_process=InProcess(load=_load, stages=_stages, profile=_profile),
    candidate_files=CandidateFiles(
        suffixes=(".onnx",), precision_of=_precision_of, parts=lambda file: onnx_session.onnx_files(file).values()
    ),
    packaging=Packaging(data_files=r"(guard/|network/|verdict/)?model\.onnx(/(model\.onnx|[\w.-]+\.data))?"),
)
