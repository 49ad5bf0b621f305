"""Load an AOTInductor package the way NVIDIA's backend does: with libtorch's own loader, and flat tensors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

#: Names a folder that is removed once this process has ended, however it ends.
SCRATCH_VARIABLE = "BUILD_REPO_SCRATCH"


def load_package(path: Path, device: torch.device | None = None) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """The package as a function of tensors. Without `device`, it runs on the kind that it was compiled for."""
    import torch

    index = -1  # the current GPU, or the CPU
    if device is not None and device.index is not None:
        index = device.index
    with _unpacking_into_scratch():
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, index)
    compiled_for = loader.get_metadata()["AOTI_DEVICE_KEY"]
    if device is not None and compiled_for != device.type:  # its code would read the wrong memory, and crash
        raise ValueError(f"the package was compiled for {compiled_for}, and this instance is on {device.type}")
    return loader.run


@contextlib.contextmanager
def _unpacking_into_scratch() -> Iterator[None]:
    """The loader unpacks the whole model under TMPDIR, and leaves it there if the process is killed, or is a fork."""
    scratch = os.environ.get(SCRATCH_VARIABLE)
    if not scratch:
        yield
        return
    Path(scratch).mkdir(mode=0o700, exist_ok=True)
    before = os.environ.get("TMPDIR")
    os.environ["TMPDIR"] = scratch
    try:
        yield
    finally:
        if before is None:
            del os.environ["TMPDIR"]
        else:
            os.environ["TMPDIR"] = before
