"""Find a function's code in its source, under whichever Python is running."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, ClassVar

#: A function's name, first line, arguments and free variables.
Outline = tuple[str, int, tuple[str, ...], tuple[str, ...]]


def outline(code: CodeType) -> Outline:
    """What every Python's compiler agrees on."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, code.co_firstlineno, arguments, code.co_freevars


def alike(source: str, filename: str, wanted: Outline) -> list[CodeType]:
    """The functions in this source that have that outline. Only lambdas that share a line can be several."""
    return [code for code in _within(_compiled(source, filename)) if outline(code) == wanted]


def find(source: str, filename: str, wanted: Outline, number: int) -> CodeType:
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


def as_dataclass(kind: type, state: tuple[dict[str, Any], dict[str, dict[str, Any]], dict[str, bool]]) -> None:
    """Fill a class in, and have this Python write the methods that `dataclass` wrote for another.

    `state` has the class's own attributes, the arguments of `field` for each of its fields, and those of `dataclass`.
    """
    attributes, fields, parameters = state
    for name, value in attributes.items():
        setattr(kind, name, value)
    for name, arguments in fields.items():
        setattr(kind, name, dataclasses.field(**arguments))
    # `dataclass` looks a string annotation up in the class's module, which the server has not imported.
    annotations = attributes.get("__annotations__", {})
    kind.__annotations__ = {name: _stand_in(hint, is_field=name in fields) for name, hint in annotations.items()}
    dataclasses.dataclass(**parameters)(kind)
    kind.__annotations__ = annotations
    for field in dataclasses.fields(kind):
        if field.name in fields:
            field.type = annotations[field.name]


def _stand_in(annotation: object, *, is_field: bool) -> object:
    """An annotation that is no string, and means the same to `dataclass`."""
    if not isinstance(annotation, str):
        return annotation
    if is_field:
        return object
    if marker := re.match(r"(?:\w+\.)?(InitVar|KW_ONLY)\b", annotation):
        return getattr(dataclasses, marker[1])
    return ClassVar
