"""Pickle a model so that it loads without the user's source tree, and without repo_builder."""

import contextlib
import dis
import functools
import importlib
import inspect
import io
import os
import pickle
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from repo_builder import runtime
from repo_builder.runtime import model_files, onnx_session, parametrised, stages
from repo_builder.worker.portable import Sources
from repo_builder.worker.user_code import is_users, user_modules

_CACHED = type(functools.cache(len))
_watching: list[set[str]] = []


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, types.ModuleType) and type(item) is not types.ModuleType:
            # cloudpickle takes torch.classes along with any function that has torch and an attribute of that name.
            return importlib.import_module, (item.__name__,)
        reduced = _reduce_file_model(item) or _reduce_cached(item) or _reduce_parametrised(item)
        return reduced or super().reducer_override(item)


def dumps(value: object) -> bytes:
    """For a worker on this machine, which can import whatever the caller can."""
    content = io.BytesIO()
    Pickler(content).dump(value)
    return content.getvalue()


def dump(value: object, path: Path, sources: Sources | None = None) -> set[str]:
    """Write `value` for a server, and return the top-level modules that loading and running it will import.

    If those include torch, the file is for `torch.load`; otherwise it is a plain pickle. With `sources`, functions are
    stored as their source.
    """
    imported: set[str] = set()

    class Noting(Pickler):
        def reducer_override(self, item: Any) -> Any:
            imported.update(name.partition(".")[0] for name in _modules_behind(item))
            reduced = super().reducer_override(item)
            if isinstance(item, type) and isinstance(reduced, tuple) and len(reduced) > 2:
                # By value, with a random id by which other pickles could find it. That would change each build's files.
                make, (*arguments, _, extra), *rest = reduced
                reduced = make, (*arguments, None, extra), *rest
            return sources.reduce(item, reduced) if sources else reduced

    for module in (*user_modules(), runtime):  # stock Triton can import neither
        cloudpickle.register_pickle_by_value(module)
    if torch := sys.modules.get("torch"):  # torch.save streams the weights, where pickle would copy them all first
        torch.save(value, path, types.SimpleNamespace(Pickler=Noting, __name__="cloudpickle"), pickle.HIGHEST_PROTOCOL)
    if "torch" not in imported:
        with path.open("wb") as file:
            Noting(file).dump(value)
    return imported | {"cloudpickle"}


def _modules_behind(item: object) -> list[str]:
    if isinstance(item, types.ModuleType):
        return [item.__name__]
    if isinstance(item, types.CodeType):
        return [step.argval for step in dis.get_instructions(item) if step.opname == "IMPORT_NAME"]
    named = item if isinstance(item, (type, types.FunctionType, types.BuiltinFunctionType)) else type(item)
    return [named.__module__] if isinstance(named.__module__, str) else []


def _reduce_cached(item: Any) -> tuple[object, ...] | None:
    """pickle stores a function under `functools.cache` by name. One that has loaded something is stored with that."""
    if type(item) is functools.cached_property:  # before Python 3.12 it holds a lock
        return functools.cached_property, (item.func,), {"attrname": item.attrname}
    if type(item) is not _CACHED:
        return None
    code = getattr(getattr(item, "__wrapped__", None), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return None
    if item.cache_info().currsize and not inspect.signature(item).parameters:
        return stages.returning, (item(),)
    return stages.cached, (item.__wrapped__, item.cache_parameters())


def _reduce_parametrised(item: object) -> tuple[object, ...] | None:
    """torch gives a module with a parametrised weight a class of its own, which refuses to be pickled."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(item, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(item)):
        return None
    original = torch.nn.utils.parametrize.type_before_parametrizations(item)
    return parametrised.blank, (original, list(item.parametrizations)), vars(item)


@contextlib.contextmanager
def files_read() -> Iterator[set[str]]:
    """The data files that Python code opens for reading in this block, as it names them, apart from libraries'."""
    _start_watching()
    read: set[str] = set()
    _watching.append(read)
    try:
        yield read
    finally:
        _watching.pop()
        read -= {name for name in read if not _is_data(Path(name).resolve())}


def _is_data(path: Path) -> bool:
    system = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/etc", "/usr", str(Path(__file__).parents[1]))
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, system))
    return path.is_file() and path.suffix not in (".py", ".pyc") and not installed


@functools.cache
def _start_watching() -> None:
    """Once, since an audit hook cannot be removed."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watching or event != "open":
            return
        file, _mode, flags = arguments
        if not isinstance(file, int) and flags & os.O_ACCMODE == os.O_RDONLY:
            _watching[-1].add(os.fsdecode(file))

    sys.addaudithook(note)


def _reduce_file_model(item: object) -> tuple[object, ...] | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(item, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        content = io.BytesIO()
        torch.jit.save(item, content)
        return model_files.torchscript_from_bytes, (content.getvalue(),)
    if torch and isinstance(item, torch.export.ExportedProgram):
        content = io.BytesIO()
        torch.export.save(item, content)
        return model_files.program_from_bytes, (content.getvalue(),)
    if isinstance(item, model_files.OnnxFunction):
        files = onnx_session.onnx_files(item.path)
        return model_files.onnx_from_files, ({name: file.read_bytes() for name, file in files.items()}, item.by_row)
    return None
