"""A TensorFlow model in the "onnx" and "callable" forms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import tensorflow as tf

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import Exported, Job
from repo_builder.runtime import structure
from repo_builder.runtime.frameworks import SavedModel
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.system import extras, files

_OPSET = 18  # the newest that tf2onnx writes


def _specs(specs: Sequence[TensorSpec]) -> dict[str, Any]:
    return {
        spec.name: tf.TensorSpec(
            [None if size < 0 else size for size in spec.shape],
            spec.dtype.replace("object", "string"),
            f"input_{number}",
        )
        for number, spec in enumerate(specs)
    }


def _flat(native: NativeModel, names: Sequence[str]) -> Any:
    """From the signature's tensors to the model's own result."""

    def call(*tensors: Any) -> Any:
        given = dict(zip(names, tensors, strict=True))

        def leaf(node: Node) -> Any:
            return given[node["name"]] if node["rank"] else tf.reshape(given[node["name"]], [])

        return native.call_with(leaf, given)

    return call


def to_onnx(job: Job) -> Exported:
    with extras.required("tensorflow", "converting it"):
        import tf2onnx

    native, specs = job.network.native, _specs(job.signature.inputs)

    def flat(*tensors: Any) -> list[Any]:
        result = _flat(native, list(specs))(*tensors)
        outputs = {
            node["name"]: value for node, value, _ in structure.leaves(native.layout["result"], result, "result")
        }
        return [outputs[spec.name] for spec in job.signature.outputs]

    model, _ = tf2onnx.convert.from_function(tf.function(flat), list(specs.values()), opset=_OPSET)
    return Exported(ir.from_proto(model))


def saved(job: Job) -> Exported:
    """As a SavedModel, which needs none of the user's code, and runs as a graph."""
    native, specs = job.network.native, _specs(job.signature.inputs)
    if isinstance(stored := native.model.call, SavedModel):
        return Exported(replace(native, model=SavedModel(stored.files, stored.entry, stored.names)))

    def leaf(node: Node) -> Any:
        shape = list(specs[node["name"]].shape) if node["rank"] else []
        shape.insert(node["batch_axis"], shape.pop(0)) if "batch_axis" in node else None
        return tf.TensorSpec(shape, specs[node["name"]].dtype)

    holder, call = tf.Module(), structure.rebuild(native.layout["call"], leaf, native.classes)
    args, kwargs = structure.unbind(native.layout["parameters"], call)
    holder.call = tf.function(lambda *args, **kwargs: native.model(*args, **kwargs))
    holder.held = [native.model.owner, *holder.call.get_concrete_function(*args, **kwargs).variables]
    tf.saved_model.save(holder, str(folder := job.scratch / "saved"), signatures={})
    content = {str(file.relative_to(folder)): file.read_bytes() for file in files.files_in(folder)}
    return Exported(replace(native, model=SavedModel(content, "call", [])))


def pickled(job: Job) -> Exported:
    """For a model that runs only eagerly."""
    return Exported(replace(job.network.native, model=job.network.native.model.call))


def identity(native: NativeModel, inputs: Arrays) -> object:
    """Its graph and variables. A lookup table cannot be read, so this raises, and such a model is never cached."""
    if isinstance(native.model.call, SavedModel):
        return native.model.call.files
    specs = _specs([TensorSpec(name, array.dtype.name, array.shape) for name, array in inputs.items()])
    traced = tf.function(_flat(native, list(specs))).get_concrete_function(*specs.values())
    values = {id(variable.handle): variable for variable in traced.variables}
    held = [values.get(id(tensor), tensor).numpy() for tensor in traced.captured_inputs]
    return traced.graph.as_graph_def().SerializeToString(deterministic=True), held
