"""All that a call could change in a model, and the means to see what it did change, or to put it back."""

import collections
import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from repo_builder.runtime.structure import Array, is_torch
from repo_builder.worker.user_code import is_users

if TYPE_CHECKING:
    import torch

_CONTAINERS = (dict, list, set, collections.deque)
_MOST_OBJECTS = 100_000
_MOST_ITEMS = 5000  # in one container; a larger one, such as a vocabulary, is watched and not entered
_MOST_VALUES = 1 << 16  # in an array that is copied; a larger one is taken for a weight
_is_users_file = functools.cache(is_users)


@dataclass(frozen=True)
class Slot:
    """One place that holds a value."""

    name: str
    holder: Any  # a container, or a class or closure cell
    key: Any  # None for the holder as a whole

    def get(self) -> object:
        if _by_attribute(self.holder):
            return getattr(self.holder, self.key)
        return self.holder[self.key]

    def set(self, value: object) -> None:
        if _by_attribute(self.holder):
            setattr(self.holder, self.key, value)
        else:
            self.holder[self.key] = value

    def delete(self) -> None:
        if _by_attribute(self.holder):
            delattr(self.holder, self.key)
        else:
            del self.holder[self.key]


def _by_attribute(holder: object) -> bool:
    return isinstance(holder, (type, types.CellType))


@dataclass(frozen=True)
class _Watched:
    name: str
    thing: object
    content: Any  # a copy, as `_content` made it

    def changes(self) -> list[Slot]:
        before = self.content
        now = _content(self.thing)
        whole = Slot(self.name, self.thing, None)
        if isinstance(before, dict) and isinstance(now, dict):
            keys = (key for key in now if key not in before or not _same(now[key], before[key]))
            slots = [Slot(_joined(self.name, key), self.thing, key) for key in itertools.islice(keys, _MOST_ITEMS)]
            if len(now) != len(before):
                slots.append(whole)
            return slots
        if not isinstance(before, list):
            return [] if now == before else [whole]
        if len(now) != len(before):
            return [whole]
        if isinstance(self.thing, set):  # its entries have no places
            return []
        return [Slot(self.name, self.thing, index) for index in range(len(now)) if not _same(now[index], before[index])]


class Snapshot:
    """Of what can be reached from these objects: attributes, buffers, closures, and the user's globals."""

    def __init__(self, *roots: object) -> None:
        self._watched: list[_Watched] = []
        self.numbers: set[float] = set()  # that the code and its attributes hold
        waiting = collections.deque(("", root) for root in roots)
        seen: dict[int, object] = {}  # it holds the objects, so that no id is used again
        while waiting and len(seen) < _MOST_OBJECTS:
            name, thing = waiting.popleft()
            if type(thing) is int or type(thing) is float:
                self.numbers.add(thing)
            elif id(thing) not in seen and not isinstance(thing, (str, bytes, types.NoneType)):
                seen[id(thing)] = thing
                with contextlib.suppress(Exception):  # a lazy parameter, an empty cell, or a proxy for anything
                    content = _content(thing)
                    if content is not None:
                        self._watched.append(_Watched(name, thing, content))
                    waiting.extend(_inside(name, thing))

    def changes(self) -> list[Slot]:
        """What is no longer as it was. A container whose length changed, or an array, is a slot with no key."""
        return [slot for watched in self._watched for slot in watched.changes()]

    def restore(self) -> None:
        changed = [watched for watched in self._watched if watched.changes()]
        for watched in changed:
            _refill(watched.thing, watched.content)

    def put_back(self, slot: Slot) -> None:
        """Undo one of the `changes`."""
        content = next(watched.content for watched in self._watched if watched.thing is slot.holder)
        if slot.key is None:
            _refill(slot.holder, content)
        elif isinstance(content, dict) and slot.key not in content:
            slot.delete()
        else:
            slot.set(content[slot.key])


def _content(thing: Any) -> Any:
    """A shallow copy of what may change in it, or None if it is not watched."""
    if isinstance(thing, dict):
        return dict(thing)
    if isinstance(thing, _CONTAINERS):
        return list(thing)
    if isinstance(thing, types.CellType):
        return {"cell_contents": thing.cell_contents}
    if isinstance(thing, type):
        return _class_attributes(thing) if _is_users(thing) else None
    if isinstance(thing, np.random.Generator):
        return (thing.bit_generator.state,)
    if is_torch(thing):
        if thing.numel() > _MOST_VALUES:
            return thing._version  # which counts the writes to it
        return on_the_host(thing).tobytes()
    if isinstance(thing, np.ndarray) and thing.size <= _MOST_VALUES and thing.dtype != "O":
        return thing.tobytes()
    return None


