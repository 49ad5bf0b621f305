"""Exports on a machine with a GPU, which is faked here."""

from dataclasses import replace
from pathlib import Path

import torch
from helpers import UNPROBED, build_cli, write

from repo_builder.backends import BACKENDS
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
