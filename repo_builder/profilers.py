"""The frameworks' own profilers, which sources and backends share. Both write Chrome's trace format, for Perfetto."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from repo_builder.domain.measurements import Spent
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine

WARMUP_RUNS, RUNS = 3, 5


def with_torch(call: Callable[[], object], trace: Path, *, gpu: bool) -> Spent:
    from torch.profiler import ProfilerActivity, profile

    for _ in range(WARMUP_RUNS):
        call()
    with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if gpu else [])]) as profiler:
        for _ in range(RUNS):
            call()
    profiler.export_chrome_trace(str(trace))
    entries = [
        (event.key, event.count, (event.self_device_time_total if gpu else event.self_cpu_time_total) / 1e3)
        for event in profiler.key_averages()
        if event.device_type.name == "CPU"  # a kernel's time is also booked to the operator that launched it
    ]
    return Spent("torch", RUNS, entries)


def with_onnxruntime(graph: Path, inputs: Arrays, trace: Path, *, level: int, gpu: bool = False) -> Spent:
    profiling: dict[str, Any] = {"enable_profiling": True, "profile_file_prefix": str(trace.with_suffix(""))}
    session = open_session(graph, level=level, threads=machine.cpu_count(), gpu=gpu, **profiling)
    run = runner_of(session)
    for _ in range(WARMUP_RUNS + RUNS):
        run(inputs)
    Path(session.end_profiling()).replace(trace)

    events = json.loads(trace.read_text(encoding="utf-8", errors="replace"), strict=False)
    warm = sorted(event["ts"] for event in events if event["name"] == "model_run")[-RUNS]
    events = [event for event in events if event["ts"] >= warm]
    trace.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    nodes = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    return Spent("ONNX Runtime", RUNS, own_times(nodes))


def own_times(nodes: list[dict[str, Any]]) -> list[tuple[str, int, float]]:
    """ONNX Runtime's time for an If or a Loop includes the nodes inside it, which it lists too."""
    nodes = sorted(nodes, key=lambda node: (node["ts"], -node["dur"]))
    own = [node["dur"] for node in nodes]
    around: list[int] = []
    for index, node in enumerate(nodes):
        while around and node["ts"] >= nodes[around[-1]]["ts"] + nodes[around[-1]]["dur"]:
            around.pop()
        if around:
            own[around[-1]] -= node["dur"]
        if node["args"]["op_name"] in ("If", "Loop", "Scan"):
            around.append(index)
    return [(node["args"]["op_name"], 1, max(0, us) / 1e3) for node, us in zip(nodes, own, strict=True)]
