"""A torch module."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from repo_builder.interfaces import Job, Source, Weights
from repo_builder.sources import function
from repo_builder.sources.torch import to_onnx, to_torchscript


def _open(given: Any) -> Any:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(given, torch.nn.Module)):
        return None
    given.cpu().eval()
    config: Any = getattr(given, "config", None)
    if type(config).__module__.startswith("transformers.") and getattr(config, "use_cache", False):
        config.use_cache = False  # a key-value cache is an object, not a tensor
    return given


def _weights(model: Any) -> Weights:
    """Its float parameters, as arrays that share their memory."""
    import torch

    plain = (torch.float16, torch.float32, torch.float64)
    arrays = [
        p.detach().numpy()
        for p in model.parameters()
        if p.dtype in plain and type(p.data) is torch.Tensor and p.layout == torch.strided and p.is_contiguous()
    ]
    return Weights(sum(array.nbytes for array in arrays), arrays)


def _save_weights(job: Job) -> Path:
    sys.modules["torch"].save(job.network.subject.model.state_dict(), path := job.scratch / "weights.pt")
    return path


SOURCE = Source(
    name="module",
    noun="a torch module",
    open=_open,
    parameters=lambda model: function.parameters(model.forward),
    exports={
        "onnx": to_onnx.ROUTES,
        "torchscript": to_torchscript.ROUTES,
        "callable": (function.AS_IT_IS, function.from_its_file(_save_weights)),
    },
    weights=_weights,
    tensors="torch",
)
