"""Answer the list of requests that Triton's batcher hands to a Python model, with one call of the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from . import numpy2_fix, ragged
from .states import States
from .structure import Arrays

_PADDING, _SLACK = 1.5, 20
numpy2_fix.apply(pb_utils)


def parameter(config: dict[str, Any], key: str) -> int:
    """A whole-number entry of the config's `parameters`; 0 if it is absent."""
    return int(config.get("parameters", {}).get(key, {}).get("string_value", 0))


def dtype_of(tensor: dict[str, Any]) -> Any:
    return np.dtype(pb_utils.triton_string_to_numpy(tensor["data_type"]))


class Responder:
    """`pads_to` is for a preprocessing stage: the largest shapes that merging requests may give its outputs.

    With `fails_together`, a bad request fails all that were merged with it, as it does on NVIDIA's native backends.
    """

    def __init__(
        self,
        config: dict[str, Any],
        run: Callable[[Arrays], Arrays],
        pads_to: dict[str, list[int]] | None = None,
        *,
        fails_together: bool = False,
    ) -> None:
        self._run, self._pads_to, self._fails_together = run, (pads_to or {}), fails_together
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

    def __call__(self, requests: Sequence[Any]) -> list[Any]:
        if not self._pads_to and not self._optional:
            return self._answer_group(requests)
        responses: dict[int, Any] = {}
        for group in self._groups(requests):
            responses.update(zip(group, self._answer_group([requests[index] for index in group]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _groups(self, requests: Sequence[Any]) -> Iterator[list[int]]:
        """The requests that may be one batch, by their places."""
        for alike in _with_like_inputs(requests):
            if not self._pads_to:
                yield alike
                continue
            for group in _of_like_size([requests[index] for index in alike], self._strings):
                yield [alike[place] for place in group]

    def _answer_group(self, requests: Sequence[Any]) -> list[Any]:
        if self._batched or len(requests) == 1:
            try:
                return self._answer(requests)
            except Exception as error:
                if self._fails_together or len(requests) == 1:
                    fault = f"{type(error).__name__}: {error}"  # one TritonError in two responses crashes Triton
                    return [pb_utils.InferenceResponse([], error=pb_utils.TritonError(fault)) for _ in requests]
        return [self._answer_group([request])[0] for request in requests]

    def _answer(self, requests: Sequence[Any]) -> list[Any]:
        parts = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        if self._states.outputs:
            parts = [part | self._states.before(request) for part, request in zip(parts, requests, strict=True)]
        inputs = ragged.merged(parts, self._ragged)
        for entry in self._batch_inputs:
            made = ragged.batch_input(entry["kind"], [p[entry["source_input"][0]] for p in parts], dtype_of(entry))
            inputs.update(dict.fromkeys(entry["target_name"], made))
        outputs = self._run(inputs)
        sizes = [len(next(iter(part.values()))) for part in parts] if self._batched else []
        ends, pieces = list(itertools.accumulate(sizes)), {}
        for name, dtype in self._dtypes.items():
            array = np.require(outputs[name], requirements=("C", "W"))
            if array.dtype != dtype:
                raise TypeError(f"output {name} is {array.dtype}, but the config says {dtype}")
            if name in self._scattered:
                dims, source = self._scattered[name]
                pieces[name] = ragged.scattered(array, dims, [part[source] for part in parts])
                continue
            if self._batched and array.shape[:1] != (sum(sizes),):
                raise ValueError(f"output {name} has shape {array.shape} for a batch of {sum(sizes)}")
            if len(requests) > 1 and name in self._pads_to and np.greater(array.shape[1:], self._pads_to[name]).any():
                raise ValueError("one long request would slow the others, or have the model refuse them too")
            pieces[name] = [array[end - size : end] for size, end in zip(sizes, ends, strict=True)] or [array]
        for row, request in enumerate(requests) if self._states.outputs else ():
            self._states.after(request, {name: a[row : row + 1] for name, a in outputs.items()} if sizes else outputs)
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor(name, own[number]) for name, own in pieces.items()])
            for number in range(len(requests))
        ]


def _with_like_inputs(requests: Sequence[Any]) -> list[list[int]]:
    """Triton may hand over requests with and without an optional input together."""
    groups: dict[frozenset[str], list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(frozenset(tensor.name() for tensor in request.inputs()), []).append(index)
    return list(groups.values())


def _of_like_size(requests: Sequence[Any], strings: set[str]) -> list[list[int]]:
    """Padding is work too, so only requests whose strings are of similar length are padded together."""
    sizes = [
        max(
            (len(item) for tensor in request.inputs() if tensor.name() in strings for item in tensor.as_numpy().flat),
            default=0,
        )
        for request in requests
    ]
    groups: list[list[int]] = []
    for index in sorted(range(len(requests)), key=sizes.__getitem__):
        if groups and sizes[index] <= _PADDING * sizes[groups[-1][0]] + _SLACK:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
