"""Which of a model's version folders Triton serves."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from repo_builder.domain.graph import Fields


def is_number(name: str) -> bool:
    """Triton skips a folder whose name starts with a zero."""
    return bool(re.fullmatch(r"0|[1-9][0-9]*", name))


def in_folder(model: Path) -> list[int]:
    """The numbers of its version folders, lowest first."""
    return sorted(int(path.name) for path in model.iterdir() if path.is_dir() and is_number(path.name))


def served(config: Fields, numbers: Iterable[int]) -> tuple[int, ...]:
    """Those that its `version_policy` picks, lowest first. A request that names no version gets the last.

    `config` is in protobuf's JSON form.
    """
    policy = config.get("version_policy", {})
    present = sorted(numbers)
    if "specific" in policy:
        named = {int(number) for number in policy["specific"].get("versions", ())}
        return tuple(number for number in present if number in named)
    if "all" in policy:
        return tuple(present)
    newest = int(policy.get("latest", {}).get("num_versions", 1))
    return tuple(present[-newest:])


def in_words(numbers: Sequence[int]) -> str:
    *others, last = map(str, numbers)
    if not others:
        return f"version {last}"
    return f"versions {', '.join(others)} and {last}"
