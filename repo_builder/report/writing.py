"""Put the report's files in their folder."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from repo_builder.domain import BuildResult, measurements
from repo_builder.report import document, pages
from repo_builder.system import stored
from repo_builder.workspace import Workspace

_FILES = ("report.json", "report.md", "report.html", *measurements.TRACES)


def write(result: BuildResult, workspace: Workspace, folder: Path) -> Path:
    """Replace the last report, and touch nothing else: the folder may be the user's own."""
    folder.mkdir(parents=True, exist_ok=True)
    with workspace.lock():
        for name in _FILES:  # first, so that no file of an earlier build can pass for this one's
            (folder / name).unlink(missing_ok=True)
        report = document.make(result, workspace)
        stored.write_atomically(folder / "report.json", json.dumps(stored.plain(report), indent=1) + "\n")
        stored.write_atomically(folder / "report.md", pages.markdown(report, result))
        stored.write_atomically(folder / "report.html", pages.html(report, result, folder))
        for profile in report.operator_profiles:
            assert result.folder
            shutil.copyfile(result.folder / measurements.FOLDER / profile.trace, folder / profile.trace)
    return folder / "report.html"
