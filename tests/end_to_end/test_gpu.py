"""Whole builds on a real GPU, most valuable first, with tiny models and no network.

They use the embedded server, apart from TensorRT's. With BUILD_REPO_TEST_DEVICE=cpu they rehearse on the CPU, and leave
out what only a GPU shows. The kit for an offline machine (docs/servers.md) runs several at once, except those with
"memory" in their names: they read how much of the GPU's memory is free.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import build_cli, import_file, serve, write
from writers import TINY, native_text

import repo_builder
from repo_builder.servers import choice, cuda_check, gpu, inventory, local
from repo_builder.servers.container import DEFAULT_IMAGE
from repo_builder.workspace import Workspace

pytestmark = pytest.mark.gpu
DEVICE = os.environ.get("BUILD_REPO_TEST_DEVICE", "gpu")
ON_GPU = DEVICE == "gpu"
needs_the_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and this is a rehearsal")
needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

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
WRITER = TINY.replace("import soundfile\n", "")  # only speech needs it
PROMPT = "Once upon a time"


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if ON_GPU and not gpu.detect():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _without_the_compilers_caches(monkeypatch):
    """torch keeps its precompiled headers in TMPDIR, and CUDA's tools keep files there too."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield


@pytest.fixture
def _needs_transformers():
    pytest.importorskip("transformers", reason="needs transformers")


@pytest.fixture
def _needs_nvidias_triton():
    if local.obstacle(inventory.DEFAULT_HOME) and not choice.holder_of(DEFAULT_IMAGE):
        pytest.skip(f"needs TensorRT: a Triton in {inventory.DEFAULT_HOME}, or {DEFAULT_IMAGE} pulled beforehand")


def build(*flags, text=MODEL, model=None, server="embedded"):
    """A build that must promote something, on the device."""
    run = build_cli(model or write("m.py", text), "--name=m", f"--server={server}", f"--device={DEVICE}", *flags)
    print(run.stderr)
    assert run.code == 0, run.json["error"]
    configs = "".join(file.read_text() for file in Path("model_repository").glob("*/config.pbtxt"))
    assert ("KIND_GPU" in configs) == ON_GPU
    return run


def stored_result():
    return Workspace(Path("model_repository").absolute(), "m").last_build()


def error_on_an_unseen_input(server="embedded"):
    """How far the served answer is from the model's own on the CPU, at a batch size and length that no sample has."""
    import torch

    x = torch.randn(3, 11, 64, generator=torch.Generator().manual_seed(2))
    with serve(server=server, device=DEVICE) as running, torch.no_grad():
        (answer,) = running.client.model("m")({"x": x.numpy()}).values()
        return np.abs(answer - import_file("m.py").get_model()(x).numpy()).max()


def written_text(tokens):
    with serve(server="embedded", device=DEVICE) as server, repo_builder.connect(server.grpc_url, "m") as served:
        whole = served(PROMPT, max_tokens=tokens)
        assert "".join(served.stream(PROMPT, max_tokens=tokens)) == whole
        assert served(PROMPT, max_tokens=tokens, temperature=2, top_p=0.9, seed=1) != whole
    return whole


def test_torchscript_and_python_pass_the_gate_and_the_search_meters_their_memory():
    run = build("--only=torchscript-trace-fp32,python-fp32", "--time-budget=40", "--batch-limit=32")
    assert {name for name, candidate in run.candidates.items() if candidate["reason"]} == set()
    assert error_on_an_unseen_input() < 1e-5
    result = stored_result()
    assert len({trial.config for candidate in result.candidates for trial in candidate.trials}) > 1
    server = json.loads(Path("model_repository/m/manifest.json").read_text())["server"]
    assert (server["kind"], server["device"]) == ("embedded", DEVICE)
    if ON_GPU:
        assert server["compute_capability"] == gpu.detect()[0].compute_capability
        # A process that had kept to the CPU would hold no CUDA context, and so take none of the GPU's memory.
        assert all(candidate.trials[0].gpu_memory_mb > 100 for candidate in result.candidates)
        assert any("reference answers were made on the GPU" in note for note in run.json["notes"])


def test_a_default_build_promotes_full_precision_and_says_what_fp16_would_gain():
    run = build() if ON_GPU else build("--backends=torchscript")
    assert run.json["promoted"].endswith("-fp32")
    assert error_on_an_unseen_input() < 1e-5
    assert len([note for note in run.json["notes"] if note.startswith("fp16 ")]) == (1 if ON_GPU else 0)
    if ON_GPU:
        assert run.candidates["tensorrt-fp32"]["status"] == "skipped"


