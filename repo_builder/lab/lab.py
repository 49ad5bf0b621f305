"""The build's own Triton, on which candidates are loaded under different configs."""

import contextlib
import itertools
import math
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from repo_builder.accuracy.cases import read_arrays
from repo_builder.accuracy.gate import gates_of
from repo_builder.backends import BACKENDS
from repo_builder.domain import NATIVE_BACKEND, BuildResult, Candidate, Case, Chain, ServingConfig, StageConfig
from repo_builder.domain.graph import Step, graph_of
from repo_builder.errors import RepoBuilderError, UnavailableError, brief
from repo_builder.lab import gpu_memory, lint, made_up
from repo_builder.lab.folders import ModelFolder, stamp_release, steps_of, write_ensemble
from repo_builder.lab.placement import NextRelease, Placement
from repo_builder.runtime.structure import Arrays
from repo_builder.servers import gpu
from repo_builder.servers.server import CannotHost, Launcher, Server, running
from repo_builder.system import files
from repo_builder.triton import config, own_warmup, warmup
from repo_builder.triton.client import Model, RequestError
from repo_builder.triton.overlay import Overlay

_PART_BYTES = 100 << 20
_PATIENCE = 60  # seconds for loads side by side; a load on its own has the whole step timeout
_Key = tuple[str, ServingConfig, str | None]  # the candidate's name, its config, and the name to promote it under


