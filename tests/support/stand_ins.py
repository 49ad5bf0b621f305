"""Stand-ins for what the tests cannot have: NVIDIA's installation and image, and a GPU.

The installation and the image hold the real Triton binary, laid out as NVIDIA lays it out. Their ONNX Runtime backend
is the embedded server's, and like NVIDIA's image they have no torch for the Python backend.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import write

from repo_builder.servers import embedded, wheels
from repo_builder.system import files, machine

STATE = machine.cache_folder() / "test-containers"
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
GPUS = "0, GPU-aaaa, NVIDIA L4, 8.9\n1, GPU-bbbb, NVIDIA L4, 8.9\n2, GPU-cccc, Tesla T4, 7.5\n"
_PROGRAMS = "sh bash basename cat cp dirname env grep ls mkdir nproc readlink rm sed sleep touch"


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(path, text):
    write(path, f"#!/bin/sh\n{text}\n").chmod(0o755)
    return Path(path).absolute()


def on_path(monkeypatch, name, text):
    folder = program(Path("programs", name), text).parent
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def fake_gpus(monkeypatch, listing=GPUS):
    on_path(monkeypatch, "nvidia-smi", f"printf '{listing}'")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def install_triton(home):
    """Returns the folder that must be on LD_LIBRARY_PATH."""
    content = wheels.unpacked(embedded.WHEEL)
    backends = embedded.backend_folder(content)
    files.link_tree(content / "pytriton/tritonserver/bin", home / "bin")
    files.link_tree(content / "nvidia_pytriton.libs", home / "lib")
    for library in (backends / "lib").iterdir():
        (home / "lib" / library.name).unlink(missing_ok=True)
        shutil.copy(library, home / "lib")
    files.link_tree(content / "pytriton/tritonserver/backends/python", home / "backends/python")  # with nothing of ours
    files.link_tree(backends / "onnxruntime", home / "backends/onnxruntime")
    stub = "triton_python_backend_stub"
    (home / "backends/python" / stub).unlink(missing_ok=True)
    shutil.copy(content / "pytriton/tritonserver/python_backend_stubs" / PYTHON[6:] / stub, home / "backends/python")
    return home / "lib"


def podman_settings(state=STATE):
    """The environment for a Podman with a store of its own, which can reach no registry but one on this machine."""
    write(
        state / "containers.conf",
        """
        # For a host that is itself a sandbox: crun fails on hybrid cgroups, and the default limits cannot be granted.
        [containers]
        default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        """,
    )
    write(
        state / "storage.conf", f'[storage]\ndriver="overlay"\ngraphroot="{state}/store"\nrunroot="/run/build-repo"\n'
    )
    blocked = "".join(f'[[registry]]\nlocation="{host}"\nblocked=true\n' for host in ("nvcr.io", "docker.io"))
    write(state / "registries.conf", f"unqualified-search-registries=[]\n{blocked}")
    return {
        "CONTAINERS_CONF": str(state / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(state / "storage.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(state / "registries.conf"),
        "DOCKER_HOST": f"unix://{state}/no-daemon.sock",
    }


def podman(*words, check=True, **options):
    done = subprocess.run(["podman", *map(str, words)], capture_output=True, text=True, timeout=900, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout.strip()


def triton_image():
    """The image's name. It is made again when this file or the backends change."""
    backends = embedded.backend_folder(wheels.unpacked(embedded.WHEEL))
    versions = [metadata.version(name) for name in ("numpy", "cloudpickle")]
    key = hashlib.sha256(Path(__file__).read_bytes() + f"{backends.name}{versions}".encode()).hexdigest()[:12]
    name = f"localhost/triton-stand-in:{key}"
    with FileLock(STATE / "lock"), tempfile.TemporaryDirectory(dir=STATE) as folder:
        if not podman("images", "--quiet", name, check=False):
            podman("rmi", "--all", "--force")
            _fill(root := Path(folder, "root"))
            subprocess.run(
                ["tar", "-cf", "root.tar", "--owner=0", "--group=0", "-C", root, "."], cwd=folder, check=True
            )
            settings = [
                "ENV PATH=/opt/tritonserver/bin:/opt/venv/bin:/bin",
                "ENV LD_LIBRARY_PATH=/opt/tritonserver/lib:/lib/host",
                "ENV PIP_NO_INDEX=1",
                "ENV PIP_FIND_LINKS=/opt/wheels",
                'ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh"]',
            ]
            podman("import", *(f"--change={setting}" for setting in settings), Path(folder, "root.tar"), name)
    return name


def _fill(root):
    for folder in ("bin", "tmp", "etc", "root", "lib/host", "lib64", "opt/python/bin", "opt/venv/bin"):
        (root / folder).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    write(root / "etc/passwd", "root:x:0:0::/root:/bin/sh\n")
    install_triton(root / "opt/tritonserver")
    write(root / "opt/tritonserver/TRITON_VERSION", f"{embedded.TRITON_VERSION}\n")
    program(root / "opt/nvidia/nvidia_entrypoint.sh", 'echo "== Triton Inference Server =="\nexec "$@"')
    for name in _PROGRAMS.split():
        shutil.copy(shutil.which(name), root / "bin" / name)

    shutil.copy(Path(sys.executable).resolve(), root / "opt/python/bin/python3")
    spare = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib", "_tkinter*", "*.opt-?.pyc")
    shutil.copytree(sysconfig.get_path("stdlib"), root / "opt/python/lib" / PYTHON, ignore=spare)
    (root / "opt/venv/bin/python3").symlink_to("/opt/python/bin/python3")
    write(root / "opt/venv/pyvenv.cfg", "home = /opt/python/bin\ninclude-system-site-packages = false\n")
    for name in ("numpy", "pip", metadata.packages_distributions()["onnxruntime"][0]):
        for file in metadata.files(name):
            if not re.search(r"^\.\.|/tests/|providers_(cuda|tensorrt)", str(file)) and file.locate().exists():
                (target := root / "opt/venv/lib" / PYTHON / "site-packages" / file).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copy2(file.locate(), target)
    wanted = [f"cloudpickle=={metadata.version('cloudpickle')}", "hatchling"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--dest", root / "opt/wheels", *wanted], check=True)

    binaries = [*(root / "bin").iterdir(), *root.glob("opt/**/*.so"), *root.glob("opt/[pt]*/bin/*")]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for name, path in set(re.findall(r"(\S+) => (/\S+)", listing)):
        if not Path(path).is_relative_to(root):
            shutil.copy(path, root / "lib/host" / name)
    shutil.copy("/lib64/ld-linux-x86-64.so.2", root / "lib64")
