"""A program from `torch.export`: in a .pt2 file, loaded, or as its module."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import weakref
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from repo_builder.errors import UsageError
from repo_builder.interfaces import Exported, Input, Job, LoadedModel, Parameters, Route
from repo_builder.options import ModelOptions
from repo_builder.runtime import model_files
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays
from repo_builder.sources.torch import module
from repo_builder.worker.user_code import running

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule

#: By their modules, which cannot be pickled.
_programs: weakref.WeakKeyDictionary[object, ExportedProgram] = weakref.WeakKeyDictionary()


def _read(given: Path | str, options: ModelOptions) -> ExportedProgram | None:
    if not (isinstance(given, Path) and given.suffix.lower() == ".pt2"):
        return None
    import torch

    advice = "Save it with torch.export.save, in this version of torch. If it holds a pickle, that needs --trust-code."
    with running(f"{given.name} cannot be loaded", advice), contextlib.ExitStack() as stack:
        if _holds_code(given) and not options.trust_code:
            raise UsageError(f"{given.name} holds a pickle or compiled code. To run that, pass --trust-code.")
        if not options.trust_code:
            stack.enter_context(mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"))
        return torch.export.load(given)


def _holds_code(file: Path) -> bool:
    with zipfile.ZipFile(file) as archive:
        return any("_obj_" in name or "/aotinductor/" in name for name in archive.namelist())


def _open(given: object) -> object:
    torch = sys.modules.get("torch")
    if not torch:
        return None
    if isinstance(given, torch.export.ExportedProgram):
        program = given
        given = program.module()
        _programs[given] = program
    if isinstance(given, torch.fx.GraphModule) and hasattr(given, "range_constraints"):
        return module.SOURCE.open(given)
    return None


def _parameters(model: Any) -> Parameters:
    """It must be called as it was when it was exported."""
    call = model._in_spec
    args, _ = sys.modules["torch"].utils._pytree.tree_unflatten(range(call.num_leaves), call)
    return replace(module.SOURCE.parameters(model), unnamed=len(args))


def _adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    """If each argument is one tensor, the graph has its type and shape."""
    model: GraphModule = loaded_model.model
    names = loaded_model.source.parameters(model).names
    values = [node.meta.get("val") for node in model.graph.nodes if node.op == "placeholder"]
    is_flat = len(names) == len(values) and all(hasattr(value, "shape") for value in values)
    if not is_flat or "get_preprocess" in loaded_model.code.hooks:
        return loaded_model
    shapes = [tuple(size if isinstance(size, int) else -1 for size in value.shape) for value in values]
    dtypes = [str(value.dtype).removeprefix("torch.") for value in values]
    return loaded_model.with_inputs(map(Input, names, dtypes, shapes))


def _identity(native: NativeModel, _: Arrays) -> object:
    """The code and the constant tensors of each of its graphs, its weights, and the sizes that it takes."""
    model = native.model
    graphs = []
    for part in model.modules():
        constants = [value for value in vars(part).values() if hasattr(value, "requires_grad")]
        graphs.append((getattr(part, "code", None), constants))
    return graphs, [*model.parameters(), *model.buffers()], str(model.range_constraints)


@dataclass(frozen=True)
class _Stored:
    """A saved program, which is unpickled as its module."""

    content: bytes

    def __reduce__(self) -> tuple[object, ...]:
        return model_files.program_from_bytes, (self.content, True)


def _as_stored(job: Job) -> Exported:
    program = _programs.get(job.network.loaded_model.model)
    if program is None:  # get_model() gave the module, so the server must call that too
        return module.SOURCE.exports["callable"][-1].make(job)
    content = io.BytesIO()
    sys.modules["torch"].export.save(program, content)
    return Exported(replace(job.network.native, model=_Stored(content.getvalue())))


def _is_scripting(route: Route) -> bool:
    """Whether it is a module's first route to TorchScript, which compiles its source."""
    return not route.label and not route.when.round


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
        "torchscript": tuple(route for route in module.SOURCE.exports["torchscript"] if not _is_scripting(route)),
        "program": module.SOURCE.exports["program"],
        "callable": (Route("", _as_stored),),
    },
)
