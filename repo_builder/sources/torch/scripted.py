"""TorchScript, loaded or in a file, as the model or as a --candidate."""

from __future__ import annotations

import copy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from repo_builder.interfaces import ConversionError, Exported, Job, Parameters, Route
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Node, outline, tensors
from repo_builder.sources import function
from repo_builder.sources.torch import module, to_onnx, to_torchscript
from repo_builder.sources.torch.flat_module import flat_module
from repo_builder.worker.user_code import running

_ADVICE = "For a checkpoint, load it in get_model() and return that."


def _open(given: Any) -> Any:
    if isinstance(given, Path):
        import torch

        with running(f"{given.name} is not a TorchScript file", _ADVICE):
            given = torch.jit.load(given, map_location="cpu")
    is_scripted = sys.modules.get("torch") and isinstance(given, sys.modules["torch"].jit.ScriptModule)
    return module.SOURCE.open(given) if is_scripted else None


def _parameters(model: Any) -> Parameters:
    arguments = model.forward.schema.arguments[1:]
    return Parameters(
        positional=[a.name for a in arguments if not a.kwarg_only],
        names=[a.name for a in arguments],
        required=[a.name for a in arguments if not a.has_default_value()],
        defaults={a.name: a.default_value for a in arguments if function.is_plain(a.default_value)},
    )


def _from_file(job: Job) -> Exported:
    """The file may take the native call, or the flat tensors in order. Its outputs pair by key, else in order."""
    import torch

    model = torch.jit.load(job.file, map_location="cpu").eval()
    layout = copy.deepcopy(job.signature.layout)
    if not set(layout["call"]["keys"]) <= set(_parameters(model).names):
        layout.update(_flat_call([node for _, node in tensors(layout["call"])], _parameters(model).positional))
    result = outline(NativeModel(model, layout, job.network.native.classes).call(job.example()), "result", {})
    theirs, ours = dict(tensors(result)), dict(tensors(layout["result"]))
    if not ours.keys() <= theirs.keys() and len(ours) != len(theirs):
        raise ConversionError(f"the file returns {len(theirs)} tensors, and the model {len(ours)}")
    for node in theirs.values():
        node["name"] = ""
    for position, (path, node) in enumerate(ours.items()):
        match = theirs[path] if ours.keys() <= theirs.keys() else list(theirs.values())[position]
        match.update(name=node["name"], squeezed=node.get("squeezed"))
    return Exported(flat_module(job, script=True, model=model, layout={**layout, "result": result}))


def _flat_call(leaves: list[Node], names: list[str]) -> Node:
    if len(names) < len(leaves):
        raise ConversionError(f"the file takes {len(names)} arguments, and the model {len(leaves)} tensors")
    return {
        "parameters": {"positional": names, "rest": None, "by_position": len(leaves)},
        "call": {"type": "dict", "keys": names[: len(leaves)], "items": leaves},
    }


SOURCE = replace(
    module.SOURCE,
    name="torchscript",
    noun="a TorchScript model",
    open=_open,
    parameters=_parameters,
    exports={
        "onnx": (Route("", to_onnx.scripted),),
        "torchscript": (Route("", to_torchscript.scripted),),
        "callable": (function.AS_IT_IS,),
    },
    from_file={"torchscript": _from_file},
)
