"""The frameworks' own profilers, which sources and backends share. Both write Chrome's trace format, for Perfetto."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from repo_builder.domain.measurements import Spent
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine

WARMUP_RUNS = 3
RUNS = 5


class NodeEvent(TypedDict):
    """One run of a node, in ONNX Runtime's trace."""

    ts: int  # when it started, in microseconds
    dur: int
    args: dict[str, str]


def with_torch(call: Callable[[], object], trace: Path, *, gpu: bool) -> Spent:
    from torch.profiler import ProfilerActivity, profile

    for _ in range(WARMUP_RUNS):
        call()
    activities = [ProfilerActivity.CPU]
    if gpu:
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities) as profiler:
        for _ in range(RUNS):
            call()
    profiler.export_chrome_trace(str(trace))
    entries = []
    for event in profiler.key_averages():
        if event.device_type.name == "CPU":  # a kernel's time is also booked to the operator that launched it
            microseconds = event.self_device_time_total if gpu else event.self_cpu_time_total
            entries.append((event.key, event.count, microseconds / 1e3))
    return Spent("torch", RUNS, entries)


def with_onnxruntime(graph: Path, inputs: Arrays, trace: Path, *, level: int, gpu: bool = False) -> Spent:
    prefix = str(trace.with_suffix(""))
    session = open_session(
        graph, level=level, threads=machine.cpu_count(), gpu=gpu, enable_profiling=True, profile_file_prefix=prefix
    )
    run = runner_of(session)
    for _ in range(WARMUP_RUNS + RUNS):
        run(inputs)
    Path(session.end_profiling()).replace(trace)

    events = json.loads(trace.read_text(encoding="utf-8", errors="replace"), strict=False)
    warmed_up_at = sorted(event["ts"] for event in events if event["name"] == "model_run")[-RUNS]
    events = [event for event in events if event["ts"] >= warmed_up_at]
    trace.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    nodes = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    return Spent("ONNX Runtime", RUNS, own_times(nodes))


def own_times(nodes: list[NodeEvent]) -> list[tuple[str, int, float]]:
    """ONNX Runtime's time for an If or a Loop includes the nodes inside it, which it lists too. Take those out."""
    nodes = sorted(nodes, key=lambda node: (node["ts"], -node["dur"]))
    ends = [node["ts"] + node["dur"] for node in nodes]
    durations = [node["dur"] for node in nodes]
    enclosing: list[int] = []  # the control-flow nodes that are running, outermost first
    for index, node in enumerate(nodes):
        while enclosing and node["ts"] >= ends[enclosing[-1]]:
            enclosing.pop()
        if enclosing:
            durations[enclosing[-1]] -= node["dur"]
        if node["args"]["op_name"] in ("If", "Loop", "Scan"):
            enclosing.append(index)
    return [
        (node["args"]["op_name"], 1, max(0, microseconds) / 1e3)
        for node, microseconds in zip(nodes, durations, strict=True)
    ]
