"""Packages."""

from pathlib import Path

from repo_builder.domain import BuildResult
from repo_builder.errors import UsageError
from repo_builder.options import BuildOptions


def model_name(path: Path) -> str:
    raise UsageError("packages are not supported.")


def unpack(path: Path, folder: Path, options: BuildOptions) -> BuildResult:
    raise UsageError("packages are not supported.")
