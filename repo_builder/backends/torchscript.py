"""TorchScript, for Triton's `pytorch` backend."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from repo_builder.domain import Artifact, Candidate
from repo_builder.inspection.calls import script_parameters
from repo_builder.interfaces import Backend, ConversionError, Export, Job, Route, Runner
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import DTYPES, Arrays, Node, outline, tensors
from repo_builder.runtime.torchscript_binding import positions
from repo_builder.sources.torch import tracing
from repo_builder.sources.torch.flat_module import example_tensors, flat_module

FILE = "model.pt"


def _script(job: Job) -> Export:
    flat_module(job, script=True).save(job.folder / FILE)
    return Export()


def _trace(job: Job) -> Export:
    import torch

    wrapper = flat_module(job)
    with torch.no_grad(), tracing.watching(wrapper) as findings:
        traced = torch.jit.trace(wrapper, example_tensors(job), check_trace=False, strict=False)
    _follow_the_inputs_device(traced)
    traced.save(job.folder / FILE)
    return findings.export()


def _follow_the_inputs_device(traced: Any) -> None:
    """A trace turns `device=x.device` into a constant. Make each such constant the device of the first input."""
    import torch

    graph = traced.graph
    torch._C._jit_pass_inline(graph)
    constants = [node for node in graph.findAllNodes("prim::Constant") if str(node.output().type()) == "Device"]
    if constants:
        device = graph.create("prim::device", [list(graph.inputs())[1]])
        device.output().setType(constants[0].output().type())
        device.insertBefore(next(iter(graph.nodes())))
        for node in constants:
            node.output().replaceAllUsesWith(device.output())
            node.destroy()


def _frozen(job: Job) -> Export:
    """With its weights as constants, so that batch norms and the like are folded away."""
    import torch

    assert job.base
    torch.jit.freeze(torch.jit.load(job.base.folder / FILE, map_location="cpu").eval()).save(job.folder / FILE)
    return Export()


def _bf16(job: Job) -> Export:
    """Autocast keeps the operators that are known to be sensitive in fp32. The trace records its casts."""
    import torch

    wrapper = flat_module(job)
    dtypes = [getattr(torch, spec.dtype) for spec in job.signature.outputs]
    forward = wrapper.forward

    def in_bf16(*tensors: Any) -> tuple[Any, ...]:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return tuple(output.to(dtype) for output, dtype in zip(forward(*tensors), dtypes, strict=True))

    wrapper.forward = in_bf16
    with torch.no_grad():
        traced = torch.jit.trace(wrapper, example_tensors(job), check_trace=False, strict=False)
    _follow_the_inputs_device(traced)
    torch.jit.freeze(traced).save(job.folder / FILE)  # freezing casts the weights once
    return Export()


def _trace_is_sound(candidates: Sequence[Candidate]) -> bool:
    return any(candidate.name == "torchscript-trace-fp32" and candidate.sound for candidate in candidates)


def _from_file(job: Job) -> Export:
    """The file may take the native call, or the flat tensors in order. Its outputs pair by key, else in order."""
    import torch

    model = torch.jit.load(job.file, map_location="cpu").eval()
    layout = copy.deepcopy(job.signature.layout)
    if not set(layout["call"]["keys"]) <= set(script_parameters(model).names):
        layout.update(_flat_call([node for _, node in tensors(layout["call"])], script_parameters(model).positional))
    result = outline(NativeModel(model, layout, job.host.native.classes).call(job.example()), "result", {})
    theirs, ours = dict(tensors(result)), dict(tensors(layout["result"]))
    if not ours.keys() <= theirs.keys() and len(ours) != len(theirs):
        raise ConversionError(f"the file returns {len(theirs)} tensors, and the model {len(ours)}")
    for node in theirs.values():
        node["name"] = ""
    for position, (path, node) in enumerate(ours.items()):
        match = theirs[path] if ours.keys() <= theirs.keys() else list(theirs.values())[position]
        match.update(name=node["name"], squeezed=node.get("squeezed"))
    flat_module(job, script=True, model=model, layout={**layout, "result": result}).save(job.folder / FILE)
    return Export()


def _flat_call(leaves: list[Node], names: list[str]) -> Node:
    if len(names) < len(leaves):
        raise ConversionError(f"the file takes {len(names)} arguments, and the model {len(leaves)} tensors")
    return {
        "parameters": {"positional": names, "rest": None, "by_position": len(leaves)},
        "call": {"type": "dict", "keys": names[: len(leaves)], "items": leaves},
    }


def _describe(job: Job) -> Artifact:
    import torch

    module = torch.jit.load(job.folder / FILE, map_location="cpu")
    with torch.no_grad():
        result = module(*example_tensors(job))
    facts = {
        "arguments": [argument.name for argument in module.forward.schema.arguments[1:]],
        "ranks": [tensor.dim() for tensor in result],
        "training": bool(getattr(module, "training", False)),
    }
    returned = zip(job.signature.outputs, result, strict=True)
    outputs = tuple(replace(spec, dtype=str(tensor.dtype).removeprefix("torch.")) for spec, tensor in returned)
    return Artifact(job.folder, job.signature.inputs, outputs, facts)


def _load(artifact: Artifact) -> Runner:
    import torch

    module = torch.jit.load(artifact.folder / FILE, map_location="cpu")

    def run(inputs: Arrays) -> Arrays:
        # The server's run is the optimised one, so a fault that only it shows is put down to that stage.
        with torch.inference_mode(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            result = module(*[torch.tensor(inputs[spec.name]) for spec in artifact.inputs])
        return {spec.name: tensor.detach().numpy() for spec, tensor in zip(artifact.outputs, result, strict=True)}

    return run


def _stages(artifact: Artifact) -> Sequence[tuple[str, Callable[[], Runner]]]:
    return [("exported", partial(_load, artifact))]


def _faults(config: Any, artifact: Artifact) -> Iterator[str]:
    """The backend has no names to go by, so tensors that bind in the wrong order raise no error there."""
    for side, listed, specs, arguments in (
        ("inputs", config.input, artifact.inputs, artifact.facts["arguments"]),
        ("outputs", config.output, artifact.outputs, ()),
    ):
        names = [tensor.name for tensor in listed]
        if dict(zip(names, positions(names, arguments), strict=True)) != {s.name: n for n, s in enumerate(specs)}:
            yield f"the PyTorch backend would bind the {side} {names} in the wrong order; rename them in get_model()"
    if 0 in artifact.facts["ranks"]:
        yield "the PyTorch backend cannot return a tensor of rank 0"
    if artifact.facts["training"]:
        yield "the file is in training mode, and the PyTorch backend never calls eval()"
    if "INTER_OP_THREAD_COUNT" in config.parameters:
        yield "INTER_OP_THREAD_COUNT makes libtorch throw when the model is loaded a second time"


BACKEND = Backend(
    name="torchscript",
    triton_name="pytorch",
    routes=(
        Route("", _script, ("module", "torchscript")),
        Route("trace", _trace, ("module",)),
        Route("frozen", _frozen, round=2, starts_from="torchscript"),
        Route("", _bf16, ("module",), "bf16", round=2, wanted=_trace_is_sound, starts_from="torchscript"),
    ),
    describe=_describe,
    stages=_stages,
    faults=_faults,
    thread_parameter="INTRA_OP_THREAD_COUNT",
    dtypes=DTYPES - {"uint16", "uint32", "uint64"},
    suffixes=(".pt", ".pth", ".ts", ".torchscript"),
    from_file=_from_file,
)