def _refill(thing: Any, content: Any) -> None:
    if _by_attribute(thing):
        for key, value in content.items():
            setattr(thing, key, value)
    elif isinstance(thing, (list, collections.deque)):
        thing.clear()
        thing.extend(content)
    elif isinstance(thing, (dict, set)):
        thing.clear()
        thing.update(content)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = content[0]
    elif isinstance(content, bytes):
        array = on_the_host(thing)
        if len(content) == array.nbytes:
            fill(thing, np.frombuffer(content, array.dtype).reshape(array.shape))


def on_the_host(thing: Any) -> Array:
    """An array or tensor as an array, with bfloat16 as its bits. It shares the memory of one that is on the CPU."""
    array: Array = _as_bits(thing).cpu().numpy() if is_torch(thing) else thing
    return array


def fill(thing: Any, values: Array | int) -> None:
    """Overwrite an array or tensor, wherever it lives."""
    array = on_the_host(thing)
    array[...] = values
    if is_torch(thing) and not thing.is_cpu:  # then that was a copy
        _as_bits(thing).copy_(sys.modules["torch"].from_numpy(array))


def _as_bits(tensor: "torch.Tensor") -> "torch.Tensor":
    """NumPy has no bfloat16."""
    import torch

    tensor = tensor.detach()
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


def _same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, (int, float, str)) and one == other)


def _joined(name: str, key: object) -> str:
    """An entry of a table goes by the table's name. A name that ends in a dot is of an object's attributes."""
    if key in ("_modules", "_buffers", "_parameters"):
        return name
    if not name or name.endswith("."):
        return f"{name}{key}"
    return name


def _class_attributes(kind: type) -> dict[str, object]:
    return {key: value for key, value in vars(kind).items() if not key.startswith("__")}


def _is_users(thing: type | types.ModuleType) -> bool:
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    return _is_users_file(str(getattr(module, "__file__", "")))


def _inside(name: str, thing: object) -> Iterator[tuple[str, object]]:
    """What it refers to, each with the name by which a message would call it."""
    if isinstance(thing, (*_CONTAINERS, tuple)):
        yield from _inside_a_container(name, thing)
    elif isinstance(thing, types.CellType):
        yield name, thing.cell_contents
    elif isinstance(thing, types.CodeType):
        yield name, thing.co_consts
    elif isinstance(thing, type):
        yield from _inside_a_class(thing)
    elif inspect.isfunction(thing):
        yield from _inside_a_function(thing)
    elif isinstance(thing, (types.MethodType, staticmethod, classmethod)):
        yield from ((name, getattr(thing, part, None)) for part in ("__self__", "__func__"))
    elif isinstance(thing, functools.partial):
        yield from ((name, part) for part in (thing.func, thing.args, thing.keywords))
    else:
        yield from _attributes(name, thing)


def _inside_a_container(name: str, container: Collection[object]) -> Iterator[tuple[str, object]]:
    if len(container) > _MOST_ITEMS:
        return
    entries = container.items() if isinstance(container, dict) else enumerate(container)
    for key, item in entries:
        if key != "__builtins__":
            yield _joined(name, key), item


def _inside_a_class(kind: type) -> Iterator[tuple[str, object]]:
    if _is_users(kind):
        yield from _class_attributes(kind).items()
        yield from (("", item) for item in (*kind.__bases__, vars(kind).get("__call__")))


def _inside_a_function(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    if _is_users_file(function.__code__.co_filename):
        yield from (("", part) for part in (function.__globals__, vars(function), function.__code__))
        yield f"a default of {function.__name__}", (function.__defaults__, function.__kwdefaults__)


def _attributes(name: str, thing: Any) -> Iterator[tuple[str, object]]:
    dotted = name if not name or name.endswith(".") else f"{name}."
    if isinstance(thing, types.ModuleType):
        if _is_users(thing):
            yield dotted, vars(thing)
        return
    module = type(thing).__module__
    if is_torch(thing) or module.partition(".")[0] in ("logging", "threading"):
        return
    yield dotted, type(thing)
    yield dotted, getattr(thing, "__dict__", None)
    if module.startswith("torch.jit"):  # a script module keeps its buffers outside Python
        yield from ((dotted + key, buffer) for key, buffer in thing.named_buffers())
