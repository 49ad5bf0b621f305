"""A torch model in the "onnx" form, by each of torch's exporters."""

import contextlib
import copy
import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import Exported, Job
from repo_builder.runtime.structure import tensors
from repo_builder.sources.torch import to_program, tracing
from repo_builder.sources.torch.flat_module import example_tensors, flat_module

OPSET = 20  # the newest that the legacy exporter and TensorRT 10.5 both know


def dynamo(job: Job, *, optimise: bool = True) -> Exported:
    torch.backends.mha.set_fastpath_enabled(False)  # the fused attention kernels have no ONNX form
    shapes = to_program.dynamic_shapes(job)
    settings: dict[str, Any] = {"dynamic_shapes": shapes, "opset_version": OPSET, "optimize": optimise}
    with torch.no_grad():
        program: Any = torch.onnx.export(_in_float32(job), example_tensors(job), dynamo=True, **settings)
    return replace(to_program.with_doubts(program.model, program.exported_program, job), optimise=optimise)


def _in_float32(job: Job, *, script: bool = False) -> Any:
    """ONNX Runtime has no bfloat16 kernels for a CPU. Such a model is widened, and the gate judges the difference."""
    if job.gate.reference.coarsest_float != "bfloat16":
        return flat_module(job, script=script)
    layout = copy.deepcopy(job.signature.layout)
    for _, node in tensors(layout["call"]):
        node.pop("bfloat16", None)
    return flat_module(job, script=script, model=copy.deepcopy(job.network.native.model).float(), layout=layout)


def of_scripted(job: Job, wrapper: Any) -> Exported:
    return legacy(job, script=True, wrapper=wrapper)


def legacy(job: Job, *, script: bool = False, wrapper: Any = None) -> Exported:
    if "dynamic_axes" not in inspect.signature(torch.onnx.export).parameters:
        raise NotImplementedError("this torch has no legacy ONNX exporter")
    torch.backends.mha.set_fastpath_enabled(False)
    wrapper, path = _in_float32(job, script=script) if wrapper is None else wrapper, job.scratch / "model.onnx"
    inputs = {f"flat_input_{number}": spec for number, spec in enumerate(job.signature.inputs)}
    outputs = {f"flat_output_{number}": spec for number, spec in enumerate(job.signature.outputs)}
    axes = {name: {axis: f"{name}_{axis}" for axis in _varying(spec)} for name, spec in (inputs | outputs).items()}
    export = partial(torch.onnx.export, input_names=list(inputs), output_names=list(outputs), dynamic_axes=axes)
    watch: Any = contextlib.nullcontext() if script else tracing.watching(wrapper)
    with torch.no_grad(), watch as found:
        export(wrapper, example_tensors(job), str(path), dynamo=False, opset_version=OPSET)
    model, exported = ir.load(path), Exported() if script else tracing.exported(job, None, found)
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, spec in inputs.items():
        kind = ir.TensorType(ir.DataType.from_numpy(np.dtype(spec.dtype)))
        model.graph.inputs.append(kept.get(name) or ir.Value(name=name, type=kind))
    pruned = [spec.name for name, spec in inputs.items() if name not in kept]
    notes = [f"The exporter pruned the input {name}; it was put back, and is ignored." for name in pruned]
    return replace(exported, content=model, notes=(*exported.notes, *notes))


def _varying(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape) if size < 0]
