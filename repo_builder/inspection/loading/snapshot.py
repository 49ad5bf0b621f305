"""All that a call could change in a model, and the means to see what it did change, or to put it back."""

import collections
import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from repo_builder.runtime.structure import is_torch
from repo_builder.worker.user_code import is_users

_CONTAINERS = (dict, list, set, collections.deque)
_MOST_OBJECTS = 100_000
_MOST_ITEMS = 5000  # in one container; a larger one, such as a vocabulary, is watched and not entered
_MOST_VALUES = 1 << 16  # in an array that is copied; a larger one is taken for a weight
_theirs = functools.cache(is_users)


@dataclass(frozen=True)
class Slot:
    """One place that holds a value."""

    name: str
    holder: Any  # a container, or a class or closure cell
    key: Any

    def get(self) -> Any:
        return getattr(self.holder, self.key) if _by_attribute(self.holder) else self.holder[self.key]

    def set(self, value: Any) -> None:
        setattr(self.holder, self.key, value) if _by_attribute(self.holder) else self.holder.__setitem__(
            self.key, value
        )


def _by_attribute(holder: Any) -> bool:
    return isinstance(holder, (type, types.CellType))


class Snapshot:
    """Of what can be reached from these objects: attributes, buffers, closures, and the user's globals."""

    def __init__(self, *roots: Any) -> None:
        self._held: list[tuple[str, Any, Any]] = []  # a name, a thing, and a copy of its content
        self.numbers: set[float] = set()  # that the code and its attributes hold
        waiting, seen = collections.deque(("", root) for root in roots), dict[int, Any]()
        while waiting and len(seen) < _MOST_OBJECTS:
            name, thing = waiting.popleft()
            if type(thing) in (int, float):
                self.numbers.add(thing)
            elif id(thing) not in seen and not isinstance(thing, (str, bytes, types.NoneType)):
                seen[id(thing)] = thing
                with contextlib.suppress(Exception):  # a lazy parameter, an empty cell, or a proxy for anything
                    if (content := _content(thing)) is not None:
                        self._held.append((name, thing, content))
                    waiting.extend(_inside(name, thing))

    def changes(self) -> list[Slot]:
        """What is no longer as it was. A container whose length changed, or an array, is a slot with no key."""
        found = []
        for name, thing, content in self._held:
            now = _content(thing)
            if isinstance(content, dict) and isinstance(now, dict):
                keys = (key for key in now if key not in content or not _same(now[key], content[key]))
                found += [Slot(_joined(name, key), thing, key) for key in itertools.islice(keys, _MOST_ITEMS)]
                found += [Slot(name, thing, None)] if len(now) != len(content) else []
            elif isinstance(content, list) and len(now) == len(content) and not isinstance(thing, set):
                found += [Slot(name, thing, key) for key in range(len(now)) if not _same(now[key], content[key])]
            elif not (len(now) == len(content) if isinstance(content, list) else now == content):
                found.append(Slot(name, thing, None))
        return found

    def restore(self) -> None:
        changed = {id(slot.holder) for slot in self.changes()}
        for _, thing, content in self._held:
            if id(thing) in changed:
                _refill(thing, content)

    def put_back(self, slot: Slot) -> None:
        """Undo one of the `changes`."""
        content = next(content for _, thing, content in self._held if thing is slot.holder)
        if slot.key is None:
            _refill(slot.holder, content)
        elif not isinstance(content, dict) or slot.key in content:
            slot.set(content[slot.key])
        elif _by_attribute(slot.holder):
            delattr(slot.holder, slot.key)
        else:
            del slot.holder[slot.key]


def _refill(thing: Any, content: Any) -> None:
    if _by_attribute(thing):
        for key, value in content.items():
            setattr(thing, key, value)
    elif isinstance(thing, _CONTAINERS):
        thing.clear()
        thing.extend(content) if hasattr(thing, "extend") else thing.update(content)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = content[0]
    elif isinstance(content, bytes) and len(content) == as_array(thing).nbytes:
        as_array(thing)[...] = np.frombuffer(content, as_array(thing).dtype).reshape(thing.shape)


def as_array(thing: Any) -> Any:
    """An array or tensor, as an array that shares its memory."""
    if is_torch(thing) and thing.dtype == sys.modules["torch"].bfloat16:
        thing = thing.detach().view(sys.modules["torch"].int16)
    return thing.detach().numpy() if is_torch(thing) else thing


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, (int, float, str)) and one == other)


def _joined(name: str, key: Any) -> str:
    """An entry of a table goes by the table's name. A name that ends in a dot is of an object's attributes."""
    if key in ("_modules", "_buffers", "_parameters"):
        return name
    return f"{name}{key}" if not name or name.endswith(".") else name


def _content(thing: Any) -> Any:
    if isinstance(thing, _CONTAINERS):
        return dict(thing) if isinstance(thing, dict) else list(thing)
    if isinstance(thing, types.CellType):
        return {"cell_contents": thing.cell_contents}
    if isinstance(thing, type):
        return {key: value for key, value in vars(thing).items() if key[:2] != "__"} if _is_theirs(thing) else None
    if isinstance(thing, np.random.Generator):
        return (thing.bit_generator.state,)
    if is_torch(thing):
        return as_array(thing).tobytes() if thing.numel() <= _MOST_VALUES else thing._version
    return (
        thing.tobytes() if isinstance(thing, np.ndarray) and thing.size <= _MOST_VALUES and thing.dtype != "O" else None
    )


def _is_theirs(thing: Any) -> bool:
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    return _theirs(str(getattr(module, "__file__", "")))


def _inside(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    dotted = name if not name or name.endswith(".") else f"{name}."
    if isinstance(thing, (*_CONTAINERS, tuple)):
        entries = thing.items() if isinstance(thing, dict) else enumerate(thing)
        if len(thing) <= _MOST_ITEMS:
            yield from ((_joined(name, key), item) for key, item in entries if key != "__builtins__")
    elif isinstance(thing, types.CellType):
        yield name, thing.cell_contents
    elif isinstance(thing, types.CodeType):
        yield name, thing.co_consts
    elif isinstance(thing, type):
        yield from ((key, item) for key, item in (_content(thing) or {}).items())
        yield from (("", item) for item in (*thing.__bases__, vars(thing).get("__call__")) if _is_theirs(thing))
    elif inspect.isfunction(thing):
        yield from zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        if _theirs(thing.__code__.co_filename):
            yield from (("", part) for part in (thing.__globals__, vars(thing), thing.__code__))
            yield f"a default of {thing.__name__}", (thing.__defaults__, thing.__kwdefaults__)
    elif isinstance(thing, (types.MethodType, staticmethod, classmethod)):
        yield from ((name, getattr(thing, part, None)) for part in ("__self__", "__func__"))
    elif isinstance(thing, functools.partial):
        yield from ((name, part) for part in (thing.func, thing.args, thing.keywords))
    elif isinstance(thing, types.ModuleType):
        yield from [(dotted, vars(thing))] if _is_theirs(thing) else []
    elif not is_torch(thing) and type(thing).__module__.partition(".")[0] not in ("logging", "threading"):
        yield from ((dotted, part) for part in (type(thing), getattr(thing, "__dict__", None)))
        if type(thing).__module__.startswith("torch.jit"):
            yield from ((dotted + key, buffer) for key, buffer in thing.named_buffers())
