"""Triton in a container, under Docker or Podman."""

import hashlib
import logging
import os
import re
import shlex
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError
from repo_builder.runtime.generation import HUB_FILE
from repo_builder.servers import gpu, inventory
from repo_builder.servers.engines import Engine, Image, Obstacle, last_words, mount
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.inventory import Inventory
from repo_builder.servers.server import NO_USAGE_DATA, CannotHost, Ports, ask_version, listen_arguments
from repo_builder.system import machine
from repo_builder.system.processes import Guarded

log = logging.getLogger(__name__)
DEFAULT_IMAGE = "nvcr.io/nvidia/tritonserver:26.08-py3"
_LEAST_CAPABILITY, _LEAST_DRIVER = 7.5, 580  # for that image's CUDA 13
_OLDER_IMAGE = "nvcr.io/nvidia/tritonserver:{}-py3"
_CPU_TORCH = "--extra-index-url https://download.pytorch.org/whl/cpu"  # PyPI's torch brings gigabytes of CUDA
DERIVED = "localhost/build-repo-python"
TOOLKIT_ADVICE = {
    "docker": "Install the NVIDIA Container Toolkit and run `nvidia-ctk runtime configure --runtime=docker`",
    "podman": "Install the NVIDIA Container Toolkit and run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
}
# nvidia-smi needs no CUDA, so it works where a model would not. Freeing nothing makes CUDA start.
_CALL_CUDA = """
import ctypes
for name in ("libcudart.so", "libcudart.so.13", "libcudart.so.12"):
    try:
        cuda = ctypes.CDLL(name)
    except OSError:
        continue
    cuda.cudaGetErrorString.restype = ctypes.c_char_p
    code = cuda.cudaFree(None)
    print("CUDA says: " + cuda.cudaGetErrorString(code).decode() if code else "")
    break
"""
_FIND_HOME = f"""
server=$(command -v tritonserver || echo {inventory.DEFAULT_HOME}/bin/tritonserver)
set -- "$(dirname "$(dirname "$(readlink -f "$server")")")"
"""
# A crashing Triton ends by raising SIGABRT, which process 1 ignores, so it would hang. --init needs a program that
# Podman may lack.
_INIT = ("sh", "-c", 'trap "kill \\$!; wait \\$!; exit" TERM INT; "$@" & wait $!', "sh")
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


def survey(engine: Engine, image: Image) -> Inventory:
    script = _FIND_HOME + inventory.SCRIPT + inventory.PACKAGES_SCRIPT
    code, text = engine.run(image, ["--network=none"], ["sh", "-c", script])
    if code:
        raise UnavailableError(
            f"{engine.name} cannot run {image.name}: {last_words(text)}. Mend that, or choose another --server."
        )
    contents = inventory.parse(text)
    if not contents.server:
        raise UnavailableError(f"{image.name} holds no tritonserver. Give --image one like {DEFAULT_IMAGE}.")
    return contents


def too_old(name: str, gpus: Sequence[Gpu]) -> Obstacle | None:
    """Why this image cannot use these GPUs, as far as is known without pulling it."""
    if name != DEFAULT_IMAGE or not gpus or float(gpus[0].compute_capability) >= _LEAST_CAPABILITY:
        return None
    return Obstacle(
        f"the {gpus[0].name} has compute capability {gpus[0].compute_capability}, and {name} needs {_LEAST_CAPABILITY}",
        f"Pass an older --image, such as {_OLDER_IMAGE.format('24.10')}, or --device cpu.",
    )


def old_driver(name: str, gpus: Sequence[Gpu]) -> Obstacle | None:
    """It may work all the same: a data-centre GPU has forward compatibility."""
    if name != DEFAULT_IMAGE or not gpus or (gpus[0].driver or _LEAST_DRIVER) >= _LEAST_DRIVER:
        return None
    return Obstacle(
        f"NVIDIA's driver is {gpus[0].driver}, and except on a data-centre GPU {name} needs {_LEAST_DRIVER} or later",
        f"If CUDA does not start, update the driver, or pass --image {_OLDER_IMAGE.format('25.07')}.",
    )


def gpu_obstacle(engine: Engine, image: Image, gpus: Sequence[Gpu]) -> Obstacle | None:
    """Why a container of this image cannot use the GPU, if it cannot."""
    script = f'{shlex.join(gpu.QUERY)} && {{ python3 -c "$1"; true; }}'
    code, text = engine.run(image, ["--network=none", *engine.gpu_flags(gpus)], ["sh", "-c", script, "sh", _CALL_CUDA])
    if code or not gpu.parse(text):
        reason = f"{engine.name} cannot give a container the GPU: {last_words(text)}"
        return Obstacle(reason, f"{TOOLKIT_ADVICE[engine.name]}, or pass --device cpu.")
    if complaint := re.search("^CUDA says: (.+)", text, re.MULTILINE):
        reason = f"CUDA does not start in {image.name}: {last_words(complaint[1])}"
        return Obstacle(reason, "Update NVIDIA's driver, or pass an older --image, or --device cpu.")
    return None


def _requirements(folders: Sequence[Path]) -> set[str]:
    lines: set[str] = set()
    for folder in folders:
        file = folder / "requirements.txt"
        if file.is_file():
            lines.update(line.strip() for line in file.read_text("utf-8-sig", "replace").splitlines())
    return {line for line in lines if line and not line.startswith("#")}


