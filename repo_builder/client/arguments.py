"""Turn the arguments of a Python call into the tensors of a request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.runtime import frames, structure
from repo_builder.runtime.structure import Array, Arrays, Node, StructureError
from repo_builder.triton.client import Model, numpy_type


class Arguments:
    def __init__(self, model: Model, layout: Mapping[str, Any]) -> None:
        self._name = model.name
        self._parameters = layout["parameters"]
        self._call = layout["call"]
        self._nodes: dict[str, Node] = dict(zip(self._call["keys"], self._call["items"], strict=True))
        self._dtypes = {tensor.name: np.dtype(numpy_type(tensor.data_type)) for tensor in model.config.input}
        #: By argument, how an estimator's cells travel.
        self._forms = {
            key: frames.Form.from_stated(self._dtypes[self._nodes[key]["name"]].name, stated)
            for key, stated in layout.get("columns", {}).items()
            if key in self._nodes
        }

    def as_tensors(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[Arrays, bool]:
        """Also whether any was a torch tensor, in which case the answer's should be too."""
        try:
            arguments = structure.with_defaults(self._parameters, self._call, self._bind(args, kwargs))
            inputs = structure.flatten(self._call, arguments, "")
            for node, value, where in structure.leaves(self._call, arguments, ""):
                name = node["name"]
                inputs[name] = _in_type(inputs[name], self._dtypes[name], value, where)
        except StructureError as error:
            raise UsageError(f"cannot call {self._name}: {error}. Pass arguments like the build's samples.") from None
        return inputs, _holds_torch(arguments)

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
        if len(args) == 1 and not kwargs and frames.is_frame(args[0]):
            return self._columns(args[0])
        bound = structure.bind(self._parameters, args, kwargs)
        return {name: self._cells(name, value) for name, value in bound.items()}

    def _cells(self, name: str, value: object) -> object:
        """One argument of an estimator, as its tensor. A column of strings alone is taken to be that already."""
        form = self._forms.get(name)
        if not form:
            return value
        if frames.is_series(value):
            return frames.to_tensor(value, form, name)
        if form.tensor == "object" and isinstance(value, (list, np.ndarray)):
            cells = np.array(value, object)
            kind = structure.string_kind(cells)
            if kind is None or (kind == "str" and cells.ndim > 1):
                return frames.to_tensor(cells, form, name)
        return value

    def _columns(self, frame: Any) -> dict[str, object]:
        """A DataFrame as arguments: the columns that they name, or all of it for a model that takes one matrix."""
        columns = frames.columns_in(frame)
        nodes = {key: node for key, node in self._nodes.items() if node["type"] == "tensor"}
        arguments: dict[str, object] = {}
        for key, node in nodes.items():
            if key in columns:
                values = columns[key]
            elif len(nodes) == 1 and node["rank"] == 2:
                values = frame.to_numpy()
            else:
                raise StructureError(f"the DataFrame has no column {key}")
            dtype = self._dtypes[node["name"]]
            if key in self._forms:
                values = frames.to_tensor(values, self._forms[key], key)
            elif dtype.kind != "O":
                values = frames.to_tensor(values, frames.Form(dtype.name), key)
            elif key in columns:
                values = frames.as_text(values)
            arguments[key] = values
        return arguments


def _in_type(array: Array, dtype: np.dtype[np.generic], given: object, where: str) -> Array:
    """A Python number has no width of its own. A tensor does, and changing it could lose data."""
    is_python_number = type(given) in (bool, int, float)
    if array.dtype != dtype and not (is_python_number and np.can_cast(array.dtype, dtype, "same_kind")):
        raise StructureError(f"{where} is {array.dtype}, but the model takes {dtype}")
    return array.astype(dtype, copy=False)


def _holds_torch(value: object) -> bool:
    members = structure.members(value) or {}
    return structure.is_torch(value) or any(map(_holds_torch, members.values()))
