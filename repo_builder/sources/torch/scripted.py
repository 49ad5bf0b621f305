"""TorchScript, loaded or in a file, as the model or as a --candidate."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from repo_builder.interfaces import Parameters, Route
from repo_builder.sources import function
from repo_builder.sources.torch import module, saved
from repo_builder.worker.user_code import running

_ADVICE = "Save it with torch.jit.save, or load it in a Python file's get_model()."


def _open(given: object) -> object:
    if isinstance(given, Path):
        import torch

        with running(f"{given.name} is not a TorchScript file", _ADVICE):
            given = torch.jit.load(given, map_location="cpu")
    if sys.modules.get("torch") and isinstance(given, sys.modules["torch"].jit.ScriptModule):
        return module.SOURCE.open(given)
    return None


def parameters(model: Any) -> Parameters:
    """From the schema of a ScriptModule's `forward`."""
    _self, *arguments = model.forward.schema.arguments
    return Parameters(
        positional=[argument.name for argument in arguments if not argument.kwarg_only],
        names=[argument.name for argument in arguments],
        required=[argument.name for argument in arguments if not argument.has_default_value()],
        defaults={
            argument.name: argument.default_value for argument in arguments if function.is_plain(argument.default_value)
        },
    )


SOURCE = replace(
    module.SOURCE,
    name="torchscript",
    noun="a TorchScript model",
    open=_open,
    read=saved.read,
    suffixes=(".pt", ".pth", ".ts", ".torchscript"),
    parameters=parameters,
    decisions=None,  # they are all in its graph
    exports={
        "onnx": (Route("", module.to_onnx("legacy", script=True)),),
        "torchscript": (Route("", module.to_torchscript("scripted")),),
        "callable": (function.AS_IT_IS,),
    },
    from_file={"torchscript": module.to_torchscript("from_file")},
)
