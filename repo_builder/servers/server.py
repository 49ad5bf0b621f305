"""What every kind of Triton server has in common: how it is asked for, waited for and stopped."""

import contextlib
import http.client
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from repo_builder.domain import ServerInfo
from repo_builder.errors import RepoBuilderError, UnavailableError, brief
from repo_builder.servers import leftovers
from repo_builder.system.processes import Guarded, how_it_ended
from repo_builder.triton.client import Client

LOOPBACK = "127.0.0.1"
#: Both would report their use to their makers. Outside a container, the user's own values win.
NO_USAGE_DATA = {"ORT_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
_TELLING = re.compile(r"^[EF]\d{4} |error|signal|what\(\)|terminate", re.IGNORECASE)
# What a healthy server without a GPU says, and the table of its options.
_ROUTINE = re.compile(r"CudaDriverHelper|pinned system memory|CUDA driver|NVIDIA Driver|^[|+]")
_PORT_TAKEN = re.compile(r"in use|already allocated|failed to start (GRPC|HTTP)")


@dataclass(frozen=True)
class Ports:
    host: str
    http: int
    grpc: int
    metrics: int | None = None


class Launcher(Protocol):
    """One kind of Triton server."""

    @property
    def info(self) -> ServerInfo: ...

    def launch(self, repository: Path, ports: Ports, arguments: list[str], log: IO[bytes]) -> Guarded:
        """Start tritonserver on `repository`, reachable at `ports`, with these further arguments."""

    def install_requirements(self, backend: str, folders: Sequence[Path]) -> bool:
        """Get ready for a model with these version folders, or raise `CannotHost`. True if that takes a new launch."""

    def lacks(self, backend: str, folder: Path) -> list[str]:
        """The packages that `install_requirements` would have to download for this version folder."""


class CannotHost(Exception):
    """A server lacks what a model needs, through no fault of the model."""


def listen_arguments(ports: Ports) -> list[str]:
    arguments = [f"--{kind}-address={ports.host}" for kind in ("http", "grpc")]
    arguments += [f"--http-port={ports.http}", f"--grpc-port={ports.grpc}"]
    if ports.metrics is None:
        return [*arguments, "--allow-metrics=false"]
    return [*arguments, f"--metrics-address={ports.host}", f"--metrics-port={ports.metrics}"]


@dataclass(frozen=True)
class Server:
    """A running Triton."""

    http_url: str
    grpc_url: str
    log: Path
    client: Client
    process: Guarded
    info: ServerInfo
    log_start: int = 0  # the log may hold earlier servers' lines

    def logged(self, since: int = 0) -> str:
        with self.log.open("rb") as file:
            file.seek(max(since, self.log_start))
            return file.read().decode(errors="replace")

    def death(self) -> str | None:
        """How the server ended, with the lines of its log that matter. None while it runs."""
        code = self.process.poll()
        if code is None:
            return None
        lines = [line for line in self.logged().splitlines()[-200:] if line.strip() and not _ROUTINE.search(line)]
        telling = [line for line in lines if _TELLING.search(line)]
        return f"Triton {how_it_ended(code)}: {brief(' | '.join((telling or lines)[-3:]), 400)}"


@contextlib.contextmanager
def running(
    launcher: Launcher,
    repository: Path,
    log: Path,
    *,
    arguments: list[str],
    host: str = LOOPBACK,
    http_port: int = 0,
    grpc_port: int = 0,
    metrics_port: int | None = None,
    timeout: float = 900.0,
) -> Iterator[Server]:
    """Run Triton in explicit model-control mode until the block ends. Port 0 means any free one."""
    arguments = ["--model-control-mode=explicit", "--exit-on-error=false", "--exit-timeout-secs=5", *arguments]
    address = LOOPBACK if host == "0.0.0.0" else host
    for retries_left in (2, 1, 0):  # another program may take a port between our check and Triton's start
        ports = _free_ports(host, http_port, grpc_port, metrics_port)
        start = log.stat().st_size if log.exists() else 0
        with (
            log.open("ab") as file,
            _plainly_named(repository) as path,
            leftovers.removed_afterwards(),
            launcher.launch(path, ports, arguments, file) as process,
            contextlib.closing(Client(f"{address}:{ports.grpc}", timeout)) as client,
        ):
            server = Server(f"http://{address}:{ports.http}", client.url, log, client, process, launcher.info, start)
            death = _wait_until_up(server, timeout)
            if death is None:
                yield server
                return
        if not (retries_left and _PORT_TAKEN.search(death)):
            raise UnavailableError(f"{death}. Its log is {log}.")


@contextlib.contextmanager
def _plainly_named(repository: Path) -> Iterator[Path]:
    """The Python backend puts a model's path in a shell command unquoted, and waits for ever if that fails."""
    if re.fullmatch(r"[\w@%+=:,./-]+", str(repository)):
        yield repository
        return
    with tempfile.TemporaryDirectory(prefix="build-repo-") as folder:
        link = Path(folder, "models")
        link.symlink_to(repository.absolute())
        yield link


def ask_version(launcher: Launcher) -> str:
    """For a Triton that has no file with its version: start it on an empty repository."""
    descriptor, name = tempfile.mkstemp(prefix="triton-", suffix=".log")
    with os.fdopen(descriptor, "wb"), tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # an image may run as another user
        with running(launcher, Path(folder), Path(name), arguments=[], timeout=120) as server:
            version = server.client.server_version()
    Path(name).unlink()  # after a failure, the message points to it
    return version


def _wait_until_up(server: Server, timeout: float) -> str | None:
    """None once it answers, or else why it never did."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if death := server.death():
            return death
        # HTTP first: it starts last, and gRPC backs off after each refusal. An engine's proxy accepts any connection.
        connection = http.client.HTTPConnection(server.http_url.removeprefix("http://"), timeout=1)
        with contextlib.suppress(OSError, http.client.HTTPException, RepoBuilderError), contextlib.closing(connection):
            connection.request("GET", "/v2/health/live")
            connection.getresponse()
            server.client.server_version()
            return None
        time.sleep(0.05)
    return f"Triton did not start within {timeout:g} s"


def _free_ports(host: str, http: int, grpc: int, metrics: int | None) -> Ports:
    with contextlib.ExitStack() as stack:

        def claim(port: int, flag: str) -> int:
            try:
                return int(stack.enter_context(socket.create_server((host, port))).getsockname()[1])
            except (OSError, OverflowError) as error:
                cause = getattr(error, "strerror", None) or error
                raise UnavailableError(f"cannot listen on {host}:{port}: {cause}. Choose another {flag}.") from None

        return Ports(
            host,
            claim(http, "--http-port"),
            claim(grpc, "--grpc-port"),
            None if metrics is None else claim(metrics, "--metrics-port"),
        )
