"""What an installed Triton holds. One shell script finds out, on this machine or inside an image."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from repo_builder.runtime.generation import HUB_FILE
from repo_builder.servers.server import CannotHost

DEFAULT_HOME = Path("/opt/tritonserver")
_HUB_BACKEND = "vllm"  # the folder under Triton's backends/ that serves a model with a HUB_FILE

# $1 is Triton's folder. Facts go on lines of their own form, since NVIDIA's entry point prints a banner first.
SCRIPT = r"""
fact() { echo "fact $1=$2"; }
test -x "$1/bin/tritonserver" && fact server "$1/bin/tritonserver"
fact version "$(cat "$1/TRITON_VERSION" 2>/dev/null)"
fact cpus "$(env -u OMP_NUM_THREADS nproc 2>/dev/null)"
for folder in "$1"/backends/*/; do test -d "$folder" && fact backend "$(basename "$folder")"; done
fact python "$(grep -aom1 'libpython3\.[0-9]*' "$1/backends/python/triton_python_backend_stub" 2>/dev/null)"
library=$(ldd "$1/backends/tensorrt/libtriton_tensorrt.so" 2>/dev/null |
    sed -n 's/.*libnvinfer\.so.* => \(.*\) (0x.*/\1/p')
test -n "$library" && fact tensorrt "$(basename "$(readlink -f "$library")")"
test -d "$1/backends/tensorrt" && fact tensorrt "$TRT_VERSION"
for file in /usr/src/tensorrt/bin/trtexec "$(command -v trtexec)"; do
    test -x "$file" || continue
    fact trtexec "$file"
    fact trtexec_version "$("$file" --help 2>/dev/null | grep -om1 'TensorRT v[0-9]*')"
    break
done
true
"""
PACKAGES_SCRIPT = """
python3 -c 'from importlib import metadata
for found in metadata.distributions(): print("fact package=%s==%s" % (found.name, found.version))' 2>/dev/null
true
"""


@dataclass(frozen=True)
class Inventory:
    server: str | None  # the path of tritonserver
    version: str | None
    cpus: int | None
    backends: tuple[str, ...]
    python: str | None  # the Python backend's, as in "3.12"
    tensorrt: str | None  # the TensorRT backend's, as in "10.5.0"
    trtexec: str | None
    trtexec_version: str | None
    packages: frozenset[str]  # as `pin` spells them

    def check_can_host(self, where: str, backend: str, folders: Sequence[Path]) -> None:
        """Refuse a model with these version folders, if no added package would let this Triton load it."""
        if backend not in self.backends:
            raise CannotHost(f"{where} has no {backend} backend")
        for folder in folders:
            if (folder / HUB_FILE).is_file() and _HUB_BACKEND not in self.backends:
                raise CannotHost(f"{where} has no vllm backend. Give --image one of NVIDIA's -vllm-python-py3 images")
            if not (folder / "model.pkl").is_file():
                continue
            code = (folder / "model.py").read_text(errors="replace")
            made_by = re.search(r"holds Python (\d+\.\d+) bytecode", code)
            if made_by and self.python and made_by[1] != self.python:
                raise CannotHost(f"the model was pickled by Python {made_by[1]}, and {where} runs Python {self.python}")

    def has(self, requirement: str) -> bool:
        """Whether `name==version` is installed, or for a bare name any version."""
        wanted = pin(requirement)
        return any(wanted in (package, package.partition("==")[0]) for package in self.packages)


def parse(text: str) -> Inventory:
    """Read what the scripts printed."""
    facts: dict[str, list[str]] = {}
    for key, value in re.findall(r"^fact (\w+)=(.+?)\r?$", text, re.MULTILINE):
        facts.setdefault(key, []).append(value)

    def first(key: str, pattern: str = ".+") -> str | None:
        for value in facts.get(key, ()):
            if match := re.search(pattern, value):
                return match[0]
        return None

    trtexec_version = None
    if packed := int(first("trtexec_version", r"\d{6}") or 0):  # its banner writes 10.5.0 as 100500
        trtexec_version = f"{packed // 10000}.{packed // 100 % 100}.{packed % 100}"
    return Inventory(
        server=first("server"),
        version=first("version", r"\d+\.\d+\S*"),
        cpus=int(first("cpus", r"\d+") or 0) or None,
        backends=tuple(facts.get("backend", ())),
        python=first("python", r"3\.\d+"),
        tensorrt=first("tensorrt", r"\d+\.\d+\.\d+"),
        trtexec=first("trtexec"),
        trtexec_version=trtexec_version,
        packages=frozenset(map(pin, facts.get("package", ()))),
    )


def pin(requirement: str) -> str:
    """One spelling for `name==version`. A local tag such as +cpu satisfies a pin without it, so it goes."""
    name, equals, version = requirement.partition("==")
    with contextlib.suppress(InvalidVersion):
        version = Version(version).public
    return canonicalize_name(name.strip()) + equals + version
