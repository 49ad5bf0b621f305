"""The benchmark table's arithmetic, --profile-ops, and `served.profile`."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import DOUBLE, build_cli, inspect, scaling_graph, write

import repo_builder
from repo_builder.accuracy.gate import Gate
from repo_builder.client import sample
from repo_builder.domain import Artifact, BuildResult, Candidate, ServerInfo, ServingConfig, Trial, measurements
from repo_builder.options import make_options
from repo_builder.profiling import benchmark, collection, operators
from repo_builder.profiling.subjects import Subject
from repo_builder.system.latency import summarise
from repo_builder.triton import config
from repo_builder.worker.forks import Lost


def report_of(run):
    assert run.code == 0, run.stderr
    return json.loads(Path(run.json["report"]).with_suffix(".json").read_text())


def test_the_summary_of_known_timings():
    latency = summarise(4, 2, [1.0, 2.0, 3.0, 10.0])
    assert (latency.mean_ms, latency.median_ms, latency.timed_runs, latency.warmup_runs) == (4, 2.5, 4, 2)
    assert (latency.mean_throughput, latency.median_throughput) == (1000, 1600)
    assert (latency.p90_ms, latency.p99_ms, latency.std_ms) == pytest.approx((7.9, 9.79, (50 / 3) ** 0.5))
    assert summarise(1, 0, [5.0]).std_ms is None


def table(monkeypatch, row_seconds, **flags):
    """Three seconds of benchmarking, on a clock that only the model moves."""
    clock, calls = [0.0], []
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(f"time.{name}", lambda: clock[0])

    def model(inputs):
        calls.append(len(inputs["x"]))
        clock[0] += row_seconds * len(inputs["x"])

    batches = {size: {"x": np.zeros(size)} for size in (1, 2, 4, 8)}
    rows = list(benchmark.time_sizes(Subject(), model, batches, make_options({"name": "m", **flags}), 3.0))
    monkeypatch.undo()
    for latency in (row.latency for row in rows if not isinstance(row, Lost)):
        assert calls.count(latency.batch_size) == latency.warmup_runs + latency.timed_runs
    return rows, clock[0]


def test_the_table_keeps_to_its_time_and_counts_its_runs(monkeypatch):
    rows, seconds = table(monkeypatch, 0.01)
    assert 2.8 < seconds <= 3.0
    assert [row.latency.median_throughput for row in rows] == pytest.approx([100] * 4)
    assert min(row.latency.timed_runs for row in rows) >= 10


def test_a_slow_model_loses_its_larger_batches_unless_the_runs_are_stated(monkeypatch):
    (*rows, lost), seconds = table(monkeypatch, 0.5)
    assert ([row.latency.batch_size for row in rows], seconds <= 5) == ([1, 2], True)
    assert "--timed-runs" in lost.reason
    rows, _ = table(monkeypatch, 0.5, warmup_runs=0, timed_runs=7)
    assert [(row.latency.warmup_runs, row.latency.timed_runs) for row in rows] == [(0, 7)] * 4


def test_a_loop_is_not_charged_for_the_nodes_inside_it():
    spans = [("Add", 10, 20), ("Mul", 45, 10), ("If", 40, 30), ("Loop", 0, 100), ("Relu", 100, 5)]
    nodes = [{"args": {"op_name": name}, "ts": 1000 * start, "dur": 1000 * length} for name, start, length in spans]
    spent = {name: ms for name, _, ms in operators.own_times(nodes)}
    assert spent == {"Loop": 50, "Add": 20, "If": 20, "Mul": 10, "Relu": 5}


def test_torchs_profiler_sees_the_native_model_and_a_scripted_winner():
    text = """
    import torch
    def get_model(): return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    def get_dataloader(): return [torch.randn(2, 3)]
    """
    run = build_cli(write("m.py", text), "--only", "torchscript-fp32", "--profile-ops")
    profiles = report_of(run)["operator_profiles"]
    assert [(p["model"], p["profiler"]) for p in profiles] == [("native", "torch"), ("torchscript-fp32", "torch")]
    for profile in profiles:
        calls = {operator["name"]: operator["calls"] for operator in profile["operators"]}
        assert calls["aten::addmm"] == 2
        events = json.loads(Path(run.json["report"]).with_name(profile["trace"]).read_text())["traceEvents"]
        assert sum(event.get("ph") == "X" and event["name"] == "aten::addmm" for event in events) == 2 * profile["runs"]


def test_an_onnx_source_with_renamed_inputs_is_profiled_by_onnx_runtime():
    scaling_graph("net.onnx", 4.0)
    text = DOUBLE.replace("lambda x: x * np.float32(factor)", "'net.onnx', {'inputs': ['renamed']}")
    report = report_of(build_cli(write("m.py", text), "--backends", "onnx", "--profile-ops"))
    assert [(p["profiler"], p["operators"][0]["name"]) for p in report["operator_profiles"]] == [
        ("ONNX Runtime", "Mul")
    ] * 2


def test_a_model_that_crashes_in_the_benchmark_is_promoted_with_a_note():
    crash = "(os.abort() if glob.glob('.build-repo/*/*/builds/*/profile') else x * 2)"
    run = build_cli(write("m.py", "import glob, os" + DOUBLE.replace("x * np.float32(factor)", crash)))
    assert (run.json["version"], report_of(run)["benchmarks"]) == (1, [])
    assert any("benchmark of the native model crashed" in note for note in run.json["notes"])


# Stands in for trtexec, which needs a GPU. It writes its two files as TensorRT's sampleReporting.cpp does.
TRTEXEC = """
import json, os, sys
flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
(name, file), runs = flags["--loadInputs"].split(":"), int(flags["--iterations"])
rows = int(flags["--shapes"].removeprefix("x:").removesuffix("x3"))
if open(flags["--loadEngine"]).read() != "a plan" or (name, os.path.getsize(file)) != ("x", 12 * rows):
    sys.exit("[E] Error: the engine cannot be read")
