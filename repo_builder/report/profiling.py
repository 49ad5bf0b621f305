"""Timings for the report."""

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import BuildResult
from repo_builder.source.worker import Worker


def collect(worker: Worker, gate: Gate, result: BuildResult, *, has_native: bool) -> list[str]:
    return []
