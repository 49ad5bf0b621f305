"""The build's own Triton, on which candidates are loaded under different configs."""

import contextlib
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import psutil

from repo_builder.accuracy.gate import gates_of
from repo_builder.backends import BACKENDS
from repo_builder.domain import BuildResult, Candidate, ServingConfig, StageConfig
from repo_builder.domain.graph import Generated, Servable, Written, core_of, models_in
from repo_builder.errors import RepoBuilderError, UnavailableError
from repo_builder.folders.placement import NextRelease, Placement
from repo_builder.lab import gpu_memory, made_up, warmups
from repo_builder.lab.faults import ServingFault as ServingFault
from repo_builder.lab.loads import Key, Load, Loads
from repo_builder.lab.repository import Layout, Repository
from repo_builder.lab.server import LabServer
from repo_builder.servers import gpu
from repo_builder.servers.server import Launcher, Server
from repo_builder.system import files
from repo_builder.triton import config
from repo_builder.triton.client import Client, Model, RequestError
from repo_builder.triton.overlay import Overlay

#: Within a build's folder: the models that an adopted one calls by their own names. They are loaded beside it.
CALLEES = "callees"
_CALLEE_BYTES = 100 << 20
_PATIENCE = 60  # seconds for loads side by side; a load on its own has the whole step timeout
_LOAD_ERROR_LENGTH = 500
_Trial = tuple[Candidate, ServingConfig]


