"""Frozen types to and from versioned JSON files."""

import json
import os
import uuid
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from repo_builder.errors import UsageError, brief

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # making one takes longer than reading a file


def plain(value: object) -> Any:
    """A dataclass as JSON-ready data. NaN and infinity become null."""
    return json.loads(_adapter(type(value)).dump_json(value, fallback=repr))


def with_paths(value: T, change: Callable[[Path], Path]) -> T:
    """A copy, with every path in it changed."""
    changed: object = value
    if isinstance(value, Path):
        changed = change(value)
    elif is_dataclass(value) and not isinstance(value, type):
        changed = replace(value, **{f.name: with_paths(getattr(value, f.name), change) for f in fields(value)})
    elif isinstance(value, (tuple, list)):
        changed = type(value)(with_paths(item, change) for item in value)
    elif isinstance(value, dict):
        changed = {key: with_paths(item, change) for key, item in value.items()}
    return cast(T, changed)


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


def dumps(value: object, format_version: int, read_from: str = "{}") -> str:
    """`read_from` is the JSON that it came from. Its fields stay as they were, whether fewer than ours or more."""
    data = _with_unknown(value, plain(value), json.loads(read_from))
    return json.dumps({"format_version": format_version, **data}, indent=1) + "\n"


def _with_unknown(value: object, new: Any, old: object) -> Any:
    """`new` is `value` as JSON. It gains the fields that only `old` has, and loses the unset ones that `old` lacks."""
    if is_dataclass(value) and isinstance(old, dict):
        unset = {field.name for field in fields(value) if getattr(value, field.name) in (field.default, {})}
        kept = [key for key in new if not old or key in old or key not in unset]
        ours = {key: _with_unknown(getattr(value, key), new[key], old.get(key)) for key in kept}
        return ours | {key: item for key, item in old.items() if key not in ours}
    if isinstance(value, tuple) and isinstance(old, list) and len(old) == len(value):
        return list(map(_with_unknown, value, new, old))
    return new


def save(path: Path, value: object, format_version: int) -> None:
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
