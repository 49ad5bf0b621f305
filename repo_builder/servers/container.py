"""Triton in a container, under Docker or Podman."""

import hashlib
import logging
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError
from repo_builder.servers import gpu, inventory
from repo_builder.servers.engines import Engine, Image, last_words, mount
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.inventory import Inventory
from repo_builder.servers.server import CannotHost, Ports, ask_version, listen_arguments
from repo_builder.system import machine
from repo_builder.system.processes import Guarded

log = logging.getLogger(__name__)
DEFAULT_IMAGE = "nvcr.io/nvidia/tritonserver:26.08-py3"
DERIVED = "localhost/build-repo-python"
TOOLKIT_ADVICE = {
    "docker": "Install the NVIDIA Container Toolkit and run `nvidia-ctk runtime configure --runtime=docker`",
    "podman": "Install the NVIDIA Container Toolkit and run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
}
_FIND_HOME = f"""
server=$(command -v tritonserver || echo {inventory.DEFAULT_HOME}/bin/tritonserver)
set -- "$(dirname "$(dirname "$(readlink -f "$server")")")"
"""
# A crashing Triton ends by raising SIGABRT, which process 1 ignores, so it would hang. --init needs a program that
# Podman may lack.
_INIT = ("sh", "-c", 'trap "kill \\$!; wait \\$!; exit" TERM INT; "$@" & wait $!', "sh")


def survey(engine: Engine, image: Image) -> Inventory:
    script = _FIND_HOME + inventory.SCRIPT + inventory.PACKAGES_SCRIPT
    code, text = engine.run(image, ["--network=none"], ["sh", "-c", script])
    if code:
        raise UnavailableError(
            f"{engine.name} cannot run {image.name}: {last_words(text)}. Mend that, or choose another --server."
        )
    found = inventory.parse(text)
    if not found.server:
        raise UnavailableError(f"{image.name} holds no tritonserver. Give --image one like {DEFAULT_IMAGE}.")
    return found


def gpu_obstacle(engine: Engine, image: Image, gpus: Sequence[Gpu]) -> str | None:
    """Why a container of this image gets no GPU, if it does not."""
    code, text = engine.run(image, ["--network=none", *engine.gpu_flags(gpus)], gpu.QUERY)
    return f"{engine.name} cannot give a container the GPU: {last_words(text)}" if code or not gpu.parse(text) else None


class Container:
    def __init__(self, engine: Engine, name: str, gpus: Sequence[Gpu], timeout: float) -> None:
        engine.remove_abandoned()
        self._engine, self._gpus, self._timeout = engine, gpus, timeout
        self._base = self._image = engine.image(name) or engine.pull(name)
        self._inventory = found = survey(engine, self._base)
        self._added: list[str] = []  # the requirements that `_image` has beyond `_base`
        self._refusals: dict[str, CannotHost] = {}  # by derived image: a second try could wait out the limit again
        if gpus and (reason := gpu_obstacle(engine, self._base, gpus)):
            raise UnavailableError(f"{reason}. {TOOLKIT_ADVICE[engine.name]}, or pass --device cpu.")
        cpus = min(machine.cpu_count(), found.cpus or machine.cpu_count())  # the engine may run in a smaller VM
        info = ServerInfo("container", "", cpus, image=name, engine=engine.name, tensorrt=found.tensorrt)
        self.info = gpu.described(replace(info, image_id=self._base.id), gpus)
        self.info = replace(self.info, version=found.version or ask_version(self))

    def equip(self, backend: str, folders: Sequence[Path]) -> bool:
        """The stock image's Python backend has little but NumPy, so derive an image with what a model needs."""
        self._inventory.check_can_host(self._base.name, backend, folders)
        files = [file for folder in folders if (file := folder / "requirements.txt").is_file()]
        lines = [line.strip() for file in files for line in file.read_text("utf-8-sig", "replace").splitlines()]
        wanted = {line for line in lines if line and not line.startswith("#")}
        if all(line in self._added or inventory.pin(line) in self._inventory.packages for line in wanted):
            return False
        added = sorted({*self._added, *wanted})
        self._image, self._added = self._derive(added), added
        return True

    def _derive(self, requirements: list[str]) -> Image:
        text = "".join(f"{line}\n" for line in requirements)
        name = f"{DERIVED}:{hashlib.sha256((self._base.id + text).encode()).hexdigest()[:16]}"
        if image := self._engine.image(name):
            return image
        if name in self._refusals:
            raise self._refusals[name]
        log.info("Adding %s to %s for the Python backend, once", ", ".join(requirements), self._base.name)
        # NVIDIA's images mark their Python as managed by the system, and some hold pip to their own versions.
        install = "PIP_BREAK_SYSTEM_PACKAGES=1 PIP_CONSTRAINT= python3 -m pip install --no-cache-dir -r"
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "requirements.txt")
            file.write_text(text, encoding="utf-8")
            file.chmod(0o644)
            command = ["sh", "-c", f"{install} /tmp/requirements.txt"]
            flags = [mount(file, "/tmp/requirements.txt")]
            _, said = self._engine.run(self._base, flags, command, self._timeout, save_as=name)
        if image := self._engine.image(name):
            return image
        self._refusals[name] = CannotHost(
            f"its packages cannot be added to {self._base.name} ({last_words(said)}). "
            f"Give --image one that has {', '.join(requirements)}"
        )
        raise self._refusals[name]

    def launch(self, repository: Path, ports: Ports, arguments: list[str], log: IO[bytes]) -> Guarded:
        inside = Ports("0.0.0.0", 8000, 8001, None if ports.metrics is None else 8002)
        pairs = ((ports.http, inside.http), (ports.grpc, inside.grpc), (ports.metrics, inside.metrics))
        flags = [f"--publish={socket.gethostbyname(ports.host)}:{outer}:{inner}" for outer, inner in pairs if inner]
        # The Python backend passes tensors through /dev/shm, of which a container gets 64 MB unless asked.
        flags += [mount(repository, "/models"), "--shm-size=2g", *self._engine.gpu_flags(self._gpus)]
        server = Path(str(self._inventory.server))
        command = [str(server), "--model-repository=/models", f"--backend-directory={server.parents[1] / 'backends'}"]
        return self._engine.start(self._image, flags, [*_INIT, *command, *listen_arguments(inside), *arguments], log)
