"""Write .gpu-kit/: what a GPU machine with no network lacks to run our GPU tests and benchmark.

That machine has Python 3.12, torch, transformers, the ONNX packages and pytest. See docs/servers.md.
"""

import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

from backports import zstd

from repo_builder.errors import RepoBuilderError
from repo_builder.servers import embedded, wheels
from repo_builder.system import files

ROOT = Path(__file__).parents[1]
KIT = ROOT / ".gpu-kit"
PYTHON = "3.12"
MOST_MIB = 56
#: What that machine lacks. It has a grpcio, a protobuf and a typing-extensions, but tritonclient and pydantic refuse
#: most versions of them, so the kit's own go in front.
CARRIED = [
    *("tritonclient", "grpcio", "protobuf", "python-rapidjson"),
    *("geventhttpclient", "gevent", "greenlet", "zope.event", "zope.interface", "brotli"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("argcomplete", "backports.zstd", "platformdirs", "tomli"),
]
_PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]
_SERVER_PARTS = [
    "nvidia_pytriton.libs",
    *(f"pytriton/tritonserver/{part}" for part in ("bin", "backends", "caches", f"python_backend_stubs/{PYTHON}")),
]
_RUN = """#!/usr/bin/env bash
# Written by `make gpu-kit`. `bash .gpu-kit/run --help` says how to use it.
exec "${PYTHON:-python3}" "$(dirname "$0")/../scripts/gpu_kit_run.py" "$@"
"""


def download_wheels(folder: Path) -> None:
    """In the versions that are installed here, since those are known to fit together."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--dest", str(folder), "--python-version", PYTHON, "--implementation", "cp"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    command += [f"{name}=={metadata.version(name)}" for name in CARRIED]
    if subprocess.run(command, check=False).returncode:
        sys.exit("pip could not download the kit's wheels. Its message is above.")


def pack_server(archive: Path) -> None:
    """Laid out as in the cache, so that a build finds it there and fetches nothing."""

    def without_libpython(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        """The server uses the machine's own."""
        return None if "/libpython3-" in member.name else member

    content = wheels.unpacked(embedded.WHEEL)
    with zstd.open(archive, "wb", level=10) as packed, tarfile.open(fileobj=packed, mode="w|") as tar:
        for part in _SERVER_PARTS:
            tar.add(content / part, f"{content.name}/{part}", filter=without_libpython)


def main() -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    with wheels.drafted(KIT) as draft:
        download_wheels(draft / "wheels")
        pack_server(draft / "triton.tar.zst")
        (draft / "python-version").write_text(PYTHON)
        (draft / "run").write_text(_RUN)
        (draft / "run").chmod(0o755)
        mib = files.size_of(draft) / 2**20
        if mib > MOST_MIB:
            sys.exit(f"The kit would take {mib:.1f} MiB, over its limit of {MOST_MIB}. Carry less, or pack it tighter.")
    print(f"Wrote {KIT.name}/ ({mib:.1f} MiB). Copy it with this folder, and run: bash {KIT.name}/run test")


if __name__ == "__main__":
    try:
        main()
    except RepoBuilderError as error:
        sys.exit(str(error))
