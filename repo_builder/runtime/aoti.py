"""Load an AOTInductor package the way NVIDIA's backend does: with libtorch's own loader, and flat tensors."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def load_package(path: Path, device: torch.device | None = None) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """The package as a function of tensors. Without `device`, it runs on the kind that it was compiled for."""
    import torch

    index = -1  # the current GPU, or the CPU
    if device is not None and device.index is not None:
        index = device.index
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, index)
    compiled_for = loader.get_metadata()["AOTI_DEVICE_KEY"]
    if device is not None and compiled_for != device.type:  # its code would read the wrong memory, and crash
        raise ValueError(f"the package was compiled for {compiled_for}, and this instance is on {device.type}")
    return loader.run
