"""A torch model in the "onnx" form, by each of torch's exporters."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import torch

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import ConversionError, Exported, Job
from repo_builder.runtime.structure import tensors
from repo_builder.sources import flags
from repo_builder.sources.torch import conditions, raises, to_program, tracing, unkept
from repo_builder.sources.torch.flat_module import example_tensors, flat_module

OPSET = 20  # the newest that the legacy exporter and TensorRT 10.5 both know


def dynamo(job: Job, *, optimise: bool = True) -> Exported:
    torch.backends.mha.set_fastpath_enabled(False)  # the fused attention kernels have no ONNX form
    wrapper = _in_float32(job)
    faults = conditions.Faults(wrapper)
    carrying = conditions.carrying(wrapper, job.network.decisions, faults.refuse)
    with torch.no_grad(), carrying as carrier, unkept.asserts_on_numbers() as lost:
        program = torch.onnx.export(
            wrapper,
            example_tensors(job),
            dynamo=True,
            dynamic_shapes=to_program.dynamic_shapes(job),
            opset_version=OPSET,
            optimize=optimise,
            custom_translation_table={torch.ops.aten.one_hot.default: _one_hot},
        )
    assert program is not None
    assert program.exported_program is not None
    if len(program.model.graph.outputs) < len(job.signature.outputs) + len(faults.by_refusal):
        raise ConversionError("the exporter lost the conditions on which the model raises")
    flags.name(program.model, list(faults.by_refusal))
    exported = carrier.with_verdict(to_program.with_doubts(program.model, program.exported_program, job))
    return replace(unkept.with_verdict(exported, lost), optimise=optimise)


def _one_hot(classes: ir.Value, num_classes: int = -1) -> ir.Value:
    """The exporter's own form is a comparison, in which nothing shows that a class can be out of range."""
    op: Any = onnxscript.opset18
    depth = op.Constant(value_int=num_classes)
    if num_classes < 0:
        depth = op.Add(op.ReduceMax(classes, keepdims=0), op.Constant(value_int=1))
    encoded: ir.Value = op.OneHot(classes, depth, op.Constant(value_ints=[0, 1]))
    return encoded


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
        refusals = raises.as_flags(wrapper)
        with torch.no_grad():
            export()
        exported = Exported()
    else:
        faults = conditions.Faults(wrapper)
        carrying = conditions.carrying(wrapper, job.network.decisions, faults.refuse)
        watching = tracing.watching(wrapper)
        with torch.no_grad(), carrying as carrier, watching as decisions, unkept.scripted_raises() as lost:
            export()
        refusals = list(faults.by_refusal)
        exported = unkept.with_verdict(carrier.with_verdict(tracing.exported(job, None, decisions)), lost)
    model = ir.load(path)
    flags.name(model, refusals)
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
