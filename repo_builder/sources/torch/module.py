"""A torch module."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.domain import Reference
from repo_builder.interfaces import (
    Exported,
    Job,
    NotApplicable,
    Route,
    Source,
    Start,
    Weights,
    When,
    always,
    default_is_wrong,
    none_passed,
)
from repo_builder.options import LEAST_CAPABILITY
from repo_builder.runtime.native import prepared
from repo_builder.runtime.structure import Array
from repo_builder.sources import function
from repo_builder.tables import later

if TYPE_CHECKING:
    import torch

_MOST_TO_WIDEN = 4 << 30  # bytes of 16-bit weights


def _open(given: object) -> torch.nn.Module | None:
    if sys.modules.get("torch"):  # else it is no module, and importing torch would only cost time
        import torch

        if isinstance(given, torch.nn.Module):
            return prepared(given)
    return None


def _weights(model: torch.nn.Module) -> Weights:
    import torch

    tensors = [*model.parameters(), *model.buffers()]
    if isinstance(model, torch.jit.ScriptModule):  # freezing makes the weights constants of the code
        tensors += filter(torch.is_tensor, model.code_with_constants[1].const_mapping.values())
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    arrays = [array for array in map(_shared_array, model.parameters()) if array is not None]
    return Weights(size, arrays, any(parameter.dtype == torch.bfloat16 for parameter in model.parameters()))


def _shared_array(parameter: torch.Tensor) -> Array | None:
    """A plain float parameter, as an array that shares its memory. One in bfloat16, which NumPy lacks, as its bits."""
    import torch

    if torch.nn.parameter.is_lazy(parameter) or type(parameter.data) is not torch.Tensor:
        return None
    if parameter.layout != torch.strided or not parameter.is_contiguous():
        return None
    if parameter.dtype == torch.bfloat16:
        return parameter.detach().view(torch.int16).numpy()
    if parameter.dtype in (torch.float16, torch.float32, torch.float64):
        return parameter.detach().numpy()
    return None


def _save_weights(job: Job) -> Path:
    import torch

    path = job.scratch / "weights.pt"
    torch.save(job.network.loaded_model.model.state_dict(), path)
    return path


def is_16_bit(reference: Reference) -> bool:
    return reference.coarsest_float in ("float16", "bfloat16")


def is_wider_than_16_bits(reference: Reference) -> bool:
    """Whether tf32, fp16 or bf16 could make it faster."""
    return not is_16_bit(reference)


def to_onnx(exporter: str, **settings: bool) -> Callable[[Job], Exported]:
    export: Callable[[Job], Exported] = later(f"{__package__}.to_onnx:{exporter}", **settings)

    def export_unless_too_large(job: Job) -> Exported:
        reference = job.gate.reference
        if job.server.device == "gpu" and is_16_bit(reference) and reference.weight_bytes > _MOST_TO_WIDEN:
            raise NotApplicable("exporting and checking a graph would take this large 16-bit model through fp32")
        return export(job)

    return export_unless_too_large


def to_torchscript(exporter: str) -> Callable[[Job], Exported]:
    return later(f"{__package__}.to_torchscript:{exporter}")


def _on_a_gpu(precision: str, in_round: int, rests_on: str | None = None) -> When:
    """When to try a lower precision that only a GPU speeds up."""
    return When(
        round=in_round,
        rests_on=rests_on,
        suits=is_wider_than_16_bits,
        devices=("gpu",),
        least_capability=LEAST_CAPABILITY[precision],
    )


def _under_autocast(precision: str, when: When) -> Route:
    return Route("", to_torchscript("under_autocast"), precision, when=when, start=Start(starts_from="torchscript"))


_TRACE = "torchscript-trace-fp32"
_to_program = later(f"{__package__}.to_program:exported")

SOURCE = Source(
    name="module",
    noun="a torch module",
    open=_open,
    parameters=lambda model: function.parameters(model.forward),
    exports={
        "onnx": (
            # Its graph is about as fast as the next one's, and takes several times as long to make.
            Route("", to_onnx("dynamo"), when=When(is_spare=lambda reference: not reference.is_large)),
            # It holds the weights three more times, so for a large model it is only a fallback.
            Route("legacy", to_onnx("legacy"), when=When(suits=lambda reference: not reference.is_large)),
            Route("legacy", to_onnx("legacy"), when=When(round=1, wanted=none_passed)),
            Route("unoptimised", to_onnx("dynamo", optimise=False), when=When(round=1, wanted=default_is_wrong)),
            # Scripting keeps branches and loops, which become ONNX If and Loop.
            Route("script", to_onnx("legacy", script=True), when=When(round=1, wanted=none_passed)),
        ),
        "torchscript": (
            # These run the native model's own kernels, so they cannot win where a graph is far ahead of that.
            Route("", to_torchscript("scripted"), when=When(is_spare=always)),
            Route("trace", to_torchscript("traced"), when=When(is_spare=always)),
            # On a GPU, the trace of a 16-bit model is in that type already.
            _under_autocast("bf16", When(round=2, rests_on=_TRACE, suits=lambda reference: not reference.rounding)),
            _under_autocast("fp16", _on_a_gpu("fp16", 2, rests_on=_TRACE)),
        ),
        "program": (
            Route("", _to_program, when=When(round=2)),
            Route("", _to_program, "tf32", when=_on_a_gpu("tf32", 3, rests_on="aoti-fp32")),
            Route("", _to_program, "fp16", when=_on_a_gpu("fp16", 3, rests_on="aoti-fp32")),
            Route("", _to_program, "bf16", when=_on_a_gpu("bf16", 3, rests_on="aoti-fp32")),
        ),
        "callable": (
            function.AS_IT_IS,
            Route("", function.AS_IT_IS.make, "tf32", when=_on_a_gpu("tf32", 2)),
            function.from_its_file(_save_weights),
        ),
        "parts": function.SPLITS,
    },
    weights=_weights,
    tensors="torch",
    checks_operands=True,
    decisions=later(f"{__package__}.tracing:decisions_on"),
    follow=later(f"{__package__}.flows:follow"),
    other_rounding=later(f"{__package__}.rounding:otherwise"),
)
