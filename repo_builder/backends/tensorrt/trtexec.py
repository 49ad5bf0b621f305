"""Time and profile a TensorRT plan with the server's own trtexec, the only TensorRT that is sure to load it."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from repo_builder.accuracy.gate import Gate
from repo_builder.backends import tensorrt
from repo_builder.domain import Artifact, ServerInfo
from repo_builder.domain.measurements import Benchmark, OperatorProfile, rank_operators
from repo_builder.errors import BuildError
from repo_builder.profiling import benchmark, subjects
from repo_builder.profiling.subjects import Subject
from repo_builder.runtime.structure import Arrays
from repo_builder.servers import container, gpu, local
from repo_builder.servers.engines import Engine, last_words, mount
from repo_builder.system.latency import summarise
from repo_builder.system.processes import Guarded, how_it_ended

_RESULT = "result.json"


def benchmarks(subject: Subject, gate: Gate, server: ServerInfo, scratch: Path) -> Iterator[Benchmark]:
    """trtexec's own warm-up is a time and not a count, so ours is the first of its runs."""
    options = gate.options
    warmup = benchmark.WARMUP_RUNS if options.warmup_runs is None else options.warmup_runs
    runs = warmup + (options.timed_runs or benchmark.TIMED_RUNS)
    for size, inputs in subjects.batches(gate, options.batch_sizes).items():
        flags = ["--warmUp=0", f"--iterations={runs}"]
        times = json.loads(_run(subject, inputs, flags, "--exportTimes", server, scratch, options.step_timeout))
        latency = summarise(size, warmup, [entry["latencyMs"] for entry in times[warmup:runs]])
        yield Benchmark(subject.name, "gpu", {name: array.shape for name, array in inputs.items()}, latency)


def layers(subject: Subject, gate: Gate, server: ServerInfo, trace: Path) -> Iterator[OperatorProfile]:
    ((size, inputs),) = subjects.batches(gate, [gate.options.max_batch]).items()
    flags = [f"--iterations={benchmark.TIMED_RUNS}"]
    text = _run(subject, inputs, flags, "--exportProfile", server, trace.parent, gate.options.step_timeout)
    # It looks like JSON, but the layers' names are not escaped.
    runs = int(re.findall(r'"count" : (\d+)', text)[0])
    spent = [(name, runs, float(ms)) for name, ms in re.findall(r'"name" : "(.*)", "timeMs" : ([^,]+),', text)]
    events, start = [], 0.0
    for name, _, ms in spent:  # it gives no start times, so the trace is of a mean run
        events.append({"name": name, "ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": 1e3 * ms / runs})
        start += 1e3 * ms / runs
    trace.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    yield rank_operators(subject.name, "trtexec", size, runs, spent, trace)


def _run(
    subject: Subject, inputs: Arrays, flags: list[str], export: str, server: ServerInfo, scratch: Path, timeout: float
) -> str:
    """The text of the file that the `export` flag writes."""
    assert subject.artifact
    varying = [spec.name for spec in subject.artifact.inputs if -1 in spec.shape]
    words = [*flags, "--duration=0", f"{export}={_RESULT}"]
    words.append("--loadInputs=" + ",".join(f"{name}:input_{number}" for number, name in enumerate(inputs)))
    if varying:
        words.append("--shapes=" + ",".join(f"{name}:{'x'.join(map(str, inputs[name].shape))}" for name in varying))
    if int((server.tensorrt or "10").partition(".")[0]) >= 11:  # 10 times the copies anyway, and lacks the flag
        words.append("--includeDataTransfers")
    with tempfile.TemporaryDirectory(dir=scratch) as name, tempfile.TemporaryFile() as log:
        folder = Path(name).absolute()
        for number, array in enumerate(inputs.values()):
            (folder / f"input_{number}").write_bytes(array.tobytes())
        with _start(server, subject.artifact, folder, words, log) as process:
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                raise BuildError(f"trtexec did not end within --step-timeout {timeout:g}") from None
        if code or not (folder / _RESULT).is_file():
            log.seek(0)
            raise BuildError(f"trtexec {how_it_ended(code)}: {last_words(log.read().decode(errors='replace'))}")
        return (folder / _RESULT).read_text(encoding="utf-8", errors="replace")


def _start(server: ServerInfo, plan: Artifact, folder: Path, words: list[str], log: IO[bytes]) -> Guarded:
    if server.engine and server.image:
        engine = Engine(server.engine)
        if (image := engine.image(server.image)) and (trtexec := container.survey(engine, image).trtexec):
            flags = [mount(plan.folder, "/plan"), mount(folder, "/out", writable=True), "--workdir=/out", "--user=0"]
            flags += ["--network=none", *engine.gpu_flags(gpu.detect())]
            return engine.start(image, flags, [trtexec, f"--loadEngine=/plan/{tensorrt.FILE}", *words], log)
    elif server.home and (trtexec := local.survey(server.home).trtexec):
        command = [trtexec, f"--loadEngine={plan.folder.absolute() / tensorrt.FILE}", *words]
        devices = gpu.visible(gpu.detect())
        return Guarded(command, output=log, cwd=folder, env=dict(os.environ, CUDA_VISIBLE_DEVICES=devices))
    raise BuildError("the server has no trtexec")
