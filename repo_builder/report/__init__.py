"""report.html, report.md and report.json: what a build decided, and the evidence."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

from repo_builder.domain import BuildResult, measurements
from repo_builder.errors import describe
from repo_builder.report import document, pages
from repo_builder.system import stored
from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)
_FILES = ("report.json", "report.md", "report.html", *measurements.TRACES)


def added_to(result: BuildResult, workspace: Workspace, place: Path | None = None) -> BuildResult:
    """Write the report, and give the result its path. A failure costs only the report, and becomes a note."""
    for folder in _places(result, workspace, place):
        try:
            return replace(result, report=_write(result, workspace, folder))
        except Exception as error:
            log.debug("writing the report failed", exc_info=True)
            note = f"The report could not be written to {folder}: {describe(error)}."
            result = replace(result, notes=(*result.notes, note))
    return replace(result, report=None)


def _places(result: BuildResult, workspace: Workspace, place: Path | None) -> list[Path]:
    """Where to try, in order. If the user's own folder cannot be written to, ours still gets the report."""
    if place:
        return [place]
    ours = workspace.root / "report"
    if result.options and result.options.report_dir and result.options.report_dir != ours:
        return [result.options.report_dir, ours]
    return [ours]


def _write(result: BuildResult, workspace: Workspace, folder: Path) -> Path:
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
