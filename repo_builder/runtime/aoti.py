"""Load an AOTInductor package the way NVIDIA's backend does: with libtorch's own loader, and flat tensors."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load_package(path: Path) -> Callable[[list[Any]], list[Any]]:
    import torch

    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1).run
