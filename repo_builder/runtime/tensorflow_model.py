"""A SavedModel or GraphDef on the Python backend, run as NVIDIA's TensorFlow backend ran it: in a session."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .serving import Responder, parameter
from .structure import Arrays

_DEFAULT_BATCH = 4  # what that backend gave a model whose config states none
_NOT_FOR_SERVING = ("__saved_model_init_op", "__saved_model_train_op")


class Graph:
    """The model of one version folder. Its tensorflow.json says which file that is, and how to open it."""

    def __init__(self, config: dict[str, Any], gpu: str | None = None) -> None:
        try:
            import tensorflow.compat.v1 as tf
        except ImportError as error:
            raise ImportError(f"this model needs TensorFlow ({error}). Run: pip install tensorflow") from None
        folder = Path(__file__).parents[1]
        facts = json.loads((folder / "tensorflow.json").read_text("utf-8"))
        settings = tf.ConfigProto(
            intra_op_parallelism_threads=parameter(config, "TF_NUM_INTRA_THREADS"),
            inter_op_parallelism_threads=parameter(config, "TF_NUM_INTER_THREADS"),
            allow_soft_placement=True,
            device_count={} if gpu else {"GPU": 0},
            gpu_options=tf.GPUOptions(allow_growth=True, visible_device_list=gpu),
        )
        self.session = tf.Session(graph=tf.Graph(), config=settings)
        #: By side, the graph's own name for each tensor of a SavedModel's signature. A GraphDef has no signature.
        self.names: dict[str, dict[str, str]] = {"input": {}, "output": {}}
        file = folder / facts["file"]
        with self.session.graph.as_default():
            if file.is_dir():
                signatures = tf.saved_model.load(self.session, [facts["tag"]], str(file)).signature_def
                signature = signatures[_chosen(facts["signature"], list(signatures))]
                self.names["input"] = {name: signature.inputs[name].name for name in sorted(signature.inputs)}
                self.names["output"] = {name: signature.outputs[name].name for name in sorted(signature.outputs)}
            else:
                tf.import_graph_def(tf.GraphDef.FromString(file.read_bytes()), name="")
        if init_ops := facts["init_ops"]:
            listing = folder / init_ops if (folder / init_ops).exists() else folder.parent / init_ops
            self.session.run(json.loads(listing.read_text("utf-8"))["init_ops"])

    def tensor(self, side: str, name: str) -> Any:
        if self.names[side] and name not in self.names[side]:
            raise ValueError(f"the config has {side} {name}, and the signature has {', '.join(self.names[side])}")
        own = self.names[side].get(name, name)
        return self.session.graph.get_tensor_by_name(own if ":" in own else f"{own}:0")


def _chosen(stated: str | None, keys: list[str]) -> str:
    serving = sorted(key for key in keys if key not in _NOT_FOR_SERVING)
    if stated and stated not in serving:
        raise ValueError(f"TF_SIGNATURE_DEF is {stated}, and the SavedModel has {', '.join(serving)}")
    if not serving:
        raise ValueError("the SavedModel has no signature")
    return stated or ("serving_default" if "serving_default" in serving else serving[0])


def _shape(tensor: Any) -> list[int]:
    """Empty if its rank is unknown."""
    if tensor.shape.rank is None:
        return []
    return [-1 if size is None else size for size in tensor.shape.as_list()]


def _is_batched(config: dict[str, Any], graph: Graph) -> bool:
    """Whether the graph has a batch axis that the config's dims leave out."""
    shapes = {(side, name): _shape(graph.tensor(side, name)) for side, names in graph.names.items() for name in names}
    if any(shape[:1] != [-1] for shape in shapes.values()):
        return False
    for side in graph.names:
        for entry in config[side]:
            dims = entry["reshape"]["shape"] if "reshape" in entry else entry["dims"]
            if dims and len(dims) == len(shapes.get((side, entry["name"]), ())):
                return False
    return True


def _complete_tensors(config: dict[str, Any], side: str, graph: Graph) -> None:
    """Every input is added. Outputs are added only to a config that lists none."""
    listed = [entry["name"] for entry in config[side]]
    is_given_others = config.get("sequence_batching") or config.get("batch_input")  # by Triton, and not by clients
    if not listed or (side == "input" and not is_given_others):
        config[side] += [{"name": name} for name in graph.names[side] if name not in listed]
    for entry in config[side]:
        tensor = graph.tensor(side, entry["name"])
        if entry.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
            entry["data_type"] = f"TYPE_{tensor.dtype.name.upper().replace('BFLOAT', 'BF').replace('FLOAT', 'FP')}"
        if not entry.get("dims"):
            dims = _shape(tensor)[1:] if config["max_batch_size"] else _shape(tensor)
            entry["dims"] = dims or [1]
            if not dims and config["max_batch_size"]:
                entry["reshape"] = {"shape": []}


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model_config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        """By that backend's rules, since clients know the config that it made."""
        config = model_config.as_dict()
        graph = Graph(config)
        if not graph.names["input"]:
            return model_config
        if not config["max_batch_size"] and _is_batched(config, graph):
            config["max_batch_size"] = _DEFAULT_BATCH
        if config["max_batch_size"] > 1 and "sequence_batching" not in config:
            config.setdefault("dynamic_batching", {})
        for side in graph.names:
            _complete_tensors(config, side, graph)
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        graph = Graph(config, args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else None)
        states = (config.get("sequence_batching") or {}).get("state", ())
        names = [output["name"] for output in config["output"]] + [state["output_name"] for state in states]
        outputs = {name: graph.tensor("output", name) for name in names}
        is_batched = config["max_batch_size"] > 0

        def run(inputs: Arrays) -> Arrays:
            feed = {}
            for name, array in inputs.items():
                tensor = graph.tensor("input", name)
                feed[tensor] = array.reshape(()) if tensor.shape.rank == 0 else array  # Triton has no scalars
            answers = graph.session.run(outputs, feed)
            arrays = {name: np.asarray(answers[name], outputs[name].dtype.as_numpy_dtype) for name in names}
            return arrays if is_batched else {name: np.atleast_1d(array) for name, array in arrays.items()}

        self._respond = Responder(config, run)

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return self._respond(requests)
