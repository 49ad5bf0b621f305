"""The build's own Triton, on which candidates are loaded under different configs."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from repo_builder.backends import TABLE
from repo_builder.domain import Candidate, ServingConfig, Signature
from repo_builder.errors import RepoBuilderError, UnavailableError, brief
from repo_builder.lab import lint
from repo_builder.runtime.structure import Arrays
from repo_builder.servers import gpu
from repo_builder.servers.server import CannotHost, Launcher, Server, equip, running
from repo_builder.system import files
from repo_builder.triton import config
from repo_builder.triton.client import Model, RequestError

_PATIENCE = 60  # seconds for loads side by side; a load on its own has the whole step timeout
_Key = tuple[str, ServingConfig, str | None]  # the candidate's name, its config, and the name to promote it under


class ServingFault(Exception):
    """A candidate cannot be served. It costs that candidate, not the build."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(reason)
        self.stage, self.reason = stage, reason


@dataclass(frozen=True)
class _Loaded:
    model: Model
    footprint: int


class Lab:
    """Starts its server on first use, and again after a candidate has killed it."""

    def __init__(self, launcher: Launcher, folder: Path, signature: Signature, sample: Arrays, timeout: float) -> None:
        self.info = launcher.info
        self.repository, self.log = folder / "trials", folder / "triton.log"
        self._launcher, self._signature, self._sample, self._timeout = launcher, signature, sample, timeout
        self._stack = contextlib.ExitStack()
        self._server: Server | None = None
        self._loaded: dict[_Key, _Loaded] = {}  # least recently used first
        self.load_seconds: dict[str, float] = {}  # by candidate, the last time
        self._numbers = itertools.count(1)
        self.memory = min(3 << 30, psutil.virtual_memory().available // 2)  # bytes that loaded models may take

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
        return serving.instances * (files.size_of(candidate.artifact.folder) + TABLE[candidate.backend].instance_bytes)

    def fits(self, candidate: Candidate, serving: ServingConfig) -> bool:
        """Whether trying this many instances would leave the machine enough memory."""
        return serving.instances == 1 or self.footprint(candidate, serving) <= psutil.virtual_memory().available // 2

    def is_loaded(self, candidate: Candidate, serving: ServingConfig) -> bool:
        return (candidate.name, replace(serving, stages=None), None) in self._loaded

    def equip(self, backend: str, folder: Path) -> None:
        """Get the server ready for a version folder. If it cannot be, that is a `ServingFault` of stage "server"."""
        try:
            if equip(self._launcher, backend, [folder]):
                self.restart()
        except CannotHost as error:
            raise ServingFault("server", str(error)) from error

    @contextlib.contextmanager
    def serving(self, candidate: Candidate, serving: ServingConfig, name: str | None = None) -> Iterator[Model]:
        """The candidate, loaded under this config. Whatever goes wrong with it in the block is a `ServingFault`."""
        assert candidate.artifact
        self.equip(TABLE[candidate.backend].triton_name, candidate.artifact.folder)
        if (key := (candidate.name, serving, name)) not in self._loaded:
            self._make_room(self.footprint(candidate, serving), for_the_last=name is not None)
        server = self.server
        try:
            self._loaded[key] = self._loaded.pop(key) if key in self._loaded else self._load(candidate, serving, name)
            yield self._loaded[key].model
        except RepoBuilderError as error:
            raise ServingFault("served", self.recover(server) or brief(str(error))) from error

    def prepare(self, wanted: Iterable[tuple[Candidate, ServingConfig]]) -> None:
        """Save time on what will be served next, most wanted first. Any fault is left for `serving` to find.

        On the embedded server each instance imports its own runtime, and each unload is a second or more of waiting.
        So loads go side by side, and what is in the way goes meanwhile.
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
        if len(missing) < 2:
            return
        needed = self._in_use + sum(itertools.starmap(self.footprint, missing))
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
        for key, loaded in self._loaded.items():
            if excess > 0:
                victims.append(key)
                excess -= 0 if for_the_last else loaded.footprint
        self._unload(victims)

    def _write_trial(self, candidate: Candidate, serving: ServingConfig, name: str | None = None) -> str:
        assert candidate.artifact
        folder = self.repository / (name or f"trial-{next(self._numbers)}-{candidate.name}")
        shutil.rmtree(folder, ignore_errors=True)
        parsed = config.write_model(folder, candidate, self._signature, serving, self._sample)
        if faults := lint.faults(parsed, folder, TABLE[candidate.backend], candidate.artifact):
            raise ServingFault("config", faults[0])
        if name:
            config.stamp_release(folder)
        return folder.name

    def _load(self, candidate: Candidate, serving: ServingConfig, name: str | None) -> _Loaded:
        name = self._write_trial(candidate, serving, name)
        started, logged = time.monotonic(), self.log.stat().st_size
        model = self._load_model(name)
        self.load_seconds[candidate.name] = time.monotonic() - started
        if self.info.device == "gpu" and (fault := gpu.fall_back(model.config, self.server.logged(logged))):
            self.server.client.unload(name)
            raise ServingFault("served", fault)
        return _Loaded(model, self.footprint(candidate, serving))

    def _load_together(self, pairs: Sequence[tuple[Candidate, ServingConfig]]) -> None:
        client = self.server.client

        def load(name: str) -> tuple[Model, float]:
            started = time.monotonic()
            client.load(name)
            return client.model(name), time.monotonic() - started

        pool, loads = ThreadPoolExecutor(self.info.cpus), {}
        try:
            # The slowest first: torch takes far longer to import than ONNX Runtime, and the user's code adds to that.
            for candidate, serving in sorted(pairs, key=lambda pair: list(TABLE).index(pair[0].backend), reverse=True):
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
            self.server.client.load(name)
        except RequestError as error:
            self.restart()  # after a failed warm-up Triton can crash later, and another candidate would be blamed
            raise ServingFault("served", brief(str(error), 500)) from error
        return self.server.client.model(name)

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
        names = [self._loaded.pop(key).model.name for key in keys]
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
        self._server = None
        self._loaded.clear()

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *_: object) -> None:
        self.restart()
        shutil.rmtree(self.repository, ignore_errors=True)
