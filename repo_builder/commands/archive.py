"""A package's container: a ZIP file with an index of hashes. It may come from anyone, so nothing in it is trusted."""

import contextlib
import json
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repo_builder.errors import UnavailableError, UsageError, brief
from repo_builder.system import files

FORMAT = 4
INDEX = "package.json"
MAX_BYTES = 64 << 30
MAX_FILES = 100_000
MAX_INDEX_BYTES = 64 << 20
#: We compress nothing. Someone may have zipped it again, but only a bomb shrinks to a hundredth.
_MAX_RATIO = 100
_LIMIT = f"{MAX_BYTES >> 30} GiB in {MAX_FILES:,} files"


def write(path: Path, index: Mapping[str, object], content: Mapping[str, Path]) -> None:
    """The file appears whole, or not at all."""
    size = sum(file.stat().st_size for file in content.values())
    if size > MAX_BYTES or len(content) > MAX_FILES:
        raise UsageError(f"this build is over a package's limit of {_LIMIT}. Build it with fewer --backends.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    hashes = {}
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, file in content.items():
                with file.open("rb") as source, archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as target:
                    hashes[name] = files.digest(source, target)
            archive.writestr(zipfile.ZipInfo(INDEX), json.dumps({**index, "files": hashes}))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class Archive:
    path: Path
    index: dict[str, Any]
    _zip: zipfile.ZipFile

    @property
    def names(self) -> list[str]:
        return list(self.index["files"])

    def extract(self, wanted: Iterable[str], folder: Path) -> None:
        """Every file's hash is checked, wanted or not."""
        targets = {name: folder / name for name in wanted}
        size = sum(self._zip.getinfo(name).file_size for name in targets)
        if size > shutil.disk_usage(folder).free:
            raise UnavailableError(
                f"{self.path} unpacks to {size / 2**30:.1f} GiB, more than is free. Free some space."
            )
        for name, expected in self.index["files"].items():
            with contextlib.ExitStack() as stack:
                target = None
                if name in targets:
                    targets[name].parent.mkdir(parents=True, exist_ok=True)
                    target = stack.enter_context(targets[name].open("xb"))  # a plain file, whatever the entry says
                with _readable(self.path):
                    digest = files.digest(stack.enter_context(self._zip.open(name)), target)
            if digest != expected:
                raise refusal(self.path, f"{brief(name, 100)} does not match its hash")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Archive]:
    """All that can be refused without unpacking anything is refused here."""
    if not path.is_file():
        raise UsageError(f"--package {path} is not a file. Check the path.")
    with _readable(path):
        archive = zipfile.ZipFile(path)
    with archive:
        _check_size(path, archive)
        index = _read_index(path, archive)
        _check_names(path, archive, index["files"].keys())
        yield Archive(path, index, archive)


def _files_in(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [entry for entry in archive.infolist() if not entry.is_dir()]


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    entries = _files_in(archive)
    if all(entry.filename != INDEX for entry in entries):
        raise refusal(path, f"it has no {INDEX}")
    size = sum(entry.file_size for entry in entries)
    if size > MAX_BYTES or len(entries) > MAX_FILES or archive.getinfo(INDEX).file_size > MAX_INDEX_BYTES:
        raise refusal(path, f"it is over the limit of {_LIMIT}, with {MAX_INDEX_BYTES >> 20} MiB for {INDEX}")
    if size > max(MAX_INDEX_BYTES, _MAX_RATIO * path.stat().st_size):
        raise refusal(path, f"it unpacks to over the limit of {_MAX_RATIO} times its size")


def _read_index(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    with _readable(path):
        index = json.loads(archive.read(INDEX))
    if not (isinstance(index, dict) and isinstance(index.get("format_version"), int)):
        raise refusal(path, f"its {INDEX} has no format version")
    if index["format_version"] > FORMAT:
        raise UsageError(f"{path} was written by a newer build-repo. Upgrade build-repo to open it.")
    if not isinstance(index.get("files"), dict):
        raise refusal(path, f"its {INDEX} lists no files")
    return index


def _check_names(path: Path, archive: zipfile.ZipFile, listed: Collection[str]) -> None:
    for name in sorted({*listed, *(entry.filename.removesuffix("/") for entry in archive.infolist())}):
        if not stays_inside(name):
            raise refusal(path, f"the path {brief(name, 100)!r} leaves its folder")
    entries = _files_in(archive)
    names = {entry.filename for entry in entries}
    if odd_ones := (names - {INDEX}).symmetric_difference(listed):
        how = "missing" if min(odd_ones) in listed else "not in its index"
        raise refusal(path, f"{brief(min(odd_ones), 100)} is {how}")
    a_file_is_a_folder = any(str(parent) in names for name in names for parent in Path(name).parents)
    if len(names) < len(entries) or a_file_is_a_folder:
        raise refusal(path, "two of its entries have one name")


def stays_inside(name: str) -> bool:
    return not ({"", ".", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name))


def refusal(path: Path, why: str) -> UsageError:
    return UsageError(f"{path} is not a sound package: {why}. Copy it again, or make it anew with build-repo pack.")


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise refusal(path, f"it is truncated, damaged or something else ({brief(str(error), 100)})") from None
