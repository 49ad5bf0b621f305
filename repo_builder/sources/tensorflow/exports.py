"""A TensorFlow model in the "onnx" and "callable" forms."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir
import tensorflow as tf

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import Exported, Job
from repo_builder.runtime import structure
from repo_builder.runtime.frameworks import SavedModel
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.sources import flags
from repo_builder.sources.tensorflow import assertions
from repo_builder.system import extras, files

_OPSET = 18  # the newest that tf2onnx writes


def _specs(specs: Sequence[TensorSpec]) -> dict[str, tf.TensorSpec]:
    """TensorFlow's form of each, by name."""
    converted = {}
    for number, spec in enumerate(specs):
        shape = [None if size < 0 else size for size in spec.shape]
        converted[spec.name] = tf.TensorSpec(shape, spec.dtype.replace("object", "string"), f"input_{number}")
    return converted


def _flat(native: NativeModel, names: Sequence[str]) -> Callable[..., object]:
    """From the signature's tensors to the model's own result."""

    def call(*tensors: tf.Tensor) -> object:
        given = dict(zip(names, tensors, strict=True))

        def leaf(node: Node) -> tf.Tensor:
            if node["rank"] == 0:
                return tf.reshape(given[node["name"]], [])
            return given[node["name"]]

        return native.call_with(leaf, given)

    return call


def to_onnx(job: Job) -> Exported:
    with extras.required("tensorflow", "converting it"):
        import tf2onnx

    native = job.network.native
    specs = _specs(job.signature.inputs)

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        result = _flat(native, list(specs))(*tensors)
        leaves = structure.leaves(native.layout["result"], result, "result")
        outputs = {node["name"]: value for node, value, _ in leaves}
        return [outputs[spec.name] for spec in job.signature.outputs]

    function, refusals = assertions.as_flags(tf.function(flat), list(specs.values()))
    proto, _ = tf2onnx.convert.from_function(function, list(specs.values()), opset=_OPSET)
    model = ir.from_proto(proto)
    flags.name(model, refusals)
    return Exported(model)


def saved(job: Job) -> Exported:
    """As a SavedModel, which needs none of the user's code, and runs as a graph."""
    native = job.network.native
    call = native.model.call
    if isinstance(call, SavedModel):  # a copy, which has not been loaded, and so can be pickled
        return Exported(replace(native, model=SavedModel(call.files, call.entry, call.names)))
    specs = _specs(job.signature.inputs)

    def leaf(node: Node) -> tf.TensorSpec:
        spec = specs[node["name"]]
        shape = list(spec.shape) if node["rank"] else []
        if "batch_axis" in node:
            shape.insert(node["batch_axis"], shape.pop(0))
        return tf.TensorSpec(shape, spec.dtype)

    arguments = structure.rebuild(native.layout["call"], leaf, native.classes)
    args, kwargs = structure.unbind(native.layout["parameters"], arguments)
    holder = tf.Module()
    holder.call = tf.function(lambda *args, **kwargs: native.model(*args, **kwargs))
    # Only what an attribute holds is saved. The attribute's name is in the saved files.
    holder.held = [native.model.owner, *holder.call.get_concrete_function(*args, **kwargs).variables]
    folder = job.scratch / "saved"
    tf.saved_model.save(holder, str(folder), signatures={})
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
    variables = {id(variable.handle): variable for variable in traced.variables}
    captured = [variables.get(id(tensor), tensor).numpy() for tensor in traced.captured_inputs]
    return traced.graph.as_graph_def().SerializeToString(deterministic=True), captured
