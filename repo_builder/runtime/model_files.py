"""Models that arrive as files, made callable and picklable like any other."""

from __future__ import annotations

import functools
import io
import os
import tempfile
from pathlib import Path
from typing import Any

from .onnx_session import NO_OPTIMISATION, open_session


class OnnxFunction:
    """An ONNX file as a function of its inputs. The graph as written is the reference, so nothing is optimised.

    With `by_row`, a graph that takes one row is run once for each.
    """

    by_row = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sessions = functools.cache(lambda _: open_session(path, level=NO_OPTIMISATION))

    @property
    def session(self) -> Any:
        return self._sessions(os.getpid())  # a session's threads do not survive a fork

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        import numpy as np

        inputs = {**{i.name: value for i, value in zip(self.session.get_inputs(), args, strict=False)}, **kwargs}
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        names = [output.name for output in self.session.get_outputs()]
        if not self.by_row:
            return dict(zip(names, self.session.run(names, arrays), strict=True))
        rows = (dict(zip(arrays, row, strict=True)) for row in zip(*(a[:, None] for a in arrays.values()), strict=True))
        answers = zip(*(self.session.run(names, row) for row in rows), strict=True)
        return dict(zip(names, map(np.concatenate, answers), strict=True))


def onnx_from_files(files: dict[str, bytes], by_row: bool = False) -> OnnxFunction:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        function = OnnxFunction(Path(folder, next(iter(files))))
        _, function.by_row = function.session, by_row
    return function


def torchscript_from_bytes(content: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(content), map_location="cpu")


def program_from_bytes(content: bytes, as_module: bool = False) -> Any:
    import torch

    program = torch.export.load(io.BytesIO(content))
    return program.module() if as_module else program
