"""Flatten a nested call or result into named tensors, and rebuild it.

A value's structure is a tree of JSON nodes:

    {"type": "tensor", "name": "x.0", "form": "torch" | "numpy" | "int" | "float" | "bool", "rank": 2}
    {"type": "tensor", "name": "text", "form": "str" | "bytes", "rank": 1, "holder": "list" | "tuple" | "U" | "S" | "O"}
    {"type": "tensor", "name": "result", "form": "json", "rank": 1, "holder": "list" | "columns"}
    {"type": "constant", "value": null}
    {"type": "list" | "tuple" | "namedtuple" | "dict" | "dataclass", "keys": [...], "items": [...], "class": "m:C"}
    {"type": "repeated", "as": "list" | "tuple", "item": {...}, "keys": ["values", "shapes"], "items": [...]}

A "repeated" node is a list of any length. Each tensor of its "item" travels as two: the values of all its entries,
end to end, and their shapes, one a row. A node with "optional" may be left out ("omitted") or be None ("none"), and
then has no tensors. Only these two make a layout version 2. A tensor with "bfloat16" travels as float32.

A "json" tensor has one JSON string for each entry of a list, or each row of a dict of columns; with rank 0, one for the
whole value. A tensor with "state" stays on the server, and one with "batch_axis" travels with that axis first. These
make a layout version 3. With state, "sequence_rows" says whether each row is a sequence of its own.

A model's *layout* is {"version", "parameters", "call", "result"}. "parameters" binds a call's arguments to names,
"call" is the tree of those named arguments, and "result" is the tree of the result. It travels in the model's config.
Strings are flattened to an object array of bytes, in UTF-8.

`values` has what needs no tree. Other modules import its names from here.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import sys
from collections import namedtuple
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .values import DTYPES as DTYPES
from .values import Array as Array
from .values import Arrays as Arrays
from .values import StructureError as StructureError
from .values import framework_of, in_words, to_strings
from .values import is_torch as is_torch
from .values import members as members
from .values import string_kind as string_kind
from .values import to_array as to_array

LAYOUT_VERSION = 4  # the newest that can be read

Node = dict[str, Any]  # JSON, in one of the forms above
Key = str | int  # of a container's member


class Fields(dict[str, Any]):
    """Stands in for a class that this process lacks: a mapping of its fields, which are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def step(path: str, key: object) -> str:
    """The path to a member, as messages spell it."""
    if not path:
        return str(key)
    return f"{path}[{key!r}]"


# Making a tree


def outline(value: object, path: str, classes: dict[str, type], texts: Collection[str] = ()) -> Node:
    """A value's tree, with its tensors not yet named. The classes that it mentions are added to `classes`.

    A str, or a list of them, is a constant unless its path is in `texts`. Any other list there travels as JSON.
    """
    strings = string_kind(value)
    if path in texts and isinstance(value, list) and not strings:
        return json_node("list")
    if strings and (strings == "bytes" or path in texts or isinstance(value, np.ndarray)):
        return {"type": "tensor", "form": strings, "rank": to_strings(value, path).ndim, "holder": _holder(value)}
    if value is None or isinstance(value, str):
        return {"type": "constant", "value": value}
    contents = members(value)
    if contents is None:
        return _tensor_node(value, path)
    for key in contents:
        if not isinstance(key, (str, int)):
            raise StructureError(f"{path} has the key {key!r}, but only strings and integers can be keys")
    items = [outline(item, step(path, key), classes, texts) for key, item in contents.items()]
    node: Node = {"type": _container_type(value), "keys": list(contents), "items": items}
    if _needs_its_class(value):
        node["class"] = f"{type(value).__module__}:{type(value).__qualname__}"
        classes[node["class"]] = type(value)
    return node


def json_node(holder: str, rank: int = 1) -> Node:
    return {"type": "tensor", "form": "json", "rank": rank, "holder": holder}


def _holder(strings: object) -> str:
    if isinstance(strings, np.ndarray):
        return str(strings.dtype.kind)
    if isinstance(strings, tuple):
        return "tuple"
    return "list"


def _tensor_node(value: object, path: str) -> Node:
    node: Node = {"type": "tensor", "form": _form(value), "rank": to_array(value, path).ndim}
    if "bfloat16" in str(getattr(value, "dtype", "")):
        node["bfloat16"] = True
    return node


def _form(value: object) -> str:
    if is_torch(value):
        return "torch"
    if isinstance(value, (np.ndarray, np.generic)) or framework_of(value):
        return "numpy"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int"
    return "float"


def _container_type(value: object) -> str:
    if isinstance(value, (list, tuple)) and hasattr(value, "_fields"):
        return "namedtuple"
    if isinstance(value, list):
        return "list"
    if isinstance(value, tuple):
        return "tuple"
    if isinstance(value, Mapping):
        return "dict"
    return "dataclass"


