"""Holds what watched models tell it, since a container's repository cannot be written to. It is copied alone."""

from __future__ import annotations

import numpy as np
import triton_python_backend_utils as pb_utils

_MOST_BYTES = 64 << 20  # between two collections; a model may call another thousands of times for one request


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self._calls: list[bytes] = []
        self._size = 0

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        """An empty string collects the calls so far, as a JSON list."""
        (call,) = pb_utils.get_input_tensor_by_name(request, "call").as_numpy()
        collected = []
        if not call:
            collected, self._calls, self._size = self._calls, [], 0
        elif self._size < _MOST_BYTES:
            self._calls.append(call)
            self._size += len(call)
        listing = b"[" + b",".join(collected) + b"]"
        return pb_utils.InferenceResponse([pb_utils.Tensor("calls", np.array([listing], object))])
