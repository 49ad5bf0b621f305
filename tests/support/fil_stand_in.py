"""NVIDIA's FIL backend cannot be had here. This runs Treelite's GTIL, as that does on a CPU, under FIL's own rules."""

from helpers import write

from repo_builder.system import files

_MODEL = """
import json, pathlib
import numpy as np, treelite, triton_python_backend_utils as utils
from triton_glue.serving import Responder

class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        stated = {key: value["string_value"] for key, value in config["parameters"].items()}
        assert (stated["model_type"], stated["is_classifier"]) == ("treelite_checkpoint", "false")
        model = treelite.Model.deserialize(pathlib.Path(utils.get_model_dir(), "checkpoint.tl"))
        header = model.get_header_accessor()
        assert header.get_field("num_target")[0] == 1, "Multi-target model not supported"
        if stated.get("predict_proba") == "true" and header.get_field("num_class")[0] > 1:
            has_leaf_vectors = header.get_field("leaf_vector_shape")[1] > 1
            header.set_field("postprocessor", "identity_multiclass" if has_leaf_vectors else "softmax")

        # It reads the first axis of the reshape, if there is one, and drops every axis of size 1.
        (output,) = config["output"]
        dims = output["reshape"]["shape"] if "reshape" in output else output["dims"]
        shape = [size for size in (dims if dims[0] == -1 else [-1, *dims]) if size != 1]

        def run(inputs):
            scores = treelite.gtil.predict(model, inputs["input__0"].astype(model.input_type))
            return {"output__0": scores.astype(np.float32).reshape(shape)}

        self.respond = Responder(config, run)

    def execute(self, requests):
        return self.respond(requests)
"""


def install(home):
    """Into a local Triton's folder."""
    files.link_tree(home / "backends/onnxruntime/triton_glue", home / "backends/fil/triton_glue")
    write(home / "backends/fil/model.py", _MODEL)
