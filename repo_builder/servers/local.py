"""A Triton that is installed on this machine with its native backends, as inside NVIDIA's image."""

import os
import subprocess
import sys
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError
from repo_builder.servers import gpu, inventory
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.inventory import Inventory
from repo_builder.servers.server import NO_USAGE_DATA, Ports, ask_version, listen_arguments
from repo_builder.system import machine
from repo_builder.system.processes import Guarded


def obstacle(home: Path) -> str | None:
    """Why `home` is not a Triton installation, if it is not."""
    if not (home / "bin/tritonserver").is_file():
        return f"{home} holds no bin/tritonserver"
    if not os.access(home / "bin/tritonserver", os.X_OK):
        return f"{home}/bin/tritonserver is not executable"
    if not (home / "backends").is_dir():
        return f"{home} holds no backends/"
    return None


def survey(home: Path) -> Inventory:
    done = subprocess.run(["/bin/sh", "-c", inventory.SCRIPT, "sh", home], capture_output=True, check=False)
    return inventory.parse(os.fsdecode(done.stdout))


class Local:
    def __init__(self, home: Path, gpus: Sequence[Gpu]) -> None:
        if reason := obstacle(home):
            raise UnavailableError(
                f"{reason}. Give --triton-dir the folder with Triton's bin/ and backends/, or choose another --server."
            )
        self._home = home
        self._gpus = gpus
        self._inventory = survey(home)
        info = ServerInfo("local", "", machine.cpu_count(), home=home, tensorrt=self._inventory.tensorrt)
        self.info = gpu.described(info, gpus)
        self.info = replace(self.info, version=self._inventory.version or ask_version(self))

    def install_requirements(self, backend: str, folders: Sequence[Path]) -> bool:
        self._inventory.check_can_host(f"the Triton in {self._home}", backend, folders)
        return False

    def lacks(self, backend: str, folder: Path) -> list[str]:
        return []

    def launch(self, repository: Path, ports: Ports, arguments: list[str], log: IO[bytes]) -> Guarded:
        shared_memory = f"build_repo_{uuid.uuid4().hex}_"
        command = [
            str(self._home / "bin/tritonserver"),
            f"--model-repository={repository}",
            "--backend-directory=/proc/self/cwd/backends",  # the Python backend hands this to a shell, unquoted
            f"--repoagent-directory={self._home / 'repoagents'}",
            f"--cache-directory={self._home / 'caches'}",
            f"--backend-config=python,shm-region-prefix-name={shared_memory}",
            *listen_arguments(ports),
            *arguments,
        ]
        env = dict(
            NO_USAGE_DATA | os.environ, PYTHONDONTWRITEBYTECODE="1", CUDA_VISIBLE_DEVICES=gpu.visible(self._gpus)
        )
        if self._inventory.python == f"{sys.version_info.major}.{sys.version_info.minor}":
            # The Python backend takes its packages from the first Python on PATH. Ours has the model's.
            env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
        return Guarded(command, output=log, env=env, cwd=self._home, grace=3, litter=[Path("/dev/shm", shared_memory)])
