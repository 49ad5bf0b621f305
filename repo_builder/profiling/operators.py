"""--profile-ops: the costliest operators, from torch's and ONNX Runtime's own profilers."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.accuracy.gate import Gate
from repo_builder.backends import onnx
from repo_builder.domain.measurements import OperatorProfile, rank_operators
from repo_builder.profiling import subjects
from repo_builder.profiling.subjects import Subject
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost
from repo_builder.worker.host import Host

WARMUP_RUNS, RUNS = 3, 5

_Spent = list[tuple[str, int, float]]


def run(host: Host, subject: Subject, gate: Gate, trace: Path, log: Path) -> list[OperatorProfile | Lost]:
    """Profile at the largest batch size. Both profilers write Chrome's trace format, which Perfetto opens."""

    def work() -> Iterator[OperatorProfile | Lost]:
        ((size, inputs),) = subjects.batches(gate, [gate.options.max_batch]).items()
        if subject.backend == "onnx" or (not subject.artifact and gate.reference.source == "onnx"):
            profiler, spent = "ONNX Runtime", _onnxruntime(host, subject, inputs, trace)
        elif subject.artifact or sys.modules.get("torch"):
            profiler, spent = "torch", _torch(host, subject, inputs, trace)
        else:
            profiler, spent = "", []
        if spent:
            yield rank_operators(subject.name, profiler, size, RUNS, spent, trace)
        else:
            yield Lost("found no torch or ONNX operators in it")

    return subjects.isolated(host, subject, work, log, gate.options.step_timeout / 2)


def _torch(host: Host, subject: Subject, inputs: Arrays, trace: Path) -> _Spent:
    from torch.profiler import ProfilerActivity, profile

    runner, device = subjects.load(host, subject)
    call, on_gpu = partial(runner, inputs), device == "gpu"
    for _ in range(WARMUP_RUNS):
        call()
    with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]) as profiler:
        for _ in range(RUNS):
            call()
    profiler.export_chrome_trace(str(trace))
    return [
        (event.key, event.count, (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3)
        for event in profiler.key_averages()
        if event.device_type.name == "CPU"  # a kernel's time is also booked to the operator that launched it
    ]


def _onnxruntime(host: Host, subject: Subject, inputs: Arrays, trace: Path) -> _Spent:
    if subject.artifact:
        graph = subject.artifact.folder / onnx.FILE, subject.artifact.optimise, subject.device
    else:
        graph = host.subject.model.path, False, "cpu"
    session, _ = subjects.onnx_session(*graph, trace)
    names = [tensor.name for tensor in session.get_inputs()]
    if not subject.artifact:  # the user's own graph: get_model() may have renamed its inputs, and scalars have no axis
        inputs = _as_the_graph_takes(host, names, inputs)
    for _ in range(WARMUP_RUNS + RUNS):
        session.run(None, inputs)
    Path(session.end_profiling()).replace(trace)

    events = json.loads(trace.read_text(encoding="utf-8", errors="replace"), strict=False)
    warm = sorted(event["ts"] for event in events if event["name"] == "model_run")[-RUNS]
    events = [event for event in events if event["ts"] >= warm]
    trace.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    return own_times([e for e in events if e["cat"] == "Node" and e["name"].endswith("_kernel_time")])


def _as_the_graph_takes(host: Host, names: list[str], inputs: Arrays) -> Arrays:
    bind = replace(host.native, model=lambda *args, **kwargs: {**dict(zip(names, args, strict=False)), **kwargs})
    return {name: np.asarray(value) for name, value in bind.call(inputs).items()}


def own_times(nodes: list[dict[str, Any]]) -> _Spent:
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
