"""Model folders as people write them by hand."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hand_written import X, adopt, graph, tensors
from helpers import UNPROBED, build_cli, serve, write

from repo_builder.commands.adoption.originals import Originals
from repo_builder.servers.embedded import Embedded
from repo_builder.triton import config
from repo_builder.triton.client import Client

PYTHON = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", {answer})]) for x in xs]
"""


def answer(name, inputs):
    with serve() as server:
        return server.client.model(name)(inputs)


def test_a_platform_no_name_odd_tensors_labels_and_a_fixed_row():
    names, more = ("input:0", "dense/Soft max:0"), 'label_filename: "classes.txt"'
    own = 'parameters { key: "team" value { string_value: "a \\"b\\"" } } instance_group [ { kind: KIND_GPU } ]'
    graph("net", f'platform: "onnxruntime_onnx"\n{tensors([1, 3], names, more)}{own}', 3, names=names, batch=1)
    write("old/net/classes.txt", "cat\ndog\nbird\n")
    run, promoted = adopt("net", "--backends=onnx")
    assert promoted.HasField("dynamic_batching")
    assert promoted.parameters["team"].string_value == 'a "b"'
    assert Path("model_repository/net", promoted.output[0].label_filename).read_text() == "cat\ndog\nbird\n"
    assert "+dynamic_batching" in run.json["config_difference"]
    np.testing.assert_allclose(answer("net", {names[0]: X[:1]})[names[1]], 2 * X[:1])


@pytest.mark.slow
def test_no_config_at_all_and_the_gain_is_over_the_folder():
    graph("bare")
    run, _ = adopt("bare")
    assert run.candidates["original-fp32"]["speedup"] == 1
    assert all(run.candidates[name]["throughput"] for name in ("original-tuned-fp32", "onnx-fp32"))
    np.testing.assert_allclose(answer("bare", {"x": np.tile(X, (20, 1))})["y"], 2 * np.tile(X, (20, 1)))
    assert build_cli("old/bare", UNPROBED).json["unchanged"]


@pytest.mark.builds
def test_a_reshape_and_an_axis_that_no_sample_varies_on():
    nodes = [onnx.helper.make_node("ReduceSum", ["x"], ["y"], axes=[1], keepdims=0)]
    x, y = (onnx.helper.make_tensor_value_info(n, 1, s) for n, s in (("x", ["n", "m"]), ("y", ["n"])))
    opsets = [onnx.helper.make_opsetid("", 11)]
    Path("old/sum/1").mkdir(parents=True)
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [x], [y]), opset_imports=opsets, ir_version=7)
    onnx.save(model, "old/sum/1/model.onnx")
    write(
        "old/sum/config.pbtxt",
        """backend: "onnxruntime" max_batch_size: 16 input { name: "x" data_type: TYPE_FP32 dims: -1 }
        output { name: "y" data_type: TYPE_FP32 dims: 1 reshape { } }""",
    )
    np.savez("samples.npz", x=np.tile(X, (4, 1)))
    _, promoted = adopt("sum", "--dataloader=samples.npz", "--only=onnx-fp32")
    assert (promoted.max_batch_size, list(promoted.input[0].dims), list(promoted.output[0].dims)) == (16, [-1], [1])
    np.testing.assert_allclose(answer("sum", {"x": X[:, :2]})["y"], X[:, :2].sum(1, keepdims=True), rtol=1e-6)


class Difference(torch.nn.Module):
    def forward(self, first, second):
        return first - 2 * second


@pytest.mark.slow
def test_torchscript_whose_inputs_are_listed_out_of_order():
    listed = "".join(f'input {{ name: "IN__{n}" data_type: TYPE_FP32 dims: 3 }}\n' for n in (1, 0))
    returned = 'output { name: "OUT__0" data_type: TYPE_FP32 dims: 3 }'
    write("old/ts/config.pbtxt", f'platform: "pytorch_libtorch" max_batch_size: 4\n{listed}{returned}')
    Path("old/ts/1").mkdir()
    torch.jit.script(Difference().eval()).save("old/ts/1/model.pt")
    adopt("ts", "--only=onnx-fp32")
    np.testing.assert_allclose(answer("ts", {"IN__0": X, "IN__1": X[::-1].copy()})["OUT__0"], X - 2 * X[::-1])


