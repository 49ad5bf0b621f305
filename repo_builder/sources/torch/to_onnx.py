"""A torch model in the "onnx" form, by each of torch's exporters."""

from __future__ import annotations

import contextlib
import inspect
from dataclasses import replace
from functools import partial

import numpy as np

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import Exported, Job, Route, default_is_wrong, none_passed
from repo_builder.sources.torch import tracing
from repo_builder.sources.torch.flat_module import example_tensors, flat_module

OPSET = 20  # the newest that the legacy exporter and TensorRT 10.5 both know


def _dynamo(job: Job, *, optimise: bool = True) -> Exported:
    import torch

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
    return Exported(program.model, tuple(notes), thresholds=tuple(limits), optimise=optimise)


def _legacy(job: Job, *, script: bool = False) -> Exported:
    import onnx_ir as ir
    import torch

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


scripted = partial(_legacy, script=True)  # it keeps branches and loops, which become ONNX If and Loop
ROUTES = (
    Route("", _dynamo),
    Route("legacy", _legacy),
    Route("unoptimised", partial(_dynamo, optimise=False), round=1, wanted=default_is_wrong),
    Route("script", scripted, round=1, wanted=none_passed),
)
