"""Time and profile a TensorRT plan with the server's own trtexec, the only TensorRT that is sure to load it."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np

from repo_builder.backends.onnx import ragged
from repo_builder.backends.tensorrt import PLAN
from repo_builder.backends.tensorrt.tools import start_trtexec
from repo_builder.domain import Artifact, ServerInfo
from repo_builder.domain.measurements import Spent
from repo_builder.errors import BuildError
from repo_builder.runtime.structure import Arrays
from repo_builder.servers.engines import last_words
from repo_builder.system.processes import how_it_ended

_RESULT = "result.json"


def time(plan: Artifact, inputs: Arrays, runs: int, server: ServerInfo, scratch: Path) -> list[float]:
    """trtexec's own warm-up is a time and not a count, so it gets none."""
    times = json.loads(_run(plan, inputs, ["--warmUp=0", f"--iterations={runs}"], "--exportTimes", server, scratch))
    return [entry["latencyMs"] for entry in times[:runs]]


def layers(plan: Artifact, inputs: Arrays, server: ServerInfo, trace: Path) -> Spent:
    text = _run(plan, inputs, ["--iterations=100"], "--exportProfile", server, trace.parent)
    # It looks like JSON, but the layers' names are not escaped.
    runs = int(re.findall(r'"count" : (\d+)', text)[0])
    spent = [(name, runs, float(ms)) for name, ms in re.findall(r'"name" : "(.*)", "timeMs" : ([^,]+),', text)]
    events = []
    start = 0.0
    for name, _, ms in spent:  # it gives no start times, so the trace is of a mean run
        events.append({"name": name, "ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": 1e3 * ms / runs})
        start += 1e3 * ms / runs
    trace.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    return Spent("trtexec", runs, spent)


def _profile_for(plan: Artifact, inputs: Arrays) -> int:
    """The profiles go from long inputs to short ones, so it is the first whose least shapes these reach."""
    for number, least_shapes in enumerate(plan.facts.get("least", ())):
        pairs = zip(plan.inputs, least_shapes, strict=True)
        if all(np.greater_equal(inputs[spec.name].shape, least).all() for spec, least in pairs):
            return number
    return 0


def _run(plan: Artifact, inputs: Arrays, flags: list[str], export: str, server: ServerInfo, scratch: Path) -> str:
    """The text of the file that the `export` flag writes."""
    plan, inputs = ragged.as_one_graph(plan, inputs)
    varying = [spec.name for spec in plan.inputs if -1 in spec.shape]
    words = [*flags, "--duration=0", f"{export}={_RESULT}"]
    words.append("--loadInputs=" + ",".join(f"{name}:input_{number}" for number, name in enumerate(inputs)))
    if varying:
        words.append("--shapes=" + ",".join(f"{name}:{'x'.join(map(str, inputs[name].shape))}" for name in varying))
    if profile := _profile_for(plan, inputs):
        words.append(f"--useProfile={profile}")
    if int((server.tensorrt or "10").partition(".")[0]) >= 11:  # 10 times the copies anyway, and lacks the flag
        words.append("--includeDataTransfers")

    def arguments(plan_folder: str, _out: str) -> list[str]:
        return [f"--loadEngine={plan_folder}/{PLAN}", *words]

    with tempfile.TemporaryDirectory(dir=scratch) as name, tempfile.TemporaryFile() as log:
        folder = Path(name).absolute()
        for number, array in enumerate(inputs.values()):
            (folder / f"input_{number}").write_bytes(array.tobytes())
        with start_trtexec(server, plan.folder, folder, arguments, log) as run:
            code = run.wait()
        if code or not (folder / _RESULT).is_file():
            log.seek(0)
            raise BuildError(f"trtexec {how_it_ended(code)}: {last_words(log.read().decode(errors='replace'))}")
        return (folder / _RESULT).read_text(encoding="utf-8", errors="replace")
