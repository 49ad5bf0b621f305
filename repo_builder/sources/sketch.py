"""Write an ONNX graph as Python expressions: `g.Add(x, np.float32(1))`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from repo_builder.domain import TensorSpec

OPSETS = {"": 20, "ai.onnx.ml": 3, "com.microsoft": 1}


def element_type(dtype: Any) -> int:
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

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(kind, list(map(self.value, inputs)), outputs, self.name(), **attributes))
        return outputs

    def value(self, given: Any) -> str:
        if isinstance(given, str):
            return given
        array = np.array(given, np.int64) if isinstance(given, (list, tuple)) else np.asarray(given)
        self.constants.append(numpy_helper.from_array(array, self.name()))
        return str(self.constants[-1].name)

    def cast(self, value: Any, dtype: Any) -> str:
        return self.Cast(value, to=element_type(dtype))

    def join(self, values: Sequence[Any], axis: int) -> str:
        return self.Concat(*values, axis=axis) if len(values) > 1 else self.value(values[0])

    def fold(self, kind: str, values: Sequence[Any]) -> Any:
        return functools.reduce(getattr(self, kind), values)

    def include(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """Another graph as a part of this one. Returns its outputs."""
        if any(not entry.domain and entry.version != OPSETS[""] for entry in model.opset_import):
            model = onnx.version_converter.convert_version(model, OPSETS[""])
        graph = onnx.compose.add_prefix_graph(model.graph, f"{self.name()}_")
        self.nodes += [helper.make_node("Identity", [i], [o.name]) for i, o in zip(inputs, graph.input, strict=True)]
        self.nodes += graph.node
        self.constants += graph.initializer
        return [output.name for output in graph.output]

    def graph(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[tuple[Any, Any]]) -> onnx.GraphProto:
        """Each output is a value with its type."""
        shapes = {name: [size if size >= 0 else None for size in spec.shape] for name, spec in inputs.items()}
        taken = [helper.make_tensor_value_info(n, element_type(spec.dtype), shapes[n]) for n, spec in inputs.items()]
        given = [helper.make_tensor_value_info(self.Identity(v), element_type(dtype), None) for v, dtype in outputs]
        return helper.make_graph(self.nodes, self.name(), taken, given, self.constants)

    def model(self, inputs: Mapping[str, TensorSpec], outputs: Sequence[tuple[Any, Any]]) -> ir.Model:
        used = {"", *(node.domain for node in self.nodes)}
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items() if domain in used]
        return ir.from_proto(helper.make_model(self.graph(inputs, outputs), opset_imports=opsets, ir_version=10))
