"""The vLLM candidate's files, on a real Triton whose `vllm` backend is a stand-in with that backend's interface."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from helpers import import_file, serve, write
from writers import TINY

import repo_builder
from repo_builder.backends import BACKENDS
from repo_builder.domain import Artifact, Candidate, ServingConfig
from repo_builder.inspection.services.generation import _signature
from repo_builder.lab.folders import ModelFolder, steps_of
from repo_builder.options import BuildOptions
from repo_builder.sources.hub.generation import writer_of
from repo_builder.triton import config

# As vllm_backend's src/utils/request.py at 26.01: text comes in differences, after the prompt unless that is excluded.
STAND_IN = """
import json, os
import numpy as np
import triton_python_backend_utils as pb
from triton_glue import numpy2_fix

numpy2_fix.apply(pb)

class TritonPythonModel:
    def initialize(self, args):
        assert pb.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
        self.engine = json.load(open(os.path.join(pb.get_model_dir(), "model.json")))

    def execute(self, requests):
        for request in requests:
            given = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            assert given["stream"] and given["exclude_input_in_output"] and given["return_num_output_tokens"]
            text = json.dumps({**self.engine, **json.loads(given["sampling_parameters"])})
            sender = request.get_response_sender()
            for start in range(0, len(text), 50):
                piece = pb.Tensor("text_output", np.array([text[start : start + 50].encode()], object))
                counted = pb.Tensor("num_output_tokens", np.array([1], np.uint32))
                flags = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL * (start + 50 >= len(text))
                sender.send(pb.InferenceResponse([piece, counted]), flags=flags)
"""


def test_the_front_model_asks_for_greedy_text_without_the_prompt(home):
    writer = writer_of(*import_file(write("m.py", TINY)).get_model(), "hf:team/net@abc")
    signature, files = _signature(writer), Path("files").absolute()
    files.mkdir()
    gate = SimpleNamespace(options=BuildOptions("m"))
    BACKENDS["vllm"].making.write_files(SimpleNamespace(folder=files, precision="fp16", gate=gate), writer)
    candidate = Candidate("vllm-fp16", "vllm", "fp16")
    candidate = replace(candidate, artifact=Artifact(files, signature.inputs, signature.outputs))
    ModelFolder(candidate, signature, ServingConfig(0), {}).write(folder := Path("models/m").absolute())
    own = config.read(*steps_of(folder))
    assert (own.backend, own.max_batch_size, own.instance_group[0].kind) == (
        "vllm",
        0,
        own.instance_group[0].KIND_MODEL,
    )

    (home / "backends/onnxruntime").rename(home / "backends/vllm")
    (home / "backends/vllm/model.py").unlink()
    write(home / "backends/vllm/model.py", STAND_IN)
    with serve("models", triton_dir=home) as server, repo_builder.connect(server.grpc_url, "m") as served:
        asked = json.loads(served("Hello"))
        assert "".join(served.stream("Hello", stop='", "')) == '{"model": "team/net'
    assert asked.items() >= {"revision": "abc", "dtype": "float16", "temperature": 0, "max_tokens": 91}.items()
