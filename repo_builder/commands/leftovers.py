"""What a finished build keeps of its candidates: enough for compare, pack, replay and the cache, in little space."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from repo_builder.backends import BACKENDS
from repo_builder.domain import Artifact, BuildResult, Candidate
from repo_builder.errors import UsageError
from repo_builder.system import deltas, files
from repo_builder.system.cache import Cache

_MOST_COPIES = 2.9  # of the weights, in all: the promoted folder, its release, and the rest
_ALWAYS_ROOM = 32 << 20  # bytes, for the rest


def shrink(result: BuildResult, cache: Cache) -> list[str]:
    """Pack each large file against the winner's, and drop the least useful candidates that still do not fit.

    Returns their names.
    """
    assert result.folder
    shutil.rmtree(result.folder / "parts", ignore_errors=True)  # a split candidate has its own copies
    essential = _essential(result)
    others = sorted(result.candidates, key=lambda candidate: (not candidate.passing, -(candidate.throughput or 0)))
    artifacts = {c.name: c.artifact for c in [*essential, *others] if c.artifact and files.files_in(c.artifact.folder)}
    if not artifacts:
        return []
    leader = artifacts.pop(next(iter(artifacts)))
    room = _room(result, leader)
    packer = _Packer(leader)
    kept = [leader.folder]
    dropped = []
    for name, artifact in artifacts.items():
        packer.pack(artifact)
        size = files.size_on_disk([*kept, artifact.folder]) - files.size_on_disk(kept)
        if size > max(room, deltas.LEAST) and all(candidate.name != name for candidate in essential):
            shutil.rmtree(artifact.folder)
            cache.forget(artifact.key)
            dropped.append(name)
        else:
            room -= size
            kept.append(artifact.folder)
            cache.replace_files(artifact.key, artifact.folder)
    return dropped


def _essential(result: BuildResult) -> list[Candidate]:
    """The winner; the baseline, for `compare`; and the graph from which a package's target makes its own plans."""
    essential = [candidate for candidate in result.candidates if candidate.name == result.chosen]
    if result.baseline:
        essential.append(result.baseline)
    graphs = [candidate for candidate in result.candidates if _others_start_from(candidate)]
    if graphs:
        essential.append(min(graphs, key=_seconds))
    return essential


def _others_start_from(candidate: Candidate) -> bool:
    if not (candidate.artifact and candidate.artifact.is_base and candidate.sound and candidate.precision == "fp32"):
        return False
    others = [backend for name, backend in BACKENDS.items() if name != candidate.backend]
    return any(route.start.starts_from == candidate.backend for backend in others for route in backend.making.derived)


def _seconds(candidate: Candidate) -> float:
    assert candidate.artifact
    return candidate.artifact.seconds


def _room(result: BuildResult, leader: Artifact) -> float:
    assert result.folder and result.reference  # noqa: PT018
    size = files.size_of(leader.folder)
    taken = 2 * size + files.size_of(result.folder / "cases")
    return max(_MOST_COPIES * max(result.reference.weight_bytes, size) - taken, _ALWAYS_ROOM)


class _Packer:
    """A file goes against the leader's largest or, if it is of another kind, against the first such.

    ONNX transposes matrices that torch's files do not, so those have more in common with each other.
    """

    def __init__(self, leader: Artifact) -> None:
        self._leaders = files.files_in(leader.folder)
        self._whole = max(self._leaders, key=lambda file: file.stat().st_size)
        self._other: Path | None = None

    def pack(self, artifact: Artifact) -> None:
        for file in files.files_in(artifact.folder):
            sizes = file.stat().st_size, self._whole.stat().st_size
            if not deltas.LEAST <= min(sizes) <= max(sizes) <= deltas.MOST or any(map(file.samefile, self._leaders)):
                continue
            if file.suffix == self._whole.suffix:
                deltas.pack(file, self._whole)
            elif self._other and self._other.exists():
                deltas.pack(file, self._other)
            else:
                self._other = deltas.pack(file, self._whole)


@contextlib.contextmanager
def unpacked(result: BuildResult, wanted: list[Candidate]) -> Iterator[list[Candidate]]:
    """These candidates of a finished build, with their files whole. One whose files were dropped has no artifact."""
    assert result.folder
    with tempfile.TemporaryDirectory(dir=result.folder, prefix="unpacked-") as scratch:
        Path(scratch).chmod(0o755)  # an image may run as another user
        yield [_unpacked(candidate, Path(scratch, candidate.name)) for candidate in wanted]


def _unpacked(candidate: Candidate, folder: Path) -> Candidate:
    artifact = candidate.artifact
    if artifact and not files.files_in(artifact.folder):
        return replace(candidate, artifact=None)
    if not (artifact and deltas.is_packed(artifact.folder)):
        return candidate
    try:
        deltas.unpack_tree(artifact.folder, folder)
    except OSError as error:
        raise UsageError(f"the files of {candidate.name} cannot be unpacked ({error}). Build again.") from error
    return replace(candidate, artifact=replace(artifact, folder=folder))
