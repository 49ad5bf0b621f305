"""Answer the list of requests that Triton's batcher hands to a Python model, with one call of the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from . import numpy2_fix, ragged
from .states import States
from .structure import Array, Arrays

#: A request is padded along with a shorter one if its strings are at most this many times as long, plus these bytes.
_PADDING = 1.5
_SLACK = 20
numpy2_fix.apply(pb_utils)


def parameter(config: dict[str, Any], key: str) -> int:
    """A whole-number entry of the config's `parameters`; 0 if it is absent."""
    return int(config.get("parameters", {}).get(key, {}).get("string_value", 0))


def dtype_of(tensor: Mapping[str, object]) -> np.dtype[np.generic]:
    scalar_type: type[np.generic] = pb_utils.triton_string_to_numpy(tensor["data_type"])
    return np.dtype(scalar_type)


class Responder:
    """`pads_to` is for a preprocessing stage: the largest shapes that merging requests may give its outputs.

    With `fails_together`, a bad request fails all that were merged with it, as it does on NVIDIA's native backends.
    `check` sees each request alone, before any work. It raises to refuse it, or gives the inputs to use.
    """

    def __init__(
        self,
        config: dict[str, Any],
        run: Callable[[Arrays], Arrays],
        pads_to: dict[str, list[int]] | None = None,
        *,
        fails_together: bool = False,
        check: Callable[[Arrays], Arrays] | None = None,
    ) -> None:
        self._run = run
        self._pads_to = pads_to or {}
        self._fails_together = fails_together
        self._check = check
        self._checked: dict[int, Arrays] = {}  # during a call, the inputs that `check` gave, by each request's id
        self._strings = {tensor["name"] for tensor in config["input"] if tensor["data_type"] == "TYPE_STRING"}
        self._optional = any(tensor.get("optional") for tensor in config["input"])
        self._batched = config["max_batch_size"] > 0
        self._states = States(config)
        self._dtypes = {output["name"]: dtype_of(output) for output in config["output"]}
        # The Python backend merges ragged requests too, but leaves the rest of that to the model.
        self._ragged = {tensor["name"] for tensor in config["input"] if tensor.get("allow_ragged_batch")}
        self._batch_inputs = config.get("batch_input", ())
        dims = {output["name"]: output["dims"] for output in config["output"]}
        self._scattered = {
            name: (dims[name], entry["source_input"][0])
            for entry in config.get("batch_output", ())
            for name in entry["target_name"]
        }

    def __call__(self, requests: Sequence[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        if not self._states.outputs:
            return self._check_and_answer(requests)
        self._states.start_sequences(requests)
        responses = self._check_and_answer(requests)
        self._states.end_sequences(requests)
        return responses

    def _check_and_answer(self, requests: Sequence[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        if not self._check:
            return self._answer_all(requests)
        responses: dict[int, pb_utils.InferenceResponse] = {}
        for request in requests:
            try:
                self._checked[id(request)] = self._check(self._inputs_of(request))
            except Exception as error:
                refusal = pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG)
                responses[id(request)] = pb_utils.InferenceResponse([], error=refusal)
        admitted = [request for request in requests if id(request) in self._checked]
        try:
            if admitted:
                responses.update(zip(map(id, admitted), self._answer_all(admitted), strict=True))
        finally:
            self._checked.clear()
        return [responses[id(request)] for request in requests]

    def _answer_all(self, requests: Sequence[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        if not self._pads_to and not self._optional:
            return self._answer_group(requests)
        responses: dict[int, pb_utils.InferenceResponse] = {}
        for group in self._groups(requests):
            responses.update(zip(group, self._answer_group([requests[index] for index in group]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _groups(self, requests: Sequence[pb_utils.InferenceRequest]) -> Iterator[list[int]]:
        """The requests that may be one batch, by their places."""
        for alike in _with_like_inputs(requests):
            if not self._pads_to:
                yield alike
                continue
            for group in _of_like_size([requests[index] for index in alike], self._strings):
                yield [alike[place] for place in group]

    def _answer_group(self, requests: Sequence[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        """With one call if that works, and otherwise each alone."""
        if self._batched or len(requests) == 1:
            try:
                return self._answer(requests)
            except Exception as error:
                if self._fails_together or len(requests) == 1:
                    fault = f"{type(error).__name__}: {error}"  # one TritonError in two responses crashes Triton
                    return [pb_utils.InferenceResponse([], error=pb_utils.TritonError(fault)) for _ in requests]
        return [self._answer_group([request])[0] for request in requests]

    def _answer(self, requests: Sequence[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        parts = [self._inputs_of(request) for request in requests]
        outputs = self._run(self._merged(parts))
        pieces = {name: self._split(name, outputs[name], parts) for name in self._dtypes}
        responses = [
            pb_utils.InferenceResponse([pb_utils.Tensor(name, arrays[number]) for name, arrays in pieces.items()])
            for number in range(len(requests))
        ]
        if self._states.outputs:  # last, so that a step which fails leaves its state as it was
            self._keep_states(requests, outputs)
        return responses

    def _inputs_of(self, request: pb_utils.InferenceRequest) -> Arrays:
        if id(request) in self._checked:
            return self._checked[id(request)]
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if self._states.outputs:
            inputs |= self._states.before(request)
        return inputs

    def _merged(self, parts: Sequence[Arrays]) -> Arrays:
        """The requests' inputs as one batch, with those that the config has Triton derive from them."""
        inputs = ragged.merged(parts, self._ragged)
        for entry in self._batch_inputs:
            sources = [part[entry["source_input"][0]] for part in parts]
            derived = ragged.batch_input(entry["kind"], sources, dtype_of(entry))
            inputs.update(dict.fromkeys(entry["target_name"], derived))
        return inputs

    def _split(self, name: str, output: Array, parts: Sequence[Arrays]) -> list[Array]:
        """Each request's share of an output."""
        array = np.require(output, requirements=("C", "W"))
        if array.dtype != self._dtypes[name]:
            raise TypeError(f"output {name} is {array.dtype}, but the config says {self._dtypes[name]}")
        if name in self._scattered:
            dims, source = self._scattered[name]
            return ragged.scattered(array, dims, [part[source] for part in parts])
        if not self._batched:  # so there is one request
            return [array]
        sizes = [len(next(iter(part.values()))) for part in parts]
        if array.shape[:1] != (sum(sizes),):
            raise ValueError(f"output {name} has shape {array.shape} for a batch of {sum(sizes)}")
        if len(parts) > 1 and name in self._pads_to and np.greater(array.shape[1:], self._pads_to[name]).any():
            raise ValueError("one long request would slow the others, or have the model refuse them too")
        return [array[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]

    def _keep_states(self, requests: Sequence[pb_utils.InferenceRequest], outputs: Arrays) -> None:
        """In a batch, each request of a sequence is one row."""
        for row, request in enumerate(requests):
            if self._batched:
                self._states.after(request, {name: array[row : row + 1] for name, array in outputs.items()})
            else:
                self._states.after(request, outputs)


def _with_like_inputs(requests: Sequence[pb_utils.InferenceRequest]) -> list[list[int]]:
    """Triton may hand over requests with and without an optional input together."""
    groups: dict[frozenset[str], list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(frozenset(tensor.name() for tensor in request.inputs()), []).append(index)
    return list(groups.values())


def _of_like_size(requests: Sequence[pb_utils.InferenceRequest], strings: set[str]) -> list[list[int]]:
    """Padding is work too, so only requests whose strings are of similar length are padded together."""
    sizes = [_longest_string(request, strings) for request in requests]
    groups: list[list[int]] = []
    for index in sorted(range(len(requests)), key=sizes.__getitem__):
        if groups and sizes[index] <= _PADDING * sizes[groups[-1][0]] + _SLACK:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _longest_string(request: pb_utils.InferenceRequest, names: set[str]) -> int:
    arrays = [tensor.as_numpy() for tensor in request.inputs() if tensor.name() in names]
    return max((len(item) for array in arrays for item in array.flat), default=0)
