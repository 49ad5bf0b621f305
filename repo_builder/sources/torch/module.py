"""A torch module."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from repo_builder.interfaces import Exported, Job, Route, Source, Start, Weights, When, default_is_wrong, none_passed
from repo_builder.runtime.native import prepared
from repo_builder.sources import function
from repo_builder.tables import later


def _open(given: Any) -> Any:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(given, torch.nn.Module)):
        return None
    return prepared(given)


def _weights(model: Any) -> Weights:
    """Its float parameters, as arrays that share their memory."""
    import torch

    plain = (torch.float16, torch.float32, torch.float64)
    arrays = [
        p.detach().numpy()
        for p in model.parameters()
        if not torch.nn.parameter.is_lazy(p)
        if p.dtype in plain and type(p.data) is torch.Tensor and p.layout == torch.strided and p.is_contiguous()
    ]
    held = [*model.parameters(), *model.buffers()]
    if isinstance(model, torch.jit.ScriptModule):  # freezing makes the weights constants of the code
        held += model.code_with_constants[1].const_mapping.values()
    size = sum(t.numel() * t.element_size() for t in held if torch.is_tensor(t) and not torch.nn.parameter.is_lazy(t))
    return Weights(size, arrays, any(p.dtype == torch.bfloat16 for p in model.parameters()))


def _save_weights(job: Job) -> Path:
    sys.modules["torch"].save(job.network.loaded_model.model.state_dict(), path := job.scratch / "weights.pt")
    return path


def to_onnx(exporter: str, **settings: bool) -> Callable[[Job], Exported]:
    return later(f"{__package__}.to_onnx:{exporter}", **settings)


def to_torchscript(exporter: str) -> Callable[[Job], Exported]:
    return later(f"{__package__}.to_torchscript:{exporter}")


SOURCE = Source(
    name="module",
    noun="a torch module",
    open=_open,
    parameters=lambda model: function.parameters(model.forward),
    exports={
        "onnx": (
            Route("", to_onnx("dynamo")),
            # It holds the weights three more times, so for a large model it is only a fallback.
            Route("legacy", to_onnx("legacy"), when=When(suits=lambda reference: not reference.is_large)),
            Route("legacy", to_onnx("legacy"), when=When(round=1, wanted=none_passed)),
            Route("unoptimised", to_onnx("dynamo", optimise=False), when=When(round=1, wanted=default_is_wrong)),
            # Scripting keeps branches and loops, which become ONNX If and Loop.
            Route("script", to_onnx("legacy", script=True), when=When(round=1, wanted=none_passed)),
        ),
        "torchscript": (
            Route("", to_torchscript("scripted")),
            Route("trace", to_torchscript("traced")),
            Route(
                "",
                to_torchscript("under_autocast"),
                "bf16",
                when=When(round=2, rests_on="torchscript-trace-fp32"),
                start=Start(starts_from="torchscript"),
            ),
        ),
        "program": (Route("", later(f"{__package__}.to_program:exported"), when=When(round=2)),),
        "callable": (function.AS_IT_IS, function.from_its_file(_save_weights)),
        "parts": function.SPLITS,
    },
    weights=_weights,
    tensors="torch",
    decisions=later(f"{__package__}.tracing:decisions_on"),
    follow=later(f"{__package__}.flows:follow"),
    other_rounding=later(f"{__package__}.rounding:otherwise"),
)
