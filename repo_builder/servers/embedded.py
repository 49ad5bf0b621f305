"""The embedded Triton: NVIDIA's server binary from a wheel, with Python-based backends of our own.

The wheel ships only the Python backend. Triton lets a Python file stand in for any backend, so `onnxruntime` and
`pytorch` models are served from an unchanged repository, under the real scheduler.
"""

import hashlib
import os
import platform
import shlex
import shutil
import sys
import sysconfig
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from repo_builder import runtime
from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError
from repo_builder.runtime import numpy2_fix
from repo_builder.servers import wheels
from repo_builder.servers.server import Ports, listen_arguments
from repo_builder.system import machine
from repo_builder.system.processes import Guarded
from repo_builder.triton.platforms import EMBEDDED_CONFIG, EMBEDDED_VERSION

WHEEL = wheels.Wheel(
    purpose="the Triton server",
    name="nvidia-pytriton",  # it pins numpy<2, so it cannot be a dependency
    version="0.7.0",
    platform="manylinux_2_35_x86_64",
    sha256="21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
)
TRITON_VERSION = EMBEDDED_VERSION
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Added to the module that every Python model imports, so that those which were written by hand work too.
_MENDING = """

import sys, build_repo_numpy2_fix
build_repo_numpy2_fix.apply(sys.modules[__name__])
"""


def platform_obstacle() -> str | None:
    library, version = platform.libc_ver()
    if (sys.platform, platform.machine(), library) != ("linux", "x86_64", "glibc"):
        return "the embedded Triton needs Linux on x86-64, with glibc"
    if tuple(map(int, version.split(".")[:2])) < (2, 35):
        return f"the embedded Triton needs glibc 2.35 or later, and this machine has {version}"
    return None


def obstacle() -> str | None:
    """Why the embedded server cannot run here, if it cannot."""
    if reason := platform_obstacle():
        return reason
    if _libpython() is None:
        return f"the embedded Triton needs a shared libpython{_PYTHON}.so.1.0 (Debian's libpython{_PYTHON} has it)"
    return None


def _libpython() -> Path | None:
    folders = [Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "/")]
    folders += [folder / (sysconfig.get_config_var("MULTIARCH") or "") for folder in folders]
    return next((file for folder in folders if (file := folder / f"libpython{_PYTHON}.so.1.0").is_file()), None)


class Embedded:
    def __init__(self) -> None:
        if reason := obstacle():
            raise UnavailableError(f"{reason}. Run build-repo on a machine or in a container that has it.")
        self.info = ServerInfo("embedded", TRITON_VERSION, machine.cpu_count())

    def install_requirements(self, backend: str, folders: Sequence[Path]) -> bool:
        return False

    def lacks(self, backend: str, folder: Path) -> list[str]:
        return []

    def launch(self, repository: Path, ports: Ports, arguments: list[str], log: IO[bytes]) -> Guarded:
        content = wheels.unpacked(WHEEL)
        backends = backend_folder(content)
        shared_memory = f"build_repo_{uuid.uuid4().hex}_"
        command = [
            str(content / "pytriton/tritonserver/bin/tritonserver"),
            f"--model-repository={repository}",
            # The Python backend puts this path in a shell command unquoted.
            f"--backend-directory={backends if shlex.quote(str(backends)) == str(backends) else '/proc/self/cwd'}",
            f"--backend-config=python,shm-region-prefix-name={shared_memory}",
            "--pinned-memory-pool-byte-size=0",
            f"--cache-directory={content / 'pytriton/tritonserver/caches'}",
            f"--model-config-name={EMBEDDED_CONFIG}",
            *listen_arguments(ports),
            *arguments,
        ]
        env = dict(machine.BRIEF_SPINNING | os.environ, PYTHONDONTWRITEBYTECODE="1")  # the repository is not ours
        # The stub takes its packages from the first Python on PATH, and may ignore PYTHONPATH.
        env["PATH"] = _prepend([Path(sys.executable).parent], "PATH")
        env["LD_LIBRARY_PATH"] = _prepend([backends / "lib", content / "nvidia_pytriton.libs"], "LD_LIBRARY_PATH")
        return Guarded(command, output=log, env=env, cwd=backends, grace=3, litter=[Path("/dev/shm", shared_memory)])


def _prepend(folders: list[Path], variable: str) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def backend_folder(content: Path) -> Path:
    """The backends for this Python and this version of our code, made once."""
    sources = sorted(Path(runtime.__file__).parent.glob("*.py"))
    key = hashlib.sha256(
        b"".join([f"{_libpython()}{_MENDING}".encode(), *(file.read_bytes() for file in sources)])
    ).hexdigest()
    folder = content.with_name(f"backends-{_PYTHON}-{key[:16]}")
    if folder.is_dir():
        return folder
    with wheels.drafted(folder) as draft:
        server, stub = content / "pytriton/tritonserver", draft / "python/triton_python_backend_stub"
        shutil.copytree(server / "backends/python", draft / "python")  # copies: Triton refuses symlinks here
        shutil.copy2(server / "python_backend_stubs" / _PYTHON / stub.name, stub)
        shutil.copyfile(numpy2_fix.__file__, stub.with_name("build_repo_numpy2_fix.py"))
        with stub.with_name("triton_python_backend_utils.py").open("a", encoding="utf-8") as utils:
            utils.write(_MENDING)
        (draft / "lib").mkdir()
        # The 3.13 stub asks for the wheel's own libpython, which would not match this interpreter's modules.
        bundled = [file.name for file in (content / "nvidia_pytriton.libs").glob(f"libpython3-*.{_PYTHON[2:]}.so*")]
        for name in (f"libpython{_PYTHON}.so.1.0", *bundled):
            (draft / "lib" / name).symlink_to(str(_libpython()))
        for backend in (f.stem.removesuffix("_backend") for f in sources if f.stem.endswith("_backend")):
            (draft / backend / "triton_glue").mkdir(parents=True)
            for file in sources:
                shutil.copyfile(file, draft / backend / "triton_glue" / file.name)
            (draft / backend / "model.py").write_text(f"from triton_glue.{backend}_backend import TritonPythonModel\n")
    return folder
