"""Keep each sequence's state in a Python model, to which Triton's own implicit state does not reach."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .structure import Array, Arrays

_START, _END = 1, 2  # a request's flags
_LEFTOVER = 77  # with no initial state, NVIDIA's backends start from whatever is in memory


class States:
    """`config` is the model's, as JSON.

    Its states are in a parameter of ours, or else where Triton has them. Only a stand-in for one of NVIDIA's backends
    finds them there, and it then keeps them just as Triton would.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        batching = config.get("sequence_batching") or {}
        parameter = config.get("parameters", {}).get("build_repo.state")
        self._is_stand_in = not parameter
        states = batching.get("state", []) if self._is_stand_in else json.loads(parameter["string_value"])
        inputs = [state["input_name"] for state in states]
        outputs = [state["output_name"] for state in states]
        if self._is_stand_in:  # Triton pairs them in the order of their names, whatever the config says
            inputs.sort()
            outputs.sort()
        #: For each state's input, the output that becomes its next value.
        self.outputs = dict(zip(inputs, outputs, strict=True))
        self._initial: Arrays = {}
        for state in states:
            value = _first_value(state, _LEFTOVER if self._is_stand_in else 0)
            self._initial[state["input_name"]] = value[None] if config["max_batch_size"] > 0 else value
        self._idle_seconds = int(batching.get("max_sequence_idle_microseconds") or 10**6) / 1e6
        #: By sequence, when it was last used and its state. The longest idle comes first.
        self._sequences: dict[int | str, tuple[float, Arrays]] = {}

    def start_sequences(self, requests: Sequence[pb_utils.InferenceRequest]) -> None:
        """A first step starts its sequence even if it then fails, so nothing that its id had before is left."""
        for request in requests:
            if request.flags() & _START:
                self._keep(request, self._initial)

    def before(self, request: pb_utils.InferenceRequest) -> Arrays:
        """The state that this request starts from."""
        sequence = request.correlation_id()
        if sequence not in self._sequences:
            raise LookupError(f"sequence {sequence} has no state on the server. Start it again, with the START flag")
        _, state = self._sequences[sequence]
        return state

    def after(self, request: pb_utils.InferenceRequest, outputs: Arrays) -> None:
        """Keep what this request leaves for the next one of its sequence."""
        if not self._is_stand_in and request.is_cancelled():  # its client has been told that it failed
            return
        self._keep(request, {name: np.array(outputs[output]) for name, output in self.outputs.items()})

    def end_sequences(self, requests: Sequence[pb_utils.InferenceRequest]) -> None:
        """A last step ends its sequence, whether or not it was answered."""
        for request in requests:
            if request.flags() & _END:
                self._sequences.pop(request.correlation_id(), None)
        self._forget_idle()

    def _keep(self, request: pb_utils.InferenceRequest, state: Arrays) -> None:
        sequence = request.correlation_id()
        self._sequences.pop(sequence, None)
        self._sequences[sequence] = time.monotonic(), state

    def _forget_idle(self) -> None:
        """Triton drops an idle sequence without telling the model. A request in its queue keeps one alive, though."""
        while self._sequences:
            sequence, (last_used, _) = next(iter(self._sequences.items()))
            if time.monotonic() - last_used <= 10 * self._idle_seconds:
                return
            del self._sequences[sequence]


def _first_value(state: Mapping[str, Any], fill: int) -> Array:
    """Without a batch axis. `fill` is for a state that has no `initial_state`."""
    dtype = np.dtype(pb_utils.triton_string_to_numpy(state["data_type"]))
    initial = next(iter(state.get("initial_state", ())), None)
    shape = [abs(int(size)) for size in (initial or state)["dims"]]  # a size that varies, -1, starts as 1
    holds_strings = dtype.kind == "O"
    if not initial or not initial.get("data_file"):
        if holds_strings:
            return np.full(shape, b"", dtype)
        return np.full(shape, 0 if initial else fill, dtype)
    content = Path(pb_utils.get_model_dir()).parent.joinpath("initial_state", initial["data_file"]).read_bytes()
    values: Array = pb_utils.deserialize_bytes_tensor(content) if holds_strings else np.frombuffer(content, dtype)
    return values[: np.prod(shape)].reshape(shape)