@needs_a_compiler
def test_an_aotinductor_package_answers_rightly():
    assert build("--only=aoti-fp32").json["promoted"] == "aoti-fp32"
    assert error_on_an_unseen_input() < 1e-5


@pytest.mark.usefixtures("_needs_transformers")
def test_generated_text_is_the_models_own():
    build("--backends=python", text=WRITER)
    assert written_text(30) == native_text(*import_file("m.py").get_model(), PROMPT, 30)


@pytest.mark.usefixtures("_needs_transformers")
def test_a_16_bit_checkpoint_is_served_in_its_own_type():
    import torch

    model, tokenizer = import_file(write("writer.py", WRITER)).get_model()
    model.to(torch.bfloat16).save_pretrained("checkpoint")
    tokenizer.save_pretrained("checkpoint")
    prompts = write("prompts.txt", f"{PROMPT}\nThe train left an hour late, and so\nHi\n")
    run = build("--dataloader", prompts, "--backends=python", model=Path("checkpoint").absolute())
    assert run.json["promoted"] == "python-fp32"  # the name of full precision, whatever the type
    assert written_text(10)
    if ON_GPU:
        assert any("made on the GPU, in bf16" in note for note in run.json["notes"])
        served = sum(file.stat().st_size for file in Path("model_repository").rglob("*.safetensors"))
        assert 0 < served < 1.2 * Path("checkpoint/model.safetensors").stat().st_size


def test_the_gate_refuses_a_trace_that_misses_a_branch():
    branch = "        if (x.abs() > 20).any():\n            x = x.clamp(-20, 20)\n        position ="
    run = build("--only=torchscript-trace-fp32,python-fp32", text=MODEL.replace("        position =", branch))
    assert (run.json["promoted"], run.candidates["torchscript-trace-fp32"]["status"]) == ("python-fp32", "failed")


@needs_the_gpu
@pytest.mark.parametrize("candidate", ["python-tf32", "torchscript-fp16"])
def test_a_lower_precision_really_rounds_and_passes_a_stated_gate(candidate):
    if candidate.endswith("tf32") and float(gpu.detect()[0].compute_capability) < 8:
        pytest.skip("needs compute capability 8")
    run = build(f"--only={candidate}", "--min-cosine=0.99", "--skip-probes=outlier")  # fp16 cannot hold such an input
    assert run.json["promoted"] == candidate
    assert 1e-6 < error_on_an_unseen_input() < 1e-2  # fp32 would be within 1e-6


def test_onnx_runtime_answers_rightly():
    if ON_GPU and "onnxruntime" in cuda_check.faults(gpu.visible(gpu.detect())):
        pytest.skip("needs an onnxruntime-gpu that can start CUDA")
    assert build("--only=onnx-fp32").json["promoted"] == "onnx-fp32"
    assert error_on_an_unseen_input() < 1e-5


@needs_the_gpu
def test_nothing_is_promoted_over_the_memory_limit():
    flags = ["--server=embedded", "--only=python-fp32", "--max-gpu-memory-mb=50"]  # less than a CUDA context
    run = build_cli(write("m.py", MODEL), "--device=gpu", *flags)
    assert (run.code, run.json["promoted"]) == (1, None), run.stderr
    assert "--max-gpu-memory-mb 50" in run.candidates["python-fp32"]["reason"]


@needs_the_gpu
@pytest.mark.usefixtures("_needs_nvidias_triton")
@pytest.mark.parametrize("backend", ["onnx", "torchscript", "tensorrt"])
def test_each_of_nvidias_backends_answers_rightly(backend):
    run = build(f"--backends={backend}", server="auto")
    assert run.candidates[run.json["promoted"]]["backend"] == backend
    assert error_on_an_unseen_input("auto") < 1e-4


@needs_the_gpu
@pytest.mark.usefixtures("_needs_nvidias_triton")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_lower_precision_plan_passes_a_stated_gate(precision):
    run = build("--backends=tensorrt", f"--precisions={precision}", "--min-cosine=0.99", server="auto")
    assert run.json["promoted"] == f"tensorrt-{precision}"


@needs_the_gpu
@pytest.mark.usefixtures("_needs_nvidias_triton")
def test_a_static_plan_has_a_fixed_config():
    flags = ["--backends=tensorrt", "--static-shapes", "--shape=x:1x64:12x64:32x64"]
    build(*flags, text=MODEL.replace("(8, 12, 16)", "(12, 12)"), server="auto")
    assert "dims: [ 12, 64 ]" in Path("model_repository/m/config.pbtxt").read_text()
