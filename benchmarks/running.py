"""Run a build as a user would, keep what has been measured, and print tables."""

import contextlib
import os
import pickle
import shutil
import sys
import time
from pathlib import Path

import psutil

from repo_builder.workspace import Workspace

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = Path(__file__).with_name("models")


def once(file, measure):
    """What `measure` gives, or gave in an earlier run that was cut short."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".draft").write_bytes(pickle.dumps(measure()))
        file.with_suffix(".draft").rename(file)
    return pickle.loads(file.read_bytes())


def build(folder, model, *flags, **options):
    """A cold build's result, its wall time, and the peak of its processes' summed proportional memory."""

    def cold():
        shutil.rmtree(folder)
        return run_build(folder, model, *flags, **options)

    figures = once(folder / "built.pickle", cold)
    return Workspace(folder / "models", "m").last_build(), *figures


def run_build(folder, model, *flags, watch_memory=False, code=EXAMPLES.parent):
    """By the repo_builder package in the folder `code`."""
    repository = folder / "models"
    peak = 0
    started = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    env = {**os.environ, "PYTHONPATH": str(code)}
    command = [sys.executable, "-m", "repo_builder", "--model", model, "--name", "m", "--output", repository, *flags]
    with (folder / "log.txt").open("wb") as log, psutil.Popen(command, stdout=log, stderr=log, env=env) as process:
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
    seconds = time.monotonic() - started
    if process.returncode:
        sys.exit((folder / "log.txt").read_text())
    return seconds, peak


def table(columns):
    """A Markdown table from {column: {row: cell}}, after an empty line."""
    lines = ["", "| | " + " | ".join(columns) + " |", "|---" * (len(columns) + 1) + "|"]
    for row in dict.fromkeys(row for cells in columns.values() for row in cells):
        line = " | ".join(str(cells.get(row, "")) for cells in columns.values())
        lines.append(f"| {row} | {line} |")
    return "\n".join(lines)


def show(columns, file=sys.stdout):
    print(table(columns), file=file, flush=True)
