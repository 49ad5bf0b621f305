"""Open an ONNX model the way NVIDIA's backend does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from .structure import Arrays

#: `optimization { graph { level } }` in a config. Any other level turns all optimisations on.
GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
NO_OPTIMISATION = 2
CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"


def graph_file(path: Path) -> Path:
    """A model with external data is a folder that holds model.onnx and the data."""
    return path / "model.onnx" if path.is_dir() else path


def onnx_files(path: Path) -> dict[str, Path]:
    """An ONNX file, and then its external data files, by their relative names."""
    import onnx_ir as ir

    weights = [value.const_value for graph in ir.load(path).graphs() for value in graph.initializers.values()]
    data_files = {str(weight.location) for weight in weights if isinstance(weight, ir.ExternalTensor)}
    return {name: path.parent / name for name in [path.name, *sorted(data_files)]}


def open_session(
    path: Path,
    *,
    level: int = 0,
    threads: int = 0,
    gpu: bool = False,
    needs_gpu: bool = False,
    cuda_options: Mapping[str, str] | None = None,
    spins: bool = True,
    **settings: object,
) -> InferenceSession:
    """Open a graph. `settings` are further attributes of SessionOptions.

    With `gpu`, ONNX Runtime uses CUDA if it can, and otherwise the CPU. `needs_gpu` makes the latter an error.
    `spins=False` rests its threads between runs, so that they don't starve another session.
    """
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
    file = str(graph_file(path))
    if not gpu:
        return onnxruntime.InferenceSession(file, options, providers=[_CPU])

    if needs_gpu and CUDA not in onnxruntime.get_available_providers():
        raise RuntimeError(f"onnxruntime {onnxruntime.__version__} is built without CUDA")
    if hasattr(onnxruntime, "preload_dlls"):  # from 1.21
        onnxruntime.preload_dlls()  # the CUDA libraries that pip installs are on no search path
    providers = [(CUDA, dict(cuda_options or {})), _CPU]
    session = onnxruntime.InferenceSession(file, options, providers=providers, enable_fallback=not needs_gpu)
    if needs_gpu:
        if CUDA not in session.get_providers():  # a library that does not load is only logged
            raise RuntimeError(f"onnxruntime {onnxruntime.__version__} cannot start CUDA, and would run on the CPU")
        session.disable_fallback()  # or it would move to the CPU after a failed run
    return session


def runner_of(session: InferenceSession, names: Sequence[str] = ()) -> Callable[[Arrays], Arrays]:
    """The session as a function of named arrays. It gives these outputs, or all."""
    names = names or [output.name for output in session.get_outputs()]
    tensors = (*session.get_inputs(), *session.get_outputs())
    strings = {tensor.name for tensor in tensors if tensor.type == "tensor(string)"}

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    def converted(arrays: Arrays, convert: Callable[..., str | bytes]) -> Arrays:
        return arrays | {name: np.frompyfunc(convert, 1, 1)(arrays[name]) for name in strings.intersection(arrays)}

    def run_with_strings(inputs: Arrays) -> Arrays:
        """Triton has bytes, and ONNX Runtime's Python side has str."""
        outputs = run(converted(inputs, bytes.decode))
        return converted(outputs, str.encode)

    return run_with_strings if strings else run


def numpy_dtype(onnx_type: str) -> str:
    """NumPy's name for a type such as "tensor(float)"."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64", "string": "object"}.get(name, name)
