"""The report."""

from pathlib import Path

from repo_builder.domain import BuildResult
from repo_builder.workspace import Workspace


def write(result: BuildResult, workspace: Workspace) -> Path | None:
    return None
