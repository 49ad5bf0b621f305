"""The stages, in order: inspect, convert, serve and check, measure, promote."""

import contextlib
import logging
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

from repo_builder import kinds, report
from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Gate, gates_of
from repo_builder.backends import BACKENDS
from repo_builder.client import sample
from repo_builder.commands import (
    adopt,
    adopted_versions,
    compare,
    failures,
    idle_flags,
    leftovers,
    model,
    package,
    rebuild,
    regression,
    split,
)
from repo_builder.conversion import making, plan, request
from repo_builder.domain import BuildResult, Candidate, ServingConfig, StageConfig, count
from repo_builder.errors import BuildError, RepoBuilderError, UnavailableError, as_known
from repo_builder.folders import steps_of
from repo_builder.folders.placement import NextRelease
from repo_builder.inspection.loading import loading
from repo_builder.inspection.loading.fingerprint import fingerprint
from repo_builder.inspection.loading.model_file import Given, check_source
from repo_builder.interfaces import AdoptedFolder, Compiled, Job, Network
from repo_builder.lab.admission import ServedChecks
from repo_builder.lab.lab import Lab
from repo_builder.options import GPU_BATCH_LIMIT, BuildOptions
from repo_builder.options.secrets import without_secrets
from repo_builder.profiling import collection
from repo_builder.release import promote
from repo_builder.release.manifest import Manifest
from repo_builder.servers import gpu
from repo_builder.servers.choice import choose_launcher
from repo_builder.servers.server import Launcher
from repo_builder.sources import made_up, triton_folder
from repo_builder.system import machine
from repo_builder.system.cache import Cache
from repo_builder.triton.overlay import Overlay
from repo_builder.tuning import verdict
from repo_builder.tuning.search import Search
from repo_builder.tuning.space import plain_config
from repo_builder.worker.host import Handle, set_variable
from repo_builder.worker.parent import Worker
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)
_COSTLY = 4 << 20  # from this many bytes of weights, no case runs both before the embedded server and on it


@dataclass(frozen=True)
class Package:
    """A file that `build-repo pack` wrote."""

    path: Path


def build(source: Given | Package, options: BuildOptions) -> BuildResult:
    """Run one build. An error that ends it carries the result so far."""
    started = time.monotonic()
    if not isinstance(source, Package):
        check_source(source, options)
    if isinstance(source, Path) and adopt.is_model_folder(source):
        adopt.refuse_overwriting(source, options.output)
    Workspace(options.output, options.name).check_writable()
    with Worker(options.step_timeout) as worker:
        return _build(worker, source, options, started)


def _build(worker: Worker, source: Given | Package, options: BuildOptions, started: float) -> BuildResult:
    workspace = Workspace(options.output, options.name)
    try:
        promoted = promote.current(workspace, options.force or options.no_promote)
        launcher = choose_launcher((overlay := Overlay.of(options)).apply_to_options(options))
        overlay.refuse_for_server(launcher.info)
        request.check(options, launcher.info)
        if options.gpus:  # for the builders of plans, and the report's benchmarks
            worker.call(set_variable, "CUDA_VISIBLE_DEVICES", gpu.visible(gpu.detect(options.gpus)))
    except RepoBuilderError as error:  # or the last build's report would pass for this one's
        refused = BuildResult(options.name, options.output, error=str(error), options=without_secrets(options))
        error.result = report.added_to(refused, workspace)
        raise

    with workspace.new_build() as folder:
        result = BuildResult(options.name, options.output, server_info=launcher.info, options=options, folder=folder)
        cache = Cache(workspace.root.parent / ".cache", None, readable=not options.no_cache)
        run = _Build(source, options, workspace, launcher, promoted, folder, result, cache)
        failure = None
        try:
            with worker:  # it must have stopped before its folder can go
                run.stages(worker)
        except Exception as error:
            failure = as_known(error)
            failure.details = failure.details or traceback.format_exc()
        except KeyboardInterrupt:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            cache.trim()
        run.shrink()
        result = replace(run.result, error=str(failure) if failure else None, seconds=time.monotonic() - started)
        result, options = replace(result, options=without_secrets(run.options)), without_secrets(options)
        if result.folder == folder:
            explained = (failures.explained(candidate, source, options, folder) for candidate in result.candidates)
            result = replace(result, candidates=tuple(explained))
        else:  # it is the last build's
            shutil.rmtree(folder)
        result = report.added_to(result, workspace)
        workspace.record(result)
    if failure:
        failure.result = result
        raise failure
    return result


