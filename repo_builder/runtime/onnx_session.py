"""Open an ONNX model the way NVIDIA's backend does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

#: `optimization { graph { level } }` in a config. Any other level turns all optimisations on.
GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
NO_OPTIMISATION = 2
CUDA = "CUDAExecutionProvider"


def graph_file(path: Path) -> Path:
    """A model with external data is a folder that holds model.onnx and the data."""
    return path / "model.onnx" if path.is_dir() else path


def onnx_files(path: Path) -> dict[str, Path]:
    """An ONNX file, and then its external data files, by their relative names."""
    import onnx_ir as ir

    weights = [value.const_value for graph in ir.load(path).graphs() for value in graph.initializers.values()]
    names = [path.name, *sorted({str(t.location) for t in weights if isinstance(t, ir.ExternalTensor)})]
    return {name: path.parent / name for name in names}


def open_session(
    path: Path, *, level: int = 0, threads: int = 0, gpu: bool = False, spins: bool = True, **settings: Any
) -> Any:
    """`settings` are further attributes of SessionOptions. Threads that spin on would starve the next session."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL")
    )
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not spins:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    providers = [*[CUDA] * gpu, "CPUExecutionProvider"]
    return onnxruntime.InferenceSession(str(graph_file(path)), options, providers=providers)


def runner_of(session: Any, names: Sequence[str] = ()) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """The session as a function of named arrays. It gives these outputs, or all."""
    names = names or [output.name for output in session.get_outputs()]
    tensors = (*session.get_inputs(), *session.get_outputs())
    strings = {tensor.name for tensor in tensors if tensor.type == "tensor(string)"}

    def run(inputs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(names, session.run(names, inputs), strict=True))

    def converted(arrays: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
        """Triton has bytes, and ONNX Runtime's Python side str."""
        return arrays | {name: np.frompyfunc(convert, 1, 1)(arrays[name]) for name in strings.intersection(arrays)}

    return (lambda inputs: converted(run(converted(inputs, bytes.decode)), str.encode)) if strings else run


def numpy_dtype(onnx_type: str) -> str:
    """NumPy's name for a type such as "tensor(float)"."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64", "string": "object"}.get(name, name)
