"""Whole builds of models that could be promoted wrongly, and of ordinary ones that could be refused."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import DOUBLE, ROOT, UNPROBED, build_cli, import_file, inspect, serve, write
from models import FEW_PROBES, mlp

import repo_builder
from repo_builder import UsageError
from repo_builder.backends import BACKENDS
from repo_builder.workspace import Workspace


def passing(run):
    return {name for name, candidate in run.candidates.items() if candidate["status"] in ("passed", "promoted")}


def loaded(name, model="m"):
    candidates = Workspace(Path("model_repository"), model).last_build().candidates
    candidate = next(candidate for candidate in candidates if candidate.name == name)
    return BACKENDS[candidate.backend].in_process.load(candidate.artifact, 1)[0]


@pytest.mark.slow
def test_with_a_stated_range_what_is_right_only_there_refuses_the_rest():
    path, x = ROOT / "tests/cases/chunks.py", torch.randn(2, 65, 4)
    names = "onnx-legacy-fp32,torchscript-trace-fp32,torchscript-fp32"
    run = build_cli(path, "--only", names, "--shape", "x:1:16:64", UNPROBED)
    assert passing(run) == set(names.split(","))
    words = "refused: axis 1 of x must have size 1 to 64"
    for name in ("onnx-legacy-fp32", "torchscript-trace-fp32"):
        with pytest.raises(Exception, match=words):
            loaded(name, "chunks")({"x": x.numpy()})
    native = import_file(path).get_model()
    with torch.no_grad():  # the scripted one is right everywhere, and so refuses nothing
        np.testing.assert_allclose(loaded("torchscript-fp32", "chunks")({"x": x.numpy()})["output__0"], native(x), 1e-4)

    run = build_cli(path, "--only", "onnx-unoptimised-fp32,onnx-legacy-fp32", "--shape", "x:1:16:64", UNPROBED)
    assert any("refuses all others" in note for note in run.json["notes"])
    with serve() as server, repo_builder.connect(server.grpc_url, "chunks") as served, torch.no_grad():
        with pytest.raises(repo_builder.BuildError, match=f"^{words}"):
            served(x)
        torch.testing.assert_close(served(x[:, :64]), native(x[:, :64]))


@pytest.mark.builds
def test_a_trace_in_bf16_is_watched_even_when_it_is_asked_for_by_name():
    only = ["--only", "torchscript-bf16", "--min-cosine", "0.9", UNPROBED]
    run = build_cli(ROOT / "tests/cases/sentinel_value.py", *only)
    assert run.code == 1
    assert "froze a decision" in run.candidates["torchscript-bf16"]["reason"]


@pytest.mark.builds
def test_nan_that_becomes_an_ordinary_number_is_refused_and_a_flag_asks_for_the_native_answer():
    nodes = [
        onnx.helper.make_node("Greater", ["x", "zero"], ["positive"]),
        onnx.helper.make_node("Where", ["positive", "x", "zero"], ["y"]),
    ]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 3]) for name in "xy")
    graph = onnx.helper.make_graph(nodes, "g", [x], [y], [onnx.numpy_helper.from_array(np.float32(0), "zero")])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), "relu.onnx")
    model = write("m.py", DOUBLE.replace("x * np.float32(factor)", "np.maximum(x, 0)"))
    flags = ["--candidate", "relu.onnx", "--only", "onnx-file-relu", UNPROBED]
    run = build_cli(model, *flags)
    assert run.code == 0
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        with pytest.raises(repo_builder.RepoBuilderError, match="x holds NaN"):
            served(np.array([[1, np.nan, 2]], np.float32))
        np.testing.assert_array_equal(served(np.array([[1, -1, 2]], np.float32)), [[1, 0, 2]])
    run = build_cli(model, *flags, "--check-nan")
    assert run.code == 1
    assert "expected nan. --skip-probes nan would accept it" in run.candidates["onnx-file-relu"]["reason"]


@pytest.mark.builds
def test_in_int8_a_huge_value_changes_no_other_row_and_the_calibrated_range_is_reported():
    run = build_cli(mlp(), "--precisions", "int8", "--min-cosine", "0.99", *FEW_PROBES)
    assert any("calibrated on 6 samples, with x from -" in note for note in run.candidates["onnx-static-int8"]["notes"])
    dynamic, x = loaded("onnx-dynamic-int8"), np.random.default_rng(3).standard_normal((8, 32), dtype=np.float32)
    for value in (1e3, 1e30):
        x[0, 0] = value
        np.testing.assert_array_equal(dynamic({"x": x})["a4"][1:], dynamic({"x": x[1:]})["a4"])
    for value in (np.inf, np.nan):  # which rounding would turn into ordinary numbers
        x[0, 0] = value
        with pytest.raises(Exception, match="x holds NaN or infinity"):
            dynamic({"x": x})


@pytest.mark.builds
def test_a_users_int8_file_is_judged_as_int8_and_beside_an_extreme_neighbour():
    from onnxruntime.quantization import quantize_dynamic

    model = mlp()
    quantize_dynamic("net.onnx", "theirs.onnx", per_channel=True, reduce_range=True)
    flags = ["--candidate", "theirs.onnx", "--only", "onnx-file-theirs", "--min-cosine", "0.99", *FEW_PROBES]
    candidate = build_cli(model, *flags).candidates["onnx-file-theirs"]
    assert candidate["precision"] == "int8"
    assert "merged with a request that holds a huge value" in candidate["reason"]
    assert build_cli(model, *flags, "--batch-sizes", "1", "--concurrency", "1").json["promoted"] == "onnx-file-theirs"


@pytest.mark.builds
def test_rounding_on_a_huge_state_does_not_fail_a_sound_recurrent_export():
    text = """
    import torch

    def get_model():
        torch.manual_seed(0)
        return torch.nn.GRU(8, 16, batch_first=True)

    def get_dataloader():
        torch.manual_seed(1)
        return [(torch.randn(rows, 5, 8), torch.randn(1, rows, 16)) for rows in (1, 2, 1, 4)]
    """
    assert build_cli(write("m.py", text), "--only", "onnx-legacy-fp32").json["promoted"] == "onnx-legacy-fp32"


WRAPPED = """
import numpy as np

