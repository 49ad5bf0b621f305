"""Open an ONNX model the way NVIDIA's backend does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

#: `optimization { graph { level } }` in a config. Any other level turns all optimisations on.
GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
NO_OPTIMISATION = 2


def graph_file(path: Path) -> Path:
    """A model with external data is a folder that holds model.onnx and the data."""
    return path / "model.onnx" if path.is_dir() else path


def open_session(
    path: Path, *, level: int = 0, threads: int = 0, inter_threads: int = 0, parallel: bool = False
) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL")
    )
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = inter_threads
    options.log_severity_level = 3
    if parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    return onnxruntime.InferenceSession(str(graph_file(path)), options, providers=["CPUExecutionProvider"])


def run_session(session: Any, names: list[str], inputs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, session.run(names, inputs), strict=True))


def numpy_dtype(onnx_type: str) -> str:
    """NumPy's name for a type such as "tensor(float)"."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64"}.get(name, name)
