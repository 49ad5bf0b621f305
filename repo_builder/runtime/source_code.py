"""Find a function's code in its source, under whichever Python is running."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any


def outline(code: CodeType) -> tuple[Any, ...]:
    """What every Python's compiler agrees on."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, code.co_firstlineno, arguments, code.co_freevars


def alike(source: str, filename: str, wanted: tuple[Any, ...]) -> list[CodeType]:
    """Only lambdas that share a line can be several."""
    return [code for code in _within(_compiled(source, filename)) if outline(code) == wanted]


def find(source: str, filename: str, wanted: tuple[Any, ...], number: int) -> CodeType:
    return alike(source, filename, wanted)[number]


@functools.cache
def _compiled(source: str, filename: str) -> CodeType:
    code: CodeType = compile(source, filename, "exec", dont_inherit=True)
    return code


def _within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _within(constant)


def as_dataclass(kind: type, state: tuple[Any, ...]) -> None:
    """Fill a class in, and have this Python write the methods that `dataclass` wrote for another."""
    import dataclasses

    attributes, fields, parameters = state
    for name, value in {**attributes, **{name: dataclasses.field(**given) for name, given in fields.items()}}.items():
        setattr(kind, name, value)
    dataclasses.dataclass(**parameters)(kind)
