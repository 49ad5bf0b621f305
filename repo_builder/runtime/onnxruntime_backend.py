"""The embedded server's stand-in for NVIDIA's `onnxruntime` backend."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

from .onnx_session import NO_OPTIMISATION, numpy_dtype, open_session, runner_of
from .serving import Responder, parameter

if TYPE_CHECKING:
    from onnxruntime import NodeArg

#: Options of the CUDA provider that NVIDIA's backend takes from the config's `parameters` alone. It sets these
#: defaults even over an accelerator's own values.
_CUDA_DEFAULTS = {
    "cudnn_conv_algo_search": "0",
    "arena_extend_strategy": "0",
    "gpu_mem_limit": str(2**64 - 1),
    "do_copy_in_default_stream": "1",
}
#: The provider has names for what a config gives as a number.
_CUDA_CHOICES = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
}


def _model_path(config: dict[str, Any]) -> Path:
    return Path(pb_utils.get_model_dir(), config.get("default_model_filename") or "model.onnx")


def _cuda_options(config: dict[str, Any], device_id: str) -> dict[str, str]:
    """What NVIDIA's backend would give the CUDA provider. So TF32 is on unless the config has `use_tf32` at 0."""
    options: dict[str, str] = {}
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    for accelerator in accelerators.get("gpu_execution_accelerator", ()):
        if accelerator["name"] != "cuda":
            raise ValueError(f"the embedded Triton has no {accelerator['name']} accelerator. Use --server container")
        options.update({key: value for key, value in accelerator.get("parameters", {}).items() if value})
    for key, default in _CUDA_DEFAULTS.items():
        options[key] = config.get("parameters", {}).get(key, {}).get("string_value", default)
    for key, names in _CUDA_CHOICES.items():
        if options[key] not in names:
            raise ValueError(f"unsupported {key} value '{options[key]}' is requested")
        options[key] = names[options[key]]
    options["device_id"] = device_id
    return options


def _config_entry(tensor: NodeArg, is_batched: bool) -> dict[str, object]:
    dims = [size if isinstance(size, int) else -1 for size in tensor.shape]
    if is_batched:
        dims = dims[1:]
    data_type = numpy_dtype(tensor.type).upper().replace("FLOAT", "FP").replace("OBJECT", "STRING")
    return {"name": tensor.name, "data_type": f"TYPE_{data_type}", "dims": dims}


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        """Like the native backend, read the tensors from the graph when the config lists none."""
        config = model_config.as_dict()
        if config["input"] and config["output"]:
            return model_config
        session = open_session(_model_path(config), level=NO_OPTIMISATION)
        is_batched = config["max_batch_size"] > 0
        if not config["input"]:
            for tensor in session.get_inputs():
                model_config.add_input(_config_entry(tensor, is_batched))
        if not config["output"]:
            for tensor in session.get_outputs():
                model_config.add_output(_config_entry(tensor, is_batched))
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        import onnxruntime  # not at the top: Triton also imports this file just to complete the config

        config = json.loads(args["model_config"])
        mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
        if parameter(config, "execution_mode") == 1:
            mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        on_gpu = args["model_instance_kind"] == "GPU"
        session = open_session(
            _model_path(config),
            level=config.get("optimization", {}).get("graph", {}).get("level", 0),
            threads=parameter(config, "intra_op_thread_count"),
            gpu=on_gpu,
            needs_gpu=on_gpu,
            cuda_options=_cuda_options(config, args["model_instance_device_id"]) if on_gpu else None,
            inter_op_num_threads=parameter(config, "inter_op_thread_count"),
            execution_mode=mode,
        )
        states = (config.get("sequence_batching") or {}).get("state", ())
        outputs = [output["name"] for output in config["output"]] + [state["output_name"] for state in states]
        self._respond = Responder(config, runner_of(session, outputs), fails_together=True)

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return self._respond(requests)
