"""The record that goes with every release."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from repo_builder.backends import BACKENDS
from repo_builder.domain import Searched, ServerInfo, ServingConfig, Signature, StageCheck, Trial
from repo_builder.options import GateOptions
from repo_builder.system import files, stored

FILE = "manifest.json"
FORMAT = 5


@dataclass(frozen=True)
class Manifest:
    model: str
    version: int
    release_id: str  # a hash of the content, which the served config carries too
    created: str  # ISO 8601, UTC
    candidate: str
    backend: str
    precision: str
    serving: ServingConfig
    signature: Signature
    gate: GateOptions  # that it passed
    checks: tuple[StageCheck, ...]  # each with only the worst errors of each output
    trial: Trial | None  # its speed; None for an adopted model that is kept as written
    speedup: float | None  # over the native code on the Python backend
    server: ServerInfo
    hardware: dict[str, str]  # "cpu" and "platform"; cores and GPUs are in `server`
    tools: dict[str, str]  # versions, by package
    files: dict[str, str]  # SHA-256 by path within the model's folder
    steps: dict[str, dict[str, str]] = field(default_factory=dict)  # the same for each step model of an ensemble
    restored_from: int | None = None  # for a rollback, the version that a build gave this content
    origin: str | None = None  # for a model from the Hub: hf:NAME@REVISION
    fingerprint: str | None = None  # of the model, samples, options and tools that it was built from
    fetched_bytes: int = 0  # of the weights that the server fetches itself, which are in none of the files
    #: For an adopted folder: the versions that it serves. Its folders keep their numbers, whatever `version` is.
    kept_versions: tuple[int, ...] = ()
    #: The models that it calls, however deep, which have names and releases of their own. Each comes after those that
    #: it calls, with the id of the release that this one was checked with.
    requires: dict[str, str] = field(default_factory=dict)
    adopted_from: str | None = None  # a hash of the original folder's files
    #: Why it could not be judged. Its files are then the original's, so its config has no id, and may be missing.
    unchecked: str | None = None
    needs_its_name: bool = False  # it answers otherwise, or not at all, under any other
    search: Searched | None = None  # None where a retrain cannot repeat it, as for an adopted model
    labels: tuple[str, ...] = ()  # the model's own classes, in the order of its scores
    #: False for a release whose warm-up is one of the user's samples, which `privacy` takes out before it is sent.
    holds_no_samples: bool = False
    #: Only where a release is published: the steps of the one before it, which the next publication removes.
    old_steps: tuple[str, ...] = ()
    #: The text that it was read from, which may have fields of a newer build-repo. It is not itself a field there.
    text: str = field(default="{}", compare=False, repr=False, metadata={"exclude": True})

    def __post_init__(self) -> None:
        for step in (*self.steps, *self.old_steps):  # these folders get deleted one day, so they must be this model's
            if not re.fullmatch(rf"{re.escape(self.model)}\.[\w.-]+", step, re.ASCII):
                raise ValueError(f"{step!r} cannot be a step of {self.model}")

    @property
    def max_abs_error(self) -> float | None:
        return max((error.max_abs for check in self.checks[-1:] for error in check.errors), default=None)

    @property
    def runs_code(self) -> bool:
        return bool(self.serving.stages) or (self.backend in BACKENDS and BACKENDS[self.backend].packaging.runs_code)

    @property
    def requirements(self) -> list[str]:
        """The lists of packages that its Python code needs, by their paths within the repository."""
        folders = {self.model: self.files, **self.steps}
        return [f"{name}/{path}" for name in folders for path in folders[name] if path.endswith("/requirements.txt")]

    @property
    def needs(self) -> set[str]:
        """The other folders that must stay while it is served."""
        return {*self.steps, *self.requires}

    @property
    def format_version(self) -> int:
        """An older build-repo would renumber an adopted folder's version, and deploy a model without its callees."""
        if self.requires or not self.trial:
            return 5
        if self.kept_versions:
            return max(self.signature.format_version, 4)
        return self.signature.format_version

    def is_same_publication(self, other: Manifest) -> bool:
        return (self.version, self.release_id) == (other.version, other.release_id)

    def served_as(self, version: int) -> tuple[int, ...]:
        """The versions that Triton serves when the release is given this number, lowest first."""
        return self.kept_versions or (version,)

    def path_as(self, path: str, version: int) -> str:
        """Where one of `files` goes when the release is given another version number."""
        if self.kept_versions:
            return path
        head, slash, rest = path.partition("/")
        if slash and head == str(self.version):
            return f"{version}/{rest}"
        return path

    def numbered(self, version: int) -> Manifest:
        renamed = {self.path_as(path, version): digest for path, digest in self.files.items()}
        return replace(self, version=version, files=renamed)


def encode(manifest: Manifest) -> bytes:
    return stored.dumps(manifest, manifest.format_version, manifest.text).encode()


def decode(source: Path | bytes) -> Manifest:
    record = stored.load(source, Manifest, FORMAT)
    content = source.read_bytes() if isinstance(source, Path) else source
    return replace(record, text=content.decode("utf-8-sig"))


def read(folder: Path) -> Manifest | None:
    """None for a folder that we did not write."""
    if not (folder / FILE).is_file():
        return None
    return decode(folder / FILE)


def difference(folder: Path, expected: dict[str, str]) -> str | None:
    """The first file in which a model's folder departs from these hashes, and how."""
    found = {path: digest for path, digest in files.hashes(folder).items() if path != FILE}
    for path in sorted(found.keys() | expected.keys()):
        if path not in found:
            return f"{folder / path} is missing"
        if path not in expected:
            return f"{folder / path} was added"
        if found[path] != expected[path]:
            return f"{folder / path} has changed"
    return None
