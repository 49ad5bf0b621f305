"""One file per backend, and the table that lists them.

The parent process reads the table, so these files import torch and ONNX only inside the functions that workers run.
"""

from repo_builder.backends import onnx, python, tensorrt, torchscript
from repo_builder.interfaces import Backend

TABLE: dict[str, Backend] = {
    backend.name: backend for backend in (onnx.BACKEND, torchscript.BACKEND, tensorrt.BACKEND, python.BACKEND)
}
