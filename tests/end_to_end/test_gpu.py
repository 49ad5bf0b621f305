"""Whole builds on a real GPU, with NVIDIA's Triton: a local one, or the default image if it is present already."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import build_cli, import_file, write

import repo_builder
from repo_builder.servers import choice, gpu, inventory, local
from repo_builder.servers.container import DEFAULT_IMAGE

pytestmark = pytest.mark.gpu
MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))

    def forward(self, x):
        position = torch.arange(x.shape[1], device=x.device)[:, None]  # a trace could bake this device in
        return self.layers(x + position / 100).mean(1)

def get_model():
    torch.manual_seed(0)
    return Model()

def get_dataloader():
    rng = torch.Generator().manual_seed(1)
    return [torch.randn(4, length, 64, generator=rng) for length in (8, 12, 16)]
"""


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not gpu.detect():
        pytest.skip("needs an NVIDIA GPU")
    if local.obstacle(inventory.DEFAULT_HOME) and not choice.holder_of(DEFAULT_IMAGE):
        pytest.skip(f"needs a Triton in {inventory.DEFAULT_HOME}, or {DEFAULT_IMAGE} pulled beforehand")


@pytest.mark.parametrize("backend", ["onnx", "torchscript", "tensorrt"])
def test_each_backend_is_promoted_on_the_gpu_and_answers_rightly(backend):
    import torch

    model = write("m.py", MODEL)
    run = build_cli(model, "--device=gpu", f"--backends={backend}")
    assert run.code == 0, run.stderr
    assert run.candidates[run.json["promoted"]]["backend"] == backend
    assert "KIND_GPU" in Path("model_repository/m/config.pbtxt").read_text()
    server = json.loads(Path("model_repository/m/manifest.json").read_text())["server"]
    assert server["compute_capability"] == gpu.detect()[0].compute_capability
    x = torch.randn(3, 11, 64, generator=torch.Generator().manual_seed(2))
    with repo_builder.serve() as running, torch.no_grad():
        got = running.client.model("m")({"x": x.numpy()})["output__0"]
        np.testing.assert_allclose(got, import_file(model).get_model()(x), atol=1e-4)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_lower_precision_plan_passes_a_stated_gate(precision):
    run = build_cli(write("m.py", MODEL), "--backends=tensorrt", f"--precisions={precision}", "--min-cosine=0.99")
    assert run.json["promoted"] == f"tensorrt-{precision}", run.stderr


def test_a_static_plan_has_a_fixed_config():
    model = write("m.py", MODEL.replace("(8, 12, 16)", "(12, 12)"))
    run = build_cli(model, "--backends=tensorrt", "--static-shapes", "--shape=x:1x64:12x64:32x64")
    assert run.code == 0, run.stderr
    assert "dims: [ 12, 64 ]" in Path("model_repository/m/config.pbtxt").read_text()