def get_model():
    inner = lambda x: x * 2
    return lambda *args, **kwargs: inner(*args, **kwargs)

def get_dataloader(): return [{sample} for x in np.ones((3, 2, 4))]
"""


@pytest.mark.parametrize("sample", ["(x, np.array([0, 1]))", "{'x': x, 'labels': np.array([0, 1])}"])
def test_a_wrapper_that_takes_anything_is_not_given_the_label(sample):
    reference, _ = inspect(WRAPPED.format(sample=sample))
    assert len(reference.signature.inputs) == 1
    assert any("used as its label" in note for note in reference.notes)


@pytest.mark.builds
@pytest.mark.parametrize("lengths", [(0, 3, 5), (0, 0)])
def test_a_first_sample_may_be_empty(lengths):
    text = f"""
    import numpy as np
    def get_model(): return lambda history, user: history.sum(1) + user
    def get_dataloader(): return [(np.ones((2, n)), np.ones(2)) for n in {lengths}]
    """
    assert build_cli(write("m.py", text), UNPROBED).json["max_batch_size"]
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert [served(np.ones((1, n)), np.ones(1)).item() for n in (0, 9)] == [1, 10]
    entries = json.loads(Path(".build-repo/model_repository/m/perf_analyzer-input.json").read_text())["data"]
    assert {entry["history"]["shape"][0] for entry in entries} == (set(lengths) - {0} or {0})


@pytest.mark.builds
def test_an_input_may_be_none_or_left_out_in_the_first_sample():
    text = """
    import numpy as np

    def get_model():
        return lambda x, bias, extra=None: x + (0 if bias is None else bias) + (extra or {}).get("gain", 0)

    def get_dataloader():
        x = np.ones((2, 3))
        return [(x, None), (x[:1], x[:1]), (x, None, {"gain": x}), (x, x, {})]
    """
    assert build_cli(write("m.py", text), UNPROBED).json["max_batch_size"]
    assert Path("model_repository/m/config.pbtxt").read_text().count("optional: true") == 2
    x = np.ones((1, 3))
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        answers = served(x, None), served(x, 2 * x), served(x, None, {"gain": 5 * x}), served(x, x, extra={"gain": x})
    assert [answer[0, 0] for answer in answers] == [1, 3, 6, 3]


@pytest.mark.parametrize(
    ("model", "sample", "words"),
    [
        ("lambda x: 1.0", "nested(2000)", "sample 0 is nested over 90 deep"),
        ("lambda x: nested(2000)", "np.ones(2)", "result is nested over 90 deep"),
        ("lambda x: 1.0", "list(range(5000))", "5000 tensors and numbers, and the limit is 2000"),
    ],
)
def test_what_is_past_a_limit_is_refused(model, sample, words):
    text = f"""
    import functools, numpy as np
    def nested(depth): return functools.reduce(lambda inner, _: [inner], range(depth), np.ones(2))
    def get_model(): return {model}
    def get_dataloader(): return [({sample},)]
    """
    with pytest.raises(UsageError, match=words):
        inspect(text)


def test_a_wide_table_gets_no_more_probes_than_a_narrower_one():
    text = """
    import numpy as np
    def get_model(): return lambda columns: sum(columns.values())
    def get_dataloader(width: int): return [({f"c{n}": np.random.rand(2, 4) for n in range(width)},)]
    """
    narrow, wide = (len(inspect(text, width=width)[0].cases) for width in (12, 60))
    assert wide <= narrow * 1.1


def test_a_token_is_written_nowhere():
    text = """
    import threading, numpy as np

    def get_model(hf_token: str, factor: float = 2.0):
        lock = threading.Lock()  # so that it cannot be pickled
        return lambda x: x * factor if lock else x

    def get_dataloader(): return [np.ones((2, 3))]
    """
    run = build_cli(write("m.py", text), "--hf-token", "s3cr3t-value", "--factor", "3", UNPROBED)
    assert run.json["promoted"] == "python-source-fp32"
    assert "--factor 3" in json.dumps(json.loads(Path(run.json["report"]).with_suffix(".json").read_text()))
    assert "s3cr3t" not in run.stdout + run.stderr
    assert not [path for path in Path().rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]
