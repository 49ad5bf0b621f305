"""ONNX, TorchScript and exported programs, as --model."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from helpers import build_cli, cli, scaling_graph, serve, write

import repo_builder
from repo_builder.errors import UsageError

ROWS = np.random.default_rng(0).normal(size=(12, 3))


def one_row(body):
    text = f'<ir_version: 9, opset_import: ["": 17]> g (float[1, 3] x) => (float[1, 3] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    np.savez("samples.npz", x=ROWS)
    return Path("net.onnx").absolute()


@pytest.mark.builds
def test_an_onnx_file_for_one_row_is_batched_and_can_be_checked():
    one_row("s = Constant<value_ints = [1, -1]>() r = Reshape(x, s) y = Tanh(r)")
    run = build_cli("net.onnx", "--dataloader", "samples.npz", "--backends=onnx")
    assert run.json["max_batch_size"] >= 8, run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "net") as served:
        np.testing.assert_allclose(served(ROWS.astype("float32"))["y"], np.tanh(ROWS), atol=1e-6)
        assert cli("check", "--model=net.onnx", "--dataloader=samples.npz", "--url", server.grpc_url).code == 0


def test_a_batch_axis_stays_fixed_where_rows_would_meet(convert):
    gate, candidates = convert(one_row("m = ReduceMean(x) y = Sub(x, m)"), dataloader="samples.npz")
    assert gate.reference.signature.inputs[0].shape == (1, 3)
    assert "y is not as it is for each row alone" in " ".join(gate.reference.notes)
    assert candidates["onnx-fp32"].passing


def test_with_no_samples_the_build_says_so_and_tries_nothing_lossy():
    model = onnx.load(scaling_graph("net.onnx", [1.0, 2.0, 3.0]))
    onnx.save(model, "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    run = build_cli("net.onnx", "--min-cosine=0.9", "--backends=onnx")
    assert "THE GATE IS WEAKER" in run.stderr
    assert any("THE GATE IS WEAKER" in note for note in run.json["notes"])
    assert {candidate["precision"] for candidate in run.json["candidates"]} == {"fp32"}
    assert run.json["promoted"]


def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).eval()


def program():
    return torch.export.export(net(), (torch.randn(2, 3),), dynamic_shapes=({0: torch.export.Dim("n")},))


def test_a_torchscript_file_takes_a_table_of_whole_numbers(convert):
    torch.jit.script(net()).save("net.pt")
    with pytest.raises(UsageError, match="needs samples"):
        convert(Path("net.pt").absolute())
    gate, candidates = convert(Path("net.pt").absolute(), dataloader=write("rows.csv", "1,2,3\n4,5,6\n"))
    np.testing.assert_array_equal(gate.first_sample()["input"], np.array([[1, 2, 3]], "float32"), strict=True)
    assert candidates["onnx-fp32"].passing


@pytest.mark.slow
def test_a_pt2_file_is_served_by_each_backend():
    torch.export.save(program(), "net.pt2")
    np.save("rows.npy", ROWS)
    run = build_cli("net.pt2", "--dataloader=rows.npy", "--only=onnx-fp32,torchscript-trace-fp32,python-fp32")
    assert [c["reason"] for c in run.json["candidates"]] == [None] * 3, run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "net") as served:
        torch.testing.assert_close(served(x := torch.tensor(ROWS).float()), net()(x))


def test_the_module_of_an_exported_program_is_converted(convert):
    text = """
    import torch
    x = torch.randn(2, 4)
    def get_model():
        return torch.export.export(torch.nn.Linear(4, 2), (x,), dynamic_shapes=({0: torch.export.Dim("n")},)).module()
    def get_dataloader(): return [x]
    """
    gate, candidates = convert(write("m.py", text), backends="onnx,python")
    assert gate.reference.signature.batched
    assert [c.reason for c in candidates.values()] == [None] * 3


class Litter:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_a_pickle_in_a_pt2_file_is_not_run(convert):
    saved = program()
    saved._example_inputs = (Litter(),), {}
    torch.export.save(saved, "net.pt2")
    with pytest.raises(UsageError, match="--trust-code"):
        convert(Path("net.pt2").absolute())
    assert not Path("ran").exists()


def test_a_pickled_module_needs_trust(convert):
    torch.save(net(), "net.pt")
    np.save("rows.npy", ROWS[:2])
    with pytest.raises(UsageError, match="--trust-code"):
        convert(Path("net.pt").absolute(), dataloader="rows.npy")
    _, candidates = convert(Path("net.pt").absolute(), dataloader="rows.npy", trust_code=True, only="onnx-legacy-fp32")
    assert candidates["onnx-legacy-fp32"].passing


def test_an_onnx_files_state_has_its_batch_axis_moved_to_the_front(convert):
    graph = "g (float[n, 3] x, float[2, n, 3] h) => (float[2, n, 3] next, float[n, 3] y)"
    body = "s = Add(h, x) next = Tanh(s) y = ReduceMean<axes = [0], keepdims = 0>(next)"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph} {{ {body} }}'), "net.onnx")
    gate, candidates = convert(Path("net.onnx").absolute(), state="h=next")
    assert [(spec.name, spec.shape) for spec in gate.reference.signature.outputs] == [
        ("next", (-1, 2, 3)),
        ("y", (-1, 3)),
    ]
    assert candidates["onnx-fp32"].passing, candidates["onnx-fp32"].reason
