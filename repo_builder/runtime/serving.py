"""Answer the list of requests that Triton's batcher hands to a Python model, with one call of the model."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .structure import Array, Arrays

# Stubs built before NumPy 2 corrupt data silently under it: `as_numpy` repeats the first element, and
# `Tensor(name, array)` is empty. DLPack is right there. Under NumPy 1 it is the reverse: DLPack kills the stub.
_NUMPY_2 = int(np.__version__.split(".")[0]) >= 2
_PADDING, _SLACK = 1.5, 20
_clear_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetDestructor", ctypes.pythonapi)
)


def parameter(config: dict[str, Any], key: str) -> int:
    """A whole-number entry of the config's `parameters`; 0 if it is absent."""
    return int(config.get("parameters", {}).get(key, {}).get("string_value", 0))


def dtype_of(tensor: dict[str, Any]) -> Any:
    return np.dtype(pb_utils.triton_string_to_numpy(tensor["data_type"]))


class Responder:
    """`pads_to` is for a preprocessing stage: the largest shapes that merging requests may give its outputs."""

    def __init__(
        self, config: dict[str, Any], run: Callable[[Arrays], Arrays], pads_to: dict[str, list[int]] | None = None
    ) -> None:
        has_strings = any(tensor["data_type"] == "TYPE_STRING" for tensor in (*config["input"], *config["output"]))
        if has_strings and _NUMPY_2 and (reason := os.environ.get("BUILD_REPO_NO_STRINGS")):
            raise RuntimeError(reason)  # the first string would kill this process
        self._run, self._pads_to = run, (pads_to or {})
        self._dlpack = _NUMPY_2 and not has_strings  # a stub that carries strings under NumPy 2 has no need of it
        self._strings = {tensor["name"] for tensor in config["input"] if tensor["data_type"] == "TYPE_STRING"}
        self._optional = any(tensor.get("optional") for tensor in config["input"])
        self._batched = config["max_batch_size"] > 0
        self._dtypes = {output["name"]: dtype_of(output) for output in config["output"]}

    def __call__(self, requests: Sequence[Any]) -> list[Any]:
        if not self._pads_to and not self._optional:
            return self._answer_group(requests)
        responses: dict[int, Any] = {}
        for group in _with_like_inputs(requests) if self._optional else _of_like_size(requests, self._strings):
            responses.update(zip(group, self._answer_group([requests[index] for index in group]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _answer_group(self, requests: Sequence[Any]) -> list[Any]:
        if self._batched and len(requests) > 1:
            try:
                return self._answer(requests)
            except Exception:  # one bad request must not fail the others, so find it by running each alone
                pass
        return [self._answer_alone(request) for request in requests]

    def _answer_alone(self, request: Any) -> Any:
        try:
            return self._answer([request])[0]
        except Exception as error:
            return pb_utils.InferenceResponse([], error=pb_utils.TritonError(f"{type(error).__name__}: {error}"))

    def _answer(self, requests: Sequence[Any]) -> list[Any]:
        parts = [{tensor.name(): self._read(tensor) for tensor in request.inputs()} for request in requests]
        # Joining copies, even for one request: Triton's buffers are read-only and end with the request.
        outputs = self._run({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        sizes = [len(next(iter(part.values()))) for part in parts] if self._batched else []
        arrays = []
        for name, dtype in self._dtypes.items():
            array = np.require(outputs[name], requirements=("C", "W"))
            if array.dtype != dtype:
                raise TypeError(f"output {name} is {array.dtype}, but the config says {dtype}")
            if self._batched and array.shape[:1] != (sum(sizes),):
                raise ValueError(f"output {name} has shape {array.shape} for a batch of {sum(sizes)}")
            if len(requests) > 1 and name in self._pads_to and np.greater(array.shape[1:], self._pads_to[name]).any():
                raise ValueError("one long request would slow the others, or have the model refuse them too")
            arrays.append((name, array))
        if len(requests) == 1:
            return [pb_utils.InferenceResponse([self._write(name, array) for name, array in arrays])]
        responses, start = [], 0
        for size in sizes:
            tensors = [self._write(name, array[start : start + size]) for name, array in arrays]
            responses.append(pb_utils.InferenceResponse(tensors))
            start += size
        return responses

    def _read(self, tensor: Any) -> Any:
        return np.from_dlpack(tensor) if self._dlpack else tensor.as_numpy()

    def _write(self, name: str, array: Array) -> Any:
        if self._dlpack and array.size:
            return pb_utils.Tensor.from_dlpack(name, _Handover(array))
        return pb_utils.Tensor(name, array)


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


class _Handover:
    """An array whose DLPack capsule is the stub's to free.

    The stub marks a capsule as used with a name that NumPy does not know, so NumPy's destructor would log an
    error for every tensor. It has nothing else to do, and is taken off.
    """

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack__(self, **_: Any) -> Any:
        capsule = self._array.__dlpack__()
        _clear_destructor(capsule, None)
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()
