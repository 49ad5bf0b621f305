"""A torch model in the "torchscript" form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from repo_builder.domain import Candidate
from repo_builder.interfaces import Exported, Job, Route
from repo_builder.sources.torch import tracing
from repo_builder.sources.torch.flat_module import example_tensors, flat_module


def scripted(job: Job) -> Exported:
    return Exported(flat_module(job, script=True))


def _trace(job: Job) -> Exported:
    import torch

    wrapper = flat_module(job)
    with torch.no_grad(), tracing.watching(wrapper) as findings:
        traced = torch.jit.trace(wrapper, example_tensors(job), check_trace=False, strict=False)
    _follow_the_inputs_device(traced)
    return replace(findings.exported(), content=traced)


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


def _bf16(job: Job) -> Exported:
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
    return Exported(torch.jit.freeze(traced))  # freezing casts the weights once


def _trace_is_sound(candidates: Sequence[Candidate]) -> bool:
    return any(c.name == f"{c.backend}-trace-fp32" and c.sound for c in candidates)


ROUTES = (
    Route("", scripted),
    Route("trace", _trace),
    Route("", _bf16, "bf16", round=2, wanted=_trace_is_sound, starts_from="torchscript"),
)
