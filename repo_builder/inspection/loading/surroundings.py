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
    """The environment variables that the block looks up."""
    names: set[str] = set()
    kind = type(os.environ)
    original = kind.__getitem__

    def read(environment: Any, name: Any) -> Any:
        names.add(os.fsdecode(name))
        return original(environment, name)

    with mock.patch.object(kind, "__getitem__", read):
        yield names


def digest(files_read: Iterable[str], variables: Iterable[str]) -> str:
    """Of those that the samples read, and of those that the code names, for a branch that no sample takes."""
    sources, imported = _user_sources()
    literals = _string_literals(sources)
    folders = {Path(), *(path.parent for path in sources)}
    named_files = {folder / literal for literal in literals for folder in folders}
    users_files = {*sources, *map(Path, files_read), *filter(_is_small_file, named_files)}
    package_files = {file for name in imported for file in _files_if_small(name)}
    variable_names = {*variables, *literals, *_variables_named_in(package_files)}
    parts = (
        [files.sha256(path) for path in sorted(users_files)],
        [_identity(path) for path in sorted(_loaded_library_files() | package_files) if path.is_file()],
        sorted((name, value) for name, value in os.environ.items() if name in variable_names),
        sorted(path.name for entry in sys.path for path in Path(entry).glob("*.*-info")),  # names and versions
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _string_literals(sources: Iterable[Path]) -> set[str]:
    nodes = [node for path in sources for node in nodes_in(str(path))]
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _variables_named_in(paths: Iterable[Path]) -> list[str]:
    code = b"".join(path.read_bytes() for path in paths if path.suffix == ".py")
    return [name.decode() for name in _READS_VARIABLE.findall(code)]


def _loaded_library_files() -> set[Path]:
    names = {vars(module).get("__file__") for module in sys.modules.copy().values() if hasattr(module, "__dict__")}
    return {Path(name) for name in names if isinstance(name, str) and re.search("(site|dist)-packages", name)}


def _identity(path: Path) -> object:
    """A package can be edited, or installed anew from a branch, and keep its version."""
    status = path.stat()
    if status.st_size < _LARGE_FILE:
        return files.sha256(path)
    return status.st_size, status.st_ctime_ns


def _is_small_file(path: Path) -> bool:
    """A large one is weights, which are hashed as they were loaded."""
    with contextlib.suppress(OSError, ValueError):
        return path.is_file() and 0 < path.stat().st_size < _LARGE_FILE and not path.is_relative_to("/proc")
    return False


def _files_if_small(name: str) -> list[Path]:
    """All of a package: its data, and the modules that are imported only when some branch runs."""
    if name in sys.stdlib_module_names:
        return []
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if not spec:
            return []
        inside = (path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*"))
        paths = list(itertools.islice((path for path in inside if "__pycache__" not in path.parts), _SMALL_PACKAGE))
        if len(paths) == _SMALL_PACKAGE:
            return []
        if spec.origin:
            paths.append(Path(spec.origin))
        if not any(is_users(str(path)) for path in paths):
            return [path for path in paths if path.is_file()]
    return []


def _user_sources() -> tuple[set[Path], set[str]]:
    """The user's modules, with those that are imported only when some branch runs, and all that they import."""
    sources: set[Path] = set()
    imported: set[str] = set()
    waiting = [Path(str(module.__file__)) for module in user_modules()]
    while waiting:
        path = waiting.pop()
        if path in sources:
            continue
        sources.add(path)
        if path.name == "__init__.py":
            waiting += path.parent.rglob("*.py")
        names = _imported_by(path)
        imported |= names
        for name in names - sys.modules.keys():
            spec = importlib.util.find_spec(name)
            if spec and spec.origin and is_users(spec.origin):
                waiting.append(Path(spec.origin))
    return sources, imported


def _imported_by(path: Path) -> set[str]:
    nodes = nodes_in(str(path))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}
