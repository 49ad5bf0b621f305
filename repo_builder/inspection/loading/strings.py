"""Tell strings that are data, which are served, from strings that are settings, which stay as the samples have them."""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

from repo_builder.runtime.structure import members, step, string_kind


def data_paths(first: object, others: Iterable[object], path: str, *, lists: bool) -> set[str]:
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
    if len(data) == len(texts):
        return data
    for other in others:
        for where, value in _leaves(other, path):
            if where in texts and _is_text(value) and value != texts[where]:
                data.add(where)
    return data


def ragged_paths(first: object, others: Iterable[object]) -> set[str]:
    """The paths to lists of lists of numbers, whose lengths differ between the samples."""
    in_the_first = dict(_lists_of_lists(first, ""))
    if not in_the_first:
        return set()
    return {
        where
        for other in others
        for where, lengths in _lists_of_lists(other, "")
        if where in in_the_first and in_the_first[where] != lengths
    }


def has_lists_of_lists(value: object) -> bool:
    return any(_lists_of_lists(value, ""))


def is_list_of_lists(value: object) -> TypeGuard[list[list[float]]]:
    if type(value) is not list or not value or not all(type(row) is list for row in value):
        return False
    return all(type(item) in (int, float) for row in value for item in row)


def _lists_of_lists(value: object, path: str) -> Iterator[tuple[str, list[int]]]:
    if is_list_of_lists(value):
        yield path, list(map(len, value))
    else:
        for key, item in (members(value) or {}).items():
            yield from _lists_of_lists(item, step(path, key))


def has_text(value: object) -> bool:
    return any(_is_text(leaf) for _, leaf in _leaves(value, ""))


def _is_text(value: object) -> bool:
    return isinstance(value, (str, list, tuple)) and string_kind(value) == "str"


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    inside = None if string_kind(value) else members(value)
    if inside is not None:
        for key, item in inside.items():
            yield from _leaves(item, step(path, key))
    elif value is not None:
        yield path, value
