"""The build's own Triton, on which candidates are loaded under different configs."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from repo_builder import files
from repo_builder.backends import TABLE
from repo_builder.domain import Candidate, ServingConfig, Signature
from repo_builder.errors import RepoBuilderError, UnavailableError, brief
from repo_builder.runtime.structure import Arrays
from repo_builder.triton import config, gpu, lint
from repo_builder.triton.client import Model, RequestError
from repo_builder.triton.server import CannotHost, Launcher, Server, equip, running

_INSTANCE_OVERHEAD = 250 << 20  # a runtime and its working memory, beside the weights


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
        self._loaded: dict[tuple[str, ServingConfig, str | None], _Loaded] = {}  # least recently used first
        self.load_seconds: dict[str, float] = {}  # by candidate, the last time
        self._numbers = itertools.count(1)
        self._memory = min(3 << 30, psutil.virtual_memory().available // 2)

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
        return serving.instances * (files.size_of(candidate.artifact.folder) + _INSTANCE_OVERHEAD)

    def fits(self, candidate: Candidate, serving: ServingConfig) -> bool:
        """Whether trying this many instances would leave the machine enough memory."""
        return serving.instances == 1 or self.footprint(candidate, serving) <= psutil.virtual_memory().available // 2

    def is_loaded(self, candidate: Candidate, serving: ServingConfig) -> bool:
        return (candidate.name, serving, None) in self._loaded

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
        server, key = self.server, (candidate.name, serving, name)
        try:
            self._loaded[key] = self._loaded.pop(key) if key in self._loaded else self._load(candidate, serving, name)
            yield self._loaded[key].model
        except RepoBuilderError as error:
            raise ServingFault("served", self.recover(server) or brief(str(error))) from error

    def _load(self, candidate: Candidate, serving: ServingConfig, name: str | None) -> _Loaded:
        assert candidate.artifact
        folder = self.repository / (name or f"trial-{next(self._numbers)}-{candidate.name}")
        shutil.rmtree(folder, ignore_errors=True)
        parsed = config.write_model(folder, candidate, self._signature, serving, self._sample)
        if faults := lint.faults(parsed, folder, TABLE[candidate.backend], candidate.artifact):
            raise ServingFault("config", faults[0])
        if name:
            config.stamp_release(folder)
        footprint = self.footprint(candidate, serving)
        while self._loaded and footprint + sum(loaded.footprint for loaded in self._loaded.values()) > self._memory:
            self._unload(next(iter(self._loaded)))
        started, logged = time.monotonic(), self.log.stat().st_size
        model = self._load_model(folder.name)
        self.load_seconds[candidate.name] = time.monotonic() - started
        if self.info.device == "gpu" and (fault := gpu.fall_back(model.config, self.server.logged(logged))):
            self.server.client.unload(folder.name)
            raise ServingFault("served", fault)
        return _Loaded(model, footprint)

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

    def unload(self, candidate: Candidate, serving: ServingConfig | None = None) -> None:
        for key in [key for key in self._loaded if key[0] == candidate.name and serving in (None, key[1])]:
            self._unload(key)

    def _unload(self, key: tuple[str, ServingConfig, str | None]) -> None:
        """Triton unloads in the background. Wait, or the dying instances would disturb what comes next."""
        name, deadline = self._loaded.pop(key).model.name, time.monotonic() + 10
        try:
            self.server.client.unload(name)
            while self.server.client.states().get(name) != "unloaded":
                if time.monotonic() > deadline:  # an instance is stuck in a request
                    self.restart()
                    return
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
