"""The embedded server's stand-in for NVIDIA's `pytorch` backend."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from .aoti import load_package
from .loading import lasting_objects
from .serving import Responder, parameter
from .structure import Arrays
from .torchscript_binding import positions


def _compiled(path: Path, config: dict[str, Any]) -> Callable[[Arrays], Arrays]:
    """The `torch_aoti` platform, with its tensors named by position."""
    import torch

    package, outputs = load_package(path), [tensor["name"] for tensor in config["output"]]

    def run(arrays: Arrays) -> Arrays:
        results = package([torch.from_numpy(arrays[f"INPUT__{number}"]) for number in range(len(config["input"]))])
        return {name: results[int(name.removeprefix("OUTPUT__"))].numpy() for name in outputs}

    return run


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with lasting_objects():
            import torch  # not at the top: Triton also imports this file just to complete the config

        config = json.loads(args["model_config"])
        if threads := parameter(config, "INTRA_OP_THREAD_COUNT"):
            torch.set_num_threads(threads)
        if threads := parameter(config, "INTER_OP_THREAD_COUNT"):
            torch.set_num_interop_threads(threads)
        switch = config.get("parameters", {}).get("DISABLE_OPTIMIZED_EXECUTION", {}).get("string_value", "")
        optimise = switch.lower() not in ("true", "on", "1")

        # The native backend never calls eval(), so neither do we.
        path = Path(pb_utils.get_model_dir(), config.get("default_model_filename") or "model.pt")
        if path.suffix == ".pt2":
            self._respond = Responder(config, _compiled(path, config), fails_together=True)
            return
        module = torch.jit.load(path, map_location="cpu")
        arguments = [argument.name for argument in module.forward.schema.arguments[1:]]
        inputs, outputs = ([tensor["name"] for tensor in config[side]] for side in ("input", "output"))
        ordered = [name for _, name in sorted(zip(positions(inputs, arguments), inputs, strict=True))]
        picks = list(zip(outputs, positions(outputs), strict=True))

        def run(arrays: Arrays) -> Arrays:
            with torch.inference_mode(), torch.jit.optimized_execution(optimise):  # type: ignore[attr-defined]
                result = module(*[torch.from_numpy(arrays[name]) for name in ordered])
            results = (result,) if isinstance(result, torch.Tensor) else result
            if not isinstance(results, tuple):
                raise TypeError(f"the model must return a tensor or a tuple of them, not {type(result).__name__}")
            return {name: results[position].detach().numpy() for name, position in picks}

        self._respond = Responder(config, run, fails_together=True)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._respond(requests)
