"""Lower precisions: the rewrites, the fallbacks and the gates that judge them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import DOUBLE, build_cli, cli, inspect, write

import repo_builder
from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Gate
from repo_builder.backends.onnx import graphs, half, smoothing
from repo_builder.conversion import plan
from repo_builder.domain import ServerInfo
from repo_builder.options import make_options
from repo_builder.runtime.onnx_session import open_session

MLP = """
import numpy as np

def get_model():
    return "net.onnx"

def get_dataloader():
    rng = np.random.default_rng(1)
    return [(rng.standard_normal((4, 32), dtype=np.float32), rng.integers(0, 2, 4)) for _ in range(16)]
"""
FEW_PROBES = ["--skip-probes", "outlier,scale"]


def mlp(trap=None):
    """Five layers. A trap puts a huge constant feature, one large feature, or huge values between layers 1 and 2."""
    rng, nodes, weights, value = np.random.default_rng(0), [], {}, "x"
    for n in range(5):
        weights[f"w{n}"] = rng.standard_normal((32, 32)) / 32**0.5
        weights[f"b{n}"] = np.zeros(32)
        nodes.append(onnx.helper.make_node("Gemm", [value, f"w{n}", f"b{n}"], [value := f"h{n}"], f"layer{n}"))
        if trap is None or n != 1:
            nodes.append(onnx.helper.make_node("Tanh", [value], [value := f"a{n}"], f"tanh{n}"))
    if trap == "outlier":
        weights["b1"][0], weights["w2"][0] = 1e6, 0
    if trap == "uneven":
        weights["w1"][:, 0] *= 60
        weights["w2"][0] /= 60
    if trap == "overflow":
        weights["w1"] *= 1e5
        weights["w2"] /= 1e5
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 32])] for name in ("x", value)]
    tensors = [onnx.numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    graph = onnx.helper.make_graph(nodes, "mlp", *ends, tensors)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9), "net.onnx")
    return write("m.py", MLP)


def promoted_graph():
    return onnx.load(next(Path("model_repository/m").glob("*/model.onnx"))).graph


def least_cosine():
    x = np.random.default_rng(9).standard_normal((64, 32), dtype=np.float32)
    (want,) = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": x})
    with repo_builder.serve() as server:
        (got,) = repo_builder.connect(server.grpc_url, "m")(x).values()
    assert got.dtype == np.float32
    return ((got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)).min()


def test_lower_precisions_wait_for_a_gate_and_one_line_says_so():
    run = build_cli(mlp(), "--backends", "onnx")
    assert {c["precision"] for c in run.candidates.values()} == {"fp32"}
    assert run.candidates["onnx-unoptimised-fp32"]["status"] in ("passed", "promoted")
    assert sum("--min-cosine" in note for note in run.json["notes"]) == 1


def test_named_without_a_gate_a_precision_is_held_to_the_strict_tolerance():
    run = build_cli(mlp(), "--precisions", "int8")
    assert (run.code, run.candidates["onnx-fp32"]["status"]) == (1, "skipped")
    for name in ("onnx-dynamic-int8", "onnx-static-int8"):
        assert (run.candidates[name]["status"], run.candidates[name]["stage"]) == ("failed", "converted")
    assert cli("replay", Path(run.candidates["onnx-static-int8"]["log"]).parent).code == 1


@pytest.mark.parametrize(("name", "operator"), [("dynamic", "MatMulInteger"), ("static", "DequantizeLinear")])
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


def test_int8_evens_out_a_large_feature_and_needs_no_fallback():
    run = build_cli(mlp("uneven"), "--precisions", "int8", "--min-cosine", "0.99", "--max-fallback-ratio", "0")
    assert {run.candidates[f"onnx-{name}-int8"]["status"] for name in ("dynamic", "static")} == {"passed", "promoted"}
    assert 0.99 < least_cosine() < 1 - 1e-6


def test_smoothing_keeps_the_answers_and_leaves_shared_weights_alone():
    source = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        g (float[n, 6] x, float[n, m, 6] y, float[n, 6] dead)
        => (float a, float b, float c, float d, float e, float f) {
            [plain] a = MatMul(x, first)
            [turned] b = Gemm<transB = 1>(x, second)
            [ranked] c = MatMul(y, third)
            [tied] d = MatMul(y, shared)
            [also_tied] e = MatMul(x, shared)
            [silent] f = MatMul(dead, fourth)
        }""")
    rng = np.random.default_rng(0)
    for output in source.graph.output:
        output.type.tensor_type.ClearField("shape")
    for name in ("first", "second", "third", "fourth", "shared"):
        source.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((6, 6), "f4"), name))
    onnx.save(source, "source.onnx")
    sizes = np.float32([1, 0, 400, 1, 1, 1])
    x, y = rng.standard_normal((5, 6), "f4") * sizes, rng.standard_normal((5, 2, 6), "f4") * sizes
    inputs = {"x": x, "y": y, "dead": 0 * x}
    awkward = {**inputs, "x": np.full_like(x, np.inf), "y": y[:, :0]}
    names = [node.name for node in source.graph.node]
    assert smoothing.smooth(Path("source.onnx"), Path("even.onnx"), names, [inputs, awkward]) == 3
    before, after = (open_session(Path(name)).run(None, inputs) for name in ("source.onnx", "even.onnx"))
    for want, got in zip(before, after, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-3)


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


