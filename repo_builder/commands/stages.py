"""A build's stages, in order: inspect, convert, serve and check, measure, promote."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Gate, gates_of
from repo_builder.client import sample
from repo_builder.commands import (
    adopt,
    adopted_versions,
    compare,
    fp16_preview,
    idle_flags,
    model,
    package,
    rebuild,
    replacing,
    retraining,
    screening,
    winner,
)
from repo_builder.commands.candidates import CandidateMaker
from repo_builder.commands.model import WorkerHandles
from repo_builder.commands.progress import Progress
from repo_builder.conversion import plan
from repo_builder.domain import Candidate, Searched, ServingConfig, StageConfig, count
from repo_builder.errors import BuildError
from repo_builder.folders import steps_of
from repo_builder.folders.placement import NextRelease, Placement
from repo_builder.inspection.loading import loading
from repo_builder.inspection.loading.fingerprint import fingerprint
from repo_builder.inspection.loading.model_file import Given
from repo_builder.inspection.loading.outline import outline
from repo_builder.interfaces import AdoptedFolder
from repo_builder.lab.admission import ServedChecks
from repo_builder.lab.lab import CALLEES, Lab
from repo_builder.options import GPU_BATCH_LIMIT, BuildOptions
from repo_builder.profiling import collection
from repo_builder.release import promote
from repo_builder.release.history import Release
from repo_builder.release.manifest import Manifest
from repo_builder.servers.server import Launcher
from repo_builder.sources import made_up, triton_folder
from repo_builder.system.cache import Cache
from repo_builder.triton import config
from repo_builder.triton.overlay import Overlay
from repo_builder.tuning.space import plain_config
from repo_builder.worker.host import Handle
from repo_builder.worker.parent import Worker
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Package:
    """A file that `build-repo pack` wrote."""

    path: Path


Source = Given | Package | adopt.Adoptee


@dataclass
class Stages:
    source: Source
    options: BuildOptions  # a package, an adopted folder and the user's config may each add to them
    workspace: Workspace
    launcher: Launcher
    promoted: Manifest | None  # before this build
    folder: Path
    progress: Progress
    cache: Cache
    #: An adopted model's release. It waits for `promote_held`, until the models that call it have passed too.
    held: Release | None = field(default=None, init=False)
    _structure: str | None = field(default=None, init=False)  # of a model that can be retrained
    _is_a_repeat: bool = field(default=False, init=False)  # the last winner was made again, with new weights

    @property
    def _adopted(self) -> AdoptedFolder | None:
        return self.source.folder if isinstance(self.source, adopt.Adoptee) else None

    @property
    def given(self) -> Given | Package:
        """As the user would name it."""
        return self.source.origin if isinstance(self.source, adopt.Adoptee) else self.source

    def run(self, worker: Worker) -> None:
        source = self.source
        if isinstance(source, adopt.Adoptee):
            self._adopt(source)
            source = source.folder
        self._use_options(Overlay.of(self.options).apply_to_options(self.options))
        if isinstance(source, Package):
            self._unpack(source)
            self._build_from(WorkerHandles(worker))
            return
        log.info("Loading the model and its samples")
        loaded = worker.hold(loading.load, source, self._native_options)
        if not self._is_unchanged(worker.call(fingerprint, loaded.there)):
            self._build_from(self._inspect(worker, loaded))

    def _use_options(self, options: BuildOptions) -> None:
        self.options = options
        self.progress.result = replace(self.progress.result, options=options)

    @property
    def _native_options(self) -> BuildOptions:
        """For loading and inspecting the native model, with what follows from the server's device."""
        return replace(self.options, for_gpu=self.launcher.info.device == "gpu")

    def _adopt(self, adoptee: adopt.Adoptee) -> None:
        adopted = adoptee.folder
        adopted_versions.refuse_another_policy(adopted, Overlay.of(self.options))
        self.progress.result = replace(self.progress.result, kept_versions=triton_folder.served_versions(adopted))
        self.options = adopt.options_for(adopted, adoptee.origin, self.options)
        for callee in adoptee.callees:
            callee.link_into(self.folder / CALLEES)

    def _unpack(self, source: Package) -> None:
        log.info("Opening the package")
        packed = package.unpack(source.path, self.folder, self.options)
        assert packed.options
        self._use_options(packed.options)
        self.progress.result = replace(self.progress.result, reference=packed.reference, chain=packed.chain)
        self.progress.record(packed.candidates)
        self.progress.note(*packed.notes)

    def _is_unchanged(self, model_fingerprint: str | None) -> bool:
        """If nothing has changed since the last build, its result becomes this one's."""
        self.cache = replace(self.cache, scope=model_fingerprint)
        key = rebuild.build_key(model_fingerprint, self.options, self.launcher.info)
        last = rebuild.same_build(key, self.options, self.workspace)
        if not last:
            self.progress.result = replace(self.progress.result, fingerprint=key)
            return False
        log.info("Nothing has changed since version %s was built. --no-cache builds it again.", last.version)
        self.progress.result = last
        return True

    def _inspect(self, worker: Worker, loaded: Handle[loading.Loaded]) -> WorkerHandles:
        log.info("Inspecting the native model")
        options = self._native_options
        if options.for_gpu and not options.batch_limit:
            options = replace(options, batch_limit=GPU_BATCH_LIMIT)
        if not self._adopted:
            outlined = worker.call(outline, loaded.there)
            self._structure = outlined.structure
            self.progress.result = replace(self.progress.result, labels=outlined.labels)
        handles, whole, chain = model.inspect(worker, loaded, options, self.folder)
        inner = chain.reference if chain else whole
        self.progress.result = replace(self.progress.result, reference=whole, chain=chain)
        self.progress.note(*whole.notes)
        if whole.made_up:
            log.warning("%s", made_up.WARNING)
        if not whole.signature.batched and not whole.signature.kind.engine_batches:
            self.progress.note(f"Batching is off (max_batch_size: 0) because {whole.signature.batching}.")
        if inner.no_padding:
            self.progress.note(f"Requests of different shapes are not merged, because {inner.no_padding}.")
        probes = count(sum(case.is_probe for case in inner.cases), "probe")
        if inner.dropped_probes:
            probes += f" ({len(inner.dropped_probes)} more dropped)"
        log.info("  %s, %s", count(len(inner.samples), "sample"), probes)
        return handles

    def _build_from(self, handles: WorkerHandles) -> None:
        """Every stage that needs the server."""
        inner, whole = gates_of(self.progress.result)
        overlay = Overlay.of(self.options)
        overlay.refuse_for_model(whole.reference)
        overlay.refuse_warmup([whole.reference, inner.reference])
        with self._profile_afterwards(handles, inner), Lab(self.launcher, self.folder, self.progress.result) as lab:
            lab.check_stages()
            older = {}
            if self._adopted:
                older = adopted_versions.older_gates(self._adopted, whole, self.folder, self.options.step_timeout)
            checks = ServedChecks(lab, inner, whole, handles.ask_user, older)
            plain = self._plain_config(lab, inner)
            maker = CandidateMaker(
                self.progress, self.options, handles, self.launcher, checks, plain, self.cache, self.folder
            )
            maker.screens = screening.saves_time(inner.reference, self.options, lab.info)
            maker.holds_back = maker.screens and not self.options.backends
            previews_fp16 = fp16_preview.is_due(self.options, lab.info, inner.reference)
            best = self._choose(maker, previews_fp16=previews_fp16)
            replacing.check(maker, best, self.workspace)
            self._promote(best, lab.repository / self.options.name, whole)
            if previews_fp16 and (note := fp16_preview.note(maker, best)):
                self.progress.note(note)

    def _plain_config(self, lab: Lab, gate: Gate) -> ServingConfig:
        """Where the user's config pins several instances, they share the threads."""
        plain = plain_config(gate.reference.signature, self.options, lab.info)
        if self.progress.result.chain:
            plain = replace(plain, stages=StageConfig())
        plain = lab.overlay.pin(plain)
        return lab.overlay.pin(replace(plain, threads=max(1, plain.threads // plain.instances)))

    def _note_lower_precisions(self, gate: Gate) -> None:
        candidates = self.progress.result.candidates
        could_be_lower = plan.could_be_lower(candidates, self.options)
        self.progress.note(*lossy.notes(candidates, gate.reference, gate.options, could_be_lower))

    def _placement(self, maker: CandidateMaker) -> Placement:
        lab = maker.checks.lab
        if not self._adopted:
            return NextRelease(promote.next_version(self.workspace))
        # A GPU's memory and a plan's shapes set a limit, and so may the user.
        has_a_limit = lab.info.device == "gpu" or "batch_sizes" in self.options.stated
        has_a_limit = has_a_limit or "max_batch_size" in lab.overlay.stated
        any_rows = adopt.takes_any_rows(self._adopted) and not has_a_limit
        return adopted_versions.placement(self._adopted, maker.handles.worker, takes_any_rows=any_rows)

    def _search_key(self, maker: CandidateMaker) -> str | None:
        references = [maker.checks.inner.reference, maker.checks.whole.reference]
        return self._structure and retraining.search_key(self._structure, references, self.options, self.launcher.info)

    def _as_last_time(self, maker: CandidateMaker) -> Candidate | None:
        """After a retrain, the last release's winner, if it still will do."""
        key = self._search_key(maker)
        last = replacing.last_manifest(self.workspace, self.promoted, self.options.against)
        identity = rebuild.release_key(self.cache.scope, self.options, self.launcher.info)
        if not (key and last and retraining.is_retrained(last, key, identity, self.options)):
            return None
        best = retraining.repeat(maker, last)
        if best:
            self._is_a_repeat = True
            self.progress.result = replace(self.progress.result, chosen=best.name)
        return best

    def _by_searching(self, maker: CandidateMaker, *, previews_fp16: bool) -> Candidate:
        maker.make_all()
        if not previews_fp16:
            self._note_lower_precisions(maker.checks.whole)
        self.progress.note(*idle_flags.notes(self.progress.result))
        best, rivals = winner.fastest(maker, self.promoted)
        self.progress.result = replace(self.progress.result, chosen=best.name, tied=rivals)
        self.progress.note(*screening.notes(self.progress.result))
        if (key := self._search_key(maker)) and best.throughput:
            self.progress.result = replace(self.progress.result, search=Searched(key, best.throughput))
        return best

    def _choose(self, maker: CandidateMaker, *, previews_fp16: bool) -> Candidate:
        lab = maker.checks.lab
        lab.placement = self._placement(maker)
        best = self._as_last_time(maker) or self._by_searching(maker, previews_fp16=previews_fp16)
        if self._adopted:
            checked = lab.repository / self.options.name
            self.progress.note(*adopt.notes_on(self._adopted, checked))
            difference = adopt.difference(self._adopted, checked)
            self.progress.result = replace(self.progress.result, config_difference=difference)
        return best

    def _promote(self, best: Candidate, checked: Path, gate: Gate) -> None:
        """`checked` is the folder that has passed the gate last."""
        assert best.trial
        progress = self.progress
        max_batch_size = config.read(checked).max_batch_size if self._adopted else best.trial.config.max_batch_size
        progress.result = replace(progress.result, max_batch_size=max_batch_size)
        identity = rebuild.release_key(self.cache.scope, self.options, self.launcher.info)
        steps = steps_of(checked)
        if isinstance(self.source, adopt.Adoptee):
            record = promote.describe(checked, steps, best, progress.result, gate, identity)
            self.held = Release.at(self.folder / "held", replace(record, adopted_from=self.source.digest))
            promote.write_draft(self.folder / "held", checked, steps, gate, record)
        if self.options.no_promote:
            shutil.copy(checked / "config.pbtxt", self.folder)  # for the report
            progress.note(f"{best.name} would have been promoted; --no-promote left the repository as it was.")
        elif not self.held:
            self._record(promote.promote(checked, steps, best, progress.result, gate, self.workspace, identity))

    def promote_held(self) -> None:
        assert self.held
        if not self.options.no_promote:
            self._record(promote.promote_draft(self.held, self.workspace, self.options))
        shutil.rmtree(self.held.models.parent)

    def _record(self, promotion: promote.Promotion) -> None:
        progress = self.progress
        best = next(candidate for candidate in progress.result.candidates if candidate.name == progress.result.chosen)
        assert best.trial
        _, gate = gates_of(progress.result)
        command = compare.command_for(self.workspace, gate, best.trial.clients, self.launcher.info)
        progress.record([replace(best, status="promoted")])
        progress.result = replace(
            progress.result,
            version=promotion.version,
            unchanged=promotion.unchanged,
            promoted=best.name,
            perf_analyzer=command,
        )
        progress.note(*promotion.notes)
        sample.remember(self.workspace)
        if needs := [str(self.workspace.model.parent / path) for path in promotion.manifest.requirements]:
            progress.note(
                f"The Python backend runs your own code, so the server needs the packages in {' and '.join(needs)}."
            )

    @contextlib.contextmanager
    def _profile_afterwards(self, handles: WorkerHandles, gate: Gate) -> Iterator[None]:
        """Once the server has stopped. A build that missed its latency bound needs the profile most."""
        try:
            yield
        except BuildError:
            self._profile(handles, gate)
            raise
        self._profile(handles, gate)

    def _profile(self, handles: WorkerHandles, gate: Gate) -> None:
        """A retrain has the speeds of the build that searched, so it is profiled only on request."""
        options = self.options
        is_asked_for = options.profile_ops or options.timed_runs or options.warmup_runs is not None
        if gate.reference.signature.kind.has_profile and (is_asked_for or not self._is_a_repeat):
            network = None if self._adopted else handles.network
            self.progress.note(*collection.collect(handles.worker, network, gate, self.progress.result))
