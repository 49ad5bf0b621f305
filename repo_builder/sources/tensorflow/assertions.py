"""Turn a TensorFlow graph's assertions into further outputs, since tf2onnx deletes them."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from repo_builder.interfaces import ConversionError
from repo_builder.sources.flags import refusal

_RAISE = ("Assert", "CheckNumerics", "CheckNumericsV2")


def as_flags(function: Any, specs: Sequence[tf.TensorSpec]) -> tuple[Any, list[str]]:
    """A tf.function that gives a flag for each assertion after its results, and the words for each flag."""
    traced = function.get_concrete_function(*specs)
    if not _may_raise(traced.graph.as_graph_def()):
        return function, []
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False, aggressive_inlining=True)
    graph = frozen.graph
    library = {one.signature.name: one for one in graph.as_graph_def().library.function}
    faults = {}
    with graph.as_default():
        for operation in graph.get_operations():
            if any(node.op in _RAISE for node in _within(operation.node_def, library)):
                faults[refusal(f"it fails the check {operation.name}")] = _fault(operation)
    with_flags = frozen.prune(frozen.inputs, [*frozen.outputs, *faults.values()])
    return tf.function(with_flags), list(faults)


def _may_raise(graph: Any) -> bool:
    nested = (node for function in graph.library.function for node in function.node_def)
    return any(node.op in _RAISE for node in (*graph.node, *nested))


def _within(node: Any, library: dict[str, Any]) -> Iterator[Any]:
    """The node, and those of all the functions that it runs."""
    yield node
    for attribute in node.attr.values():
        for called in (attribute.func, *attribute.list.func):
            if called.name in library:
                for inner in library[called.name].node_def:
                    yield from _within(inner, library)


def _fault(operation: tf.Operation) -> tf.Tensor:
    """`tf.debugging` puts most assertions in the other branch of an If, on the same condition."""
    if operation.type == "Assert" or operation.name.endswith("AssertGuard"):
        return tf.logical_not(operation.inputs[0])
    if operation.type in _RAISE:
        values = operation.inputs[0]
        return tf.reduce_any(tf.logical_or(tf.math.is_nan(values), tf.math.is_inf(values)))
    raise ConversionError(f"the model has an assertion within {operation.name}, which ONNX would lose")