@dataclass
class _Build:
    source: Given | Package
    options: BuildOptions
    workspace: Workspace
    launcher: Launcher
    promoted: Manifest | None
    folder: Path
    result: BuildResult  # so far
    cache: Cache
    parts: Sequence[Compiled] | None = None  # in the worker, once they have been looked for
    hosted: AdoptedFolder | None = None  # the folder that is being adopted
    #: For the candidates that left their probes to the server: finds the earlier stage that a failure is due to.
    rechecks: dict[str, Callable[[], Candidate | None]] = field(default_factory=dict)

    def stages(self, worker: Worker) -> None:
        with contextlib.ExitStack() as stack:
            if isinstance(self.source, Path) and adopt.is_model_folder(self.source):
                serving = adopt.hosted(self.source, self.launcher, self.folder, self.options.step_timeout)
                self.hosted = stack.enter_context(serving)
                adopted_versions.refuse_another_policy(self.hosted, Overlay.of(self.options))
                self.result = replace(self.result, kept_versions=triton_folder.served_versions(self.hosted))
                self.options = adopt.options_for(self.hosted, self.source, self.options)
            self.options = Overlay.of(self.options).apply_to_options(self.options)
            self.result = replace(self.result, options=self.options)
            self._stages(worker)

    def shrink(self) -> None:
        if self.result.folder != self.folder:  # nothing has changed, so it is the last build's
            return
        with contextlib.suppress(OSError):  # the build's outcome stands, whatever room there is to pack its files
            if dropped := leftovers.shrink(self.result, self.cache):
                self._note(
                    f"To save disk, the files of {', '.join(dropped)} were dropped. compare and pack go without."
                )

    def _stages(self, worker: Worker) -> None:
        held = model.WorkerHandles(worker)
        if isinstance(self.source, Package):
            self._unpack(self.source)
        else:
            log.info("Loading the model and its samples")
            loaded = worker.hold(loading.load, self.hosted or self.source, self.options)
            if self._is_unchanged(worker.call(fingerprint, loaded.there)):
                return
            held = self._inspect(worker, loaded)
        gate, whole = gates_of(self.result)
        Overlay.of(self.options).refuse_for_model(whole.reference)
        Overlay.of(self.options).refuse_warmup([whole.reference, gate.reference])
        with contextlib.ExitStack() as stack:
            stack.push(partial(self._profile, held, gate))
            lab = stack.enter_context(Lab(self.launcher, self.folder, self.result))
            lab.check_stages()
            older = adopted_versions.older_gates(self.hosted, whole, self.folder) if self.hosted else {}
            admission = ServedChecks(lab, gate, whole, held.ask_user, older)
            plain = plain_config(gate.reference.signature, self.options, lab.info)
            plain = lab.overlay.pin(replace(plain, stages=StageConfig() if self.result.chain else None))
            plain = lab.overlay.pin(replace(plain, threads=max(1, plain.threads // plain.instances)))
            self._admit(held, admission, plain)
            search = self._measure(lab, whole, plain)
            if self.hosted:
                lab.placement = adopted_versions.placement(self.hosted, worker)
            else:
                lab.placement = NextRelease(promote.next_version(self.workspace))
            winner = self._confirm(search, admission)
            if self.hosted:
                self._note(*adopt.notes_on(self.hosted, checked := lab.repository / self.options.name))
                self.result = replace(self.result, config_difference=adopt.difference(self.hosted, checked))
            if self.options.max_regression is not None:
                self._note(regression.check(lab, winner, whole, self.workspace))
            self._promote(winner, lab.repository / self.options.name, whole)

    def _unpack(self, source: Package) -> None:
        log.info("Opening the package")
        packed = package.unpack(source.path, self.folder, self.options)
        assert packed.options
        self.options = packed.options
        self.result = replace(self.result, options=self.options, reference=packed.reference, chain=packed.chain)
        self._update(packed.candidates)
        self._note(*packed.notes)

    def _is_unchanged(self, scope: str | None) -> bool:
        """If nothing has changed since the last build, its result becomes this one's."""
        self.cache, key = replace(self.cache, scope=scope), rebuild.build_key(scope, self.options, self.launcher.info)
        if same := rebuild.same_build(key, self.options, self.workspace):
            log.info("Nothing has changed since version %s was built. --no-cache builds it again.", same.version)
        self.result = same or replace(self.result, fingerprint=key)
        return bool(same)

    def _inspect(self, worker: Worker, loaded: Handle[loading.Loaded]) -> model.WorkerHandles:
        log.info("Inspecting the native model")
        limit = self.options.batch_limit or (GPU_BATCH_LIMIT if self.launcher.info.device == "gpu" else None)
        held, reference, chain = model.inspect(worker, loaded, replace(self.options, batch_limit=limit), self.folder)
        self.result = replace(self.result, reference=reference, chain=chain)
        self._note(*reference.notes)
        if reference.made_up:
            log.warning("%s", made_up.WARNING)
        if not (reference.signature.batched or reference.signature.generates):
            self._note(f"Batching is off (max_batch_size: 0) because {reference.signature.batching}.")
        own = chain.reference if chain else reference
        if own.no_padding:
            self._note(f"Requests of different shapes are not merged, because {own.no_padding}.")
        probes = count(sum(case.is_probe for case in own.cases), "probe")
        log.info("  %s, %s (%d more dropped)", count(len(own.samples), "sample"), probes, len(own.dropped_probes))
        return held

    def _admit(self, held: model.WorkerHandles, admission: ServedChecks, plain: ServingConfig) -> None:
        """Convert and check, round by round. What needs packages downloaded waits, in case nothing else passes."""
        put_off: list[Candidate] = []
        for number in range(-1, plan.rounds()):
            made = self._passing() if number < 0 else self._convert(held, admission, plain, number)
            waiting = [candidate for candidate in made if self._put_off(candidate)]
            self._check([candidate for candidate in made if candidate not in waiting], admission, plain)
            put_off += waiting
        if put_off and self._passing():
            self._note("The native code was not timed on the server, so the speed-ups have no baseline.")
        elif put_off:
            self._check(put_off, admission, plain)
            for number in range(1, plan.rounds()):
                self._check([] if self._passing() else self._convert(held, admission, plain, number), admission, plain)

    def _passing(self) -> list[Candidate]:
        return [candidate for candidate in self.result.candidates if candidate.passing]

    def _put_off(self, candidate: Candidate) -> bool:
        assert candidate.artifact
        backend, options = BACKENDS[candidate.backend], self.options
        if not backend.packaging.runs_code or backend.name in options.backends or candidate.name in options.only:
            return False
        if lacking := self.launcher.lacks(backend.triton_name, candidate.artifact.folder):
            reason = f"the image lacks {', '.join(lacking)}. To add them and try it, name {backend.name} in --backends"
            self._update([replace(candidate, status="skipped", reason=reason)])
        return bool(lacking)

    def _convert(
        self, held: model.WorkerHandles, admission: ServedChecks, plain: ServingConfig, number: int
    ) -> list[Candidate]:
        gate, server, has_model = admission.inner, self.launcher.info, held.network is not None
        attempts = list(
            plan.plan_round(number, self.result.candidates, gate.reference, self.options, server, has_model=has_model)
        )
        job = Job(cast(Network, held.network), held.user_check, gate, server, self.folder / "candidates", self.folder)
        job, attempts = self._with_parts(held, job, attempts)
        self._update(attempt.candidate for attempt in attempts)
        attempts = [attempt for attempt in attempts if attempt.candidate.passing]
        if not attempts:
            return []
        log.info("Converting" if number == 0 else "Trying more routes")
        if gate.reference.is_large:  # an exporter holds the weights several times over
            admission.lab.restart()
        size, is_embedded = gate.reference.weight_bytes, server.kind == "embedded"
        for attempt in attempts if is_embedded and size >= _COSTLY else ():
            if not attempt.only_a_base:
                self.rechecks[attempt.candidate.name] = partial(
                    held.worker.call, making.recheck, job, attempt, self.cache
                )
        attempts = [replace(a, server_checks=a.candidate.name in self.rechecks) for a in attempts]

        def load(candidate: Candidate) -> None:
            if candidate.passing and is_embedded and not gate.reference.is_large:
                admission.lab.prepare([(candidate, candidate.within_limit(plain))], early=True)

        made = held.worker.call_meanwhile(partial(making.convert, job, attempts, self.cache), load)
        self._update(made)
        return [candidate for candidate in made if candidate.passing]

    def _with_parts(
        self, held: model.WorkerHandles, job: Job, attempts: list[plan.Attempt]
    ) -> tuple[Job, list[plan.Attempt]]:
        """A model is split where it cannot be converted whole, or where the user asks for that."""
        own = [attempt for attempt in attempts if BACKENDS[attempt.candidate.backend].making.of_parts]
        if not own:
            return job, attempts
        backend, options = BACKENDS[own[0].candidate.backend], self.options
        is_asked = backend.name in options.backends or any(a.candidate.name in options.only for a in own)
        if self.parts is None and backend.making.of_parts and any(attempt.candidate.passing for attempt in own):
            needed = is_asked or not any(
                c.sound and c.backend == backend.making.of_parts for c in self.result.candidates
            )
            handle = held.worker.hold(split.build, job, backend.making.of_parts, self.cache, needed=needed).there
            self.parts = handle if held.worker.call(len, handle) else ()
        if self.parts:
            return replace(job, parts=self.parts), attempts
        reason = "the model calls no torch module that can be compiled"
        skipped = [
            replace(a, candidate=replace(a.candidate, status="skipped", reason=a.candidate.reason or reason))
            for a in own
        ]
        return job, [*(attempt for attempt in attempts if attempt not in own), *skipped[:is_asked]]

    def _check(self, candidates: list[Candidate], admission: ServedChecks, config: ServingConfig) -> None:
        if candidates:
            log.info("Checking on Triton %s (%s)", self.launcher.info.version, self.launcher.info.kind)
            passing = [*candidates, *self._passing()]
            admission.lab.prepare((candidate, candidate.within_limit(config)) for candidate in passing)
        for candidate in candidates:
            checked = admission.first(candidate, config)
            if checked.status == "failed" and (recheck := self.rechecks.get(checked.name)):
                checked = recheck() or checked
            self._update([checked])
            log.info("  %s: %s", checked.name, checked.status)

    def _measure(self, lab: Lab, gate: Gate, plain: ServingConfig) -> Search:
        unasked = plan.could_be_lower(self.result.candidates, self.options) and not gate.reference.made_up
        self._note(*lossy.notes(self.result.candidates, gate.reference, self.options, unasked))
        self._note(*idle_flags.notes(self.result))
        passing = self._passing()
        incumbent = (self.promoted.candidate, self.promoted.serving) if self.promoted else None
        search = Search(lab, gate.reference.signature, kinds.workload(gate), self.options, plain, incumbent, self.cache)
        if passing:
            log.info("Measuring %s", count(len(passing), "candidate"))
            before = machine.busy_share()
            search.run(passing, stages_can_merge=bool(self.result.chain and self.result.chain.can_merge))
            if search.cut_short:
                self._note("There was no time to try other serving settings. A larger --time-budget would.")
            if min(before, machine.busy_share()) > 0.4:
                self._note("Other work kept this machine busy, so the speeds may mislead. --no-cache measures again.")
        self._update(search.measured(candidate) for candidate in passing)
        return search

    def _confirm(self, search: Search, admission: ServedChecks) -> Candidate:
        made = [
            candidate for candidate in self.result.candidates if candidate.status != "skipped" or candidate.artifact
        ]
        if made and all(candidate.status == "skipped" for candidate in made):
            raise UnavailableError(f"no candidate could be served. {made[-1].name}: {made[-1].reason}.")
        lacks_warmup: dict[str, bool] = {}

        def check(candidate: Candidate, config: ServingConfig) -> Candidate:
            lacks_warmup[candidate.name] = not admission.lab.make_up_warmups(candidate, config)
            return admission.check(candidate, config, name=self.options.name)

        winner, rivals = verdict.confirm(search, self.options, check, lambda candidate: self._update([candidate]))
        self.result = replace(self.result, chosen=winner.name, tied=rivals)
        if lacks_warmup.get(winner.name) and not admission.lab.overlay.warmups:
            self._note(
                "Part or all of the model has no warm-up: it takes no made-up request, and your samples are never "
                "published. To have one, give a model_warmup of your own with --config."
            )
        if nan_note := next((check.nan_note for check in reversed(winner.checks) if check.nan_note), None):
            self._note(f"{winner.name} {nan_note}")
        self._note(*(f"{winner.name} {check.note}" for check in winner.checks if check.note))
        if winner.artifact and winner.artifact.confined:
            self._note(f"{winner.name} is right only for the sizes that --shape states, and refuses all others.")
        self._note(*verdict.notes(winner, self.options, admission.inner.reference.signature.batch_limit))
        if rivals:
            self._note(f"{winner.name} tied with {', '.join(rivals)}: the gap is within this machine's noise.")
        return winner

    def _promote(self, winner: Candidate, checked: Path, gate: Gate) -> None:
        assert winner.trial
        self.result = replace(self.result, max_batch_size=winner.trial.config.max_batch_size)
        if self.options.no_promote:
            shutil.copy(checked / "config.pbtxt", self.folder)  # for the report
            self._note(f"{winner.name} would have been promoted; --no-promote left the repository as it was.")
            return
        steps = steps_of(checked)
        command = compare.command_for(self.workspace, gate, winner.trial.clients, self.launcher.info)
        identity = rebuild.release_key(self.cache.scope, self.options, self.launcher.info)
        promotion = promote.promote(checked, steps, winner, self.result, gate, self.workspace, identity)
        self._update([replace(winner, status="promoted")])
        self.result = replace(self.result, version=promotion.version, unchanged=promotion.unchanged)
        self.result = replace(self.result, promoted=winner.name, perf_analyzer=command)
        self._note(*promotion.notes)
        sample.remember(self.workspace)
        if needs := [str(self.workspace.model.parent / path) for path in promotion.manifest.requirements]:
            self._note(
                f"The Python backend runs your own code, so the server needs the packages in {' and '.join(needs)}."
            )

    def _profile(self, held: model.WorkerHandles, gate: Gate, kind: type[BaseException] | None, *_: object) -> None:
        """Once the server has stopped. A build that missed its latency bound needs the profile most."""
        if kind in (None, BuildError) and not gate.reference.signature.generates:
            self._note(*collection.collect(held.worker, None if self.hosted else held.network, gate, self.result))

    def _update(self, candidates: Iterable[Candidate]) -> None:
        by_name = {candidate.name: candidate for candidate in (*self.result.candidates, *candidates)}
        self.result = replace(self.result, candidates=tuple(by_name.values()))

    def _note(self, *notes: str) -> None:
        self.result = replace(self.result, notes=(*self.result.notes, *notes))
