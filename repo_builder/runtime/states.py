"""Keep each sequence's state in a Python model, to which Triton's own implicit state does not reach."""

from __future__ import annotations

import json
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .structure import Array, Arrays

_START, _END = 1, 2  # a request's flags
_LEFTOVER = 77  # with no initial state, NVIDIA's backends start from whatever is in memory


class States:
    """`config` is the model's, as JSON. Its states are in a parameter of ours, or else where Triton has them."""

    def __init__(self, config: dict[str, Any]) -> None:
        batching = config.get("sequence_batching") or {}
        parameter = config.get("parameters", {}).get("build_repo.state")
        states = json.loads(parameter["string_value"]) if parameter else batching.get("state", [])
        #: For each state's input, the output that becomes its next value.
        self.outputs = {state["input_name"]: state["output_name"] for state in states}
        self._initial: Arrays = {}
        for state in states:
            starts_at_zero = bool(parameter or state.get("initial_state"))
            self._initial[state["input_name"]] = _first_value(state, config["max_batch_size"] > 0, starts_at_zero)
        self._idle_seconds = int(batching.get("max_sequence_idle_microseconds") or 10**6) / 1e6
        #: By sequence, when it was last used and its state. The longest idle comes first.
        self._sequences: dict[int | str, tuple[float, Arrays]] = {}

    def before(self, request: pb_utils.InferenceRequest) -> Arrays:
        """The state that this request starts from."""
        sequence = request.correlation_id()
        if request.flags() & _START:
            self._sequences.pop(sequence, None)
            self._sequences[sequence] = time.monotonic(), self._initial
        _, state = self._sequences[sequence]
        return state

    def after(self, request: pb_utils.InferenceRequest, outputs: Arrays) -> None:
        """Keep what this request leaves for the next one of its sequence."""
        sequence = request.correlation_id()
        self._sequences.pop(sequence, None)
        if not request.flags() & _END:
            state = {name: np.array(outputs[output]) for name, output in self.outputs.items()}
            self._sequences[sequence] = time.monotonic(), state
        self._forget_idle()

    def _forget_idle(self) -> None:
        """Triton drops an idle sequence without telling the model. A request in its queue keeps one alive, though."""
        while self._sequences:
            sequence, (last_used, _) = next(iter(self._sequences.items()))
            if time.monotonic() - last_used <= 10 * self._idle_seconds:
                return
            del self._sequences[sequence]


def _first_value(state: dict[str, Any], batched: bool, starts_at_zero: bool) -> Array:
    shape = list(map(int, state["dims"]))
    if batched:
        shape.insert(0, 1)
    return np.full(shape, 0 if starts_at_zero else _LEFTOVER, pb_utils.triton_string_to_numpy(state["data_type"]))