def _hub_flags() -> list[str]:
    """Give a container the user's Hub cache and token. The token goes by name or by path, so no command holds it."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser()
    token_file = Path(os.environ.get("HF_TOKEN_PATH") or home / "token").expanduser()  # from `hf auth login`
    cache.mkdir(parents=True, exist_ok=True)
    # Writable, since vLLM may want files that transformers did not.
    flags = [mount(cache, "/hub/cache", writable=True), "--env=HF_HUB_CACHE=/hub/cache"]
    flags += [f"--env={name}" for name in _HUB_VARIABLES if os.environ.get(name)]
    if token_file.is_file() and not os.environ.get("HF_TOKEN"):
        flags += [mount(token_file, "/hub/token"), "--env=HF_TOKEN_PATH=/hub/token"]
    return flags


class Container:
    """Launches the base image, or one that is derived from it with the packages that Python models need."""

    def __init__(self, engine: Engine, name: str, gpus: Sequence[Gpu], timeout: float) -> None:
        if obstacle := too_old(name, gpus):
            raise UnavailableError(". ".join(obstacle))
        if doubt := old_driver(name, gpus):
            log.warning("%s. %s", *doubt)
        engine.remove_abandoned()
        self._engine = engine
        self._gpus = gpus
        self._timeout = timeout
        self._base = engine.image(name) or engine.pull(name)
        self._inventory = survey(engine, self._base)
        self._derived = self._base
        self._added: list[str] = []  # the requirements that `_derived` has beyond `_base`
        self._refusals: dict[str, CannotHost] = {}  # by derived image: a second try could wait out the limit again
        self._for_hub_model = False  # whether the next launch is for an engine that fetches its model, as vLLM does
        if gpus and (obstacle := gpu_obstacle(engine, self._base, gpus)):
            raise UnavailableError(". ".join(obstacle))
        cpus = machine.cpu_count()
        if self._inventory.cpus:  # the engine may run in a smaller VM
            cpus = min(cpus, self._inventory.cpus)
        info = ServerInfo("container", "", cpus, image=name, engine=engine.name, tensorrt=self._inventory.tensorrt)
        self.info = gpu.described(replace(info, image_id=self._base.id), gpus)
        self.info = replace(self.info, version=self._inventory.version or ask_version(self))

    def install_requirements(self, backend: str, folders: Sequence[Path]) -> bool:
        """The stock image's Python backend has little but NumPy, so derive an image with what a model needs.

        vLLM is the exception. It is compiled against its image's packages, so it is served from the base image.
        """
        self._inventory.check_can_host(self._base.name, backend, folders)
        wanted = _requirements(folders)
        for_hub_model = any((folder / HUB_FILE).is_file() for folder in folders)
        needs_new_launch = for_hub_model != self._for_hub_model
        if for_hub_model:
            self._check_base_has(wanted)
        elif self._missing(wanted):
            added = sorted({*self._added, *wanted})
            self._derived = self._derive(added)
            self._added = added
            needs_new_launch = True
        self._for_hub_model = for_hub_model
        return needs_new_launch

    def _check_base_has(self, wanted: set[str]) -> None:
        if lacking := sorted(line for line in wanted if not self._inventory.has(line)):
            raise CannotHost(
                f"vLLM needs {self._base.name} unchanged, and another model needs {', '.join(lacking)} added to it. "
                "Serve them from two repositories"
            )

    def lacks(self, backend: str, folder: Path) -> list[str]:
        try:
            self._inventory.check_can_host(self._base.name, backend, [folder])
        except CannotHost:
            return []
        wanted = _requirements([folder])
        missing = self._missing(wanted)
        if not missing:
            return []
        name, _ = self._recipe(sorted({*self._added, *wanted}))
        if self._engine.image(name):  # an earlier build made it
            return []
        return missing

    def _missing(self, wanted: set[str]) -> list[str]:
        return sorted(line for line in wanted if line not in self._added and not self._inventory.has(line))

    def _recipe(self, requirements: list[str]) -> tuple[str, str]:
        """The name of the image that has these, and its requirements.txt."""
        lines = list(requirements)
        if not self._gpus and any(line.startswith("torch==") for line in requirements):
            lines.insert(0, _CPU_TORCH)
        text = "".join(f"{line}\n" for line in lines)
        return f"{DERIVED}:{hashlib.sha256((self._base.id + text).encode()).hexdigest()[:16]}", text

    def _derive(self, requirements: list[str]) -> Image:
        name, text = self._recipe(requirements)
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
            _, output = self._engine.run(self._base, flags, command, self._timeout, save_as=name)
        if image := self._engine.image(name):
            return image
        self._refusals[name] = CannotHost(
            f"its packages cannot be added to {self._base.name} ({last_words(output)}). "
            f"Give --image one that has {', '.join(requirements)}"
        )
        raise self._refusals[name]

    def launch(self, repository: Path, ports: Ports, arguments: list[str], log: IO[bytes]) -> Guarded:
        inside = Ports("0.0.0.0", 8000, 8001, None if ports.metrics is None else 8002)
        pairs = ((ports.http, inside.http), (ports.grpc, inside.grpc), (ports.metrics, inside.metrics))
        flags = [f"--publish={socket.gethostbyname(ports.host)}:{outer}:{inner}" for outer, inner in pairs if inner]
        # The Python backend passes tensors through /dev/shm, of which a container gets 64 MB unless asked.
        flags += [mount(repository, "/models"), "--shm-size=2g", *self._engine.gpu_flags(self._gpus)]
        flags += [f"--env={name}={value}" for name, value in NO_USAGE_DATA.items()]
        image = self._derived
        if self._for_hub_model:
            image = self._base
            flags += _hub_flags()
        server = Path(str(self._inventory.server))
        command = [str(server), "--model-repository=/models", f"--backend-directory={server.parents[1] / 'backends'}"]
        return self._engine.start(image, flags, [*_INIT, *command, *listen_arguments(inside), *arguments], log)
