"""Exports on a machine with a GPU, which is faked here."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import UNPROBED, build_cli, write

from repo_builder.backends import BACKENDS, aoti, aoti_compiler, onnx
from repo_builder.domain import Artifact, ServerInfo
from repo_builder.interfaces import NotApplicable
from repo_builder.runtime.aoti import load_package
from repo_builder.sources.torch import module
from repo_builder.workspace import Workspace

MODEL = """
import os, torch

def broken(*_):
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
torch.cuda.is_available, torch.cuda._lazy_init, torch.cuda.get_rng_state = lambda: True, broken, lambda *_: broken()

def get_model():
    return torch.nn.Sequential(torch.nn.Conv1d(2, 3, 3), torch.nn.Flatten())

def get_dataloader():
    return [torch.randn(2, 2, 5)]
"""


def test_exports_keep_away_from_cuda_and_from_tf32():
    names = ["onnx-fp32", "torchscript-fp32", "torchscript-trace-fp32"]
    run = build_cli(write("m.py", MODEL), "--only", ",".join(names), UNPROBED)
    assert [run.candidates[name]["reason"] for name in names] == [None] * 3

    made = {c.name: c.artifact for c in Workspace(Path("model_repository"), "m").last_build().candidates}
    traced = torch.jit.load(made["torchscript-trace-fp32"].folder / "model.pt")
    graph = traced.inlined_graph
    assert list(graph.findNode("aten::_convolution").inputs())[-1].toIValue() is False
    caveat = BACKENDS["torchscript"].on_server.caveat
    assert "TF32" in caveat(replace(made["torchscript-fp32"], device="gpu"))
    assert [caveat(made["torchscript-fp32"]), caveat(replace(made["torchscript-trace-fp32"], device="gpu"))] == [
        None
    ] * 2


H100 = ServerInfo("container", "2.72.0", 8, "gpu", compute_capability="9.0")


def route(backend, label, precision):
    (found,) = [one for one in BACKENDS[backend].making.derived if (one.label, one.precision) == (label, precision)]
    return found


def traced_job(model, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for folder in ("base", "files"):
        Path(folder).mkdir()
    torch.jit.trace(model.eval(), torch.randn(2, 2, 5)).save("base/model.pt")
    return SimpleNamespace(base=Artifact(Path("base"), (), ()), folder=Path("files"))


def test_torchscript_in_tf32_allows_it_in_every_convolution(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 3), torch.nn.BatchNorm1d(3), torch.nn.Conv1d(3, 3, 1))
    route("torchscript", "", "tf32").make(traced_job(model, monkeypatch))
    made = torch.jit.load("files/model.pt")
    graph = made.inlined_graph
    assert [list(node.inputs())[-1].toIValue() for node in graph.findAllNodes("aten::_convolution")] == [True, True]
    x = torch.randn(3, 2, 7)
    torch.testing.assert_close(made(x), model(x))


def test_torchscript_has_no_tf32_for_matrix_products(monkeypatch):
    with pytest.raises(NotApplicable, match="only in convolutions"):
        route("torchscript", "", "tf32").make(traced_job(torch.nn.Linear(5, 2), monkeypatch))


def test_the_tensorrt_accelerator_is_not_called_fp32_where_it_uses_tf32():
    with pytest.raises(NotApplicable, match="onnx-trt-tf32"):
        route("onnx", "trt", "fp32").make(SimpleNamespace(server=H100, precision="fp32"))


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", "0"), ("tf32", "1")])
def test_the_cuda_provider_is_told_whether_to_use_tf32(precision, allowed):
    assert onnx._accelerators(Artifact(Path(), (), (), device="gpu"), precision) == {"cuda": {"use_tf32": allowed}}
    assert onnx._accelerators(Artifact(Path(), (), ()), precision) == {}


def test_a_large_16_bit_model_is_not_widened_for_onnx():
    reference = SimpleNamespace(coarsest_float="bfloat16", weight_bytes=14 << 30)
    for export in module.SOURCE.exports["onnx"]:
        with pytest.raises(NotApplicable, match="through fp32"):
            export.make(SimpleNamespace(server=H100, gate=SimpleNamespace(reference=reference)))


class TwoOutputs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv1d(2, 4, 3)
        self.head = torch.nn.Linear(3, 8)

    def forward(self, x):
        scores = self.head(self.convolution(x).float())
        return scores, (x > 0).sum(1)


def saved_program(model, x):
    with torch.no_grad():
        torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]), "in.pt2")
    return Path("in.pt2")


def test_a_package_with_convolutions_is_known_to_run_them_in_tf32():
    assert aoti._calls_cudnn(saved_program(TwoOutputs(), torch.randn(2, 2, 5)))
    assert not aoti._calls_cudnn(saved_program(torch.nn.Linear(5, 2), torch.randn(2, 2, 5)))


@pytest.mark.slow
def test_a_package_in_fp16_rounds_inside_and_keeps_the_types_of_its_outputs(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    model = TwoOutputs().eval()
    aoti_compiler.compile_package(str(saved_program(model, torch.randn(2, 2, 5))), "out.pt2", "cpu", "fp16")
    x = torch.randn(3, 2, 5)
    scores, counts = load_package(Path("out.pt2"))([x])
    assert scores.dtype == torch.float32
    assert 1e-5 < (scores - model(x)[0]).abs().max() < 1e-2
    assert torch.equal(counts, model(x)[1])
