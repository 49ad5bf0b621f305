"""The embedded server's stand-in for NVIDIA's `onnxruntime` backend."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from .onnx_session import NO_OPTIMISATION, numpy_dtype, open_session, runner_of
from .serving import Responder, parameter


def _model_path(config: dict[str, Any]) -> Path:
    return Path(pb_utils.get_model_dir(), config.get("default_model_filename") or "model.onnx")


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: Any) -> Any:
        """Like the native backend, read the tensors from the graph when the config lists none."""
        config = model_config.as_dict()
        if config["input"] and config["output"]:
            return model_config
        session = open_session(_model_path(config), level=NO_OPTIMISATION)
        for tensors, listed, add in (
            (session.get_inputs(), config["input"], model_config.add_input),
            (session.get_outputs(), config["output"], model_config.add_output),
        ):
            for tensor in [] if listed else tensors:
                dims = [size if isinstance(size, int) else -1 for size in tensor.shape]
                data_type = "TYPE_" + numpy_dtype(tensor.type).upper().replace("FLOAT", "FP").replace(
                    "OBJECT", "STRING"
                )
                add({"name": tensor.name, "data_type": data_type, "dims": dims[config["max_batch_size"] > 0 :]})
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        import onnxruntime  # not at the top: Triton also imports this file just to complete the config

        config, modes = json.loads(args["model_config"]), onnxruntime.ExecutionMode
        session = open_session(
            _model_path(config),
            level=config.get("optimization", {}).get("graph", {}).get("level", 0),
            threads=parameter(config, "intra_op_thread_count"),
            inter_op_num_threads=parameter(config, "inter_op_thread_count"),
            execution_mode=modes.ORT_PARALLEL if parameter(config, "execution_mode") == 1 else modes.ORT_SEQUENTIAL,
        )
        states = [state["output_name"] for state in (config.get("sequence_batching") or {}).get("state", ())]
        run = runner_of(session, [output["name"] for output in config["output"]] + states)
        self._respond = Responder(config, run, fails_together=True)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._respond(requests)