def _needs_its_class(container: object) -> bool:
    # torch.max and its like return tuples of a class with named fields, which is built from one sequence.
    is_torch_result = type(container).__module__ == "torch.return_types"
    return _container_type(container) == "namedtuple" or dataclasses.is_dataclass(container) or is_torch_result


# Reading a tree


def tensors(node: Node, path: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Node]]:
    """Every tensor node, in order, with the keys that lead to it."""
    if node["type"] == "tensor":
        yield path, node
    for key, item in zip(node.get("keys", ()), node.get("items", ()), strict=True):
        yield from tensors(item, (*path, key))


def version_of(layout: Node) -> int:
    """The oldest version that has all which this layout uses."""
    nodes = [node for side in ("call", "result") if side in layout for _, node in tensors(layout[side])]
    if any(node["form"] == "json" or "state" in node for node in nodes):
        return 3
    if is_flexible(layout["call"]):
        return 2
    return 1


def has_lists(node: Node) -> bool:
    return node["type"] == "repeated" or any(map(has_lists, node.get("items", ())))


def is_flexible(node: Node) -> bool:
    """Whether it has a list of any length, or something optional."""
    return has_lists(node) or bool(optional_names(node))


def optional_names(node: Node) -> set[str]:
    """The tensors that are optional, or lie within something that is."""
    if "optional" in node:
        return {leaf["name"] for _, leaf in tensors(node)}
    return {name for item in node.get("items", ()) for name in optional_names(item)}


def without_torch(tree: Node) -> None:
    """Have the tree's torch tensors rebuilt as NumPy arrays."""
    for _, node in tensors(tree):
        if node["form"] == "torch":
            node["form"] = "numpy"


def moved(node: Node, value: Any, *, to_front: bool) -> Any:
    """An array or any framework's tensor, with its batch axis first, or back where the model has it."""
    axis = node.get("batch_axis")
    if not axis:
        return value
    later_axes = range(axis + 1, node["rank"])
    order = [axis, *range(axis), *later_axes] if to_front else [*range(1, axis + 1), 0, *later_axes]
    if is_torch(value):
        return value.permute(order).contiguous()
    if hasattr(value, "transpose"):
        return value.transpose(order)
    return sys.modules["tensorflow"].transpose(value, order)


# From a value to its arrays


def flatten(node: Node, value: object, path: str, *, one_row: bool = False) -> Arrays:
    """Copy a value's tensors out, by name. A scalar becomes shape (1,).

    With `one_row`, an output from which the model squeezed its own batch axis gets that axis back.
    """
    arrays = {}
    for leaf, part, part_path in leaves(node, value, path):
        if leaf["form"] == "json":
            array = _to_json(leaf, part, part_path)
        elif "holder" in leaf:
            array = to_strings(part, part_path)
        else:
            array = to_array(part, part_path)
        if one_row and leaf.get("squeezed") and array.ndim == leaf["rank"] - 1:
            array = array[None]
        if array.ndim != leaf["rank"]:
            raise StructureError(f"{part_path} has rank {array.ndim}, but rank {leaf['rank']} in the first sample")
        arrays[leaf["name"]] = np.array(array, order="C", ndmin=1)
    return arrays


def leaves(node: Node, value: object, path: str) -> Iterator[tuple[Node, Any, str]]:
    """Pair each tensor node with its part of `value`, and the path to that part."""
    if value is None and "optional" in node:
        return
    if node["type"] == "constant":
        if not (value is None or isinstance(value, str)) or value != node["value"]:
            raise _unlike_the_sample(path, value, repr(node["value"]))
    elif node["type"] == "tensor":
        if value is None or ("holder" not in node and members(value) is not None):
            raise _unlike_the_sample(path, value, "a tensor or a number")
        yield node, moved(node, value, to_front=True), path
    else:
        contents = _checked_members(node, value, path)
        for key, item in zip(node["keys"], node["items"], strict=True):
            may_be_left_out = "optional" in item or item == {"type": "constant", "value": None}
            if key not in contents and not may_be_left_out:
                raise StructureError(f"{step(path, key)} is missing, but the first sample has it")
            yield from leaves(item, contents.get(key), step(path, key))


def _checked_members(node: Node, value: object, path: str) -> Mapping[Any, object]:
    """A container's members under the node's keys. It may have no others, unless they are None."""
    contents = _packed(node, value, path) if node["type"] == "repeated" else members(value)
    if contents is None:
        raise _unlike_the_sample(path, value, f"a {node['type']}")
    if node["type"] == "namedtuple" and isinstance(value, (list, tuple)) and len(value) == len(node["keys"]):
        return dict(zip(node["keys"], value, strict=True))  # any sequence of that length stands for it
    served_keys = set(node["keys"])
    for key, member in contents.items():
        if key not in served_keys and member is not None:
            raise StructureError(f"{step(path, key)} is not in the first sample, so it is not served")
    return contents


