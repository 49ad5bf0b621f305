"""Takes an embedding request as NVIDIA's OpenAI frontend sends it, and has a promoted embedder answer it."""

import json
import re
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.embedder = json.loads(args["model_config"])["parameters"]["embedder"]["string_value"]
        self.config = Path(args["model_repository"]).with_name(self.embedder) / "config.pbtxt"
        if not self.config.is_file():
            raise ValueError(f"there is no model {self.embedder} beside this one. Name yours in config.pbtxt.")

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        try:
            asked = pb_utils.get_input_tensor_by_name(request, "embedding_request").as_numpy()[0]
            outputs = self.answer(json.loads(asked))
        except (ValueError, KeyError, TypeError, pb_utils.TritonModelException) as error:
            refusal = pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse([], error=refusal)
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])

    def answer(self, asked):
        if not isinstance(asked["input"], str):
            raise ValueError("input must be one text, since the model cannot tell whose token ids these are.")
        config = self.config.read_text()  # a deploy may have changed it
        text = np.array([asked["input"].encode()], object)
        if not re.search(r"^max_batch_size: 0", config, re.MULTILINE):
            text = text[None]
        vector = call(self.embedder, text, "embedding").ravel()
        if asked.get("pooling_params", {}).get("dimensions", [len(vector)]) != [len(vector)]:
            raise ValueError(f"dimensions must be {len(vector)} for this model.")
        outputs = {"text_output": np.array([json.dumps(vector.tolist()).encode()], object)}
        # A converted model has a stage that tokenises. The frontend reports no usage for any other.
        stage = re.search(r'model_name: "(.*\.pre)"', config)
        if stage and 'key: "attention_mask"' in config:
            tokens = np.count_nonzero(call(stage[1], text, "attention_mask"))
            outputs["num_input_tokens"] = np.array([tokens], np.uint32)
            outputs["num_output_tokens"] = np.array([0], np.uint32)
        return outputs


def call(model, text, output):
    on_the_host = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)
    inputs = [pb_utils.Tensor("text", text)]
    response = pb_utils.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=[output], preferred_memory=on_the_host
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, output).as_numpy().copy()
