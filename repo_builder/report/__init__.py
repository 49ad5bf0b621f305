"""report.html, report.md and report.json: what a build decided, and the evidence."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.domain import BuildResult
from repo_builder.errors import describe

if TYPE_CHECKING:
    from repo_builder.workspace import Workspace

log = logging.getLogger(__name__)


def added_to(result: BuildResult, workspace: Workspace) -> BuildResult:
    """Write the report, and give the result its path. A failure costs only the report, and becomes a note."""
    stated = result.options.report_dir if result.options else None
    for folder in dict.fromkeys([stated or workspace.root / "report", workspace.root / "report"]):
        try:
            from repo_builder.report import writing

            return replace(result, report=writing.write(result, workspace, folder))
        except Exception as error:
            log.debug("writing the report failed", exc_info=True)
            note = f"The report could not be written to {folder}: {describe(error)}."
            result = replace(result, notes=(*result.notes, note))
    return replace(result, report=None)


def write(result: BuildResult, workspace: Workspace) -> Path | None:
    """Write the report of a recorded build again. The path of report.html, or None after a warning."""
    written = added_to(result, workspace)
    for note in written.notes[len(result.notes) :]:
        log.warning("%s", note)
    return written.report