class Lab(contextlib.AbstractContextManager["Lab"]):
    """Serves any candidate under any config, and keeps one candidate's faults from costing another."""

    def __init__(self, launcher: Launcher, folder: Path, result: BuildResult) -> None:
        assert result.options
        self.info = launcher.info
        self.repository = folder / "trials"
        self.log = folder / "triton.log"
        self.overlay = Overlay.of(result.options)
        self.placement: Placement = NextRelease()  # of what is served under the model's own name
        self.samples = warmups.from_samples(result, on_gpu=self._on_gpu)  # what trials are warmed up with
        self.made_up: warmups.Requests = {}  # the same for what is promoted, which may hold no sample
        self.load_seconds: dict[str, float] = {}  # by candidate, the last time
        self.was_crowded = False  # whether other models were loaded beside the one that was served last
        self.memory_shortages = 0  # how many times memory has run out for a model that was being served
        # The bytes that loaded models may take. The worker has the weights too.
        weight_bytes = gates_of(result)[0].reference.weight_bytes
        self.memory = min((3 << 30) - weight_bytes, psutil.virtual_memory().available // 2)

        assert result.folder
        callees = sorted((result.folder / CALLEES).glob("*"))
        self._server = LabServer(launcher, self.repository, self.log, result.options.step_timeout, callees)
        self._loads = Loads(self._server, gpu_memory.Meter(result.options, self._on_gpu))
        self._written = Repository(self.repository, result, self.overlay, self.samples)
        self._ensembles: dict[tuple[str, StageConfig], Model] = {}  # by the inner trial's name, which no load reuses

    def __exit__(self, *_: object) -> None:
        self.restart()
        shutil.rmtree(self.repository, ignore_errors=True)

    @property
    def _on_gpu(self) -> bool:
        return self.info.device == "gpu"

    @property
    def server(self) -> Server:
        return self._server.get()

    def restart(self) -> None:
        self._server.stop()

    def recover(self) -> str | None:
        """If the server has died or stopped answering, say how, and have the next use start a new one."""
        return self._server.recover()

    def servable(self, candidate: Candidate, serving: ServingConfig) -> Servable:
        """What it is served as, without its stages or a warm-up."""
        return self._written.servable(candidate, replace(serving, stages=None), {})

    def footprint(self, candidate: Candidate, serving: ServingConfig) -> int:
        assert candidate.artifact
        callees = sum(len(model.calls) for model in models_in(self.servable(candidate, serving)))
        instance = files.size_of(candidate.artifact.folder) + BACKENDS[candidate.backend].on_server.instance_bytes
        return callees * _CALLEE_BYTES + serving.instances * instance

    def fits(self, candidate: Candidate, serving: ServingConfig) -> bool:
        """Whether trying this many instances would leave the machine enough memory."""
        return serving.instances == 1 or self.footprint(candidate, serving) <= psutil.virtual_memory().available // 2

    def is_loaded(self, candidate: Candidate, serving: ServingConfig) -> bool:
        return self._loads.get(_trial_key(candidate, serving)) is not None

    def gpu_mb(self, candidate: Candidate, serving: ServingConfig) -> int | None:
        """What it has taken of each GPU so far, if it is loaded."""
        load = self._loads.get(_trial_key(candidate, serving))
        return load.gpu_mb if load else None

    def unload(self, candidate: Candidate) -> None:
        self._loads.unload([key for key in self._loads if key.candidate == candidate.name])

    def check_stages(self) -> None:
        """Find out before any conversion if the server cannot run the pre- or post-processing."""
        steps = self._written.stage_steps(StageConfig())
        try:
            self._install_for_stages(step.model for step in steps)
            if self.info.kind != "embedded":
                for step in steps:
                    folder = self.repository / self._written.write_stage(step)
                    self._load_and_warm_up(Layout([folder], tuned=[folder]))
        except ServingFault as fault:
            raise UnavailableError(
                f"the server cannot run the pre- and post-processing: {str(fault).rstrip('.')}. Give its Python the "
                "packages that the functions use, or choose another --server."
            ) from fault

    @contextlib.contextmanager
    def serving(self, candidate: Candidate, serving: ServingConfig, name: str | None = None) -> Iterator[Model]:
        """The candidate under this config: within its stages, if the config has `stages`.

        With `name`, it is laid out as it would be promoted. Whatever goes wrong in the block is a `ServingFault`.
        """
        key = Key(candidate.name, serving, name) if name else _trial_key(candidate, serving)
        self._get_ready(candidate, key)
        with self._watching():
            self.was_crowded = any(other != key for other in self._loads)
            self._loads.start_metering()
            load = self._loads.get(key) or self._load(candidate, key)
            self._loads.use(key, load)
            if serving.stages and not name:
                yield self._within_stages(load.model, candidate, serving)
            else:
                yield load.model
            self._loads.charge(key)  # afterwards, since an allocator may take more under load than in the warm-up

    def _get_ready(self, candidate: Candidate, key: Key) -> None:
        """Give the server what the candidate needs, and take away what is in its way."""
        assert candidate.artifact
        backend = BACKENDS[candidate.backend]
        stages = [step.model for step in self._written.stage_steps(StageConfig())]
        self._install_for_stages([*stages, self.servable(candidate, key.serving)])
        self._server.install_requirements(backend.triton_name, candidate.artifact.folder)

        shares_threads = backend.on_server.shares_threads and self.info.kind != "embedded"
        if shares_threads and self._server.is_set_to_other_threads(key.serving.threads):
            self.restart()
        if not self._loads.get(key):
            if backend.on_server.fills_the_gpu or self._loads.fill_the_gpu:
                self.restart()
            if key.name:
                self._loads.unload([other for other in self._loads if other.name == key.name])
            excess = self._loads.footprint + self.footprint(candidate, key.serving) - self.memory
            self._loads.make_room(excess, for_the_winner=key.name is not None)
        if shares_threads:
            self._server.note_threads(key.serving.threads)

    def _install_for_stages(self, servables: Iterable[Servable]) -> None:
        for servable in servables:
            for model in models_in(servable):
                if isinstance(model.config, Generated) and model.config.purpose == "stage":
                    self._server.install_requirements(model.config.backend, model.files)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Turn the block's errors into a `ServingFault`, and leave a sound server behind.

        The gate catches the errors of its own requests, so those are known only from the client's count. After a
        fault in a CUDA kernel, Triton stays ready while all its CUDA calls fail. So on a GPU, any error ends it.
        """
        server = self.server
        failures = server.client.failures
        before = replace(failures)
        fault = None
        try:
            yield
        except RepoBuilderError as error:
            fault = ServingFault.of(error, self._server.recover(server))
            raise fault from error
        except ServingFault as error:
            fault = error
            raise
        finally:
            if failures.out_of_memory > before.out_of_memory or (fault and fault.out_of_memory):
                self.memory_shortages += 1
            reached_the_server = fault is not None and fault.stage == "served"
            if self._on_gpu and (failures.total > before.total or reached_the_server):
                self.restart()

    def _load(self, candidate: Candidate, key: Key) -> Load:
        if key.name:
            layout = self._written.write_final(candidate, key.serving, key.name, self.made_up, self.placement)
        else:
            layout = self._written.write_trial(candidate, key.serving)
        started = time.monotonic()
        log_start = self.log.stat().st_size
        model = self._load_and_warm_up(layout)
        self.load_seconds[candidate.name] = time.monotonic() - started
        if self._on_gpu and not key.serving.stages:  # the stages' own words in the log would be taken for the model's
            self._refuse_fall_back(candidate, model, log_start)
        return self._as_load(candidate, key.serving, model, layout)

    def _as_load(self, candidate: Candidate, serving: ServingConfig, model: Model, layout: Layout) -> Load:
        names = [folder.name for folder in layout.folders]
        fills_the_gpu = BACKENDS[candidate.backend].on_server.fills_the_gpu
        return Load(model, names, self.footprint(candidate, serving), fills_the_gpu)

    def _refuse_fall_back(self, candidate: Candidate, model: Model, log_start: int) -> None:
        working = model.client.model(model.batcher) if model.batcher else model
        runs_code = BACKENDS[candidate.backend].packaging.runs_code
        if fault := gpu.fall_back(working.config, self.server.logged(log_start), runs_code):
            raise ServingFault("served", fault)

    def _load_and_warm_up(self, layout: Layout) -> Model:
        with self._restarting_on_failure():
            model = _loaded(self.server.client, layout)
            self._written.postponed.send(model)
        return model

    @contextlib.contextmanager
    def _restarting_on_failure(self) -> Iterator[None]:
        """After a failed load, Triton may crash later, hold on to memory or be stuck, and another would be blamed."""
        try:
            yield
        except RequestError as error:
            death = self.recover()
            self.restart()
            raise ServingFault.of(error, death, _LOAD_ERROR_LENGTH) from error

    def _within_stages(self, trial: Model, candidate: Candidate, serving: ServingConfig) -> Model:
        assert serving.stages
        key = (trial.name, serving.stages)
        if key not in self._ensembles:
            name, stages = self._written.write_around(trial.name, candidate, serving)
            client = self.server.client
            with self._restarting_on_failure():
                client.load(name)  # and with it the stages that are not loaded yet
            for stage in stages:
                self._written.postponed.send(client.model(stage))
            self._ensembles[key] = replace(client.model(name), batcher=trial.batcher or trial.name)
        return self._ensembles[key]

    def load_beside(self, folder: Path) -> Model:
        """A promoted model, with its steps, under another name."""
        if self._loads.fill_the_gpu:
            raise ServingFault("served", "the new model takes the whole GPU, so no other can be loaded beside it")
        return self._load_and_warm_up(self._written.write_copy(folder))

    def make_up_warmups(self, candidate: Candidate, serving: ServingConfig) -> bool:
        """For each step, find a made-up request that its trial answers. False if one that has a warm-up takes none."""
        self.made_up = {}
        if isinstance(core_of(self.servable(candidate, serving)).config, Written):  # it keeps its own
            return True
        stages = self._written.stage_steps(serving.stages) if serving.stages else []
        found = [self._make_up("model", candidate, replace(serving, stages=None))]
        found += [self._make_up(step.role, candidate, serving, self._written.write_stage(step)) for step in stages]
        return all(found)

    def _make_up(self, role: str, candidate: Candidate, serving: ServingConfig, stage: str | None = None) -> bool:
        try:
            with self.serving(candidate, serving) as whole:
                model = whole.client.model(stage) if stage else whole
                if not self._written.postponed.has_any_for(model):
                    return True
                self.made_up[role] = made_up.taken_by(model, self.samples[role]) or []
                return bool(self.made_up[role])
        except ServingFault:  # it may be stuck in that request
            self.restart()
            return False

    def prepare(self, wanted: Iterable[_Trial], *, early: bool = False) -> None:
        """Save time on what will be served next, most wanted first. Any fault is left for `serving` to find.

        On the embedded server each instance imports its own runtime, and each unload is a second or more of waiting.
        So loads go side by side, and what is in the way goes meanwhile. `early` is while the build is busy with
        something else: then even one load is worth it, if there is room.

        Not on a GPU: there only a load on its own shows how much memory it takes, and whether it fell back to the CPU.
        """
        if self.info.kind != "embedded" or self._on_gpu:
            return
        trials = self._first_that_fit(wanted)
        missing = [trial for key, trial in trials.items() if not self._loads.get(key)]
        needed = self._loads.footprint + sum(self.footprint(*trial) for trial in missing)
        if early:
            if missing and needed <= self.memory:
                self._load_together(missing)
            return
        if len(missing) < 2:
            return
        unwanted = [key for key in self._loads if key not in trials]
        if needed > self.memory:
            self._loads.unload(unwanted)
            self._load_together(missing)
        elif needed > 2 / 3 * self.memory:
            with self._loads.unloading(unwanted):
                self._load_together(missing)
        else:
            self._load_together(missing)

    def _first_that_fit(self, wanted: Iterable[_Trial]) -> dict[Key, _Trial]:
        trials: dict[Key, _Trial] = {}
        room = self.memory
        for candidate, serving in wanted:
            key = _trial_key(candidate, serving)
            if key in trials:
                continue
            room -= self.footprint(candidate, serving)
            if room < 0:
                break
            trials[key] = (candidate, key.serving)
        return trials

    def _load_together(self, trials: Sequence[_Trial]) -> None:
        client = self.server.client

        def load(candidate: Candidate, serving: ServingConfig, layout: Layout) -> tuple[Load, float]:
            started = time.monotonic()
            model = _loaded(client, layout)
            self._written.postponed.send(model)
            return self._as_load(candidate, serving, model, layout), time.monotonic() - started

        # The slowest first: torch takes far longer to import than ONNX Runtime, and the user's code adds to that.
        slowest_first = sorted(trials, key=lambda trial: list(BACKENDS).index(trial[0].backend), reverse=True)
        pool = ThreadPoolExecutor(self.info.cpus)
        keys = {}
        try:
            for candidate, serving in slowest_first:
                with contextlib.suppress(ServingFault):
                    layout = self._written.write_trial(candidate, serving)
                    keys[pool.submit(load, candidate, serving, layout)] = _trial_key(candidate, serving)
            done, pending = wait(keys, _PATIENCE, FIRST_EXCEPTION)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if pending or any(future.exception() for future in done):
            self.restart()  # only a load on its own shows whose fault it is
            return
        for future, key in keys.items():
            loaded, seconds = future.result()
            self._loads.use(key, loaded)
            self.load_seconds[key.candidate] = seconds


def _trial_key(candidate: Candidate, serving: ServingConfig) -> Key:
    """A trial is loaded without its stages, so that it can be tried with several configs of them."""
    return Key(candidate.name, replace(serving, stages=None))


def _loaded(client: Client, layout: Layout) -> Model:
    """Triton loads an ensemble's steps with it, but not the models that a model's code calls."""
    client.load(layout.name)
    for folder in layout.folders:
        for callee in config.callees_of(config.read(folder)):
            client.load(callee)
    model = client.model(layout.name)
    if not model.config.ensemble_scheduling.step:
        return model
    # An ensemble merges nothing itself, so a step's statistics must tell.
    tuned = [folder.name for folder in layout.tuned]
    merging = [step.name for step in model.steps() if step.config.HasField("dynamic_batching")]
    by_preference = [*(name for name in tuned if name in merging), *merging, *tuned]
    return replace(model, batcher=by_preference[0])
