"""Tell strings that are data, which are served, from strings that are settings, which stay as the samples have them."""

from collections.abc import Iterable, Iterator
from typing import Any

from repo_builder.runtime.structure import members, step, string_kind


def data_paths(first: Any, others: Iterable[Any], path: str, *, lists: bool) -> set[str]:
    """The paths to the strings that are data: those that differ in `others`, and all if there is nothing else.

    With `lists`, so is every list of strings. `others` is read only if that leaves a doubt.
    """
    leaves = dict(_leaves(first, path))
    texts = {where: value for where, value in leaves.items() if _is_text(value)}
    if len(texts) == len(leaves):
        listed = {where for where, value in texts.items() if not isinstance(value, str)}
        data = listed or set(texts)
    else:
        data = {where for where, value in texts.items() if lists and not isinstance(value, str)}
    for other in others if len(data) < len(texts) else ():
        data |= {w for w, value in _leaves(other, path) if w in texts and _is_text(value) and value != texts[w]}
    return data


def ragged_paths(first: Any, others: Iterable[Any]) -> set[str]:
    """The paths to lists of lists of numbers, whose lengths differ between the samples."""
    lengths = dict(_lists_of_lists(first, ""))
    return {
        where
        for other in (others if lengths else ())
        for where, own in _lists_of_lists(other, "")
        if lengths.get(where, own) != own
    }


def has_lists_of_lists(value: Any) -> bool:
    return any(_lists_of_lists(value, ""))


def is_list_of_lists(value: Any) -> bool:
    rows = value if type(value) is list and all(type(row) is list for row in value) else []
    return bool(rows) and all(type(item) in (int, float) for row in rows for item in row)


def _lists_of_lists(value: Any, path: str) -> Iterator[tuple[str, list[int]]]:
    if is_list_of_lists(value):
        yield path, list(map(len, value))
    else:
        for key, item in (members(value) or {}).items():
            yield from _lists_of_lists(item, step(path, key))


def has_text(value: Any) -> bool:
    return any(_is_text(leaf) for _, leaf in _leaves(value, ""))


def _is_text(value: Any) -> bool:
    return isinstance(value, (str, list, tuple)) and string_kind(value) == "str"


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    inside = None if string_kind(value) else members(value)
    if inside is None and value is not None:
        yield path, value
    for key, item in (inside or {}).items():
        yield from _leaves(item, step(path, key))
