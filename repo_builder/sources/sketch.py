"""Write an ONNX graph as Python expressions: `g.Add(x, np.float32(1))`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from repo_builder.domain import TensorSpec

OPSETS = {"": 20, "ai.onnx.ml": 3, "com.microsoft": 1}


def element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Sketch:
    """A value is its name. Anything else becomes a constant: a list or an int of int64, and a float of float64."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._numbers = numbers or itertools.count()

    def __getattr__(self, kind: str) -> Callable[..., str]:
        return lambda *inputs, **attributes: self.several(1, kind, *inputs, **attributes)[0]

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def inner(self) -> "Sketch":
        """For a branch or a loop's body."""
        return Sketch(self._numbers)

    def several(self, count: int, kind: str, *inputs: object, **attributes: Any) -> list[str]:
        """A node with this many outputs."""
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(kind, list(map(self.value, inputs)), outputs, self.name(), **attributes))
        return outputs

    def value(self, given: object) -> str:
        if isinstance(given, str):
            return given
        array = np.array(given, np.int64) if isinstance(given, (list, tuple)) else np.asarray(given)
        self.constants.append(numpy_helper.from_array(array, self.name()))
        return str(self.constants[-1].name)

    def cast(self, value: object, dtype: DTypeLike) -> str:
        return self.Cast(value, to=element_type(dtype))

    def join(self, values: Sequence[object], axis: int) -> str:
        if len(values) == 1:
            return self.value(values[0])
        return self.Concat(*values, axis=axis)

    def fold(self, kind: str, values: Sequence[str]) -> str:
        """All the values, combined by an operator that takes two."""
        return functools.reduce(getattr(self, kind), values)

    def include(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """Another graph as a part of this one. Returns its outputs."""
        if any(not entry.domain and entry.version != OPSETS[""] for entry in model.opset_import):
            model = onnx.version_converter.convert_version(model, OPSETS[""])
        graph = onnx.compose.add_prefix_graph(model.graph, f"{self.name()}_")
        for value, graph_input in zip(inputs, graph.input, strict=True):
            self.nodes.append(helper.make_node("Identity", [value], [graph_input.name]))
        self.nodes += graph.node
        self.constants += graph.initializer
        return [output.name for output in graph.output]

    def graph(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[tuple[object, DTypeLike]]) -> onnx.GraphProto:
        """Each output is a value with its type."""
        takes = []
        for name, spec in inputs.items():
            shape = [size if size >= 0 else None for size in spec.shape]
            takes.append(helper.make_tensor_value_info(name, element_type(spec.dtype), shape))
        gives = [
            helper.make_tensor_value_info(self.Identity(value), element_type(dtype), None) for value, dtype in outputs
        ]
        return helper.make_graph(self.nodes, self.name(), takes, gives, self.constants)

    def model(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[tuple[object, DTypeLike]]) -> ir.Model:
        used = {"", *(node.domain for node in self.nodes)}
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items() if domain in used]
        return ir.from_proto(helper.make_model(self.graph(inputs, outputs), opset_imports=opsets, ir_version=10))
