"""Find the temporary files that the tests, or the programs that they start, leave behind."""

import contextlib
import fnmatch
import shutil
import time
from pathlib import Path

import psutil

#: These go with the watched folder, but are no fault.
KEPT_ON_PURPOSE = (
    "build-repo-check-*",  # the input that a model got wrong, which the error names
    "triton-*.log",  # the log of a server that failed, likewise
    "torchinductor_*",  # torch's cache of compiled headers, one for each user
)
SHARED_MEMORY = Path("/dev/shm")
#: Triton makes these in /tmp whatever TMPDIR says, and removes them only if it is given the time to stop.
TRITON_FOLDERS = ("python_env_??????", "folder??????")


class WatchedFolder:
    """A folder to be TMPDIR, which remembers the test during which each of its entries appeared."""

    def __init__(self, path):
        self.path = path
        self._makers = {}

    def look_after(self, test):
        for entry in self.path.iterdir():
            self._makers.setdefault(entry.name, test)

    def leftovers(self):
        """A line for each entry that is still there. Ask once every fixture has ended, since servers keep files too."""
        self.look_after("the end of the run")
        names = sorted(path.name for path in self.path.iterdir())
        return [f"{name}, from {self._makers[name]}" for name in names if not _is_kept_on_purpose(name)]


def _is_kept_on_purpose(name):
    return any(fnmatch.fnmatch(name, pattern) for pattern in KEPT_ON_PURPOSE)


def shared_memory():
    """The regions through which our Tritons talk to their Python models."""
    return set(SHARED_MEMORY.glob("build_repo_*"))


def abandoned_shared_memory(older, patience=5):
    """The regions, apart from the `older` ones, whose Triton has gone."""
    deadline = time.monotonic() + patience  # another run's Triton may have ended a moment ago
    while True:
        regions = shared_memory() - older
        commands = " ".join(_running_tritons())
        abandoned = sorted(region for region in regions if region.name.rpartition("_")[0] not in commands)
        if not abandoned or time.monotonic() > deadline:
            return abandoned
        time.sleep(0.2)


def triton_folders():
    return {folder for pattern in TRITON_FOLDERS for folder in Path("/tmp").glob(pattern)}


def remove_triton_folders(older):
    """Tests kill their Tritons, to save two seconds each. Nothing says whose a folder is, so none may be running."""
    folders = triton_folders() - older
    if _running_tritons():
        return
    for folder in folders:
        if (folder / "config.pbtxt").is_file():  # a model that was uploaded
            shutil.rmtree(folder, ignore_errors=True)
        elif folder.name.startswith("python_env_"):
            with contextlib.suppress(OSError):
                folder.rmdir()


def _running_tritons():
    """The command line of each."""
    processes = [process.info for process in psutil.process_iter(["name", "cmdline"])]
    return [" ".join(process["cmdline"] or []) for process in processes if process["name"] == "tritonserver"]
