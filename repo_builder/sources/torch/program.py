"""A program from `torch.export`: in a .pt2 file, loaded, or as its module."""

import contextlib
import io
import os
import sys
import weakref
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from repo_builder.errors import UsageError
from repo_builder.interfaces import Exported, Input, Job, LoadedModel, Parameters, Route
from repo_builder.options import ModelOptions
from repo_builder.runtime import model_files
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays
from repo_builder.sources.torch import module
from repo_builder.worker.user_code import running

_programs = weakref.WeakKeyDictionary[Any, Any]()  # by their modules, which cannot be pickled


def _read(given: Path | str, options: ModelOptions) -> Any:
    if not (isinstance(given, Path) and given.suffix.lower() == ".pt2"):
        return None
    import torch

    advice = "Save it with torch.export.save, in this version of torch. If it holds a pickle, that needs --trust-code."
    plain = mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")
    with running(f"{given.name} cannot be loaded", advice), contextlib.nullcontext() if options.trust_code else plain:
        with zipfile.ZipFile(given) as archive:
            if not options.trust_code and any(
                "_obj_" in name or "/aotinductor/" in name for name in archive.namelist()
            ):
                raise UsageError(f"{given.name} holds a pickle or compiled code. To run that, pass --trust-code.")
        return torch.export.load(given)


def _open(given: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(given, torch.export.ExportedProgram):
        program, given = given, given.module()
        _programs[given] = program
    is_program = torch and isinstance(given, torch.fx.GraphModule) and hasattr(given, "range_constraints")
    return module.SOURCE.open(given) if is_program else None


def _parameters(model: Any) -> Parameters:
    """It must be called as it was when it was exported."""
    args, _ = sys.modules["torch"].utils._pytree.tree_unflatten(range(model._in_spec.num_leaves), model._in_spec)
    return replace(module.SOURCE.parameters(model), unnamed=len(args))


def _adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    """If each argument is one tensor, the graph has its type and shape."""
    names = loaded_model.source.parameters(loaded_model.model).names
    values = [node.meta.get("val") for node in loaded_model.model.graph.nodes if node.op == "placeholder"]
    if (
        len(names) != len(values)
        or not all(hasattr(v, "shape") for v in values)
        or "get_preprocess" in loaded_model.code.hooks
    ):
        return loaded_model
    shapes = [tuple(size if isinstance(size, int) else -1 for size in value.shape) for value in values]
    dtypes = [str(value.dtype).removeprefix("torch.") for value in values]
    return replace(loaded_model, io=replace(loaded_model.io, inputs=tuple(map(Input, names, dtypes, shapes))))


def _identity(native: NativeModel, _: Arrays) -> object:
    parts = [(getattr(part, "code", None), vars(part)) for part in native.model.modules()]
    held = [(code, [value for value in own.values() if hasattr(value, "requires_grad")]) for code, own in parts]
    return held, [*native.model.parameters(), *native.model.buffers()], str(native.model.range_constraints)


@dataclass(frozen=True)
class _Stored:
    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return model_files.program_from_bytes, (self.content, True)


def _as_stored(job: Job) -> Exported:
    if (program := _programs.get(job.network.loaded_model.model)) is None:
        return module.SOURCE.exports["callable"][-1].make(job)
    sys.modules["torch"].export.save(program, content := io.BytesIO())
    return Exported(replace(job.network.native, model=_Stored(content.getvalue())))


SOURCE = replace(
    module.SOURCE,
    name="program",
    noun="an exported program",
    open=_open,
    parameters=_parameters,
    suffixes=(".pt2",),
    read=_read,
    adapt=_adapt,
    identity=_identity,
    exports={
        "onnx": tuple(route for route in module.SOURCE.exports["onnx"] if route.label != "script"),
        "torchscript": tuple(
            route for route in module.SOURCE.exports["torchscript"] if route.label or route.when.round
        ),
        "program": module.SOURCE.exports["program"],
        "callable": (Route("", _as_stored),),
    },
)
