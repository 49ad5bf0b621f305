"""How the user's pre- and postprocess functions are called. This is pickled with them, by value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np


class Before:
    """What the function gives under the keys in `context` is not for the model, and stays as it is.

    `long_texts` is for the check of each request. It is kept here so that one pickle holds its tokenizer once.
    """

    def __init__(self, function: Callable[..., Any], context: Collection[str] = (), long_texts: object = None) -> None:
        self.function = function
        self.context = sorted(context)
        self.long_texts = long_texts

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        value = self.function(*args, **kwargs)
        if self.context:
            return {key: item if key in self.context else _with_arrays(item) for key, item in value.items()}
        return _with_arrays(value)


class After:
    """`keys` are those of the model's result that the function takes as keyword arguments; None passes it whole."""

    def __init__(self, function: Callable[..., object], keys: list[str] | None, as_json: bool = False) -> None:
        self.function = function
        self.keys = keys
        self.as_json = as_json

    def __call__(self, result: Any, context: Mapping[str, object] = {}) -> Any:
        if self.keys is None:
            value = self.function(result, **context)
        else:
            value = self.function(**{key: result[key] for key in self.keys}, **context)
        if self.as_json:
            return value
        if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):  # a record a row
            value = {key: [row[key] for row in value] for key in value[0]}
        return _with_arrays(value)


def _with_arrays(value: object) -> object:
    """A function on a batch often returns plain lists of numbers, as a tokenizer does. Each is one tensor."""
    if isinstance(value, Mapping):
        return {key: _with_arrays(item) for key, item in value.items()}
    if isinstance(value, list) and _holds_numbers(value):
        return np.array(value)
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_with_arrays, value))
    return value


def _holds_numbers(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, (bool, int, float, np.number, np.bool_))


def returning(value: object) -> Callable[[], object]:
    """Unpickles a cached function of no arguments that had been called."""
    return lambda: value


def cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    """Unpickles any other cached function, with an empty cache."""
    return functools.lru_cache(**parameters)(function)