def _unlike_the_sample(path: str, value: object, expected: str) -> StructureError:
    return StructureError(f"{path} is {in_words(value)}, but it is {expected} in the first sample")


def _packed(node: Node, value: object, path: str) -> Arrays:
    """A list of any length as two arrays for each tensor of its entries: their values, and their shapes."""
    if not isinstance(value, (list, tuple)):
        raise _unlike_the_sample(path, value, f"a {node['as']}")
    entries = [flatten(node["item"], item, step(path, index)) for index, item in enumerate(value)]
    packed = {}
    for _, leaf in tensors(node["item"]):
        name = leaf["name"]
        arrays = [entry[name] for entry in entries]
        for array in arrays:
            if array.dtype != leaf["dtype"]:
                raise StructureError(f"{path} holds {array.dtype}, but {leaf['dtype']} in the first sample")
        packed[f"{name}values"] = np.concatenate([np.empty(0, leaf["dtype"]), *map(np.ravel, arrays)])
        packed[f"{name}shapes"] = np.array([array.shape for array in arrays], np.int64).reshape(-1, leaf["rank"] or 1)
    return packed


def _to_json(node: Node, value: object, path: str) -> Array:
    def plain(item: object) -> object:
        if (contents := members(item)) is not None:
            return contents
        if not hasattr(item, "tolist"):
            raise StructureError(f"{path} holds {in_words(item)}, which JSON cannot; use strings, numbers and arrays")
        return item.tolist()

    def text_of(item: object) -> str:
        return json.dumps(item, default=plain, ensure_ascii=False)

    if node["holder"] == "columns" and isinstance(value, Mapping):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if node["rank"] == 0:
        return to_strings(text_of(value), path)
    if not isinstance(value, (list, tuple, np.ndarray)):
        raise _unlike_the_sample(path, value, "a list")
    return to_strings([text_of(row) for row in value], path)


# From arrays to a value


def rebuild(
    node: Node, leaf: Callable[[Node], object], classes: Mapping[str, type], present: Container[str] | None = None
) -> Any:
    """Build the value that a tree describes. `leaf` supplies each tensor; with `present`, only those of these names."""
    if node["type"] == "constant" or _is_absent(node, present):
        return node.get("value")
    if node["type"] == "tensor":
        return leaf(node)
    fields = {}
    for key, item in zip(node["keys"], node["items"], strict=True):
        is_omitted = item.get("optional") == "omitted" and _is_absent(item, present)
        if not is_omitted:
            fields[key] = rebuild(item, leaf, classes, present)
    if node["type"] == "repeated":
        return _unpacked(node, fields, classes)
    return _container(node, fields, classes)


def _is_absent(node: Node, present: Container[str] | None) -> bool:
    """Whether it is optional, and the request has none of its tensors."""
    if "optional" not in node or present is None:
        return False
    return not any(leaf["name"] in present for _, leaf in tensors(node))


def _container(node: Node, fields: dict[Any, object], classes: Mapping[str, type]) -> object:
    """The node's list, tuple, mapping or dataclass, with these members."""
    items = list(fields.values())
    if node["type"] == "list":
        return items
    container_class = None
    if "class" in node:
        container_class = classes.get(node["class"]) or _loaded_class(node)
    if container_class is None:
        return _without_a_class(node, fields)
    if node["type"] == "tuple":
        return container_class(items)
    if node["type"] == "namedtuple":
        return container_class(*items)
    if node["type"] == "dict":  # a Hugging Face output is both a mapping and a dataclass
        return container_class(**fields)
    instance: object = object.__new__(container_class)  # not __init__: __post_init__ has had its effect on the values
    for name, item in fields.items():
        object.__setattr__(instance, name, item)
    return instance


def _without_a_class(node: Node, fields: dict[Any, object]) -> object:
    """A plain container, or a stand-in for one of a class that this process lacks."""
    if node["type"] == "tuple":
        return tuple(fields.values())
    if node["type"] == "namedtuple":
        return _namedtuple_class(node["keys"])(*fields.values())
    if "class" in node:
        return Fields(fields)
    return fields


def _namedtuple_class(names: Sequence[str]) -> type:
    return namedtuple("Result", names, rename=True)


