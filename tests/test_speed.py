"""The search's decisions, and perf_analyzer. No test here depends on how fast the machine is."""

import csv
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import DOUBLE, build_cli, cli, scaling_graph, write

import repo_builder
from repo_builder.domain import Artifact, Candidate, OutputError, ServerInfo, ServingConfig, StageCheck
from repo_builder.lab import admission
from repo_builder.servers import perf_analyzer
from repo_builder.system import machine
from repo_builder.triton import config
from repo_builder.tuning import race, space
from repo_builder.tuning.load import Window
from repo_builder.workspace import Workspace

# A call takes 30 ms, whatever its size.
SLEEPER = DOUBLE.replace("x * np.float32(factor)", "(time.sleep(0.03), x)[1]") + "import time\n"
QUICK = ["--skip-probes", "scale,outlier,negate,zero,mixed"]


def arm(name, *rates, error=0.0):
    check = StageCheck("served", 1, (OutputError("s", "y", error, error, error, 1.0, None),))
    candidate = Candidate(name, "onnx", "fp32", checks=(check,))
    return race.Arm(candidate, ServingConfig(8), 16, [Window(rate, [0.01], 1, 1) for rate in rates])


def chosen(*arms, incumbent=None):
    winner, tied = race.choose(arms, race.spread_of(arms), incumbent and (incumbent, ServingConfig(8)))
    return winner.candidate.name, [other.candidate.name for other in tied]


def test_a_clear_lead_wins_and_a_tie_goes_to_the_more_accurate_then_to_what_is_promoted():
    rough, exact, old = arm("rough", 101, 97, 105, error=0.01), arm("exact", 100, 96, 104), arm("old", 99, 95, 103)
    assert chosen(arm("rough", 150, 155, 148, error=0.01), exact, incumbent="exact") == ("rough", [])
    assert chosen(rough, exact, incumbent="rough") == ("exact", ["rough"])
    assert chosen(exact, old, incumbent="old") == ("old", ["exact"])


def test_a_queue_delay_or_a_larger_batch_must_be_clearly_faster():
    plain = arm("m", 100, 96, 104)
    for other in (ServingConfig(8, queue_delay_us=500), ServingConfig(16)):
        for gain, best in ((1.02, plain.config), (1.5, other)):
            arms = [replace(arm("m", 100 * gain, 96 * gain, 104 * gain), config=other), plain]
            assert race.choose(arms, race.spread_of(arms), None)[0].config == best


def test_the_space_fills_the_cores_and_never_lowers_the_batch():
    plain = ServingConfig(8, 1, 8)
    layouts = list(space.layouts(plain, ServerInfo("embedded", "", 8), 16))
    assert {(c.instances, c.threads) for c in layouts} == {(8, 1), (4, 2), (2, 4), (1, 1), (1, 4)}
    assert {c.max_batch_size for c in space.batchings(plain, 12, 16, 0.01)} == {8, 12}
    assert not space.could_be(replace(plain, max_batch_size=4), plain, 8, stages_can_merge=False)


@pytest.mark.parametrize(
    "quota", [{"cpu.max": "100000 100000"}, {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}]
)
def test_a_containers_quota_counts(quota):
    for name, text in quota.items():
        write(name, text)
    assert machine.cpu_count(Path.cwd()) == 1


def test_a_latency_bound_that_nothing_meets_shows_the_closest():
    run = build_cli(write("m.py", SLEEPER), "--max-latency-ms", "10", *QUICK)
    assert (run.code, run.json["promoted"]) == (1, None)
    assert "The closest is python-fp32" in run.json["error"]
    assert run.candidates["python-fp32"]["p99_ms"] >= 30


def test_the_latency_objective_ranks_at_one_client_and_keeps_the_batch_sizes():
    result = repo_builder.build(write("m.py", DOUBLE), objective="latency", batch_sizes=[1, 12], time_budget=1)
    assert {trial.clients for trial in result.winner.trials} == {1}
    assert (result.max_batch_size, result.winner.trial.config.queue_delay_us) == (12, 0)


