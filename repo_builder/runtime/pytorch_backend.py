"""The embedded server's stand-in for NVIDIA's `pytorch` backend.

That backend has no setting for TF32, so libtorch's defaults hold here too: off for matrix products, on for cuDNN.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

from .aoti import load_package
from .loading import lasting_objects
from .serving import Responder, parameter
from .structure import Arrays
from .torchscript_binding import positions

if TYPE_CHECKING:
    import torch


def _is_on(config: dict[str, Any], switch: str) -> bool:
    text = config.get("parameters", {}).get(switch, {}).get("string_value", "")
    return text.lower() in ("true", "on", "1")


def _claim_device(args: dict[str, str]) -> torch.device:
    """The device that Triton gave this instance. A GPU becomes the current one, for tensors made on plain "cuda"."""
    import torch

    if args["model_instance_kind"] != "GPU":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"this instance is on a GPU, which torch {torch.__version__} cannot use. "
            "Install a torch with CUDA, or pass --device cpu"
        )
    device = torch.device("cuda", int(args["model_instance_device_id"]))
    torch.cuda.set_device(device)
    return device


def _compiled(path: Path, config: dict[str, Any], device: torch.device) -> Callable[[Arrays], Arrays]:
    """The `torch_aoti` platform, with its tensors named by position."""
    import torch

    package = load_package(path, device)
    inputs = [f"INPUT__{number}" for number in range(len(config["input"]))]
    outputs = {tensor["name"]: int(tensor["name"].removeprefix("OUTPUT__")) for tensor in config["output"]}

    def run(arrays: Arrays) -> Arrays:
        results = package([torch.from_numpy(arrays[name]).to(device) for name in inputs])
        return {name: results[position].cpu().numpy() for name, position in outputs.items()}

    return run


def _scripted(
    module: torch.jit.ScriptModule, config: dict[str, Any], device: torch.device
) -> Callable[[Arrays], Arrays]:
    """The `pytorch_libtorch` platform. NVIDIA's backend never calls eval(), so neither do we."""
    import torch

    arguments = [argument.name for argument in module.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    batching = config.get("sequence_batching") or {}
    states = batching.get("state", ())
    inputs = [tensor["name"] for tensor in (*config["input"], *batching.get("control_input", ()))]
    inputs += [state["input_name"] for state in states]
    inputs_in_order = [name for _, name in sorted(zip(positions(inputs, arguments), inputs, strict=True))]
    output_names = [tensor["name"] for tensor in config["output"]] + [state["output_name"] for state in states]
    outputs = dict(zip(output_names, positions(output_names), strict=True))
    optimise = not _is_on(config, "DISABLE_OPTIMIZED_EXECUTION")

    def run(arrays: Arrays) -> Arrays:
        with torch.inference_mode(), torch.jit.optimized_execution(optimise):  # type: ignore[attr-defined]
            results = module(*[torch.from_numpy(arrays[name]).to(device) for name in inputs_in_order])
        if isinstance(results, torch.Tensor):
            results = (results,)
        if not isinstance(results, tuple):
            raise TypeError(f"the model must return a tensor or a tuple of them, not {type(results).__name__}")
        return {name: results[position].detach().cpu().numpy() for name, position in outputs.items()}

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
        torch.backends.cudnn.enabled = not _is_on(config, "DISABLE_CUDNN")

        device = _claim_device(args)
        path = Path(pb_utils.get_model_dir(), config.get("default_model_filename") or "model.pt")
        if path.suffix == ".pt2":
            run = _compiled(path, config, device)
        elif args["model_instance_kind"] == "MODEL":  # it stays where it was saved, and moves its own inputs
            run = _scripted(torch.jit.load(path), config, device)
        else:
            run = _scripted(torch.jit.load(path, map_location=device), config, device)
        self._respond = Responder(config, run, fails_together=True)

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return self._respond(requests)
