"""Serve copies of the original models, side by side. Their answers there are the reference."""

import contextlib
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from repo_builder.commands.adoption import copies, layout
from repo_builder.commands.adoption.copies import Copy
from repo_builder.commands.serve import load_fault
from repo_builder.domain import NATIVE_BACKEND
from repo_builder.errors import RepoBuilderError
from repo_builder.interfaces import AdoptedFolder
from repo_builder.servers.server import CannotHost, Launcher, Server, running
from repo_builder.triton.client import RequestError
from repo_builder.triton.fields import Fields

log = logging.getLogger(__name__)
_NO_BACKEND = re.compile(r"unable to find backend library for backend '([^']*)'")
#: What a server says when the fault is this machine's, and not the folder's.
_LACKS = re.compile(r"No module named|ImportError|\bGPU|CUDA|EXECUTION_ENV_PATH|environment|accelerator|\.so\b")


@dataclass(frozen=True)
class Unloadable:
    reason: str  # it follows "since"
    is_broken: bool = False  # as far as can be told, no other machine would load it either


class Originals(contextlib.AbstractContextManager["Originals"]):
    """The server has auto-completion on, so that each config is the one that its clients meet."""

    def __init__(self, source: Path, launcher: Launcher, scratch: Path, log_file: Path, timeout: float) -> None:
        self.source = source  # the user's repository, which is only read
        self.launcher = launcher
        self.timeout = timeout
        self.repository = scratch / "originals"
        self.names = layout.models_in(source)  # of all its models, whether served or not
        self.copies: dict[str, Copy] = {}
        self.configs: dict[str, Fields] = {}  # of those that are served, in the order in which they were loaded
        self.unloadable: dict[str, Unloadable] = {}
        self._scratch = scratch
        self._log = log_file
        self._with_requirements: list[Path] = []
        self._stack = contextlib.ExitStack()
        self._server: Server | None = None
        self.repository.mkdir()
        if launcher.info.kind != "container":
            self._link_neighbours()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def server(self) -> Server:
        """A new one is started if a model has killed the last."""
        if self._server and self._server.death():
            self.stop()
        if self._server is None:
            started = running(self.launcher, self.repository, self._log, arguments=[], timeout=self.timeout)
            self._server = self._stack.enter_context(started)
            for name in self.configs:
                self._server.client.load(name)
        return self._server

    def folder(self, name: str) -> AdoptedFolder:
        address = self.server.http_url.removeprefix("http://")
        version = self.server.client.loaded()[name]
        notes = self.copies[name].notes
        return AdoptedFolder(name, address, self.repository, {name: self.configs[name]}, {name: version}, notes)

    def copy_of(self, name: str) -> Copy:
        if name not in self.copies:
            served = self.repository / name
            served.unlink(missing_ok=True)  # a link to it as a neighbour
            has_gpu = self.launcher.info.device == "gpu"
            untouched = self._scratch / "untouched" / name
            self.copies[name] = copies.make(self.source / name, untouched, served, has_gpu=has_gpu)
        return self.copies[name]

    def add(self, names: Iterable[str], callers: tuple[str, ...] = ()) -> None:
        """Serve these too, and the steps of any ensemble among them. What cannot be is entered in `unloadable`."""
        for name in names:
            if name in self.configs or name in self.unloadable or name in callers:
                continue
            steps = self.copy_of(name).steps
            self.add([step for step in steps if step in self.names], (*callers, name))
            if obstacle := self._obstacle(name) or self._install_requirements(name) or self._load(name):
                self.unloadable[name] = obstacle

    def unload(self, names: Iterable[str]) -> None:
        for name in names:
            if self.configs.pop(name, None):
                self.server.client.unload(name)

    def _obstacle(self, name: str) -> Unloadable | None:
        """What shows without trying."""
        copy = self.copies[name]
        if copy.fault:
            return Unloadable(copy.fault.rstrip("."), is_broken=True)
        if copy.stated.get("model_repository_agents", {}).get("agents"):
            return Unloadable("it has a repository agent, which decides what the server makes of its files")
        for step in copy.steps:
            if step not in self.names:
                return Unloadable(f"it calls {step}, which is not beside it", is_broken=True)
            if step in self.unloadable:
                return Unloadable(f"it calls {step}, which cannot be loaded here")
            if step not in self.configs:
                return Unloadable(f"it calls {step}, which calls it in turn", is_broken=True)
        return None

    def _install_requirements(self, name: str) -> Unloadable | None:
        """One server runs them all, so each model's are asked for together with those before it."""
        folders = [file.parent for file in (self.repository / name).glob("*/requirements.txt")]
        if not folders:
            return None
        try:
            if self.launcher.install_requirements(NATIVE_BACKEND, [*self._with_requirements, *folders]):
                self.stop()
        except CannotHost as error:
            return Unloadable(str(error))
        self._with_requirements += folders
        return None

    def _load(self, name: str) -> Unloadable | None:
        log.info("Serving a copy of %s", name)
        server = self.server
        try:
            server.client.load(name)
        except RepoBuilderError as error:
            return self._explained(name, error, server)
        completed = copies.portable(server.client.model(name).config)
        copies.free_of_these_gpus(completed, self.copies[name].stated)
        self.configs[name] = completed
        return None

    def _explained(self, name: str, error: RepoBuilderError, server: Server) -> Unloadable:
        said = str(error)
        if not isinstance(error, RequestError):
            said = server.death() or said
        elif "failed to poll" in said:
            said = "not loaded"  # then only the log has the cause
        said = said.replace(f"{self.repository.absolute()}/", "")  # the copy will be gone, and a manifest is published
        cause = load_fault(name, said, server.log).partition(" At: ")[0].rstrip(". ")  # without Python's traceback
        if backend := _NO_BACKEND.search(f"{said} {cause}"):
            return Unloadable(f"this Triton has no {backend[1]} backend. --server container may")
        self.stop()  # after a failed load, Triton may crash later, and another model would be blamed
        return Unloadable(f"Triton cannot load it: {cause}", is_broken=not _LACKS.search(f"{said} {cause}"))

    def stop(self) -> None:
        """Another is started when it is needed."""
        if self._server and self.launcher.info.kind != "container":  # unloading takes seconds
            self._server.process.stop(at_once=True)
        self._stack.close()
        self._server = None

    def _link_neighbours(self) -> None:
        """A model may read a file beside its folder, and carry on without it. No release has it, so the gate tells."""
        with contextlib.suppress(OSError):
            for neighbour in self.source.absolute().iterdir():
                (self.repository / neighbour.name).symlink_to(neighbour)
