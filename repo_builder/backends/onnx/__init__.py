"""ONNX, for Triton's `onnxruntime` backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from repo_builder.domain import Artifact, Candidate, TensorSpec
from repo_builder.interfaces import Backend, Export, Job, Route, Runner, none_passed
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, graph_file, numpy_dtype, open_session, run_session
from repo_builder.sources.torch import tracing
from repo_builder.sources.torch.flat_module import example_tensors, flat_module
from repo_builder.system import files

FILE = "model.onnx"
OPSET = 20  # the newest that the legacy exporter and TensorRT 10.5 both know
MAX_IR, MAX_OPSET = 10, 21  # what ONNX Runtime 1.19, in Triton 24.10, can load


def _dynamo(job: Job, *, optimise: bool = True) -> Export:
    import torch

    from repo_builder.backends.onnx import graphs

    torch.backends.mha.set_fastpath_enabled(False)  # the fused attention kernels have no ONNX form
    shapes = [dict.fromkeys(_varying(spec), torch.export.Dim.DYNAMIC) for spec in job.signature.inputs]
    with torch.no_grad():
        program = torch.onnx.export(
            flat_module(job),
            example_tensors(job),
            dynamo=True,
            dynamic_shapes=shapes,
            opset_version=OPSET,
            optimize=optimise,
        )
    assert program is not None
    assert program.exported_program is not None
    # The exporter narrows an axis without a word when the code branches on its size.
    ranges = {
        (r.lower, r.upper) for s, r in program.exported_program.range_constraints.items() if str(s).startswith("s")
    }
    limits = sorted({int(limit) for bounds in ranges for limit in bounds if 2 < limit < 2**31})
    notes = [f"The exporter narrowed a varying axis at size {limit}." for limit in limits]
    notes += graphs.save(program.model, job, job.folder / FILE)
    return Export(tuple(notes), thresholds=tuple(limits), optimise=optimise)


def _legacy(job: Job, *, script: bool = False) -> Export:
    import torch

    from repo_builder.backends.onnx import graphs

    if "dynamic_axes" not in inspect.signature(torch.onnx.export).parameters:
        raise NotImplementedError("this torch has no legacy ONNX exporter")
    torch.backends.mha.set_fastpath_enabled(False)
    wrapper = flat_module(job, script=script)
    inputs = {f"flat_input_{number}": spec for number, spec in enumerate(job.signature.inputs)}
    outputs = {f"flat_output_{number}": spec for number, spec in enumerate(job.signature.outputs)}
    export = partial(
        torch.onnx.export,
        wrapper,
        example_tensors(job),
        str(job.scratch / FILE),
        dynamo=False,
        opset_version=OPSET,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={
            name: {axis: f"{name}_{axis}" for axis in _varying(spec)} for name, spec in (inputs | outputs).items()
        },
    )
    with torch.no_grad():
        if script:
            export()
            found = Export()
        else:
            with tracing.watching(wrapper) as findings:
                export()
            found = findings.export()
    notes = graphs.save(graphs.load(job.scratch / FILE), job, job.folder / FILE, input_names=list(inputs))
    return replace(found, notes=(*found.notes, *notes))


def _from_file(job: Job, *, optimise: bool = True) -> Export:
    from repo_builder.backends.onnx import graphs

    model = graphs.load(job.file or job.host.subject.model.path)
    if model.opset_imports.get("", 0) > MAX_OPSET:
        model = graphs.with_opset(model, MAX_OPSET)
    graphs.match_tensors(model, job.signature)
    return Export(tuple(graphs.save(model, job, job.folder / FILE)), optimise=optimise)


def _served_otherwise(job: Job, **settings: Any) -> Export:
    """The very same graph, under other settings of the runtime."""
    assert job.base
    job.folder.rmdir()
    files.link_tree(job.base.folder, job.folder)
    return replace(Export(optimise=job.base.optimise), **settings)


def _half(job: Job, precision: str) -> Export:
    from repo_builder.backends.onnx import lowering

    return lowering.to_half(job, precision)


def _int8(job: Job, *, calibrated: bool) -> Export:
    from repo_builder.backends.onnx import lowering

    return lowering.to_int8(job, calibrated=calibrated)


def _varying(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape) if size < 0]


def _describe(job: Job) -> Artifact:
    """NVIDIA's backend holds a config to the shapes that ONNX Runtime infers, so those are what we report."""
    import onnx

    def specs(tensors: Sequence[Any]) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(t.name, numpy_dtype(t.type), tuple(size if isinstance(size, int) else -1 for size in t.shape))
            for t in tensors
        )

    model = onnx.load(graph_file(job.folder / FILE), load_external_data=False)
    facts = {
        "ir_version": model.ir_version,
        "opset": max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0),
        "needs_gpu": job.base is not None and job.precision == "bf16",  # there are no CPU kernels for it
    }
    del model
    if job.base and facts["needs_gpu"]:
        return Artifact(job.folder, job.base.inputs, job.base.outputs, facts)
    session = open_session(job.folder / FILE, level=NO_OPTIMISATION, threads=1)
    return Artifact(job.folder, specs(session.get_inputs()), specs(session.get_outputs()), facts)


