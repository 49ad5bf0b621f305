"""What CTranslate2 needs, and cannot do, on a GPU. The build reads this too, so it imports no engine."""

from __future__ import annotations

import contextlib
import ctypes
from importlib import metadata

#: It can choose among at most this many best tokens. Its top-p kernel takes 8,192, but the top-k kernel
#: before that needs 8 bytes for each of a block's 48 KiB of shared memory.
GPU_TOP_K = 4096
CUBLAS_PACKAGE = "nvidia-cublas-cu12"
_CUBLAS = ("libcublasLt.so.12", "libcublas.so.12")  # the second needs the first


def load_cublas() -> None:
    """CTranslate2 opens CUDA 12's cuBLAS by name, which an image of CUDA 13 lacks.

    pip's copy is on no search path. Once it has been loaded by its path, the name finds it.
    """
    paths = {}
    with contextlib.suppress(metadata.PackageNotFoundError):
        paths = {file.name: str(file.locate()) for file in metadata.files(CUBLAS_PACKAGE) or ()}
    for name in _CUBLAS:
        try:
            ctypes.CDLL(paths.get(name, name))
        except OSError:
            raise ImportError(
                f"CTranslate2 needs cuBLAS 12 on a GPU. Run `pip install {CUBLAS_PACKAGE}` where Triton runs."
            ) from None
