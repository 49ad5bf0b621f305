"""Models that arrive as files, made callable and picklable like any other."""

from __future__ import annotations

import functools
import io
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from .onnx_session import NO_OPTIMISATION, open_session

if TYPE_CHECKING:
    import torch
    from onnxruntime import InferenceSession

    from .structure import Arrays


class OnnxFunction:
    """An ONNX file as a function of its inputs. The graph as written is the reference, so nothing is optimised.

    With `by_row`, a graph that takes one row is run once for each.
    """

    by_row = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sessions = functools.cache(lambda _: open_session(path, level=NO_OPTIMISATION))

    @property
    def session(self) -> InferenceSession:
        return self._sessions(os.getpid())  # a session's threads do not survive a fork

    def __call__(self, *args: object, **kwargs: object) -> Arrays:
        import numpy as np

        input_names = [tensor.name for tensor in self.session.get_inputs()]
        inputs = dict(zip(input_names, args, strict=False)) | kwargs
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        names = [tensor.name for tensor in self.session.get_outputs()]
        if not self.by_row:
            return dict(zip(names, self.session.run(names, arrays), strict=True))
        rows = zip(*(array[:, None] for array in arrays.values()), strict=True)  # each a batch of one
        answers = [self.session.run(names, dict(zip(arrays, row, strict=True))) for row in rows]
        outputs = [np.concatenate(pieces) for pieces in zip(*answers, strict=True)]
        return dict(zip(names, outputs, strict=True))


def onnx_from_files(files: dict[str, bytes], by_row: bool = False) -> OnnxFunction:
    """The first file is the graph, and any others hold its weights."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        function = OnnxFunction(Path(folder, next(iter(files))))
        function.by_row = by_row
        _ = function.session  # opened while the files exist
    return function


def torchscript_from_bytes(content: bytes) -> object:
    import torch

    return torch.jit.load(io.BytesIO(content), map_location="cpu")


def program_from_bytes(content: bytes, as_module: bool = False) -> torch.export.ExportedProgram | torch.nn.Module:
    import torch

    program = torch.export.load(io.BytesIO(content))
    if as_module:
        return program.module()
    return program
