"""The record that goes with every release."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from repo_builder import files, stored
from repo_builder.domain import ServerInfo, ServingConfig, Signature

FILE = "manifest.json"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    model: str
    version: int
    created: str  # ISO 8601, UTC
    candidate: str
    backend: str
    precision: str
    serving: ServingConfig
    signature: Signature
    server: ServerInfo
    files: dict[str, str]  # SHA-256 by path within the model's folder


def write(folder: Path, manifest: Manifest) -> None:
    stored.save(folder / FILE, manifest, FORMAT)


def read(folder: Path) -> Manifest | None:
    """None for a folder that we did not write."""
    return stored.load(folder / FILE, Manifest, FORMAT) if (folder / FILE).is_file() else None


def is_intact(folder: Path, manifest: Manifest) -> bool:
    return {path: digest for path, digest in files.hashes(folder).items() if path != FILE} == manifest.files