def test_fp16_keeps_the_first_layer_in_fp32_for_the_probes_sake():
    run = build_cli(mlp(), "--precisions", "fp16", "--atol", "0.02")
    assert run.json["promoted"] == "onnx-fp16", run.stderr
    assert "2 of 10 nodes stay in fp32." in run.candidates["onnx-fp16"]["notes"]


def test_the_bf16_rewrite_is_a_valid_graph_with_the_same_ends():
    mlp()
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load("net.onnx")), "typed.onnx")
    model = graphs.load(Path("typed.onnx"))
    half.narrow(model, half.narrowable(model, "bf16"), "bf16")
    graphs.write(model, Path("narrow.onnx"))
    before, after = onnx.load("net.onnx"), onnx.load("narrow.onnx")
    onnx.checker.check_model(after, full_check=True)
    assert (list(after.graph.input), list(after.graph.output)) == (list(before.graph.input), list(before.graph.output))
    assert {t.data_type for t in after.graph.initializer} == {onnx.TensorProto.BFLOAT16}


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


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """A gate on a function with three classes, a score and a label."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("scores"))
        model = "lambda x: {'logits': x * 2, 'score': x[:, 0] * 2, 'label': x.argmax(1)}"
        text = DOUBLE.replace("lambda x: x * np.float32(factor)", model).replace("(1, 2, 3)", "[1] * 40")
        return Gate(*inspect(text), make_options({"name": "m"}))


def verdict(gate, change, precision="int8", **stated):
    """`change` alters the native answers, given them and the case."""
    gate = replace(gate, options=replace(gate.options, **stated)).at(precision)
    cases = iter(gate.reference.cases)
    return gate.check("converted", lambda _: change(gate.store.answer(case := next(cases)), case), gate.reference.cases)


def slightly_off(answer, _):
    return {**answer, "logits": answer["logits"] * np.float32(1.01)}


@pytest.mark.xdist_group("scores")
@pytest.mark.parametrize(
    ("precision", "stated", "passes"),
    [
        ("int8", {"min_cosine": 0.99}, True),
        ("int8", {"min_top1": 1.0}, True),
        ("int8", {"rtol": 0.02}, True),
        ("int8", {}, False),
        ("int8", {"min_cosine": 0.99, "atol": 1e-4}, False),
        ("int8", {"min_cosine": 0.99, "max_l2": 1e-4}, False),
        ("fp32", {"min_cosine": 0.99, "min_top1": 0.5}, False),
    ],
)
def test_every_stated_gate_holds_and_none_loosens_full_precision(scores, precision, stated, passes):
    assert (verdict(scores, slightly_off, precision, **stated).fault is None) == passes


@pytest.mark.xdist_group("scores")
def test_top1_is_counted_on_the_held_out_samples(scores):
    tuning, unseen = lossy.tuning_samples(scores.reference), lossy.held_out(scores.reference)
    assert (len(tuning), len(unseen), {case.id for case in tuning} & {case.id for case in unseen}) == (20, 20, set())

    def flipped(answer, case):
        return {**answer, "label": answer["label"] + (case in unseen[:2])}

    assert verdict(scores, flipped, min_top1=0.9).scores["top1"] == 0.9
    assert "90.0% of its top-1 answers on the held-out" in verdict(scores, flipped, min_top1=0.94).fault
    assert "label[0] is" in verdict(scores, flipped, min_cosine=0.5).fault


@pytest.mark.xdist_group("scores")
@pytest.mark.parametrize(
    ("name", "kind", "change", "fault"),
    [
        ("logits", "batch", lambda y: np.concatenate([y[:-1], -y[-1:]]), "cosine similarity of logits is -1"),
        ("score", "sample", np.sign, "cosine similarity of score is 0."),
        ("logits", "outlier", lambda y: y + np.float32("inf"), "logits overflows"),
        ("logits", "outlier", np.negative, None),
    ],
)
def test_cosine_is_by_row_and_probes_ask_only_for_no_overflow(scores, name, kind, change, fault):
    def changed(answer, case):
        return {**answer, name: change(answer[name])} if case.kind == kind else answer

    found = verdict(scores, changed, min_cosine=0.99).fault
    assert fault in found if fault else found is None


@pytest.mark.xdist_group("scores")
@pytest.mark.parametrize(("size", "advised"), [(1.0, False), (0.01, True)])
def test_a_row_near_zero_that_misses_the_cosine_names_other_gates(scores, size, advised):
    card = lossy.Scorecard(scores.reference, replace(scores.options, min_cosine=0.98))
    want = {"logits": np.float32([[1, 2, 1]]) * size}
    fault = card.see(scores.reference.samples[0], scores.first_sample(), {"logits": -want["logits"]}, want)
    assert ("--min-top1 may suit" in fault) == advised


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", ("fp32", "fp16", "int8")), ("9.0", ("fp32", "fp16", "bf16", "int8"))]
)
def test_a_gpu_gets_the_precisions_that_it_has(capability, expected):
    server = ServerInfo("container", "2.72.0", 8, "gpu", compute_capability=capability)
    assert plan.precisions(make_options({"name": "m", "min_top1": 0.9}), server) == expected
