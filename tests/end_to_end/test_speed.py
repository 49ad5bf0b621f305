"""The speed objectives, and perf_analyzer. No test here depends on how fast the machine is."""

import csv
import subprocess
from pathlib import Path

import pytest
from helpers import DOUBLE, SEARCH, UNPROBED, build_cli, cli, scaling_graph, serve, write

import repo_builder
from repo_builder.servers import perf_analyzer

# A call takes 30 ms, whatever its size.
SLEEPER = DOUBLE.replace("x * np.float32(factor)", "(time.sleep(0.03), x)[1]") + "import time\n"


def test_a_latency_bound_that_nothing_meets_shows_the_closest():
    run = build_cli(write("m.py", SLEEPER), "--max-latency-ms", "10", SEARCH, UNPROBED)
    assert (run.code, run.json["promoted"]) == (1, None)
    assert "The closest is python-fp32" in run.json["error"]
    assert run.candidates["python-fp32"]["p99_ms"] >= 30


@pytest.mark.builds
def test_the_latency_objective_ranks_at_one_client_and_keeps_the_batch_sizes():
    result = repo_builder.build(write("m.py", DOUBLE), objective="latency", batch_sizes=[1, 12], time_budget=1)
    assert {trial.clients for trial in result.winner.trials} == {1}
    assert (result.max_batch_size, result.winner.trial.config.queue_delay_us) == (12, 0)


@pytest.mark.builds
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
    result = repo_builder.build(write("m.py", text), time_budget=0.2)
    with serve() as server:
        words = [word.replace("localhost:8001", server.grpc_url) for word in result.perf_analyzer]
        # Not --request-count: with that, it sometimes waits for ever after the last answer.
        brief = ["--measurement-mode", "count_windows", "--stability-percentage", "999"]
        done = subprocess.run([*words, *brief], capture_output=True, text=True, timeout=300)
        statistics = server.client.statistics("m").inference_stats
    assert done.returncode == 0, done.stdout + done.stderr
    assert (statistics.success.count >= 32, statistics.fail.count) == (True, 0)


def test_compare_sweeps_the_passing_candidates_and_says_which_rows_are_missing():
    assert cli("compare", "--name", "m").code == 2
    fickle = DOUBLE.replace("x * np.float32(factor)", "x * np.float32(factor) if not os.path.exists(BROKEN) else 0")
    model = write("m.py", fickle + "import os\nBROKEN = os.path.abspath('broken')\n")
    built = build_cli(
        model, UNPROBED, "--candidate", scaling_graph("fast.onnx", 2.0), "--candidate", scaling_graph("off.onnx", 3.0)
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


@pytest.mark.slow
def test_a_window_too_short_for_any_answer_is_lengthened():
    result = repo_builder.build(write("m.py", SLEEPER), time_budget=0.2, skip_probes=UNPROBED.partition("=")[2])
    with serve() as server:
        words = [word.replace("localhost:8001", server.grpc_url) for word in result.perf_analyzer]
        point = perf_analyzer.measure(words, "m", Path("table.csv"), 0.004, 120)
    assert point.p50_ms >= 30
