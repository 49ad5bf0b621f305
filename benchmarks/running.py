"""Run a build as a user would, and print tables."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from repo_builder.workspace import Workspace

EXAMPLES, MODELS = Path(__file__).parents[1] / "examples", Path(__file__).with_name("models")


def build(folder, model, *flags, watch_memory=False):
    """The build's result, its wall time, and the peak of its processes' summed proportional memory."""
    repository, peak, started = folder / "models", 0, time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "repo_builder", "--model", model, "--name", "m", "--output", repository, *flags]
    with (folder / "log.txt").open("wb") as log, psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process:
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
    seconds = time.monotonic() - started
    if process.returncode:
        sys.exit((folder / "log.txt").read_text())
    return Workspace(repository, "m").last_build(), seconds, peak


def show(columns, file=sys.stdout):
    """A Markdown table from {column: {row: cell}}."""
    print("\n| | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|", file=file)
    for row in dict.fromkeys(row for cells in columns.values() for row in cells):
        line = " | ".join(str(cells.get(row, "")) for cells in columns.values())
        print(f"| {row} | {line} |", file=file, flush=True)
