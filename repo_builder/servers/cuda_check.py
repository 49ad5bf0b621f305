"""Find out whether this Python's torch and ONNX Runtime can use the GPU, as the embedded server's backends must.

A package's name does not tell: onnxruntime-gpu lists CUDA even where its libraries are missing. So each framework
does a small sum on the GPU. It does so in a process of its own, as in the server, by running this file.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from repo_builder.errors import brief
from repo_builder.servers.server import NO_USAGE_DATA

_FAULT = "cannot use the GPU: "
_PATIENCE = 300  # seconds; the first import of torch from a cold disk takes minutes


def _try_torch() -> None:
    import torch

    if not torch.version.cuda:
        raise RuntimeError(f"torch {torch.__version__} is built without CUDA")
    torch.ones(2, device="cuda").sum().item()  # a kernel too, since a build may have none for this GPU


def _try_onnxruntime() -> None:
    import numpy as np
    from onnxruntime.datasets import get_example

    from repo_builder.runtime.onnx_session import open_session

    session = open_session(Path(get_example("mul_1.onnx")), gpu=True, needs_gpu=True)
    (tensor,) = session.get_inputs()
    session.run(None, {tensor.name: np.ones(tensor.shape, np.float32)})


#: By the name of the Triton backend that the framework stands in for.
_TRIALS = {"pytorch": _try_torch, "onnxruntime": _try_onnxruntime}
FRAMEWORKS = {"pytorch": "torch", "onnxruntime": "ONNX Runtime"}
FIXES = {
    "pytorch": "Install a build of torch for this driver's CUDA",
    "onnxruntime": "Install onnxruntime-gpu in place of onnxruntime, for the same CUDA as torch",
}


def faults(visible_gpus: str) -> dict[str, str]:
    """For each backend whose framework cannot use these GPUs, why not."""
    with ThreadPoolExecutor() as pool:
        trials = {backend: pool.submit(_fault_of, backend, visible_gpus) for backend in _TRIALS}
    return {
        backend: f"{FRAMEWORKS[backend]} {_FAULT}{trial.result()}"
        for backend, trial in trials.items()
        if trial.result()
    }


def _fault_of(backend: str, visible_gpus: str) -> str | None:
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__, backend],
            cwd=Path(__file__).parents[2],  # where it finds this package, and none of the user's files
            env=dict(NO_USAGE_DATA | os.environ, CUDA_VISIBLE_DEVICES=visible_gpus),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"it did not answer within {_PATIENCE} s"
    if done.returncode == 0:
        return None
    _, raised, message = done.stderr.rpartition(_FAULT)
    if not raised:
        return f"it crashed, with status {done.returncode}"
    return brief(message, 300).rstrip(".")


def _main(arguments: Sequence[str]) -> None:
    try:
        _TRIALS[arguments[0]]()
    except Exception as error:
        sys.exit(f"{_FAULT}{str(error) or type(error).__name__}")


if __name__ == "__main__":
    _main(sys.argv[1:])
