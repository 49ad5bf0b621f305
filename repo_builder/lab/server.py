"""The life of the build's Triton: started on first use, and again after a candidate has killed it."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from repo_builder.errors import RepoBuilderError, UnavailableError
from repo_builder.lab.faults import ServingFault
from repo_builder.servers.server import CannotHost, Launcher, Server, running
from repo_builder.system import files

_UNLOAD_SECONDS = 10


class LabServer:
    def __init__(
        self, launcher: Launcher, repository: Path, log: Path, timeout: float, callees: Sequence[Path] = ()
    ) -> None:
        """`callees` are the folders of models that are always loaded."""
        self.info = launcher.info
        self.on_stop: Callable[[], None] = lambda: None
        self._launcher = launcher
        self._repository = repository
        self._log = log
        self._timeout = timeout
        self._callees = callees
        self._stack = contextlib.ExitStack()
        self._running: Server | None = None
        self._threads: int | None = None  # the count that a backend which shares one has been given

    def get(self) -> Server:
        if self._running is None:
            self._repository.mkdir(parents=True, exist_ok=True)
            # Without auto-completion, whatever a config leaves out shows now and not in production.
            arguments = ["--disable-auto-complete-config"]
            self._running = self._stack.enter_context(
                running(self._launcher, self._repository, self._log, arguments=arguments, timeout=self._timeout)
            )
            self._load_callees(self._running)
        return self._running

    def _load_callees(self, server: Server) -> None:
        for folder in self._callees:
            if not (self._repository / folder.name).exists():
                files.link_tree(folder, self._repository / folder.name)
        for folder in self._callees:
            server.client.load(folder.name)

    def stop(self) -> None:
        """The next use starts a new one."""
        if self._running and self.info.kind != "container":  # it has no clients, and unloading takes seconds
            self._running.process.stop(at_once=True)
        self._stack.close()
        self._running = None
        self._threads = None
        self.on_stop()

    def recover(self, server: Server | None = None) -> str | None:
        """If the server has died or stopped answering, say how, and have the next use start a new one."""
        server = server or self.get()
        try:
            server.client.server_version()
        except UnavailableError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(10)
            death = server.death() or "Triton stopped answering"
            self.stop()
            return death
        return None

    def install_requirements(self, triton_backend: str, folder: Path) -> None:
        """Get ready for a version folder. If the server cannot be, that is a `ServingFault` of stage "server"."""
        of_callees = [file.parent for callee in self._callees for file in callee.glob("*/requirements.txt")]
        try:
            needs_new_server = self._launcher.install_requirements(triton_backend, [folder, *of_callees])
        except CannotHost as error:
            raise ServingFault("server", str(error)) from error
        if needs_new_server:
            self.stop()

    def is_set_to_other_threads(self, threads: int) -> bool:
        return self._threads not in (None, threads)

    def note_threads(self, threads: int) -> None:
        self._threads = threads

    @contextlib.contextmanager
    def unloading(self, names: Sequence[str]) -> Iterator[None]:
        """Triton unloads in the background. Wait after the block, or dying instances would disturb what comes next."""
        server = self._running
        if server:
            with contextlib.suppress(RepoBuilderError):  # the wait finds out what is wrong
                for name in names:
                    server.client.unload(name)
        yield
        if names and server and server is self._running and not _becomes_unloaded(server, names):
            self.stop()


def _becomes_unloaded(server: Server, names: Sequence[str]) -> bool:
    """Not if the server has failed, or an instance is stuck in a request."""
    deadline = time.monotonic() + _UNLOAD_SECONDS
    with contextlib.suppress(RepoBuilderError):
        while time.monotonic() < deadline:
            states = server.client.states()
            if all(states.get(name) == "unloaded" for name in names):
                return True
            time.sleep(0.02)
    return False
