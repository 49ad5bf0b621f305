"""The benchmark table's arithmetic, on a simulated clock."""

from functools import partial

import numpy as np
import pytest

from repo_builder import profilers
from repo_builder.domain import measurements
from repo_builder.options import make_options
from repo_builder.profiling import benchmark
from repo_builder.system.latency import summarise
from repo_builder.worker.forks import Lost

pytestmark = pytest.mark.unit


def table(monkeypatch, row_seconds, **flags):
    """Three seconds of benchmarking, on a clock that only the model moves."""
    clock, calls = [0.0], []
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(f"time.{name}", lambda: clock[0])

    def model(inputs):
        calls.append(len(inputs["x"]))
        clock[0] += row_seconds * len(inputs["x"])

    row = partial(measurements.Benchmark, "native", "cpu")
    batches = {size: {"x": np.zeros(size)} for size in (1, 2, 4, 8)}
    rows = list(benchmark.time_sizes(row, model, batches, make_options({"name": "m", **flags}), 3.0, 0))
    monkeypatch.undo()
    for latency in (row.latency for row in rows if not isinstance(row, Lost)):
        assert calls.count(latency.batch_size) == latency.warmup_runs + latency.timed_runs
    return rows, clock[0]


def test_the_summary_of_known_timings():
    latency = summarise(4, 2, [1.0, 2.0, 3.0, 10.0])
    assert (latency.mean_ms, latency.median_ms, latency.timed_runs, latency.warmup_runs) == (4, 2.5, 4, 2)
    assert (latency.mean_throughput, latency.median_throughput) == (1000, 1600)
    assert (latency.p90_ms, latency.p99_ms, latency.std_ms) == pytest.approx((7.9, 9.79, (50 / 3) ** 0.5))
    assert summarise(1, 0, [5.0]).std_ms is None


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
    spent = {name: ms for name, _, ms in profilers.own_times(nodes)}
    assert spent == {"Loop": 50, "Add": 20, "If": 20, "Mul": 10, "Relu": 5}
