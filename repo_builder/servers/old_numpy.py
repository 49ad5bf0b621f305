"""NumPy 1.26 for the embedded server's models that carry strings.

The server's Python stub predates NumPy 2, under which a string input kills it. The stub imports NumPy before any
file of ours runs, from the first Python on PATH. So those models get a bare virtual environment that holds
NumPy 1.26, with the user's packages behind it. `embedded` runs this module to learn that environment's `bin`.
"""

import hashlib
import site
import sys
import venv
from importlib import metadata
from pathlib import Path

from repo_builder.errors import UnavailableError
from repo_builder.servers import wheels

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_SHA256 = {
    "3.10": "ffa75af20b44f8dba823498024771d5ac50620e6915abac414251bd971b4529f",
    "3.11": "666dbfb6ec68962c033a450943ded891bed2d54e6755e35e5835d63f4f6931d5",
    "3.12": "675d61ffbfa78604709862923189bad94014bef562cc35cf61d3a07bba02a7ed",
}


def obstacle() -> str | None:
    if _PYTHON in _SHA256:
        return None
    return (
        f"the embedded Triton carries strings only with NumPy 1.26, which Python {_PYTHON} does not have. "
        "Run build-repo on Python 3.10 to 3.12, or pass --server container or --server local."
    )


def programs() -> Path:
    """The `bin` folder of an environment in which the stub can carry strings."""
    if reason := obstacle():
        raise UnavailableError(reason)
    if metadata.version("numpy").startswith("1."):
        return Path(sys.executable).parent
    wheel = wheels.Wheel(
        "NumPy for strings", "numpy", "1.26.4", "manylinux2014_x86_64", _SHA256[_PYTHON], f"-{_PYTHON}"
    )
    numpy = wheels.unpacked(wheel)
    behind = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    paths = f"{numpy}\n" + "".join(f"import site; site.addsitedir({folder!a})\n" for folder in behind)
    folder = numpy.with_name(f"strings-{hashlib.sha256((sys.base_prefix + paths).encode()).hexdigest()[:16]}")
    if not folder.is_dir():
        with wheels.drafted(folder) as draft:
            venv.create(draft, symlinks=True)
            (draft / f"lib/python{_PYTHON}/site-packages/paths.pth").write_text(paths)
    return folder / "bin"


if __name__ == "__main__":
    try:
        print(programs())
    except UnavailableError as error:
        print(error)
        sys.exit(error.exit_code)
