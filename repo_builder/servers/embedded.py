"""The embedded Triton: NVIDIA's server binary from a wheel, with Python-based backends of our own.

The wheel ships only the Python backend. Triton lets a Python file stand in for any backend, so `onnxruntime` and
`pytorch` models are served from an unchanged repository, under the real scheduler. The binary is built with GPU
support, so it gives instances a GPU as NVIDIA's image does, and this Python's torch and ONNX Runtime then use it.
"""

import hashlib
import os
import platform
import shlex
import shutil
import sys
import sysconfig
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from repo_builder import runtime
from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError
from repo_builder.runtime import numpy2_fix
from repo_builder.servers import cuda_check, gpu, mending, wheels
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.server import NO_USAGE_DATA, CannotHost, Ports, listen_arguments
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
_APPLY_NUMPY2_FIX = """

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
    files = [folder / f"libpython{_PYTHON}.so.1.0" for folder in folders]
    return next((file for file in files if file.is_file()), None)


class Embedded:
    def __init__(self, gpus: Sequence[Gpu] = (), cuda_faults: Mapping[str, str] | None = None) -> None:
        """`cuda_faults` are those of `cuda_check`, for these GPUs."""
        if reason := obstacle():
            raise UnavailableError(f"{reason}. Run build-repo on a machine or in a container that has it.")
        missing = {
            backend: f"{fault}. {cuda_check.FIXES[backend]}, or pass --device cpu"
            for backend, fault in (cuda_faults or {}).items()
        }
        if gpus:
            missing["tensorrt"] = "the embedded Triton has no TensorRT. Use --server container"
        self._gpus = gpus
        info = ServerInfo("embedded", TRITON_VERSION, machine.cpu_count(), missing_backends=missing)
        self.info = gpu.described(info, gpus)

    def install_requirements(self, backend: str, folders: Sequence[Path]) -> bool:
        if reason := self.info.missing_backends.get(backend):
            raise CannotHost(reason)
        return False

    def lacks(self, backend: str, folder: Path) -> list[str]:
        return []

    def launch(self, repository: Path, ports: Ports, arguments: list[str], log: IO[bytes]) -> Guarded:
        content = wheels.unpacked(WHEEL)
        backends = backend_folder(content)
        backends_path = str(backends)
        if shlex.quote(backends_path) != backends_path:  # the Python backend puts it in a shell command unquoted
            backends_path = "/proc/self/cwd"
        shared_memory = f"build_repo_{uuid.uuid4().hex}_"
        command = [
            str(mending.mended_server(content)),
            f"--model-repository={repository}",
            f"--backend-directory={backends_path}",
            f"--backend-config=python,shm-region-prefix-name={shared_memory}",
            "--pinned-memory-pool-byte-size=0",
            f"--cache-directory={content / 'pytriton/tritonserver/caches'}",
            f"--model-config-name={EMBEDDED_CONFIG}",
            *listen_arguments(ports),
            *arguments,
        ]
        env = machine.BRIEF_SPINNING | NO_USAGE_DATA | os.environ
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # the repository is not ours
        env["CUDA_VISIBLE_DEVICES"] = gpu.visible(self._gpus)
        # The stub takes its packages from the first Python on PATH, and may ignore PYTHONPATH.
        env["PATH"] = _prepend([Path(sys.executable).parent], "PATH")
        # The wheel's libraries, its CUDA runtime among them, have hashes in their names. So they hide none of torch's.
        env["LD_LIBRARY_PATH"] = _prepend([backends / "lib", content / "nvidia_pytriton.libs"], "LD_LIBRARY_PATH")
        return Guarded(command, output=log, env=env, cwd=backends, grace=3, litter=[Path("/dev/shm", shared_memory)])


def _prepend(folders: list[Path], variable: str) -> str:
    entries = [str(folder) for folder in folders]
    if inherited := os.environ.get(variable):
        entries.append(inherited)
    return os.pathsep.join(entries)


def backend_folder(content: Path) -> Path:
    """The backends for this Python and this version of our code, made once from the wheel's `content`."""
    sources = sorted(Path(runtime.__file__).parent.glob("*.py"))
    digest = hashlib.sha256(f"{_libpython()}{_APPLY_NUMPY2_FIX}".encode())
    for file in sources:
        digest.update(file.read_bytes())
    folder = content.with_name(f"backends-{_PYTHON}-{digest.hexdigest()[:16]}")
    if folder.is_dir():
        return folder
    with wheels.drafted(folder) as draft:
        _copy_python_backend(content / "pytriton/tritonserver", draft / "python")
        _link_libpython(content / "nvidia_pytriton.libs", draft / "lib")
        for file in sources:
            if file.stem.endswith("_backend"):
                _write_stand_in(sources, draft / file.stem.removesuffix("_backend"))
    return folder


def _copy_python_backend(server: Path, folder: Path) -> None:
    """Copies, since Triton refuses symlinks here."""
    shutil.copytree(server / "backends/python", folder)
    shutil.copy2(server / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub", folder)
    shutil.copyfile(numpy2_fix.__file__, folder / "build_repo_numpy2_fix.py")
    with (folder / "triton_python_backend_utils.py").open("a", encoding="utf-8") as utils:
        utils.write(_APPLY_NUMPY2_FIX)


def _link_libpython(libraries: Path, folder: Path) -> None:
    """The 3.13 stub asks for the wheel's own libpython, which would not match this interpreter's modules."""
    folder.mkdir()
    bundled = [file.name for file in libraries.glob(f"libpython3-*.{sys.version_info.minor}.so*")]
    for name in (f"libpython{_PYTHON}.so.1.0", *bundled):
        (folder / name).symlink_to(str(_libpython()))


def _write_stand_in(sources: Sequence[Path], folder: Path) -> None:
    """A Python-based backend, named like its folder."""
    (folder / "triton_glue").mkdir(parents=True)
    for file in sources:
        shutil.copyfile(file, folder / "triton_glue" / file.name)
    (folder / "model.py").write_text(f"from triton_glue.{folder.name}_backend import TritonPythonModel\n")
