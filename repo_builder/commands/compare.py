"""`build-repo compare`: the last build's passing candidates under perf_analyzer, at rising concurrency."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from repo_builder import kinds, report
from repo_builder.accuracy.gate import Gate, gates_of
from repo_builder.commands import leftovers
from repo_builder.domain import BuildResult, Candidate, ServerInfo, Sweep, SweepPoint
from repo_builder.errors import BuildError, UnavailableError
from repo_builder.lab.lab import Lab, ServingFault
from repo_builder.options import make_options
from repo_builder.report.words import unit
from repo_builder.servers import perf_analyzer
from repo_builder.servers.choice import choose_launcher
from repo_builder.triton.client import Model
from repo_builder.tuning import load
from repo_builder.tuning.race import TimedConfig
from repo_builder.workspace import Workspace, save_result

log = logging.getLogger(__name__)


def compare(
    workspace: Workspace, levels: Sequence[int], seconds: float, server_flags: Mapping[str, Any]
) -> BuildResult:
    """Each candidate is served under its best config. The result is the build's, with the sweep in it."""
    result = workspace.last_build(good=True)
    assert result.options and result.server_info and result.folder  # noqa: PT018
    built_on = {"server": result.server, "device": result.server_info.device}
    if server_flags.keys().isdisjoint({"server", "image", "triton_dir"}):
        built_on.update(image=result.server_info.image, triton_dir=result.server_info.home)  # type: ignore[arg-type]
        built_on.update(gpus=None if "device" in server_flags else result.options.gpus)  # type: ignore[arg-type]
    else:
        del built_on["server"]
    launcher = choose_launcher(make_options(built_on, server_flags, {"name": result.model}))
    candidates = sorted((c for c in result.candidates if c.passing and c.trial), key=lambda c: -(c.throughput or 0))
    levels = levels or _default_levels(result.options.clients)

    folder, (_, gate) = result.folder / "compare", gates_of(result)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    data = folder / "input-data.json"
    generates, requests = gate.reference.signature.generates, kinds.workload(gate)
    program = None if generates else perf_analyzer.locate(fetch=True)
    if program:
        perf_analyzer.write_input_data(data, requests, gate.reference.signature)
    points: list[SweepPoint] = []
    notes = ["perf_analyzer counts no tokens, so this is the build's own load."] * generates

    def measure(model: Model, candidate: Candidate, clients: int) -> SweepPoint:
        if not program:
            assert candidate.trial
            windows = [load.measure(model, requests, clients, seconds, 60) for _ in range(3)]
            trial = TimedConfig(candidate, candidate.trial.config, clients, windows).trial(0)
            return SweepPoint(
                candidate.name, clients, trial.throughput, trial.p50_ms, trial.p99_ms, trial.between_tokens_ms
            )
        words = perf_analyzer.command(program, model.name, model.client.address, data, clients)
        table, window = folder / f"{candidate.name}-{clients}.csv", max(seconds, _window(candidate, clients))
        return perf_analyzer.measure(words, candidate.name, table, window, 60 + 20 * window)

    with (
        leftovers.unpacked(result, candidates) as whole,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        Lab(launcher, Path(scratch), result) as lab,
    ):
        notes += [f"{c.name} has no rows, since its files were not kept." for c in whole if not c.artifact]
        candidates = [candidate for candidate in whole if candidate.artifact]
        for number, clients in enumerate(levels):  # interleaved, so that drift in the machine favours none
            for candidate in candidates[:: -1 if number % 2 else 1]:
                assert candidate.trial
                try:
                    with lab.serving(candidate, candidate.trial.config) as model:
                        points.append(measure(model, candidate, clients))
                    log.info("%s at %d: %.1f %s", candidate.name, clients, points[-1].throughput, unit(result))
                except ServingFault as fault:
                    notes.append(f"{candidate.name} has no row for concurrency {clients}: {fault.reason}.")
    if not points:
        raise BuildError(f"nothing could be measured. {' '.join(notes[:1])} The logs are in {folder}.")
    order = [candidate.name for candidate in candidates]
    points.sort(key=lambda point: (order.index(point.candidate), point.concurrency))
    result = replace(result, sweep=Sweep(tuple(points), folder, tuple(notes)))
    # The report's usual place is for the last build, even if that one failed.
    result = report.added_to(result, workspace, None if workspace.is_last(result) else folder)
    save_result(result)
    return result


def command_for(workspace: Workspace, gate: Gate, clients: int, server: ServerInfo) -> tuple[str, ...]:
    """Write the samples for perf_analyzer, and return its command line for the model under `build-repo serve`."""
    if gate.reference.signature.generates:
        return ()
    data, program = workspace.root / "perf_analyzer-input.json", None
    perf_analyzer.write_input_data(data, kinds.workload(gate), gate.reference.signature)
    with contextlib.suppress(UnavailableError):  # it needs the embedded server's libraries
        program = perf_analyzer.locate(fetch=server.kind == "embedded")
    if program is None or str(program) == shutil.which(perf_analyzer.PROGRAM):
        program = Path(perf_analyzer.PROGRAM)
    return tuple(perf_analyzer.command(program, workspace.name, "localhost:8001", data, clients))


def _default_levels(clients: int) -> list[int]:
    return sorted({1, 4, max(16, clients)})


def _window(candidate: Candidate, clients: int) -> float:
    """Long enough for each client to get a few answers: perf_analyzer counts them, and they come in batches."""
    return 3 * clients / (candidate.throughput or 1)