class ServingFault(Exception):
    """A candidate cannot be served. It costs that candidate, not the build."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(reason)
        self.stage, self.reason = stage, reason
        self.out_of_memory = gpu_memory.ran_out(reason)


@dataclass(frozen=True)
class _Loaded:
    model: Model
    footprint: int
    gpu_mb: int | None = None


def _row_size(case: Case) -> float:
    return sum(map(math.prod, case.shapes)) / max(1, case.rows)


def _counting_batches(model: Model) -> Model:
    """An ensemble merges nothing itself."""
    steps = model.config.ensemble_scheduling.step
    if not steps:
        return model
    middle = steps[len(steps) // 2].model_name
    merging = [step.name for step in model.steps() if step.config.HasField("dynamic_batching")]
    return replace(model, batcher=middle if middle in merging or not merging else merging[0])


class Lab(contextlib.AbstractContextManager["Lab"]):
    """Starts its server on first use, and again after a candidate has killed it."""

    def __init__(self, launcher: Launcher, folder: Path, result: BuildResult) -> None:
        inner, whole = gates_of(result)
        self.info, self._name, self._graph = launcher.info, result.model, graph_of(whole.reference, result.chain)
        self.repository, self.log = folder / "trials", folder / "triton.log"
        self._launcher, self._timeout = launcher, whole.options.step_timeout
        answer = inner.store.answer(inner.reference.samples[0])
        if result.folder and result.chain and result.chain.post and result.chain.post.context:
            answer = read_arrays(result.folder / Chain.POST_SAMPLE)
        # By step: what a trial is warmed up with. On a GPU, the longest sample follows the first.
        self.samples = {"pre": [whole.first_sample()], "model": [inner.first_sample()], "post": [answer]}
        if self._on_gpu:
            self.samples["model"].append(inner.store.inputs(max(inner.reference.samples, key=_row_size)))
        self.made_up: dict[str, list[Arrays]] = {}  # the same for what is promoted, which may hold no sample
        self._meter = gpu_memory.Meter(whole.options, self._on_gpu)
        self.overlay = Overlay.of(whole.options)
        self.placement: Placement = NextRelease()  # of what is served under the model's own name
        self._threads: int | None = None  # the count that a backend which shares one has been given
        self.was_crowded = False  # whether other models were loaded beside the one that was served last
        self._ensembles: dict[tuple[str, StageConfig], Model] = {}  # by the inner model's name, which no load reuses
        self._warmups: dict[str, Any] = {}  # by trial: its config, from before the warm-up was taken out
        self._stack = contextlib.ExitStack()
        self._server: Server | None = None
        self._loaded: dict[_Key, _Loaded] = {}  # least recently used first
        self.load_seconds: dict[str, float] = {}  # by candidate, the last time
        self._numbers = itertools.count(1)
        # The bytes that loaded models may take. The worker has the weights too.
        self.memory = min((3 << 30) - inner.reference.weight_bytes, psutil.virtual_memory().available // 2)

    @property
    def _on_gpu(self) -> bool:
        return self.info.device == "gpu"

    @property
    def server(self) -> Server:
        if self._server is None:
            self.repository.mkdir(parents=True, exist_ok=True)
            # Without auto-completion, whatever a config leaves out shows now and not in production.
            arguments = ["--disable-auto-complete-config"]
            self._server = self._stack.enter_context(
                running(self._launcher, self.repository, self.log, arguments=arguments, timeout=self._timeout)
            )
        return self._server

    def footprint(self, candidate: Candidate, serving: ServingConfig) -> int:
        assert candidate.artifact
        backend = BACKENDS[candidate.backend]
        parts = len(backend.callees(candidate.artifact, serving)) * _PART_BYTES
        return parts + serving.instances * (files.size_of(candidate.artifact.folder) + backend.on_server.instance_bytes)

    def fits(self, candidate: Candidate, serving: ServingConfig) -> bool:
        """Whether trying this many instances would leave the machine enough memory."""
        return serving.instances == 1 or self.footprint(candidate, serving) <= psutil.virtual_memory().available // 2

    def is_loaded(self, candidate: Candidate, serving: ServingConfig) -> bool:
        return (candidate.name, replace(serving, stages=None), None) in self._loaded

    def gpu_mb(self, candidate: Candidate, serving: ServingConfig) -> int | None:
        """What it has taken of each GPU so far, if it is loaded."""
        loaded = self._loaded.get((candidate.name, replace(serving, stages=None), None))
        return loaded.gpu_mb if loaded else None

    def _charge(self, key: _Key) -> None:
        """Put the GPU memory that has gone since the last reading down to this model."""
        if key in self._loaded and (taken := self._meter.read()) is not None:
            loaded = self._loaded[key] = replace(self._loaded[key], gpu_mb=(self._loaded[key].gpu_mb or 0) + taken)
            if fault := self._meter.excess(loaded.gpu_mb):
                self.restart()
                raise ServingFault("served", fault)

    def check_stages(self) -> None:
        """Find out before any conversion if the server cannot run the pre- or post-processing."""
        steps = [step for step in self._graph.steps if step.artifact and self.info.kind != "embedded"]
        try:
            self._install_for_stages()
            for step in steps:
                self._load_trial(self._write_stage(step, StageConfig(), final=False))
        except ServingFault as fault:
            raise UnavailableError(
                f"the server cannot run the pre- and post-processing: {str(fault).rstrip('.')}. Give its Python the "
                "packages that the functions use, or choose another --server."
            ) from fault

    def _install_for_stages(self) -> None:
        for artifact in filter(None, (step.artifact for step in self._graph.steps)):
            self._install_requirements(NATIVE_BACKEND, artifact.folder)

    def _install_requirements(self, backend: str, folder: Path) -> None:
        """Get the server ready for a version folder. If it cannot be, that is a `ServingFault` of stage "server"."""
        try:
            if self._launcher.install_requirements(BACKENDS[backend].triton_name, [folder]):
                self.restart()
        except CannotHost as error:
            raise ServingFault("server", str(error)) from error

    @contextlib.contextmanager
    def serving(self, candidate: Candidate, serving: ServingConfig, name: str | None = None) -> Iterator[Model]:
        """The candidate under this config: within the whole graph, if the config has `stages`.

        With `name`, it is laid out as it would be promoted. Whatever goes wrong in the block is a `ServingFault`.
        """
        assert candidate.artifact
        stages, alone, own = serving.stages, replace(serving, stages=None), name
        self._install_for_stages()
        self._install_requirements(candidate.backend, candidate.artifact.folder)
        if stages and name:
            own = self._folder(candidate, alone, final=True).step_name(self._name, self._graph.searched.name)
        shares = BACKENDS[candidate.backend].on_server.shares_threads and self.info.kind != "embedded"
        if shares and self._threads not in (None, serving.threads):
            self.restart()
        if (key := (candidate.name, alone, own)) not in self._loaded:
            self._make_room(self.footprint(candidate, alone), for_the_last=name is not None)
        server, self.was_crowded = self.server, bool(self._loaded.keys() - {key})
        self._threads = serving.threads if shares else self._threads
        self._meter.read()
        try:
            self._loaded[key] = self._loaded.pop(key) if key in self._loaded else self._load(candidate, alone, own)
            model = self._loaded[key].model
            yield self._around(model, candidate.precision, stages, name) if stages else model
            self._charge(key)  # afterwards, since an allocator may take more under load than in the warm-up
        except RepoBuilderError as error:
            raise ServingFault("served", self.recover(server) or brief(str(error))) from error

    def make_up_warmups(self, candidate: Candidate, serving: ServingConfig) -> bool:
        """For each step, find a made-up request that its trial answers. False if one that has a warm-up takes none."""
        self.made_up, is_whole = {}, True
        for step in self._graph.steps:
            try:
                with self.serving(candidate, serving if step.artifact else replace(serving, stages=None)) as model:
                    if step.artifact:
                        model = model.client.model(config.steps_of(model.config)[self._graph.steps.index(step)])
                    if self._has_warmup(model):
                        self.made_up[step.name] = made_up.taken_by(model, self.samples[step.name]) or []
                        is_whole &= bool(self.made_up[step.name])
            except ServingFault:  # it may be stuck in that request
                self.restart()
                is_whole = False
        return is_whole

    def _has_warmup(self, model: Model) -> bool:
        names = [one.name for one in (model, *model.steps())]
        return any(name in self._warmups and self._warmups[name].model_warmup for name in names)

    def _warmed_with(self, step: Step, *, final: bool) -> tuple[Arrays, Arrays | None]:
        first, *longest = (self.made_up if final else self.samples).get(step.name) or [{}]
        return first, longest[0] if longest else None

    def _folder(self, candidate: Candidate, serving: ServingConfig, *, final: bool) -> ModelFolder:
        step = self._graph.searched
        return ModelFolder(candidate, step.signature, serving, *self._warmed_with(step, final=final), self.overlay.key)

    def _around(self, model: Model, precision: str, stages: StageConfig, name: str | None) -> Model:
        """The ensemble that has `model` as its searched step."""
        if name or (model.name, stages) not in self._ensembles:
            folder = self.repository / (name or f"ensemble-{next(self._numbers)}")
            steps = self._graph.steps
            names = [
                self._write_stage(step, stages, final=bool(name)) if step.artifact else model.name for step in steps
            ]
            write_ensemble(folder, self._graph, names, model.config.max_batch_size, precision)
            self.overlay.lay_over(folder, outer=True, inner=False, final=bool(name))
            if name:
                self.placement.finish(folder, is_original=False)
            served = self._load_model(folder.name)  # and with it the stages that are not loaded yet
            for stage in [] if name else [stage for stage in names if stage != model.name]:
                self._warm_up(self.server.client.model(stage))
            self._ensembles[model.name, stages] = replace(served, batcher=model.batcher or model.name)
        return self._ensembles[model.name, stages]

    def _write_stage(self, step: Step, stages: StageConfig, *, final: bool) -> str:
        sample, _ = self._warmed_with(step, final=final)
        stage = ModelFolder.of_stage(step, stages, sample, first=step is self._graph.steps[0])
        if self.overlay.warmups:
            stage = replace(stage, salt=self.overlay.key)
        name = stage.step_name(self._name, step.name)
        if not (folder := self.repository / (name if final else f"trial-{name}")).exists():
            stage.write(folder)
            own_warmup.lay_over(self.overlay.warmups, folder)
            if not final:
                self._put_off_warm_up(folder, config.read(folder))
        return folder.name

    def _put_off_warm_up(self, folder: Path, parsed: Any) -> None:
        self._warmups[folder.name] = parsed
        (folder / "config.pbtxt").write_text(config.unparse(warmup.left_out(parsed)), encoding="ascii")

    def _warm_up(self, model: Model) -> None:
        for step in model.config.ensemble_scheduling.step:
            self._warm_up(model.client.model(step.model_name))
        if parsed := self._warmups.get(model.name):
            warmup.send(model, parsed, lambda path: (self.repository / model.name / path).read_bytes())

    def prepare(self, wanted: Iterable[tuple[Candidate, ServingConfig]], *, early: bool = False) -> None:
        """Save time on what will be served next, most wanted first. Any fault is left for `serving` to find.

        On the embedded server each instance imports its own runtime, and each unload is a second or more of waiting.
        So loads go side by side, and what is in the way goes meanwhile. `early` is while the build is busy with
        something else: then even one load is worth it, if there is room.
        """
        if self.info.kind != "embedded":
            return
        pairs: dict[_Key, tuple[Candidate, ServingConfig]] = {}
        for candidate, serving in wanted:
            pair = candidate, replace(serving, stages=None)
            more = pairs | {(candidate.name, pair[1], None): pair}
            if sum(itertools.starmap(self.footprint, more.values())) > self.memory:
                break
            pairs = more
        missing = [pair for key, pair in pairs.items() if key not in self._loaded]
        needed = self._in_use + sum(itertools.starmap(self.footprint, missing))
        if early and missing and needed <= self.memory:
            self._load_together(missing)
        if early or len(missing) < 2:
            return
        others = [key for key in self._loaded if key not in pairs] if needed > 2 / 3 * self.memory else []
        with self._unloading(others):
            if needed <= self.memory:
                self._load_together(missing)
        if needed > self.memory:
            self._load_together(missing)

    @property
    def _in_use(self) -> int:
        return sum(loaded.footprint for loaded in self._loaded.values())

    def _make_room(self, footprint: int, *, for_the_last: bool) -> None:
        excess, victims = self._in_use + footprint - self.memory, []
        # On a GPU, those that stay may hold as much as is free.
        held, free = sum(loaded.gpu_mb or 0 for loaded in self._loaded.values()), self._meter.free()
        surplus = 0 if free is None else held if for_the_last else (held - free) / 2
        for key, loaded in self._loaded.items():
            if excess > 0 or surplus > 0:
                victims.append(key)
                surplus -= loaded.gpu_mb or 0
                excess -= 0 if for_the_last else loaded.footprint
        self._unload(victims)

    def _write_trial(self, candidate: Candidate, serving: ServingConfig, name: str | None = None) -> str:
        assert candidate.artifact
        folder = self.repository / (name or f"trial-{next(self._numbers)}-{candidate.name}")
        self._folder(candidate, serving, final=bool(name)).write(folder)
        self.overlay.lay_over(folder, outer=len(self._graph.steps) == 1, inner=True, final=bool(name))
        for own in [folder, *steps_of(folder)]:
            own_warmup.lay_over(self.overlay.warmups, own)
        parsed = config.read(folder)
        if faults := lint.faults(
            parsed, folder, BACKENDS[candidate.backend], candidate.artifact, self._graph.searched.signature
        ):
            raise ServingFault("config", faults[0])
        if name == self._name:
            self.placement.finish(folder, is_original=bool(BACKENDS[candidate.backend].lay_out))
        elif name:
            stamp_release(folder)
        for own in [] if name else [folder, *steps_of(folder)]:
            self._put_off_warm_up(own, config.read(own))
        return folder.name

    def _load(self, candidate: Candidate, serving: ServingConfig, name: str | None) -> _Loaded:
        name = self._write_trial(candidate, serving, name)
        started, logged = time.monotonic(), self.log.stat().st_size
        model = self._load_trial(name)
        self.load_seconds[candidate.name] = time.monotonic() - started
        runs_code = BACKENDS[candidate.backend].packaging.runs_code
        working = (model.client.model(model.batcher) if model.batcher else model).config
        if self._on_gpu and (fault := gpu.fall_back(working, self.server.logged(logged), runs_code)):
            self.server.client.unload(name)
            raise ServingFault("served", fault)
        return _Loaded(model, self.footprint(candidate, serving))

    def load_beside(self, folder: Path) -> Model:
        """A promoted model, with its steps, under another name."""
        home = self.repository / f"promoted-{next(self._numbers)}"
        for source, target in [(folder, home), *((step, home.with_name(step.name)) for step in steps_of(folder))]:
            if not target.exists():
                files.link_tree(source, target)
                parsed = config.read(target)
                parsed.name = target.name
                (target / "config.pbtxt").unlink()  # a link to the release's own
                self._put_off_warm_up(target, parsed)
        return self._load_trial(home.name)

    def _load_trial(self, name: str) -> Model:
        model = self._load_model(name)
        try:
            self._warm_up(model)
        except RequestError as error:
            reason = self.recover() or brief(str(error), 500)
            self.restart()  # it may hold on to memory, or be stuck
            raise ServingFault("served", reason) from error
        return model

    def _load_together(self, pairs: Sequence[tuple[Candidate, ServingConfig]]) -> None:
        client = self.server.client

        def load(name: str) -> tuple[Model, float]:
            started = time.monotonic()
            self._load_with_parts(name)
            self._warm_up(model := _counting_batches(client.model(name)))
            return model, time.monotonic() - started

        pool, loads = ThreadPoolExecutor(self.info.cpus), {}
        try:
            # The slowest first: torch takes far longer to import than ONNX Runtime, and the user's code adds to that.
            for candidate, serving in sorted(
                pairs, key=lambda pair: list(BACKENDS).index(pair[0].backend), reverse=True
            ):
                with contextlib.suppress(ServingFault):
                    loads[pool.submit(load, self._write_trial(candidate, serving))] = candidate, serving
            done, pending = wait(loads, _PATIENCE, FIRST_EXCEPTION)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if pending or any(future.exception() for future in done):
            self.restart()  # only a load on its own shows whose fault it is
            return
        for future, (candidate, serving) in loads.items():
            model, self.load_seconds[candidate.name] = future.result()
            self._loaded[candidate.name, serving, None] = _Loaded(model, self.footprint(candidate, serving))

    def _load_model(self, name: str) -> Model:
        try:
            self._load_with_parts(name)
        except RequestError as error:
            self.restart()  # if Triton crashed later from this, another candidate would be blamed
            raise ServingFault("served", brief(str(error), 500)) from error
        return _counting_batches(self.server.client.model(name))

    def _load_with_parts(self, name: str) -> None:
        """Triton loads an ensemble's steps with it, but not the models that a host calls."""
        self.server.client.load(name)
        served = self.server.client.model(name).config
        for part in [] if served.ensemble_scheduling.step else config.steps_of(served):
            self.server.client.load(part)

    def recover(self, server: Server | None = None) -> str | None:
        """If the server has died or stopped answering, say how, and have the next use start a new one."""
        server = server or self.server
        try:
            server.client.server_version()
        except UnavailableError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(10)
            death = server.death() or "Triton stopped answering"
            self.restart()
            return death
        return None

    def unload(self, candidate: Candidate) -> None:
        self._unload([key for key in self._loaded if key[0] == candidate.name])

    def _unload(self, keys: Sequence[_Key]) -> None:
        with self._unloading(keys):
            pass

    @contextlib.contextmanager
    def _unloading(self, keys: Sequence[_Key]) -> Iterator[None]:
        """Triton unloads in the background. Wait after the block, or dying instances would disturb what comes next."""
        models = [self._loaded.pop(key).model for key in keys]
        steps = [step for model in models for step in config.steps_of(model.config)]
        names = [*(model.name for model in models), *steps]
        if names and not self._loaded and self.info.kind == "embedded":  # a new server is quicker
            self.restart()
        server = self._server
        with contextlib.suppress(RepoBuilderError):  # the wait finds out what is wrong
            for name in names if server else ():
                self.server.client.unload(name)
        yield
        deadline = time.monotonic() + 10
        try:
            while names and server and server is self._server:
                states = server.client.states()
                names = [name for name in names if states.get(name) != "unloaded"]
                if names and time.monotonic() > deadline:  # an instance is stuck in a request
                    self.restart()
                time.sleep(0.02)
        except RepoBuilderError:
            self.restart()

    def restart(self) -> None:
        if self._server and self.info.kind != "container":  # it has no clients, and unloading takes seconds
            self._server.process.stop(at_once=True)
        self._stack.close()
        self._server = self._threads = None
        self._loaded.clear()

    def __exit__(self, *_: object) -> None:
        self.restart()
        shutil.rmtree(self.repository, ignore_errors=True)
