"""The stages, in order: inspect, convert, serve and check, measure, promote."""

from __future__ import annotations

import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from repo_builder import failures, report
from repo_builder.accuracy import hooks
from repo_builder.accuracy.candidates import check_on_server
from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.backends import conversion, plan
from repo_builder.domain import BuildResult, Candidate, ServingConfig, count
from repo_builder.errors import BuildError, RepoBuilderError
from repo_builder.options import BuildOptions
from repo_builder.release import package, promote
from repo_builder.release.manifest import Manifest
from repo_builder.report import profiling
from repo_builder.source import inspection
from repo_builder.source.model_file import InMemory
from repo_builder.source.worker import Worker, check_source
from repo_builder.triton.choice import choose_launcher
from repo_builder.triton.lab import Lab
from repo_builder.triton.server import Launcher
from repo_builder.tuning import load, race
from repo_builder.tuning.race import Arm
from repo_builder.tuning.search import Search, plain_config
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Package:
    """A file that `build-repo pack` wrote."""

    path: Path


def build(source: Path | InMemory | Package, options: BuildOptions) -> BuildResult:
    """Run one build. An error that ends it carries the result so far."""
    started = time.monotonic()
    if not isinstance(source, Package):
        check_source(source, options)
    workspace = Workspace(options.output, options.name)
    workspace.check_writable()
    try:
        promoted = promote.current(workspace, options.force or options.no_promote)
        launcher = choose_launcher(options)
        plan.check_request(options, launcher.info)
    except RepoBuilderError as error:  # or the last build's report would pass for this one's
        refused = BuildResult(options.name, options.output, error=str(error), options=options)
        error.result = report.added_to(refused, workspace)
        raise

    with workspace.new_build() as folder:
        result = BuildResult(options.name, options.output, server_info=launcher.info, options=options, folder=folder)
        run = _Build(source, options, workspace, launcher, promoted, folder, result)
        failure = None
        try:
            run.stages()
        except RepoBuilderError as error:
            failure = error
        except KeyboardInterrupt:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        result = replace(
            run.result,
            candidates=tuple(
                failures.explained(candidate, source, options, folder) for candidate in run.result.candidates
            ),
            error=str(failure) if failure else None,
            seconds=time.monotonic() - started,
        )
        result = report.added_to(result, workspace)
        workspace.record(result)
    if failure:
        failure.result = result
        raise failure
    return result


