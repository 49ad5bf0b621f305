"""How the user's pre- and postprocess functions are called. This is pickled with them, by value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np


class Before:
    """What the function gives under the keys in `context` is not for the model, and stays as it is."""

    def __init__(self, function: Callable[..., Any], context: Collection[str] = ()) -> None:
        self.function, self.context = function, sorted(context)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value = self.function(*args, **kwargs)
        if self.context:
            return {key: item if key in self.context else _with_arrays(item) for key, item in value.items()}
        return _with_arrays(value)


class After:
    """`keys` are those of the model's result that the function takes as keyword arguments; None passes it whole."""

    def __init__(self, function: Callable[..., Any], keys: list[str] | None, as_json: bool = False) -> None:
        self.function, self.keys, self.as_json = function, keys, as_json

    def __call__(self, result: Any, context: Mapping[str, Any] = {}) -> Any:
        args, kwargs = ([result], {}) if self.keys is None else ([], {key: result[key] for key in self.keys})
        value = self.function(*args, **kwargs, **context)
        if self.as_json:
            return value
        if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):  # a record a row
            value = {key: [row[key] for row in value] for key in value[0]}
        return _with_arrays(value)


def _with_arrays(value: Any) -> Any:
    """A function on a batch often returns plain lists of numbers, as a tokenizer does. Each is one tensor."""
    if isinstance(value, Mapping):
        return {key: _with_arrays(item) for key, item in value.items()}
    if isinstance(value, list) and _holds_numbers(value):
        return np.array(value)
    return type(value)(map(_with_arrays, value)) if type(value) in (list, tuple) else value


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, (bool, int, float, np.number, np.bool_))


def returning(value: Any) -> Callable[[], Any]:
    return lambda: value


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