def test_the_printed_perf_analyzer_command_runs_on_every_kind_of_input():
    text = """
    import numpy as np

    def get_model():
        def model(half, count, flags, blob):
            return half.sum(1) * count.astype("f2") + flags.any(1)
        return model

    def get_dataloader():
        return [(np.ones((2, n), "f2"), np.int64([1, 2]), np.ones((2, 2), bool), [b"\\xff\\0", b""]) for n in (3, 5)]
    """
    result = repo_builder.build(write("m.py", text), time_budget=1)
    with repo_builder.serve() as server:
        words = [word.replace("localhost:8001", server.grpc_url) for word in result.perf_analyzer]
        done = subprocess.run([*words, "--request-count", "32"], capture_output=True, text=True, timeout=300)
        statistics = server.client.statistics("m").inference_stats
    assert done.returncode == 0, done.stdout + done.stderr
    assert (statistics.success.count >= 32, statistics.fail.count) == (True, 0)


def test_compare_sweeps_the_passing_candidates_and_says_which_rows_are_missing():
    assert cli("compare", "--name", "m").code == 2
    fickle = DOUBLE.replace("x * np.float32(factor)", "x * np.float32(factor) if not os.path.exists(BROKEN) else 0")
    model = write("m.py", fickle + "import os\nBROKEN = os.path.abspath('broken')\n")
    built = build_cli(
        model, "--candidate", scaling_graph("fast.onnx", 2.0), "--candidate", scaling_graph("off.onnx", 3.0)
    )
    run = cli("compare", "--concurrency", "1,3", "--interval", "0.3", "--json")
    assert run.code == 0, run.stderr
    points = {(point["candidate"], point["concurrency"]): point for point in run.json["points"]}
    assert points.keys() == {(name, level) for name in ("onnx-file-fast", "python-fp32") for level in (1, 3)}
    with Path(run.json["folder"], "python-fp32-3.csv").open() as file:
        assert float(next(csv.DictReader(file))["Inferences/Second"]) == points["python-fp32", 3]["throughput"]
    assert "perf_analyzer" in Path(built.json["report"]).read_text()

    Path("broken").touch()
    run = cli("compare", "--concurrency", "2", "--interval", "0.3")
    assert "python-fp32 has no row for concurrency 2" in run.stdout
    assert "onnx-file-fast" in run.stdout


def test_a_window_too_short_for_any_answer_is_lengthened():
    result = repo_builder.build(write("m.py", SLEEPER), time_budget=1, skip_probes=QUICK[1].split(","))
    with repo_builder.serve() as server:
        words = [word.replace("localhost:8001", server.grpc_url) for word in result.perf_analyzer]
        point = perf_analyzer.measure(words, "m", Path("table.csv"), 0.004, 120)
    assert point.p50_ms >= 30


def test_a_gpu_config_states_its_kind_and_turns_tf32_off(linear):
    result = Workspace(Path(linear.json["repository"]), "linear").last_build()
    onnx = next(candidate for candidate in result.candidates if candidate.name == "onnx-fp32")
    moved = replace(onnx, artifact=replace(onnx.artifact, device="gpu", accelerator="tensorrt"))
    parsed = config.parse(config.render("m", moved, result.reference.signature, ServingConfig(8, 2), {}))
    assert [(group.kind, group.count) for group in parsed.instance_group] == [(1, 2)]  # KIND_GPU
    accelerators = parsed.optimization.execution_accelerators.gpu_execution_accelerator
    assert [(a.name, dict(a.parameters)) for a in accelerators] == [
        ("tensorrt", {"precision_mode": "FP32"}),
        ("cuda", {"use_tf32": "0"}),
    ]


def test_running_out_of_gpu_memory_lowers_the_largest_batch(monkeypatch):
    """With a stand-in for the GPU, whose memory holds two rows."""

    def check(_, candidate, serving):
        return candidate if serving.max_batch_size <= 2 else candidate.failed("served", "CUDA out of memory.")

    monkeypatch.setattr(admission.Admission, "check", check)
    lab = type("Lab", (), {"info": ServerInfo("container", "", 4, "gpu")})
    candidate = Candidate("onnx-fp32", "onnx", "fp32", artifact=Artifact(Path(), (), ()))
    checked = admission.Admission(lab, None, None, None).first(candidate, ServingConfig(8))
    assert (checked.status, space.within_limit(ServingConfig(16), checked).max_batch_size) == ("passed", 2)
    assert "at most 2 rows" in checked.notes[0]
