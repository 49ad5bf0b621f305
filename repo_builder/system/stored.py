"""Frozen types to and from versioned JSON files."""

import json
import os
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from repo_builder.errors import UsageError, brief

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # making one takes longer than reading a file


def plain(value: Any) -> Any:
    """A dataclass as JSON-ready data. NaN and infinity become null."""
    return json.loads(_adapter(type(value)).dump_json(value, fallback=repr))


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def dumps(value: Any, format_version: int) -> str:
    return json.dumps({"format_version": format_version, **plain(value)}, indent=1) + "\n"


def save(path: Path, value: Any, format_version: int) -> None:
    write_atomically(path, dumps(value, format_version))


def load(source: Path | bytes, kind: type[T], format_version: int) -> T:
    """Read what `save` or `dumps` wrote. `format_version` is the newest that the caller understands."""
    path = source if isinstance(source, Path) else "the file"
    try:
        data = json.loads(source.read_bytes() if isinstance(source, Path) else source)
        if data["format_version"] > format_version:
            raise UsageError(f"{path} was written by a newer build-repo. Upgrade build-repo to open it.")
        value: T = _adapter(kind).validate_python(data)
        return value
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} cannot be read ({brief(str(error), 120)}). Restore it, or build again.") from None