def load_runner(path: Path, level: int) -> Runner:
    session = open_session(path, level=level, threads=1)
    return partial(run_session, session, [output.name for output in session.get_outputs()])


def _stages(artifact: Artifact) -> Sequence[tuple[str, Callable[[], Runner]]]:
    if artifact.facts.get("needs_gpu"):
        return []
    levels = {"exported": NO_OPTIMISATION, "optimised": 0} if artifact.optimise else {"exported": NO_OPTIMISATION}
    return [(stage, partial(load_runner, artifact.folder / FILE, level)) for stage, level in levels.items()]


def _faults(config: Any, artifact: Artifact) -> Iterator[str]:
    for what, key, limit in (("IR version", "ir_version", MAX_IR), ("opset", "opset", MAX_OPSET)):
        if artifact.facts[key] > limit:
            yield f"the graph has {what} {artifact.facts[key]}, and Triton 24.10 loads up to {limit}"
    inferred = {spec.name: spec.shape[bool(config.max_batch_size) :] for spec in artifact.outputs}
    for output in config.output:
        dims = tuple(output.reshape.shape if output.HasField("reshape") else output.dims)
        if dims != inferred.get(output.name, dims):
            yield f"output {output.name} has dims {list(dims)}, but ONNX Runtime infers {list(inferred[output.name])}"
    if config.max_batch_size and any(tensor.optional for tensor in config.input):
        yield "the ONNX Runtime backend refuses optional inputs with batching"


def _default_is_wrong(candidates: Sequence[Candidate]) -> bool:
    """Both the exporter's optimiser and ONNX Runtime's can change an answer, or break a graph."""
    exported = any(c.name == "onnx-fp32" and c.stage in ("exported", "optimised", "served") for c in candidates)
    return exported and none_passed(candidates)


def _all_optimised(candidates: Sequence[Candidate]) -> bool:
    return all(candidate.artifact.optimise for candidate in candidates if candidate.artifact)


_EXPORTABLE = ("module", "torchscript", "onnx")
_derived = partial(Route, round=2, starts_from="onnx")

BACKEND = Backend(
    name="onnx",
    triton_name="onnxruntime",
    routes=(
        Route("", _dynamo, ("module",)),
        Route("", _from_file, ("onnx",)),
        Route("", partial(_legacy, script=True), ("torchscript",)),
        Route("legacy", _legacy, ("module",)),
        Route("unoptimised", partial(_dynamo, optimise=False), ("module",), round=1, wanted=_default_is_wrong),
        Route("unoptimised", partial(_from_file, optimise=False), ("onnx",), round=1, wanted=_default_is_wrong),
        # Scripting keeps branches and loops, which become ONNX If and Loop.
        Route("script", partial(_legacy, script=True), ("module",), round=1, wanted=none_passed),
        _derived("unoptimised", partial(_served_otherwise, optimise=False), sources=_EXPORTABLE, wanted=_all_optimised),
        _derived("trt", partial(_served_otherwise, accelerator="tensorrt"), devices=("gpu",)),
        _derived("", partial(_half, precision="fp16"), precision="fp16"),
        _derived("", partial(_half, precision="bf16"), precision="bf16", devices=("gpu",)),
        _derived("dynamic", partial(_int8, calibrated=False), precision="int8", devices=("cpu",)),
        _derived("static", partial(_int8, calibrated=True), precision="int8"),
    ),
    describe=_describe,
    stages=_stages,
    faults=_faults,
    thread_parameter="intra_op_thread_count",
    instance_bytes=100 << 20,
    suffixes=(".onnx",),
    from_file=_from_file,
)
