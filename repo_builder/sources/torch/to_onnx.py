"""A torch model in the "onnx" form, by each of torch's exporters."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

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
    with torch.no_grad():
        program = torch.onnx.export(
            _in_float32(job),
            example_tensors(job),
            dynamo=True,
            dynamic_shapes=to_program.dynamic_shapes(job),
            opset_version=OPSET,
            optimize=optimise,
        )
    assert program is not None
    assert program.exported_program is not None
    return replace(to_program.with_doubts(program.model, program.exported_program, job), optimise=optimise)


def _in_float32(job: Job, *, script: bool = False) -> torch.nn.Module:
    """ONNX Runtime has no bfloat16 kernels for a CPU. Such a model is widened, and the gate judges the difference."""
    if job.gate.reference.coarsest_float != "bfloat16":
        return flat_module(job, script=script)
    layout = copy.deepcopy(job.signature.layout)
    for _, node in tensors(layout["call"]):
        node.pop("bfloat16", None)
    return flat_module(job, script=script, model=copy.deepcopy(job.network.native.model).float(), layout=layout)


def legacy(job: Job, *, script: bool = False, wrapper: torch.nn.Module | None = None) -> Exported:
    """By TorchScript's exporter, which traces the model unless it is scripted."""
    if "dynamic_axes" not in inspect.signature(torch.onnx.export).parameters:
        raise NotImplementedError("this torch has no legacy ONNX exporter")
    torch.backends.mha.set_fastpath_enabled(False)
    if wrapper is None:
        wrapper = _in_float32(job, script=script)
    path = job.scratch / "model.onnx"
    inputs = {f"flat_input_{number}": spec for number, spec in enumerate(job.signature.inputs)}
    outputs = {f"flat_output_{number}": spec for number, spec in enumerate(job.signature.outputs)}
    axes = {name: {axis: f"{name}_{axis}" for axis in _varying(spec)} for name, spec in (inputs | outputs).items()}
    export = partial(
        torch.onnx.export,
        wrapper,
        example_tensors(job),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=axes,
        dynamo=False,
        opset_version=OPSET,
    )
    if script:
        with torch.no_grad():
            export()
        exported = Exported()
    else:
        with torch.no_grad(), tracing.watching(wrapper) as decisions:
            export()
        exported = tracing.exported(job, None, decisions)
    model = ir.load(path)
    pruned = _restore_inputs(model.graph, inputs)
    notes = [f"The exporter pruned the input {name}; it was put back, and is ignored." for name in pruned]
    return replace(exported, content=model, notes=(*exported.notes, *notes))


def _restore_inputs(graph: ir.Graph, inputs: Mapping[str, TensorSpec]) -> list[str]:
    """Give the graph exactly these inputs. Returns the signature's names for those that it had lost."""
    kept = {value.name: value for value in graph.inputs}
    graph.inputs.clear()
    for name, spec in inputs.items():
        tensor_type = ir.TensorType(ir.DataType.from_numpy(np.dtype(spec.dtype)))
        graph.inputs.append(kept.get(name) or ir.Value(name=name, type=tensor_type))
    return [spec.name for name, spec in inputs.items() if name not in kept]


def _varying(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape) if size < 0]