def _loaded_class(node: Node) -> type | None:
    """The class that a node names, if it is already imported and fits. A server's word never causes an import."""
    module, _, qualified_name = node["class"].partition(":")
    named: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        named = getattr(named, "__dict__", {}).get(name)
    if not isinstance(named, type):
        return None
    if issubclass(named, tuple):
        fits = module == "torch.return_types" or list(getattr(named, "_fields", ())) == node["keys"]
    else:
        fits = dataclasses.is_dataclass(named) and set(node["keys"]) <= {f.name for f in dataclasses.fields(named)}
    return named if fits else None


def _unpacked(node: Node, packed: Arrays, classes: Mapping[str, type]) -> Sequence[object]:
    """The reverse of `_packed`. `packed` may hold torch tensors."""
    pieces = {leaf["name"]: _pieces(leaf, packed) for _, leaf in tensors(node["item"])}
    entries = [dict(zip(pieces, entry, strict=True)) for entry in zip(*pieces.values(), strict=True)]
    items = [rebuild(node["item"], functools.partial(_named, entry), classes) for entry in entries]
    if node["as"] == "tuple":
        return tuple(items)
    return items


def _pieces(leaf: Node, packed: Arrays) -> list[object]:
    """This tensor's value in each entry of the list."""
    name = leaf["name"]
    values = packed[f"{name}values"]
    shapes = packed[f"{name}shapes"].tolist()
    if sum(map(math.prod, shapes)) != len(values) or any(size < 0 for shape in shapes for size in shape):
        raise StructureError(f"{name}shapes does not describe the {len(values)} values in {name}values")
    pieces: list[object] = []
    start = 0
    for shape in shapes:
        end = start + math.prod(shape)
        piece = values[start:end].reshape(shape if leaf["rank"] else ())
        if leaf["form"] in ("torch", "numpy"):
            pieces.append(piece)
        else:
            pieces.append(piece.item())
        start = end
    return pieces


def _named(values: Mapping[str, object], node: Node) -> object:
    return values[node["name"]]


def from_array(node: Node, array: Array, *, as_torch: bool) -> Any:
    """The reverse of `flatten` for one tensor. The result owns its memory."""
    if node["form"] == "json":
        return _from_json(node, array)
    if "holder" in node:
        return _from_strings(node, array)
    if node["form"] not in ("torch", "numpy"):
        return array.item()
    if node["rank"] == 0:
        array = array.reshape(())
    copy = np.array(array, order="C")
    if as_torch:
        import torch

        return torch.from_numpy(copy)
    return copy


def _from_json(node: Node, array: Array) -> object:
    try:
        rows = [json.loads(item) for item in array.flat]
    except (ValueError, RecursionError) as error:
        raise StructureError(f"{node['name']} is not JSON: {error}") from None
    if node["holder"] == "columns":
        return {key: [row[key] for row in rows] for key in next(iter(rows), ())}
    if node["rank"] == 0:
        return rows[0]
    return rows


def _from_strings(node: Node, array: Array) -> object:
    items = list(array.flat)
    if node["form"] == "str":
        try:
            items = [item.decode() for item in items]
        except UnicodeDecodeError as error:
            raise StructureError(f"{node['name']} is not valid UTF-8: {error.reason} at byte {error.start}") from None
    strings = np.array(items, dtype=object).reshape(array.shape if node["rank"] else ())
    if node["holder"] == "list":
        return strings.tolist()
    if node["holder"] == "tuple":
        return tuple(strings.tolist())
    if node["holder"] in ("S", "U"):
        return strings.astype(node["holder"])
    return strings


# A call's arguments


def bind(parameters: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Name a call's arguments. `parameters` has the "positional" names and the "rest" (*args) name, if any."""
    names = parameters["positional"]
    arguments = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        if not parameters["rest"]:
            raise StructureError(f"the model takes {len(names)} positional arguments, but {len(args)} were given")
        arguments[parameters["rest"]] = tuple(args[len(names) :])
    if twice := arguments.keys() & kwargs.keys():
        raise StructureError(f"{min(twice)} was given both by position and by keyword")
    return {**arguments, **kwargs}


def with_defaults(parameters: Node, call: Node, arguments: Mapping[str, object]) -> dict[str, Any]:
    """Fill in served arguments that were left to their defaults, and drop unserved ones that restate theirs."""
    defaults = parameters["defaults"]
    filled = {name: defaults[name] for name in call["keys"] if name in defaults}
    for name, value in arguments.items():
        restated = name in defaults and isinstance(value, (bool, int, float, str)) and value == defaults[name]
        if name in call["keys"] or not restated:
            filled[name] = value
    return filled


def unbind(parameters: Node, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The reverse of `bind`: pass by position what the first sample passed by position."""
    kwargs = dict(arguments)
    args = [kwargs.pop(name) for name in parameters["positional"][: parameters["by_position"]]]
    args += kwargs.pop(parameters["rest"], ())
    return args, kwargs