@pytest.mark.slow
def test_an_ensembles_steps_are_tuned():
    graph("twice", f'backend: "onnxruntime" max_batch_size: 8\n{tensors([3])}')
    write("old/plus/config.pbtxt", f'backend: "python" max_batch_size: 8\n{tensors([3])}')
    write("old/plus/1/model.py", PYTHON.format(answer="x + 1"))
    step = '{{ model_name: "{}" model_version: -1 input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'  # noqa: E501
    steps = f"{step.format('twice', 'x', 'between')}, {step.format('plus', 'between', 'y')}"
    scheduling = f"ensemble_scheduling {{ step [ {steps} ] }}"
    write("old/both/config.pbtxt", f'platform: "ensemble" max_batch_size: 8\n{tensors([3])}{scheduling}')
    Path("old/both/1").mkdir()
    run, _ = adopt("both", "--only=original-tuned-fp32", "--config", '{"instance_group": [{"count": 3}]}')
    twice, plus = (config.read(Path("model_repository", step)) for step in run.json["requires"])
    assert (twice.HasField("dynamic_batching"), plus.HasField("dynamic_batching")) == (True, True)
    assert (twice.instance_group[0].count, plus.instance_group[0].count != 3) == (3, True)
    np.testing.assert_allclose(answer("both", {"x": X})["y"], 2 * X + 1)


@pytest.mark.builds
def test_a_folder_that_merges_unsafely_is_promoted_without_that():
    write("old/mean/config.pbtxt", f'backend: "python" max_batch_size: 8 dynamic_batching {{ }}\n{tensors([3])}')
    write("old/mean/1/model.py", PYTHON.format(answer="x - x.mean(0)"))
    run, promoted = adopt("mean")
    assert "rows affect each other" in run.candidates["original-fp32"]["reason"]
    assert (promoted.max_batch_size, promoted.HasField("dynamic_batching")) == (8, False)


def test_only_the_gpus_that_a_folder_names_are_kept(monkeypatch):
    """Triton's core lists all of the machine's GPUs in a group that names none. Here it is made to have four."""
    groups = {"none": "", "open": "{ count: 2 kind: KIND_GPU }", "named": "{ gpus: [ 1 ] }, { kind: KIND_GPU }"}
    step = '{{ model_name: "{0}" input_map {{ key: "x" value: "{1}" }} output_map {{ key: "y" value: "{2}" }} }}'
    steps = ", ".join(map(step.format, groups, "xab", "aby")).replace(" input_map", " model_version: -1 input_map")
    write("old/all/config.pbtxt", f'platform: "ensemble"\n{tensors([3])}ensemble_scheduling {{ step [ {steps} ] }}')
    Path("old/all/1").mkdir()
    for name, listed in groups.items():
        write(f"old/{name}/config.pbtxt", f'backend: "python"\n{tensors([3])}instance_group [ {listed} ]')
        write(f"old/{name}/1/model.py", PYTHON.format(answer="x"))
    load, model = Client.load, Client.model

    def load_on_the_cpu(client, name):
        for file in Path().glob("originals/*/config.pbtxt"):
            if not file.parent.is_symlink():
                parsed = config.read(file.parent)
                parsed.ClearField("instance_group")
                file.write_text(config.unparse(parsed))
        load(client, name)

    def as_on_four_gpus(client, name):
        served = model(client, name)
        if name in groups:
            del served.config.instance_group[:]
            served.config.instance_group.extend(config.read(Path("old", name)).instance_group)
            for group in served.config.instance_group or [served.config.instance_group.add()]:
                group.kind, group.gpus[:] = group.KIND_GPU, list(group.gpus) or range(4)
        return served

    monkeypatch.setattr(Client, "load", load_on_the_cpu)
    monkeypatch.setattr(Client, "model", as_on_four_gpus)
    launcher = Embedded()
    launcher.info = replace(launcher.info, device="gpu")
    with Originals(Path("old").absolute(), launcher, Path.cwd(), Path("log"), 60) as originals:
        originals.add(["all"])
        kept = {name: [group.get("gpus") for group in originals.configs[name]["instance_group"]] for name in groups}
    assert kept == {"none": [None], "open": [None], "named": [[1], None]}


@pytest.mark.parametrize("output", ["old", "old/../old/", "old/net/inner"])
def test_the_original_is_never_written_to(output):
    graph("net")
    run = build_cli("old/net", "--output", output, "--force")
    assert (run.code, "never written to" in run.stderr) == (2, True)
    assert sorted(map(str, Path().rglob("*"))) == ["old", "old/net", "old/net/1", "old/net/1/model.onnx"]
