"""The report."""

from dataclasses import replace
from pathlib import Path

from repo_builder.domain import BuildResult
from repo_builder.workspace import Workspace


def write(result: BuildResult, workspace: Workspace) -> Path | None:
    return None


def added_to(result: BuildResult, workspace: Workspace) -> BuildResult:
    return replace(result, report=write(result, workspace))
