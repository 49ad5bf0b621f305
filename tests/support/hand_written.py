"""Triton folders as people write them, in the repository `old`."""

import textwrap
from pathlib import Path

import numpy as np
import onnx
from helpers import UNPROBED, build_cli, scaling_graph, write

from repo_builder.system import files
from repo_builder.triton import config

X = np.random.default_rng(0).standard_normal((2, 3), np.float32)


def tensors(dims, names=("x", "y"), more=""):
    given, returned = (f'name: "{name}" data_type: TYPE_FP32 dims: {dims}' for name in names)
    return f"input [ {{ {given} }} ]\noutput [ {{ {returned} {more} }} ]\n"


def graph(name, text=None, version=1, factor=2, **options):
    Path(f"old/{name}/{version}").mkdir(parents=True)
    model = onnx.load(path := scaling_graph(f"old/{name}/{version}/model.onnx", factor, **options))
    model.ir_version = 8
    onnx.save(model, path)
    if text:
        write(f"old/{name}/config.pbtxt", text)


def adopt(name, *words):
    before = files.hashes(Path("old"))
    run = build_cli(f"old/{name}", UNPROBED, *words)
    assert run.json["promoted"], run.stderr
    assert files.hashes(Path("old")) == before
    return run, config.read(Path("model_repository", name))


_PYTHON = """
import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb


def call(name, x):
    response = pb.InferenceRequest(model_name=name, inputs=[pb.Tensor("x", x)], requested_output_names=["y"]).exec()
    if response.has_error():
        raise pb.TritonModelException(response.error().message())
    return pb.get_output_tensor_by_name(response, "y").as_numpy()


def response(y):
    return pb.InferenceResponse([pb.Tensor("y", np.asarray(y, np.float32))])


class TritonPythonModel:
    def initialize(self, args):
        self.args, self.totals = args, {{}}

    def execute(self, requests):
        answers = [self.answer(one, pb.get_input_tensor_by_name(one, "x").as_numpy()) for one in requests]
        return None if answers[0] is None else list(map(response, answers))

    def answer(self, request, x):
{body}
"""


def python(name, body, more="max_batch_size: 8", dims=(3,)):
    """`body` is that of answer(self, request, x). Only if it calls a model does the file mention how to."""
    code = _PYTHON.format(body=textwrap.indent(textwrap.dedent(body).strip(), " " * 8))
    if "call(" not in body:
        code = code[: code.index("def call")] + code[code.index("def response") :]
    write(f"old/{name}/config.pbtxt", f'backend: "python" {more}\n{tensors(list(dims))}')
    write(f"old/{name}/1/model.py", code)


def ensemble(name, *steps, more="max_batch_size: 8", dims=(3,)):
    """Each step takes what the one before it gives."""
    between = ["x", *(f"after_{number}" for number in range(len(steps) - 1)), "y"]
    step = 'step {{ model_name: "{}" model_version: -1 input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'  # noqa: E501
    scheduling = f"ensemble_scheduling {{ {' '.join(map(step.format, steps, between, between[1:]))} }}"
    write(f"old/{name}/config.pbtxt", f'platform: "ensemble" {more}\n{tensors(list(dims))}{scheduling}')
