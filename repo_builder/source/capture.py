"""Pickle a model so that it loads without the user's source tree, and without repo_builder."""

from __future__ import annotations

import dis
import io
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle

from repo_builder.runtime import model_files, onnx_session
from repo_builder.source.user_code import user_modules


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        return _reduce_file_model(item) or super().reducer_override(item)


def dumps(value: Any) -> bytes:
    """For a worker on this machine, which can import whatever the caller can."""
    content = io.BytesIO()
    _Pickler(content).dump(value)
    return content.getvalue()


def dump(value: Any, path: Path) -> set[str]:
    """Write `value` for a server, and return the top-level modules that loading and running it will import.

    If those include torch, the file is for `torch.load`; otherwise it is a plain pickle.
    """
    imported: set[str] = set()

    class Pickler(_Pickler):
        def reducer_override(self, item: Any) -> Any:
            imported.update(name.partition(".")[0] for name in _modules_behind(item))
            return super().reducer_override(item)

    for module in (*user_modules(), model_files, onnx_session):
        cloudpickle.register_pickle_by_value(module)
    if torch := sys.modules.get("torch"):  # torch.save streams the weights, where pickle would copy them all first
        torch.save(value, path, types.SimpleNamespace(Pickler=Pickler, __name__="cloudpickle"), pickle.HIGHEST_PROTOCOL)
    if "torch" not in imported:
        with path.open("wb") as file:
            Pickler(file).dump(value)
    return imported | {"cloudpickle"}


def _modules_behind(item: Any) -> list[str]:
    if isinstance(item, types.ModuleType):
        return [item.__name__]
    if isinstance(item, types.CodeType):
        return [step.argval for step in dis.get_instructions(item) if step.opname == "IMPORT_NAME"]
    named = item if isinstance(item, (type, types.FunctionType, types.BuiltinFunctionType)) else type(item)
    return [named.__module__] if isinstance(named.__module__, str) else []


def _reduce_file_model(item: Any) -> tuple[Any, ...] | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(item, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        content = io.BytesIO()
        torch.jit.save(item, content)
        return model_files.torchscript_from_bytes, (content.getvalue(),)
    if isinstance(item, model_files.OnnxFunction):
        return model_files.onnx_from_files, ({name: file.read_bytes() for name, file in onnx_files(item.path).items()},)
    return None


def onnx_files(path: Path) -> dict[str, Path]:
    """An ONNX file, and then its external data files, by their relative names."""
    import onnx_ir as ir

    weights = [value.const_value for graph in ir.load(path).graphs() for value in graph.initializers.values()]
    names = [path.name, *sorted({str(t.location) for t in weights if isinstance(t, ir.ExternalTensor)})]
    return {name: path.parent / name for name in names}
