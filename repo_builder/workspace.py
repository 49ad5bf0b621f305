"""The folder beside a repository that holds one model's builds, logs and releases."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from repo_builder.domain import BuildResult
from repo_builder.errors import UsageError
from repo_builder.system import stored

RESULT_FORMAT = 3
SCRATCH = ".adopting-"
_DEPTH = 4  # of .build-repo/REPOSITORY/NAME/builds, within the project


@dataclass(frozen=True)
class Workspace:
    repository: Path
    name: str

    @property
    def model(self) -> Path:
        """The promoted model's folder in the repository."""
        return self.repository.resolve() / self.name

    @property
    def root(self) -> Path:
        repository = self.repository.resolve()
        return repository.parent / ".build-repo" / repository.name / self.name

    @property
    def releases(self) -> Path:
        return self.root / "releases"

    def lock(self) -> FileLock:
        """Held while the promoted model, the releases or the list of builds changes."""
        self.root.mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "lock")

    def check_writable(self) -> None:
        """Fail now, not after minutes of work, and without creating the repository."""
        for folder in (self.repository, self.root):
            try:
                existing = next(path for path in (folder, *folder.parents) if path.exists())
                Path(tempfile.mkstemp(dir=existing, prefix=".build-repo-")[1]).unlink()
            except OSError as error:
                raise UsageError(f"cannot write to {folder}: {error.strerror}. Choose another --output.") from None

    @contextlib.contextmanager
    def new_build(self) -> Iterator[Path]:
        """A fresh folder for one build, safe from other builds' pruning until the block ends."""
        with self.lock():
            (self.root / "builds").mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self.root / "builds"))
            folder.chmod(self.root.stat().st_mode)
            running = FileLock(folder / "running")
            running.acquire()
        try:
            yield folder
        finally:
            running.release()

    def record(self, result: BuildResult) -> None:
        """Make this the last build, and remove the others, apart from the last that succeeded."""
        assert result.folder
        save_result(result)
        with self.lock():
            stored.write_atomically(self.root / "last-build", result.folder.name)
            if not result.error:
                stored.write_atomically(self.root / "last-good-build", result.folder.name)
            kept = {pointer.read_text() for pointer in self.root.glob("last-*build")}
            for folder in (self.root / "builds").iterdir():
                if folder.name not in kept:
                    with contextlib.suppress(Timeout, OSError):
                        FileLock(folder / "running").acquire(timeout=0).lock.release()
                        shutil.rmtree(folder)

    def last_build(self, *, good: bool = False) -> BuildResult:
        pointer = self.root / ("last-good-build" if good else "last-build")
        if not pointer.exists():
            raise UsageError(
                f"no build of {self.name} is recorded for {self.repository}. Run build-repo --model first."
            )
        return read_result(self.root / "builds" / pointer.read_text())

    def is_last(self, result: BuildResult) -> bool:
        return bool(result.folder and result.folder.name == (self.root / "last-build").read_text())


@contextlib.contextmanager
def scratch_for(repository: Path) -> Iterator[Path]:
    """A folder for work on several of its models. It lies beside their builds, so that files can be linked."""
    home = Workspace(repository, "any").root.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=home, ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)  # an image may run as another user
        with FileLock(Path(folder, "running")):
            yield Path(folder)


def save_result(result: BuildResult) -> None:
    assert result.folder
    stored.save(result.folder / "result.json", result, result.format_version)


def read_result(folder: Path) -> BuildResult:
    """A project may have been moved or copied since. So its paths count from where the build's folder is now."""
    result = stored.load(folder / "result.json", BuildResult, RESULT_FORMAT)
    if not result.folder or result.folder == folder or result.folder.name != folder.name:
        return result
    moves = [(result.folder, folder)]
    if min(len(result.folder.parents), len(folder.parents)) > _DEPTH:
        moves += [(result.folder.parents[up], folder.parents[up]) for up in (1, _DEPTH)]  # the model's, the project's

    def moved(path: Path) -> Path:
        return next((new / path.relative_to(old) for old, new in moves if path.is_relative_to(old)), path)

    command = tuple(str(moved(Path(word))) if word.startswith("/") else word for word in result.perf_analyzer)
    return replace(stored.with_paths(result, moved), perf_analyzer=command)
