"""What the profiler measures in real builds, and with trtexec."""

import json
import sys
from pathlib import Path

import pytest
from helpers import DOUBLE, UNPROBED, build_cli, inspect, scaling_graph, write

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Artifact, BuildResult, Candidate, ServerInfo, ServingConfig, Trial, measurements
from repo_builder.options import make_options
from repo_builder.profiling import collection
from repo_builder.worker.parent import Worker


def report_of(run):
    assert run.code == 0, run.stderr
    return json.loads(Path(run.json["report"]).with_suffix(".json").read_text())


@pytest.mark.builds
def test_torchs_profiler_sees_the_native_model_and_a_scripted_winner():
    text = """
    import torch
    def get_model(): return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    def get_dataloader(): return [torch.randn(2, 3)]
    """
    run = build_cli(write("m.py", text), UNPROBED, "--only", "torchscript-fp32", "--profile-ops")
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
    report = report_of(build_cli(write("m.py", text), UNPROBED, "--backends", "onnx", "--profile-ops"))
    assert [(p["profiler"], p["operators"][0]["name"]) for p in report["operator_profiles"]] == [
        ("ONNX Runtime", "Mul")
    ] * 2


@pytest.mark.builds
def test_a_model_that_crashes_in_the_benchmark_is_promoted_with_a_note():
    crash = "(os.abort() if glob.glob('.build-repo/*/*/builds/*/profile') else x * 2)"
    run = build_cli(write("m.py", "import glob, os" + DOUBLE.replace("x * np.float32(factor)", crash)), UNPROBED)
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
    result = BuildResult("m", tmp_path, candidates=(winner,), server_info=server, options=options, folder=tmp_path)

    def collect():
        with Worker(120) as worker:
            return collection.collect(worker, None, Gate.of(reference, store, options), result)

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
