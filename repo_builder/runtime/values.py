"""What a Python value is to Triton: a tensor, strings, or a container of those. No framework is imported to tell."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
)

Array = NDArray[Any]
Arrays = dict[str, Array]


class StructureError(ValueError):
    """A value cannot be served, or is not built like the samples. The message names the path to it."""


def is_torch(value: object) -> TypeGuard[torch.Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def framework_of(value: object) -> str | None:
    """The name "jax" or "tensorflow", for a tensor of one of those."""
    for framework, tensor_class in (("jax", "Array"), ("tensorflow", "Tensor")):
        if isinstance(value, getattr(sys.modules.get(framework), tensor_class, ())):
            return framework
    return None


def holds_tensors(value: object, framework: str) -> bool:
    """Whether it is a tensor of this framework, or has one at any depth."""
    if framework_of(value) == framework:
        return True
    contents = members(value) or {}
    return any(holds_tensors(member, framework) for member in contents.values())


def members(value: object) -> dict[Any, Any] | None:
    """A container's members by key, field name or index. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (list, tuple)):
        keys = getattr(value, "_fields", range(len(value)))
        return dict(zip(keys, value, strict=True))
    return None


def string_kind(value: object) -> str | None:
    """The name "str" or "bytes", for one of those, an array or plain tuple of them, or lists of them."""
    if isinstance(value, str):
        return "str"
    if isinstance(value, bytes):
        return "bytes"
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
        value = value.ravel().tolist()
    if not (type(value) is list or type(value) is tuple) or not value:
        return None
    first = value[0]
    is_flat = isinstance(first, (str, bytes))
    # A list of arrays is several tensors, and so is a tuple of lists.
    if isinstance(first, np.ndarray) or (isinstance(value, tuple) and not is_flat):
        return None
    if any(isinstance(item, (str, bytes)) != is_flat for item in value):
        return None
    kind = string_kind(first)
    if kind and all(string_kind(item) == kind for item in value):
        return kind
    return None


def to_array(value: object, path: str) -> Array:
    """A tensor, array or number as an array, which may share its memory."""
    if is_torch(value):
        return _from_torch(value, path)
    if not (isinstance(value, (np.ndarray, np.generic, bool, int, float)) or framework_of(value)):
        raise StructureError(
            f"{path} is {in_words(value)}, which cannot be served; use tensors, arrays and numbers, "
            "in lists, tuples, mappings or dataclasses"
        )
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    _check_dtype(array.dtype.name, path)
    if not array.dtype.isnative:  # of the other byte order
        array = array.astype(array.dtype.name)
    return array


def _from_torch(tensor: torch.Tensor, path: str) -> Array:
    if tensor.is_nested or str(tensor.layout) != "torch.strided":
        raise StructureError(f"{path} is a sparse or nested tensor, which Triton cannot carry; make it dense")
    if str(tensor.dtype) == "torch.bfloat16":  # NumPy lacks it, and NVIDIA's ONNX and PyTorch backends refuse it
        tensor = tensor.float()
    _check_dtype(str(tensor.dtype).removeprefix("torch."), path)
    return np.asarray(tensor.detach().cpu().resolve_neg().numpy())


def _check_dtype(dtype: str, path: str) -> None:
    if dtype not in DTYPES:
        raise StructureError(
            f"{path} has dtype {dtype}, which cannot be served; cast it to a float, integer or bool type"
        )


def to_strings(value: object, path: str) -> Array:
    """Strings, alone or in lists or an array, as an object array of their UTF-8 bytes."""
    array = np.array(value, dtype=object)
    for item in array.flat:
        if not isinstance(item, (str, bytes)):
            what = "lists of different lengths" if isinstance(item, (list, tuple)) else in_words(item)
            raise StructureError(f"{path} holds {what}, but it must be strings, with as many in each row")
    try:
        encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    except UnicodeEncodeError as error:
        raise StructureError(f"{path} cannot be encoded as UTF-8: {error.reason}") from None
    return np.array(encoded, dtype=object).reshape(array.shape)


def in_words(value: object) -> str:
    """For a message: None or a short string as it is, and anything else by its type."""
    if value is None or isinstance(value, str):
        return repr(value)[:40]
    return f"a {type(value).__name__}"
