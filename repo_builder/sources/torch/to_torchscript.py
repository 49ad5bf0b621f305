"""A torch model in the "torchscript" form."""

import copy
from dataclasses import replace
from typing import Any

import torch

from repo_builder.interfaces import ConversionError, Exported, Job
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Node, outline, tensors
from repo_builder.sources.torch import conditions, tracing
from repo_builder.sources.torch.flat_module import example_tensors, flat_module
from repo_builder.sources.torch.scripted import parameters

_AUTOCAST_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def scripted(job: Job) -> Exported:
    return Exported(flat_module(job, script=True))


def traced(job: Job) -> Exported:
    return _trace(job, flat_module(job))


def _trace(job: Job, wrapper: torch.nn.Module) -> Exported:
    torch.backends.cudnn.allow_tf32 = False  # each convolution records it. TF32 would cost fp32 thirteen bits.
    carrying = conditions.carrying(wrapper, job.network.decisions, _raise_in_a_trace)
    with torch.no_grad(), carrying as carrier, tracing.watching(wrapper) as decisions:
        module = torch.jit.trace(wrapper, example_tensors(job), check_trace=False, strict=False)
    _follow_the_inputs_device(module.graph)
    return carrier.with_verdict(tracing.exported(job, module, decisions))


def _raise_in_a_trace(fault: torch.Tensor, refusal: str) -> None:
    """A trace keeps the branches of a scripted function that it calls."""
    torch.jit.script(_raise_if)(fault, refusal)


def _raise_if(fault: torch.Tensor, refusal: str) -> torch.Tensor:
    if bool(fault):
        raise ValueError(refusal)
    return fault


def _follow_the_inputs_device(graph: Any) -> None:
    """A trace turns `device=x.device` into a constant. Make each such constant the device of the first input."""
    torch._C._jit_pass_inline(graph)
    constants = [node for node in graph.findAllNodes("prim::Constant") if str(node.output().type()) == "Device"]
    if constants:
        device = graph.create("prim::device", [list(graph.inputs())[1]])
        device.output().setType(constants[0].output().type())
        device.insertBefore(next(iter(graph.nodes())))
        for node in constants:
            node.output().replaceAllUsesWith(device.output())
            node.destroy()


def under_autocast(job: Job) -> Exported:
    """Autocast keeps the operators that are known to be sensitive in fp32. The trace records its casts."""
    wrapper = flat_module(job)
    dtypes = [getattr(torch, spec.dtype) for spec in job.signature.outputs]
    forward = wrapper.forward

    def autocast(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.autocast("cpu", _AUTOCAST_TYPES[job.precision], cache_enabled=False):
            return tuple(output.to(dtype) for output, dtype in zip(forward(*tensors), dtypes, strict=True))

    wrapper.forward = autocast
    exported = _trace(job, wrapper)
    return replace(exported, content=torch.jit.freeze(exported.content))  # freezing casts the weights once


def from_file(job: Job) -> Exported:
    """The file may take the native call, or the flat tensors in order. Its outputs pair by key, else in order."""
    model = torch.jit.load(job.file, map_location="cpu").eval()
    layout = copy.deepcopy(job.signature.layout)
    if not set(layout["call"]["keys"]) <= set(parameters(model).names):
        layout.update(_flat_call([node for _, node in tensors(layout["call"])], parameters(model).positional))
    result = outline(NativeModel(model, layout, job.network.native.classes).call(job.example()), "result", {})
    _name_outputs(result, layout["result"])
    return Exported(flat_module(job, script=True, model=model, layout={**layout, "result": result}))


def _name_outputs(files_result: Node, native_result: Node) -> None:
    """Give each of the file's tensors the name of the native one that it stands for, or an empty name."""
    of_file = dict(tensors(files_result))
    native = dict(tensors(native_result))
    if native.keys() <= of_file.keys():
        matches = [of_file[path] for path in native]
    elif len(native) == len(of_file):
        matches = list(of_file.values())
    else:
        raise ConversionError(f"the file returns {len(of_file)} tensors, and the model {len(native)}")
    for node in of_file.values():
        node["name"] = ""
    for match, node in zip(matches, native.values(), strict=True):
        match.update({key: node[key] for key in ("name", "squeezed", "batch_axis") if key in node})


def _flat_call(leaves: list[Node], names: list[str]) -> Node:
    """The parts of a layout for a call that passes these tensors by position."""
    if len(names) < len(leaves):
        raise ConversionError(f"the file takes {len(names)} arguments, and the model {len(leaves)} tensors")
    return {
        "parameters": {"positional": names, "rest": None, "by_position": len(leaves)},
        "call": {"type": "dict", "keys": names[: len(leaves)], "items": leaves},
    }
