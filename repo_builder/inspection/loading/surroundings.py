"""What a model may depend on beside its own objects: source files, installed packages, data files and variables."""

import ast
import contextlib
import hashlib
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from repo_builder.system import files
from repo_builder.worker.user_code import is_users, nodes_in, user_modules

_SMALL_PACKAGE = 400  # files
_LARGE_FILE = 8 << 20  # of a library; it is known by its size and times
_READS_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?|getenv)\s*[\[(]\s*["'](\w+)""")


@contextlib.contextmanager
def variables_read() -> Iterator[set[str]]:
    names, kind = set[str](), type(os.environ)
    original = kind.__getitem__

    def read(environment: Any, name: Any) -> Any:
        names.add(os.fsdecode(name))
        return original(environment, name)

    with mock.patch.object(kind, "__getitem__", read):
        yield names


def digest(files_read: Iterable[str], variables: Iterable[str]) -> str:
    """Of those that the samples read, and of those that the code names, for a branch that no sample takes."""
    sources, imported = _user_sources()
    nodes = [node for path in sources for node in nodes_in(str(path))]
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    named = {folder / text for text in texts for folder in {Path(), *(path.parent for path in sources)}}
    own = {*sources, *map(Path, files_read), *filter(_is_small_file, named)}
    packaged = {file for name in imported for file in _files_if_small(name)}
    code = b"".join(file.read_bytes() for file in packaged if file.suffix == ".py")
    names = {*variables, *texts, *(name.decode() for name in _READS_VARIABLE.findall(code))}
    loaded = {vars(module).get("__file__") for module in sys.modules.copy().values() if hasattr(module, "__dict__")}
    libraries = {Path(file) for file in loaded if isinstance(file, str) and re.search("(site|dist)-packages", file)}
    found = (
        [files.sha256(path) for path in sorted(own)],
        [_identity(path) for path in sorted(libraries | packaged) if path.is_file()],
        sorted((name, value) for name, value in os.environ.items() if name in names),
        sorted(path.name for entry in sys.path for path in Path(entry).glob("*.*-info")),  # names and versions
    )
    return hashlib.sha256(ascii(found).encode()).hexdigest()


def _identity(path: Path) -> object:
    """A package can be edited, or installed anew from a branch, and keep its version."""
    status = path.stat()
    return files.sha256(path) if status.st_size < _LARGE_FILE else (status.st_size, status.st_ctime_ns)


def _is_small_file(path: Path) -> bool:
    """A large one is weights, which are hashed as they were loaded."""
    with contextlib.suppress(OSError, ValueError):
        return path.is_file() and 0 < path.stat().st_size < _LARGE_FILE and not path.is_relative_to("/proc")
    return False


def _files_if_small(name: str) -> list[Path]:
    """All of a package: its data, and the modules that are imported only when some branch runs."""
    with contextlib.suppress(ImportError, ValueError):
        if name not in sys.stdlib_module_names and (spec := importlib.util.find_spec(name)):
            inside = (path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*"))
            found = list(itertools.islice((p for p in inside if "__pycache__" not in p.parts), _SMALL_PACKAGE))
            own = [Path(spec.origin)] if spec.origin else []
            small = len(found) < _SMALL_PACKAGE and not any(is_users(str(path)) for path in (*own, *found))
            return [path for path in (*own, *found) if small and path.is_file()]
    return []


def _user_sources() -> tuple[set[Path], set[str]]:
    """The user's modules, with those that are imported only when some branch runs, and all that they import."""
    found, imported = set[Path](), set[str]()
    waiting = [Path(str(module.__file__)) for module in user_modules()]
    while waiting:
        if (path := waiting.pop()) in found:
            continue
        found.add(path)
        if path.name == "__init__.py":
            waiting += path.parent.rglob("*.py")
        imported |= (names := _imported_by(path))
        for name in names - sys.modules.keys():
            spec = importlib.util.find_spec(name)
            if spec and spec.origin and is_users(spec.origin):
                waiting.append(Path(spec.origin))
    return found, imported


def _imported_by(path: Path) -> set[str]:
    nodes = nodes_in(str(path))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}