@dataclass
class _Build:
    source: Path | InMemory | Package
    options: BuildOptions
    workspace: Workspace
    launcher: Launcher
    promoted: Manifest | None
    folder: Path
    result: BuildResult  # so far

    def stages(self) -> None:
        with Worker(self.options.step_timeout) as worker, contextlib.ExitStack() as afterwards:
            source = self.source
            gate = self._unpack(source) if isinstance(source, Package) else self._inspect(worker, source)
            signature, sample = gate.reference.signature, gate.store.inputs(gate.reference.samples[0])
            afterwards.push(partial(self._profile, worker, gate))
            with Lab(self.launcher, self.folder, signature, sample, self.options.step_timeout) as lab:
                check = partial(check_on_server, lab, gate, worker.bind(hooks.verify))
                plain = plain_config(signature, self.options, lab.info.cpus)
                self._check([candidate for candidate in self.result.candidates if candidate.passing], check, plain)
                for number in range(0 if isinstance(source, Package) else plan.ROUNDS):
                    self._check(self._convert(worker, gate, number), check, plain)
                search = self._measure(lab, gate)
                winner = self._confirm(search, partial(check, name=self.options.name))
                self._promote(winner, lab.repository / self.options.name, gate)

    def _profile(self, worker: Worker, gate: Gate, kind: type[BaseException] | None, *_: object) -> None:
        """Once the server has stopped. A build that missed its latency bound needs the profile most."""
        if kind in (None, BuildError):
            self._note(*profiling.collect(worker, gate, self.result, has_native=not isinstance(self.source, Package)))

    def _unpack(self, source: Package) -> Gate:
        log.info("Opening the package")
        packed = package.unpack(source.path, self.folder, self.options)
        assert packed.reference
        assert packed.options
        self.options = packed.options
        self.result = replace(
            self.result, options=self.options, reference=packed.reference, candidates=packed.candidates
        )
        self._note(*packed.notes)
        return Gate(packed.reference, CaseStore(self.folder / "cases"), self.options)

    def _inspect(self, worker: Worker, source: Path | InMemory) -> Gate:
        log.info("Loading the model and its samples")
        worker.call(inspection.load, source, self.options)
        log.info("Inspecting the native model")
        store = CaseStore(self.folder / "cases")
        reference = worker.call(inspection.inspect, self.options, store)
        self.result = replace(self.result, reference=reference)
        self._note(*reference.notes)
        if not reference.signature.batched:
            self._note(f"Batching is off (max_batch_size: 0) because {reference.signature.batching}.")
        probes = sum(case.is_probe for case in reference.cases)
        log.info(
            "  %s, %s (%d more dropped)",
            count(len(reference.samples), "sample"),
            count(probes, "probe"),
            len(reference.dropped_probes),
        )
        return Gate(reference, store, self.options)

    def _convert(self, worker: Worker, gate: Gate, number: int) -> list[Candidate]:
        attempts = list(
            plan.plan_round(number, self.result.candidates, gate.reference, self.options, self.launcher.info)
        )
        self._update(attempt.candidate for attempt in attempts)
        attempts = [attempt for attempt in attempts if attempt.candidate.status != "skipped"]
        if not attempts:
            return []
        log.info("Converting" if number == 0 else "Trying more routes")
        made = worker.call(conversion.convert, attempts, gate, self.launcher.info, self.folder / "candidates")
        self._update(made)
        return [candidate for candidate in made if candidate.passing]

    def _check(self, candidates: list[Candidate], check: Callable[..., Candidate], config: ServingConfig) -> None:
        if candidates:
            log.info("Checking on Triton %s (%s)", self.launcher.info.version, self.launcher.info.kind)
        for candidate in candidates:
            self._update([checked := check(candidate, config)])
            log.info("  %s: %s", checked.name, checked.status)

    def _measure(self, lab: Lab, gate: Gate) -> Search:
        passing = [candidate for candidate in self.result.candidates if candidate.passing]
        search = Search(lab, gate.reference.signature, load.workload(gate.reference, gate.store), self.options)
        if passing:
            log.info("Measuring %s, for up to %g s", count(len(passing), "candidate"), self.options.time_budget)
            search.run(passing, self._incumbent)
        self._update(search.measured(candidate) for candidate in passing)
        return search

    @property
    def _incumbent(self) -> tuple[str, ServingConfig] | None:
        return (self.promoted.candidate, self.promoted.serving) if self.promoted else None

    def _confirm(self, search: Search, check: Callable[..., Candidate]) -> Candidate:
        """The exact files and config that get promoted pass the whole gate last. If they fail, the next best tries."""
        arms = [arm for arm in search.arms if search.meets_bound(arm)]
        while arms:
            arm, tied = race.choose(arms, search.spread, self._incumbent)
            log.info("Checking the winner as it will be promoted: %s, %s", arm.candidate.name, arm.config)
            winner = check(replace(search.measured(arm.candidate), trial=arm.trial(search.spread)), arm.config)
            self._update([winner])
            if winner.passing:
                rivals = tuple(sorted({other.candidate.name for other in tied} - {winner.name}))
                self.result = replace(self.result, chosen=winner.name, tied=rivals)
                if rivals:
                    self._note(f"{winner.name} tied with {', '.join(rivals)}: the gap is within this machine's noise.")
                return winner
            # A fault that came with a larger batch says nothing against the batch sizes that were asked for.
            raised = arm.config.max_batch_size > self.options.max_batch
            arms = [
                a
                for a in arms
                if a.candidate.name != winner.name or (raised and a.config.max_batch_size < arm.config.max_batch_size)
            ]
            if any(other.candidate.name == winner.name for other in arms):
                self._update([search.measured(arm.candidate)])
        raise BuildError(self._why_none(search.arms))

    def _why_none(self, arms: list[Arm]) -> str:
        passing = {candidate.name for candidate in self.result.candidates if candidate.passing}
        if closest := min(
            (a for a in arms if a.candidate.name in passing), key=lambda a: a.latency_ms(99), default=None
        ):
            return (
                f"no candidate meets --max-latency-ms {self.options.max_latency_ms:g}. The closest is "
                f"{closest.candidate.name}, with a p99 of {closest.latency_ms(99):.3g} ms at "
                f"{count(closest.clients, 'client')}. Raise the bound, or use faster hardware."
            )
        return (
            "no candidate passed, so nothing was promoted. Each one's reason says what to try, and its log says more."
        )

    def _promote(self, winner: Candidate, checked: Path, gate: Gate) -> None:
        assert winner.trial
        self.result = replace(self.result, max_batch_size=winner.trial.config.max_batch_size)
        if self.options.no_promote:
            shutil.copy(checked / "config.pbtxt", self.folder)  # for the report
            self._note(f"{winner.name} would have been promoted; --no-promote left the repository as it was.")
            return
        promotion = promote.promote(checked, (), winner, self.result, gate, self.workspace)
        version = promotion.version
        self._update([replace(winner, status="promoted")])
        self.result = replace(self.result, version=version, promoted=winner.name, unchanged=promotion.unchanged)
        self._note(*promotion.notes)
        if winner.backend == "python":
            needs = self.workspace.model / str(version) / "requirements.txt"
            self._note(f"The Python backend runs your own code, so the server needs the packages in {needs}.")

    def _update(self, candidates: Iterable[Candidate]) -> None:
        by_name = {candidate.name: candidate for candidate in (*self.result.candidates, *candidates)}
        self.result = replace(self.result, candidates=tuple(by_name.values()))

    def _note(self, *notes: str) -> None:
        self.result = replace(self.result, notes=(*self.result.notes, *notes))
