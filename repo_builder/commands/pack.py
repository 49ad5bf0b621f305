"""`build-repo pack`: save the last build's artifacts, cases and results as one file."""

from dataclasses import replace
from pathlib import Path

from repo_builder.backends import BACKENDS
from repo_builder.commands import archive, leftovers, screening
from repo_builder.commands.adoption import packages
from repo_builder.commands.last_server import launcher_of
from repo_builder.commands.package import CARRIED_OPTIONS, home_of
from repo_builder.domain import BuildResult, Candidate
from repo_builder.errors import UsageError
from repo_builder.options import BuildOptions
from repo_builder.system import files, stored
from repo_builder.workspace import Workspace, save_result


def pack(workspace: Workspace, path: Path) -> BuildResult:
    """Save the last build that succeeded, and return it as it was packed."""
    if path.is_dir():
        raise UsageError(f"--output-path {path} is a folder. Name a file, such as {path / workspace.name}.zip.")
    if not workspace.root.is_dir():
        workspace.last_build(good=True)  # says so, before the lock makes any folder
    with workspace.lock():  # or a build that ends now would remove this one
        result = workspace.last_build(good=True)
        if packages.is_of_an_adoption(result):
            packages.write(result, path)
            return result
        if any(candidate.screened for candidate in result.candidates):
            result = screening.finished(result, launcher_of(result, {}))
            save_result(result)
        wanted = [_as_it_travels(candidate) for candidate in result.candidates]
        with leftovers.unpacked(result, wanted) as candidates:
            _check_files_are_there(result, wanted, candidates)
            packed = _for_another_machine(result, candidates)
            index = {"format_version": result.format_version, "model": result.model, "result": stored.plain(packed)}
            archive.write(path, index, _content(result, candidates))
    return packed


def _as_it_travels(candidate: Candidate) -> Candidate:
    """The target builds its own of what runs only on the hardware that built it."""
    if candidate.sound and (BACKENDS[candidate.backend].packaging.portable or candidate.from_file):
        return candidate
    return replace(candidate, artifact=None)


def _check_files_are_there(result: BuildResult, wanted: list[Candidate], found: list[Candidate]) -> None:
    for recorded, candidate in zip(wanted, found, strict=True):
        if recorded.artifact and not candidate.artifact and candidate.name == result.chosen:
            raise UsageError(f"the files of {candidate.name} are gone from {recorded.artifact.folder}. Build again.")
    if not any(candidate.artifact for candidate in found):
        raise UsageError("the last build left no artifact that another machine can use. Build again.")


def _content(result: BuildResult, candidates: list[Candidate]) -> dict[str, Path]:
    """Each file, by its name in the package."""
    assert result.folder
    folders = {"cases": result.folder / "cases", "chain": result.folder / "chain"}
    folders |= {home_of(candidate): candidate.artifact.folder for candidate in candidates if candidate.artifact}
    return {
        f"{home}/{file.relative_to(folder).as_posix()}": file
        for home, folder in folders.items()
        for file in files.files_in(folder)
    }


def _for_another_machine(result: BuildResult, candidates: list[Candidate]) -> BuildResult:
    """Without the paths, notes and measurements that speak of this one."""
    assert result.folder
    folder = result.folder

    def at_home(candidate: Candidate) -> Candidate:
        artifact = candidate.artifact and replace(candidate.artifact, folder=folder / home_of(candidate))
        return replace(candidate, artifact=artifact, log=None, reproduce=None)

    def within_the_package(path: Path) -> Path:
        return path.relative_to(folder) if path.is_relative_to(folder) else Path()

    options = BuildOptions(result.model, **{name: getattr(result.options, name) for name in CARRIED_OPTIONS})
    packed = replace(result, candidates=tuple(map(at_home, candidates)), options=options)
    packed = replace(packed, report=None, sweep=None, perf_analyzer=(), notes=(), fingerprint=None, drift=None)
    return stored.with_paths(packed, within_the_package)
