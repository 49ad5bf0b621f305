"""A torch model in the "onnx" form, by each of torch's exporters."""

import contextlib
import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import Exported, Job
from repo_builder.sources.torch import tracing
from repo_builder.sources.torch.flat_module import example_tensors, flat_module

OPSET = 20  # the newest that the legacy exporter and TensorRT 10.5 both know


def dynamo(job: Job, *, optimise: bool = True) -> Exported:
    torch.backends.mha.set_fastpath_enabled(False)  # the fused attention kernels have no ONNX form
    shapes = [dict.fromkeys(_varying(spec), torch.export.Dim.DYNAMIC) for spec in job.signature.inputs]
    settings: dict[str, Any] = {"dynamic_shapes": shapes, "opset_version": OPSET, "optimize": optimise}
    with torch.no_grad():
        program: Any = torch.onnx.export(flat_module(job), example_tensors(job), dynamo=True, **settings)
    # The exporter narrows an axis without a word when the code branches on its size.
    ranges = {
        (r.lower, r.upper) for s, r in program.exported_program.range_constraints.items() if str(s).startswith("s")
    }
    limits = sorted({int(limit) for bounds in ranges for limit in bounds if 2 < limit < 2**31})
    notes = [f"The exporter narrowed a varying axis at size {limit}." for limit in limits]
    return Exported(program.model, tuple(notes), thresholds=tuple(limits), optimise=optimise)


def legacy(job: Job, *, script: bool = False) -> Exported:
    if "dynamic_axes" not in inspect.signature(torch.onnx.export).parameters:
        raise NotImplementedError("this torch has no legacy ONNX exporter")
    torch.backends.mha.set_fastpath_enabled(False)
    wrapper, path = flat_module(job, script=script), job.scratch / "model.onnx"
    inputs = {f"flat_input_{number}": spec for number, spec in enumerate(job.signature.inputs)}
    outputs = {f"flat_output_{number}": spec for number, spec in enumerate(job.signature.outputs)}
    axes = {name: {axis: f"{name}_{axis}" for axis in _varying(spec)} for name, spec in (inputs | outputs).items()}
    export = partial(torch.onnx.export, input_names=list(inputs), output_names=list(outputs), dynamic_axes=axes)
    with torch.no_grad(), contextlib.nullcontext(tracing.Findings()) if script else tracing.watching(wrapper) as found:
        export(wrapper, example_tensors(job), str(path), dynamo=False, opset_version=OPSET)
    model, exported = ir.load(path), found.exported()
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
