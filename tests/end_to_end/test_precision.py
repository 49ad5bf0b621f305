"""Whole builds in lower precisions, with their fallbacks."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import build_cli, cli, network_folder, serve, write
from models import FEW_PROBES, MLP, mlp

import repo_builder


def promoted_graph():
    return onnx.load(next(network_folder().glob("*/model.onnx"))).graph


def least_cosine():
    x = np.random.default_rng(9).standard_normal((64, 32), dtype=np.float32)
    (want,) = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": x})
    with serve() as server:
        (got,) = repo_builder.connect(server.grpc_url, "m")(x).values()
    assert got.dtype == np.float32
    return ((got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)).min()


def test_lower_precisions_wait_for_a_gate_and_one_line_says_so():
    run = build_cli(mlp(), "--backends", "onnx")
    assert {c["precision"] for c in run.candidates.values()} == {"fp32"}
    assert run.candidates["onnx-unoptimised-fp32"]["status"] in ("passed", "promoted")
    assert sum("--min-cosine" in note for note in run.json["notes"]) == 1


@pytest.mark.builds
def test_named_without_a_gate_a_precision_is_held_to_the_strict_tolerance():
    run = build_cli(mlp(), "--precisions", "int8")
    assert (run.code, run.candidates["onnx-fp32"]["status"]) == (1, "skipped")
    for name in ("onnx-dynamic-int8", "onnx-static-int8"):
        assert (run.candidates[name]["status"], run.candidates[name]["stage"]) == ("failed", "converted")
    assert cli("replay", Path(run.candidates["onnx-static-int8"]["log"]).parent).code == 1


@pytest.mark.parametrize(
    ("name", "operator"),
    [("dynamic", "MatMulInteger"), pytest.param("static", "DequantizeLinear", marks=pytest.mark.slow)],
)
def test_int8_keeps_the_sensitive_layer_in_fp32(name, operator):
    name, model = f"onnx-{name}-int8", mlp("outlier")
    refused = build_cli(model, "--only", name, "--min-cosine", "0.99", "--max-fallback-ratio", "0")
    assert refused.code == 1
    assert "under --min-cosine 0.99" in refused.candidates[name]["reason"]
    assert "--max-fallback-ratio" in refused.candidates[name]["reason"]

    run = build_cli(model, "--only", name, "--min-cosine", "0.99")
    assert run.json["promoted"] == name, run.stderr
    assert "1 of 5 nodes stay in fp32." in run.candidates[name]["notes"]
    assert any("only 32 held-out rows" in note for note in run.json["notes"])
    graph = promoted_graph()
    assert operator in {node.op_type for node in graph.node}
    assert {t.name for t in graph.initializer} & {f"w{n}" for n in range(5)} == {"w2"}
    assert 0.99 < least_cosine() < 1 - 1e-6


@pytest.mark.slow
def test_int8_evens_out_a_large_feature_and_needs_no_fallback():
    run = build_cli(mlp("uneven"), "--precisions", "int8", "--min-cosine", "0.99", "--max-fallback-ratio", "0")
    assert {run.candidates[f"onnx-{name}-int8"]["status"] for name in ("dynamic", "static")} == {"passed", "promoted"}
    assert 0.99 < least_cosine() < 1 - 1e-6


@pytest.mark.builds
def test_fp16_keeps_overflowing_nodes_in_fp32():
    model = mlp("overflow")
    refused = build_cli(
        model, "--precisions", "fp16", "--min-cosine", "0.999", "--max-fallback-ratio", "0.1", *FEW_PROBES
    )
    assert "2 of its 9 nodes would overflow" in refused.candidates["onnx-fp16"]["reason"]

    run = build_cli(model, "--precisions", "fp16", "--min-cosine", "0.999", *FEW_PROBES)
    assert run.json["promoted"] == "onnx-fp16", run.stderr
    types = {t.name[:2]: t.data_type for t in promoted_graph().initializer if t.name.startswith("w")}
    assert [name for name in sorted(types) if types[name] == onnx.TensorProto.FLOAT] == ["w1", "w2"]
    assert least_cosine() > 0.999


@pytest.mark.slow
def test_fp16_keeps_the_first_layer_in_fp32_for_the_probes_sake():
    run = build_cli(mlp(), "--precisions", "fp16", "--atol", "0.02")
    assert run.json["promoted"] == "onnx-fp16", run.stderr
    assert "2 of 10 nodes stay in fp32." in run.candidates["onnx-fp16"]["notes"]


@pytest.mark.slow
def test_a_metric_judges_the_held_out_samples_against_their_labels():
    model = mlp()
    assert "needs get_metric()" in build_cli(model, "--max-metric-drop", "0").json["error"]
    metric = """
def get_metric():
    import onnxruntime
    native = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"])
    exact = [(labels.tolist(), native.run(None, {"x": x})[0]) for x, labels in get_dataloader()]

    def metric(ys, labels):
        assert len(ys) == len(labels) == 8
        return -max(min(abs(y["a4"] - want).max() for key, want in exact if key == label.tolist())
                    for y, label in zip(ys, labels))
    return metric
"""
    write(model, MLP + metric)
    only = ["--only", "onnx-dynamic-int8", "--max-fallback-ratio", "0"]
    assert build_cli(model, *only, "--max-metric-drop", "0.2").code == 0
    refused = build_cli(model, *only, "--max-metric-drop", "0.001")
    assert "your metric falls from" in refused.candidates["onnx-dynamic-int8"]["reason"]


@pytest.mark.slow
def test_torchscript_is_also_frozen_and_cast_to_bf16_and_a_trace_follows_its_inputs_device():
    import torch

    text = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = torch.nn.Conv1d(2, 8, 1), torch.nn.BatchNorm1d(8)

        def forward(self, x):
            return self.norm(self.layer(x)) + torch.arange(x.size(2), device=x.device)

    def get_model(): return Model()
    def get_dataloader(): return [torch.randn(2, 2, 5) for _ in range(4)]
    """
    run = build_cli(
        write("m.py", text), "--backends", "torchscript", "--precisions", "fp32,bf16", "--min-cosine", ".99"
    )
    assert all(c["status"] in ("passed", "promoted") for c in run.candidates.values()), run.stderr
    assert 1e-5 < run.candidates["torchscript-bf16"]["max_abs_error"] < 0.1
    files = {name: Path(c["log"]).with_name("files") / "model.pt" for name, c in run.candidates.items()}
    assert "batch_norm" not in str(torch.jit.load(files["torchscript-frozen-fp32"]).inlined_graph)
    code = torch.jit.load(files["torchscript-trace-fp32"]).code
    assert "prim.device(x)" in code
    assert "cpu" not in code
