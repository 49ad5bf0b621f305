"""Stands before a hand-written Python model for a while, and tells the recorder of each request that it makes.

It is copied alone into the model's version folder, with a JSON file of the same name.
"""

from __future__ import annotations

import base64
import contextlib
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

_FACTS = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
_Request = importlib.import_module("c_python_backend_utils").InferenceRequest  # pb_utils may not have been given it yet
_construct = _Request.__init__
_NAME_AT = 4  # among the arguments of an InferenceRequest


def _as_array(tensor: pb_utils.Tensor) -> Any:
    if tensor.is_cpu():
        with contextlib.suppress(pb_utils.TritonModelException):
            return tensor.as_numpy()
    import torch.utils.dlpack  # it is on a GPU or in bf16, so the model has a framework

    values = torch.utils.dlpack.from_dlpack(tensor.to_dlpack()).cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _described(array: Any) -> dict[str, object]:
    if array.dtype.kind in "OSU":
        dtype = "object"
        pieces = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
    else:
        dtype = array.dtype.name
        pieces = [array.tobytes()]
    return {"dtype": dtype, "shape": array.shape, "pieces": [base64.b64encode(piece).decode() for piece in pieces]}


def _tell(callee: str | bytes, request: pb_utils.InferenceRequest) -> None:
    call = {
        "callee": callee.decode() if isinstance(callee, bytes) else callee,
        "inputs": {tensor.name(): _described(_as_array(tensor)) for tensor in request.inputs()},
    }
    told = _Request.__new__(_Request)
    message = pb_utils.Tensor("call", np.array([json.dumps(call).encode()], object))
    _construct(told, model_name=_FACTS["recorder"], inputs=[message], requested_output_names=["calls"])
    told.exec()


def _construct_and_tell(request: pb_utils.InferenceRequest, *args: Any, **kwargs: Any) -> None:
    _construct(request, *args, **kwargs)
    with contextlib.suppress(Exception):  # the model must go on as it would; that call is only missing as a sample
        _tell(kwargs["model_name"] if "model_name" in kwargs else args[_NAME_AT], request)


_Request.__init__ = _construct_and_tell
_Original: Any = importlib.import_module(f"{__package__}.{_FACTS['module']}").TritonPythonModel


class TritonPythonModel(_Original):  # type: ignore[misc]
    def initialize(self, args: dict[str, str]) -> None:
        """Under its real name, from which its code may make the names of its callees."""
        config = json.loads(args["model_config"]) | {"name": _FACTS["name"]}
        if hasattr(_Original, "initialize"):
            super().initialize(args | {"model_name": _FACTS["name"], "model_config": json.dumps(config)})
