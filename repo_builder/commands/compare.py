"""`build-repo compare`: the last build's passing candidates under perf_analyzer, at rising concurrency."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from repo_builder import kinds, report
from repo_builder.accuracy.gate import Gate, gates_of
from repo_builder.commands import leftovers, screening
from repo_builder.commands.last_server import launcher_of
from repo_builder.domain import BuildResult, Candidate, ServerInfo, Sweep, SweepPoint
from repo_builder.errors import BuildError, UnavailableError, UsageError
from repo_builder.lab.lab import Lab, ServingFault
from repo_builder.servers import perf_analyzer
from repo_builder.triton.client import Model
from repo_builder.tuning import load
from repo_builder.tuning.race import TimedConfig
from repo_builder.workspace import Workspace, save_result

log = logging.getLogger(__name__)


def compare(
    workspace: Workspace, levels: Sequence[int], seconds: float, server_flags: Mapping[str, object]
) -> BuildResult:
    """Each candidate is served under its best config. The result is the build's, with the sweep in it."""
    result = workspace.last_build(good=True)
    if not result.reference:
        raise UsageError(f"{result.model} is kept as it was written, so it has no candidates to compare.")
    launcher = launcher_of(result, server_flags)
    result = screening.finished(result, launcher)
    assert result.options and result.folder  # noqa: PT018
    timed = [candidate for candidate in result.candidates if candidate.passing and candidate.trial]
    fastest_first = sorted(timed, key=lambda candidate: -(candidate.throughput or 0))
    folder = result.folder / "compare"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    sweeper = _Sweeper(gates_of(result)[1], folder, seconds)
    with (
        leftovers.unpacked(result, fastest_first) as candidates,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        Lab(launcher, Path(scratch), result) as lab,
    ):
        sweep = sweeper.run(lab, candidates, levels or _default_levels(result.options.clients))
    result = replace(result, sweep=sweep)
    if workspace.is_last(result):
        result = report.added_to(result, workspace)
    else:  # the report's usual place is for the last build, even if that one failed
        result = report.added_to(result, workspace, folder)
    save_result(result)
    return result


class _Sweeper:
    def __init__(self, gate: Gate, folder: Path, seconds: float) -> None:
        self._kind = gate.reference.signature.kind
        self._requests = kinds.workload(gate)
        self._folder = folder
        self._seconds = seconds
        self._data = folder / "input-data.json"
        self._program: Path | None = None
        if self._kind.has_perf_analyzer:
            self._program = perf_analyzer.locate(fetch=True)
        if self._program:
            perf_analyzer.write_input_data(self._data, self._requests, gate.reference.signature)

    def run(self, lab: Lab, candidates: Sequence[Candidate], levels: Sequence[int]) -> Sweep:
        notes = []
        if not self._kind.has_perf_analyzer:
            notes.append("perf_analyzer counts no tokens, so this is the build's own load.")
        notes += [f"{c.name} has no rows, since its files were not kept." for c in candidates if not c.artifact]
        in_turn = [candidate for candidate in candidates if candidate.artifact]
        points = []
        for clients in levels:
            for candidate in in_turn:
                try:
                    points.append(self._point(lab, candidate, clients))
                except ServingFault as fault:
                    notes.append(f"{candidate.name} has no row for concurrency {clients}: {fault.reason}.")
            in_turn.reverse()  # so that drift in the machine favours none
        if not points:
            raise BuildError(f"nothing could be measured. {' '.join(notes[:1])} The logs are in {self._folder}.")
        order = [candidate.name for candidate in candidates]
        points.sort(key=lambda point: (order.index(point.candidate), point.concurrency))
        return Sweep(tuple(points), self._folder, tuple(notes))

    def _point(self, lab: Lab, candidate: Candidate, clients: int) -> SweepPoint:
        assert candidate.trial
        with lab.serving(candidate, candidate.trial.config) as model:
            if self._program:
                point = self._by_perf_analyzer(self._program, model, candidate, clients)
            else:
                point = self._by_our_own_load(model, candidate, clients)
        log.info("%s at %d: %.1f %s", candidate.name, clients, point.throughput, self._kind.rate_unit)
        return point

    def _by_perf_analyzer(self, program: Path, model: Model, candidate: Candidate, clients: int) -> SweepPoint:
        words = perf_analyzer.command(program, model.name, model.client.address, self._data, clients)
        table = self._folder / f"{candidate.name}-{clients}.csv"
        window = max(self._seconds, _window(candidate, clients))
        return perf_analyzer.measure(words, candidate.name, table, window, 60 + 20 * window)

    def _by_our_own_load(self, model: Model, candidate: Candidate, clients: int) -> SweepPoint:
        assert candidate.trial
        windows = [load.measure(model, self._requests, clients, self._seconds, 60) for _ in range(3)]
        trial = TimedConfig(candidate, candidate.trial.config, clients, windows).trial(0)
        return SweepPoint(
            candidate.name, clients, trial.throughput, trial.p50_ms, trial.p99_ms, trial.between_tokens_ms
        )


def command_for(workspace: Workspace, gate: Gate, clients: int, server: ServerInfo) -> tuple[str, ...]:
    """Write the samples for perf_analyzer, and return its command line for the model under `build-repo serve`."""
    if not gate.reference.signature.kind.has_perf_analyzer:
        return ()
    data = workspace.root / "perf_analyzer-input.json"
    program = None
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
