"""Keep each sequence's state in a Python model, to which Triton's own implicit state does not reach."""

from __future__ import annotations

import json
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .structure import Arrays

_START, _END = 1, 2  # a request's flags


class States:
    def __init__(self, config: dict[str, Any]) -> None:
        batching, stated = config.get("sequence_batching") or {}, config.get("parameters", {}).get("build_repo.state")
        listed = json.loads(stated["string_value"]) if stated else batching.get("state", [])
        self.outputs = {state["input_name"]: state["output_name"] for state in listed}
        self._first = {}
        for state in listed:
            shape = [1] * (config["max_batch_size"] > 0) + list(map(int, state["dims"]))
            # With no initial state, NVIDIA's backends start from whatever is in memory.
            fill = 0 if stated or state.get("initial_state") else 77
            self._first[state["input_name"]] = np.full(shape, fill, pb_utils.triton_string_to_numpy(state["data_type"]))
        self._idle = int(batching.get("max_sequence_idle_microseconds") or 10**6) / 1e6
        self._held: dict[Any, tuple[float, Arrays]] = {}  # by sequence, the longest idle first

    def before(self, request: Any) -> Arrays:
        if request.flags() & _START:
            self._held.pop(request.correlation_id(), None)
            self._held[request.correlation_id()] = time.monotonic(), self._first
        return self._held[request.correlation_id()][1]

    def after(self, request: Any, outputs: Arrays) -> None:
        self._held.pop(request.correlation_id(), None)
        if not request.flags() & _END:
            state = {name: np.array(outputs[other]) for name, other in self.outputs.items()}
            self._held[request.correlation_id()] = time.monotonic(), state
        # Triton drops an idle sequence without telling the model. A request in its queue keeps one alive, though.
        while self._held and time.monotonic() - next(iter(self._held.values()))[0] > 10 * self._idle:
            del self._held[next(iter(self._held))]