assert "--includeDataTransfers" in flags
if "--exportTimes" in flags:
    json.dump([{"computeMs": 0.1, "latencyMs": rows + n} for n in range(runs + 1)], open(flags["--exportTimes"], "w"))
else:
    layer = ', {{ "name" : "{}", "timeMs" : {}, "averageMs" : 0, "medianMs" : 0, "percentage" : 0 }}'.format
    lines = ["[", '  { "count" : 50 }', layer("Reformat", 25), layer('{ForeignNode["a"]}', 7.5e1), "]"]
    print(*lines, sep="\\n", file=open(flags["--exportProfile"], "w"))
"""


def test_a_plan_is_timed_and_profiled_by_the_servers_trtexec(monkeypatch, tmp_path):
    write("bin/trtexec", f"#!{sys.executable}{TRTEXEC}").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    reference, store = inspect(DOUBLE)
    plan = write("plan/model.plan", "a plan")
    options = make_options({"name": "m", "batch_sizes": "1,4", "warmup_runs": 2, "timed_runs": 3, "profile_ops": True})
    winner = Candidate(
        "tensorrt-fp32",
        "tensorrt",
        "fp32",
        artifact=Artifact(plan.parent, reference.signature.inputs, ()),
        trial=Trial(ServingConfig(4), 1, 1.0, (1, 1), 1, 1, (), 1, 1),
    )
    server = ServerInfo("local", "2.72.0", 2, "gpu", home=tmp_path, tensorrt="11.0.0")
    result = BuildResult("m", tmp_path, candidates=(winner,), server_info=server, folder=tmp_path)
    collect = partial(collection.collect, Mock(), Gate(reference, store, options), result, has_native=False)

    assert collect() == []
    measured = measurements.load(tmp_path)
    assert [row.latency.timings_ms for row in measured.benchmarks] == [(3, 4, 5), (6, 7, 8)]
    (profile,) = measured.operators
    assert [(op.name, op.ms, op.share) for op in profile.operators] == [
        ('{ForeignNode["a"]}', 1.5, 0.75),
        ("Reformat", 0.5, 0.25),
    ]
    events = json.loads((tmp_path / "profile" / profile.trace).read_text())["traceEvents"]
    assert [(event["ts"], event["dur"]) for event in events] == [(0, 500), (500, 1500)]

    plan.write_text("damaged")
    assert ["the engine cannot be read" in note for note in collect()] == [True, True]


@pytest.mark.parametrize("protocol", ["grpc_url", "http_url"])
def test_profile_times_a_call_or_the_builds_sample(linear, linear_server, protocol):
    served = repo_builder.connect(getattr(linear_server, protocol), "linear")
    latency, details = served.profile(torch.randn(3, 4), gate=torch.rand(3))
    assert latency == pytest.approx(np.median(details["timings_ms"]))
    assert (details["inputs"], details["batch_size"], details["version"]) == ("arguments", 3, 1)
    assert list(details["server_ms"]) == ["queue", "input", "compute", "output"]
    assert 0 < details["server_ms"]["compute"] < details["mean_ms"]
    _, details = served.profile()  # from a folder that has nothing to do with the build's
    assert (details["inputs"], details["shapes"]) == ("saved sample", {"x": (1, 4), "gate": (1,)})
    json.dumps(details)


def test_profile_finds_the_sample_of_a_model_that_refuses_zeros(monkeypatch, tmp_path):
    picky = DOUBLE.replace("x * np.float32(factor)", "x if x.any(1).all() else 1 / 0")
    assert build_cli(write("m.py", picky)).code == 0
    shutil.copytree("model_repository", "elsewhere")
    with repo_builder.serve("elsewhere") as server, repo_builder.connect(server.grpc_url, "m") as served:
        monkeypatch.setenv("BUILD_REPO_CACHE", str(tmp_path / "another user's"))
        assert served.profile()[1]["inputs"] == "saved sample"
        shutil.rmtree(".build-repo")
        with pytest.raises(repo_builder.UsageError, match=r"m refuses zeros \(.*ZeroDivisionError.*Give profile"):
            served.profile()


def test_profile_sends_zeros_to_a_model_that_we_did_not_build():
    write("repository/theirs/1/placeholder", "")
    scaling_graph("repository/theirs/1/model.onnx", 2.0)
    tensor = '{{ name: "{}" data_type: TYPE_FP32 dims: [-1, 3] }}'.format
    write("repository/theirs/config.pbtxt", f'backend: "onnxruntime" input {tensor("x")} output {tensor("y")}')
    with repo_builder.serve("repository") as server:
        latency, details = repo_builder.connect(server.http_url, "theirs").profile()
    assert latency > 0
    assert (details["inputs"], details["shapes"]) == ("zeros", {"x": (1, 3)})


def test_zeros_follow_the_config_for_strings_and_free_axes():
    parsed = config.parse("""
        max_batch_size: 4
        input { name: "text" data_type: TYPE_STRING dims: [1] }
        input { name: "ids" data_type: TYPE_INT64 dims: [-1] }
        input { name: "image" data_type: TYPE_FP16 dims: [3, -1] }
        model_warmup { inputs { key: "ids" value { data_type: TYPE_INT64 dims: [7] zero_data: true } } }
    """)
    tries = list(sample.zeros(parsed))
    assert [inputs["image"].shape for inputs in tries] == [(1, 3, 1), (1, 3, 32), (1, 3, 224)]
    np.testing.assert_array_equal(tries[0]["text"], np.array([[b""]], object), strict=True)
    np.testing.assert_array_equal(tries[0]["ids"], np.zeros((1, 7), "i8"), strict=True)
