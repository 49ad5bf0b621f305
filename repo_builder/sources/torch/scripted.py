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


def _open(given: Any) -> Any:
    if isinstance(given, Path):
        import torch

        with running(f"{given.name} is not a TorchScript file", _ADVICE):
            given = torch.jit.load(given, map_location="cpu")
    is_scripted = sys.modules.get("torch") and isinstance(given, sys.modules["torch"].jit.ScriptModule)
    return module.SOURCE.open(given) if is_scripted else None


def parameters(model: Any) -> Parameters:
    arguments = model.forward.schema.arguments[1:]
    return Parameters(
        positional=[a.name for a in arguments if not a.kwarg_only],
        names=[a.name for a in arguments],
        required=[a.name for a in arguments if not a.has_default_value()],
        defaults={a.name: a.default_value for a in arguments if function.is_plain(a.default_value)},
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
