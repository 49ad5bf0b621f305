"""Remove the empty folder that Triton's Python backend leaves in /tmp when its server is killed or crashes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def removed_afterwards() -> Iterator[None]:
    """For a block that runs a server. Nothing says whose such a folder is, so all stay while any Triton runs."""
    older = _folders()
    try:
        yield
    finally:
        newer = _folders() - older
        if newer and not _is_a_triton_running():
            for folder in newer:
                with contextlib.suppress(OSError):  # it is another user's, or is not empty
                    folder.rmdir()


def _folders() -> set[Path]:
    return set(Path("/tmp").glob("python_env_??????"))  # whatever TMPDIR says


def _is_a_triton_running() -> bool:
    return any("tritonserver" in (process.info["name"] or "") for process in psutil.process_iter(["name"]))
