"""Render or write one candidate, and the candidates whose configs are pinned: one for each branch of the template."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from repo_builder import folders
from repo_builder.domain import Artifact, Candidate, ServingConfig, Signature, TensorSpec
from repo_builder.domain.graph import core_of
from repo_builder.folders import rendering
from repo_builder.triton import config

INPUTS = (TensorSpec("x", "float32", (-1, -1, 3)), TensorSpec('it\'s "é"\n', "int64", (-1,)))
OUTPUTS = (TensorSpec("y", "float16", (-1, 2)), TensorSpec("label", "object", (-1,)))
SAMPLE = {INPUTS[0].name: np.ones((1, 5, 3), "f4"), INPUTS[1].name: np.ones(1, "i8")}
TUNED = ServingConfig(8, instances=2, threads=3, queue_delay_us=500)


def _case(backend, serving=TUNED, precision="fp32", **artifact):
    made = replace(Artifact(Path(), INPUTS, OUTPUTS), **artifact)
    signature = Signature(INPUTS, OUTPUTS, {"version": 1, "call": {"keys": ["x"]}}, serving.max_batch_size, "")
    return Candidate("c", backend, precision, artifact=made), signature, serving, SAMPLE


CASES = {
    "onnx": _case("onnx"),
    "onnx-unbatched": _case("onnx", ServingConfig(0)),
    "onnx-unoptimised": _case("onnx", ServingConfig(4), optimise=False),
    "onnx-gpu": _case("onnx", device="gpu"),
    "onnx-gpu-fp16": _case("onnx", precision="fp16", device="gpu"),
    "onnx-gpu-trt": _case("onnx", device="gpu", accelerator="tensorrt", optimise=False),
    "torchscript": _case("torchscript"),
    "torchscript-gpu-bf16": _case("torchscript", precision="bf16", device="gpu"),
    "tensorrt-static": _case("tensorrt", device="gpu", inputs=(replace(INPUTS[0], shape=(-1, 5, 3)), INPUTS[1])),
    "python": _case("python"),
}


def config_text(candidate, signature, serving, *warmups, **changes):
    """Of a candidate that is served as one model, named m. `changes` are to what the config is made from."""
    model = folders.servable_of(candidate, signature, serving, warmups)
    return rendering.model_text("m", model.signature, replace(model.config, **changes))


def settings_of(candidate, signature, serving):
    return core_of(folders.servable_of(candidate, signature, serving)).config.settings


def write_model(folder, candidate, signature, serving, *warmups):
    """Returns its config as Triton will read it."""
    folders.write(folders.servable_of(candidate, signature, serving, warmups), folder)
    return config.read(folder)
