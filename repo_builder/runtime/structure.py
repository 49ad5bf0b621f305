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
from numpy.typing import NDArray

LAYOUT_VERSION = 4  # the newest that can be read
DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
)

Array = NDArray[Any]
Arrays = dict[str, Array]
Node = dict[str, Any]
Key = str | int  # of a container's member


class StructureError(ValueError):
    """A value cannot be served, or is not built like the samples. The message names the path to it."""


class Fields(dict[str, Any]):
    """Stands in for a class that this process lacks: a mapping of its fields, which are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def framework_of(value: object) -> str | None:
    """ "jax" or "tensorflow", for a tensor of one of those."""
    for name, kind in (("jax", "Array"), ("tensorflow", "Tensor")):
        if isinstance(value, getattr(sys.modules.get(name), kind, ())):
            return name
    return None


def holds_tensors(value: Any, framework: str) -> bool:
    return framework_of(value) == framework or any(holds_tensors(v, framework) for v in (members(value) or {}).values())


def string_kind(value: Any) -> str | None:
    """ "str" or "bytes", for one of those, an array or plain tuple of them, or lists of them."""
    if isinstance(value, (str, bytes)):
        return "str" if isinstance(value, str) else "bytes"
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
        value = value.ravel().tolist()
    if type(value) not in (list, tuple) or not value:
        return None
    if isinstance(value, tuple) and not isinstance(value[0], (str, bytes)):
        return None
    kind = None if isinstance(value[0], np.ndarray) else string_kind(value[0])
    alike = all(isinstance(item, (str, bytes)) == isinstance(value[0], (str, bytes)) for item in value)
    return kind if kind and alike and all(string_kind(item) == kind for item in value) else None


def members(value: Any) -> dict[Any, Any] | None:
    """A container's members by key, field name or index. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (list, tuple)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def outline(value: Any, path: str, classes: dict[str, type], texts: Collection[str] = ()) -> Node:
    """A value's tree, with its tensors not yet named. The classes that it mentions are added to `classes`.

    A str, or a list of them, is a constant unless its path is in `texts`. Any other list there travels as JSON.
    """
    if path in texts and isinstance(value, list) and not string_kind(value):
        return json_node("list")
    if (form := string_kind(value)) and (form == "bytes" or path in texts or isinstance(value, np.ndarray)):
        holder = value.dtype.kind if isinstance(value, np.ndarray) else "tuple" if isinstance(value, tuple) else "list"
        return {"type": "tensor", "form": form, "rank": _to_strings(value, path).ndim, "holder": holder}
    if value is None or isinstance(value, str):
        return {"type": "constant", "value": value}
    inside = members(value)
    if inside is None:
        rank = to_array(value, path).ndim
        narrow = {"bfloat16": True} if "bfloat16" in str(getattr(value, "dtype", "")) else {}
        return {"type": "tensor", "form": _form(value), "rank": rank, **narrow}
    if odd := [key for key in inside if not isinstance(key, (str, int))]:
        raise StructureError(f"{path} has the key {odd[0]!r}, but only strings and integers can be keys")
    if isinstance(value, (list, tuple)):
        kind = "namedtuple" if hasattr(value, "_fields") else "list" if isinstance(value, list) else "tuple"
    else:
        kind = "dict" if isinstance(value, Mapping) else "dataclass"
    items = [outline(item, step(path, key), classes, texts) for key, item in inside.items()]
    node: Node = {"type": kind, "keys": list(inside), "items": items}
    # torch.max and its like return tuples of a class with named fields, which is built from one sequence.
    if kind == "namedtuple" or dataclasses.is_dataclass(value) or type(value).__module__ == "torch.return_types":
        node["class"] = f"{type(value).__module__}:{type(value).__qualname__}"
        classes[node["class"]] = type(value)
    return node


def json_node(holder: str, rank: int = 1) -> Node:
    return {"type": "tensor", "form": "json", "rank": rank, "holder": holder}


def version_of(layout: Node) -> int:
    nodes = [node for side in ("call", "result") if side in layout for _, node in tensors(layout[side])]
    return 3 if any(node["form"] == "json" or "state" in node for node in nodes) else 1 + is_flexible(layout["call"])


def moved(node: Node, value: Any, *, to_front: bool) -> Any:
    """An array or any framework's tensor, with its batch axis first, or back where the model has it."""
    if not (axis := node.get("batch_axis")):
        return value
    rest = [*range(axis + 1, node["rank"])]
    order = [axis, *range(axis), *rest] if to_front else [*range(1, axis + 1), 0, *rest]
    if is_torch(value):
        return value.permute(order).contiguous()
    return value.transpose(order) if hasattr(value, "transpose") else sys.modules["tensorflow"].transpose(value, order)


def tensors(node: Node, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Node]]:
    """Every tensor node, in order, with the keys that lead to it."""
    if node["type"] == "tensor":
        yield path, node
    for key, item in zip(node.get("keys", ()), node.get("items", ()), strict=True):
        yield from tensors(item, (*path, key))


def has_lists(node: Node) -> bool:
    return node["type"] == "repeated" or any(map(has_lists, node.get("items", ())))


def is_flexible(node: Node) -> bool:
    return has_lists(node) or bool(optional_names(node))


def optional_names(node: Node, within: bool = False) -> set[str]:
    within |= "optional" in node
    own = {node["name"]} if within and node["type"] == "tensor" else set()
    return own.union(*(optional_names(item, within) for item in node.get("items", ())))


def without_torch(tree: Node) -> None:
    """Have the tree's torch tensors rebuilt as NumPy arrays."""
    for _, node in tensors(tree):
        node["form"] = "numpy" if node["form"] == "torch" else node["form"]


def leaves(node: Node, value: Any, path: str) -> Iterator[tuple[Node, Any, str]]:
    """Pair each tensor node with its part of `value`, and the path to that part."""
    if value is None and "optional" in node:
        return
    if node["type"] == "constant":
        if not (value is None or isinstance(value, str)) or value != node["value"]:
            raise StructureError(f"{path} is {_what(value)}, but it is {node['value']!r} in the first sample")
        return
    inside = _packed(node, value, path) if node["type"] == "repeated" else members(value)
    if node["type"] == "tensor":
        if (inside is not None and "holder" not in node) or value is None:
            raise StructureError(f"{path} is {_what(value)}, but it is a tensor or a number in the first sample")
        yield node, moved(node, value, to_front=True), path
        return
    if inside is None:
        raise StructureError(f"{path} is {_what(value)}, but it is a {node['type']} in the first sample")
    if node["type"] == "namedtuple" and isinstance(value, (list, tuple)) and len(value) == len(node["keys"]):
        inside = dict(zip(node["keys"], value, strict=True))
    expected = dict(zip(node["keys"], node["items"], strict=True))
    for key in inside:
        if key not in expected and inside[key] is not None:
            raise StructureError(f"{step(path, key)} is not in the first sample, so it is not served")
    for key, item in expected.items():
        if key not in inside and "optional" not in item and item != {"type": "constant", "value": None}:
            raise StructureError(f"{step(path, key)} is missing, but the first sample has it")
        yield from leaves(item, inside.get(key), step(path, key))


def _packed(node: Node, value: Any, path: str) -> Arrays:
    if not isinstance(value, (list, tuple)):
        raise StructureError(f"{path} is {_what(value)}, but it is a {node['as']} in the first sample")
    entries, packed = [flatten(node["item"], item, step(path, index)) for index, item in enumerate(value)], {}
    for _, leaf in tensors(node["item"]):
        arrays = [entry[leaf["name"]] for entry in entries]
        if odd := [array.dtype for array in arrays if array.dtype != leaf["dtype"]]:
            raise StructureError(f"{path} holds {odd[0]}, but {leaf['dtype']} in the first sample")
        packed[f"{leaf['name']}values"] = np.concatenate([np.empty(0, leaf["dtype"]), *map(np.ravel, arrays)])
        packed[f"{leaf['name']}shapes"] = np.array([a.shape for a in arrays], np.int64).reshape(-1, leaf["rank"] or 1)
    return packed


def _unpacked(node: Node, packed: dict[str, Any], classes: Mapping[str, type]) -> Any:
    pieces: dict[str, list[Any]] = {}
    for _, leaf in tensors(node["item"]):
        name, start = leaf["name"], 0
        values, shapes, pieces[name] = packed[f"{name}values"], packed[f"{name}shapes"].tolist(), []
        if sum(map(math.prod, shapes)) != len(values) or any(size < 0 for shape in shapes for size in shape):
            raise StructureError(f"{name}shapes does not describe the {len(values)} values in {name}values")
        for shape in shapes:
            piece = values[start : (start := start + math.prod(shape))].reshape(shape if leaf["rank"] else ())
            pieces[name].append(piece if leaf["form"] in ("torch", "numpy") else piece.item())
    entries = (dict(zip(pieces, entry, strict=True)) for entry in zip(*pieces.values(), strict=True))
    items = [rebuild(node["item"], functools.partial(_named, entry), classes) for entry in entries]
    return tuple(items) if node["as"] == "tuple" else items


def _named(values: Mapping[str, Any], node: Node) -> Any:
    return values[node["name"]]


def to_array(value: Any, path: str) -> Array:
    """A tensor, array or number as an array, which may share its memory."""
    if is_torch(value):
        dtype = str(value.dtype).removeprefix("torch.")
        if value.is_nested or str(value.layout) != "torch.strided":
            raise StructureError(f"{path} is a sparse or nested tensor, which Triton cannot carry; make it dense")
        if dtype == "bfloat16":  # NumPy lacks it, and NVIDIA's ONNX and PyTorch backends refuse it
            return to_array(value.float(), path)
        if dtype in DTYPES:
            return np.asarray(value.detach().cpu().resolve_neg().numpy())
    elif isinstance(value, (np.ndarray, np.generic, bool, int, float)) or framework_of(value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        dtype = array.dtype.name
        if dtype in DTYPES:
            return array if array.dtype.isnative else array.astype(dtype)
    else:
        raise StructureError(
            f"{path} is {_what(value)}, which cannot be served; use tensors, arrays and numbers, "
            "in lists, tuples, mappings or dataclasses"
        )
    raise StructureError(f"{path} has dtype {dtype}, which cannot be served; cast it to a float, integer or bool type")


def _to_strings(value: Any, path: str) -> Array:
    array = np.array(value, dtype=object)
    if odd := [item for item in array.flat if not isinstance(item, (str, bytes))]:
        what = "lists of different lengths" if isinstance(odd[0], (list, tuple)) else _what(odd[0])
        raise StructureError(f"{path} holds {what}, but it must be strings, with as many in each row")
    try:
        encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    except UnicodeEncodeError as error:
        raise StructureError(f"{path} cannot be encoded as UTF-8: {error.reason}") from None
    return np.array(encoded, dtype=object).reshape(array.shape)


def _to_json(node: Node, value: Any, path: str) -> Array:
    def plain(item: Any) -> Any:
        if (inside := members(item)) is not None:
            return inside
        if not hasattr(item, "tolist"):
            raise StructureError(f"{path} holds {_what(item)}, which JSON cannot; use strings, numbers and arrays")
        return item.tolist()

    if node["holder"] == "columns" and isinstance(value, Mapping):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if node["rank"] and not isinstance(value, (list, tuple, np.ndarray)):
        raise StructureError(f"{path} is {_what(value)}, but it is a list in the first sample")
    texts = [json.dumps(row, default=plain, ensure_ascii=False) for row in (value if node["rank"] else [value])]
    return _to_strings(texts if node["rank"] else texts[0], path)


def _from_json(node: Node, array: Array) -> Any:
    try:
        rows = [json.loads(item) for item in array.flat]
    except (ValueError, RecursionError) as error:
        raise StructureError(f"{node['name']} is not JSON: {error}") from None
    if node["holder"] == "columns":
        return {key: [row[key] for row in rows] for key in next(iter(rows), ())}
    return rows if node["rank"] else rows[0]


def _from_strings(node: Node, array: Array) -> Any:
    if node["form"] == "json":
        return _from_json(node, array)
    try:
        items = [item.decode() if node["form"] == "str" else item for item in array.flat]
    except UnicodeDecodeError as error:
        raise StructureError(f"{node['name']} is not valid UTF-8: {error.reason} at byte {error.start}") from None
    strings = np.array(items, dtype=object).reshape(array.shape if node["rank"] else ())
    if node["holder"] in ("list", "tuple"):
        return tuple(strings.tolist()) if node["holder"] == "tuple" else strings.tolist()
    return strings.astype(node["holder"]) if node["holder"] in "SU" else strings


def flatten(node: Node, value: Any, path: str, *, one_row: bool = False) -> Arrays:
    """Copy a value's tensors out, by name. A scalar becomes shape (1,).

    With `one_row`, an output from which the model squeezed its own batch axis gets that axis back.
    """
    arrays = {}
    for leaf, item, where in leaves(node, value, path):
        if leaf["form"] == "json":
            array = _to_json(leaf, item, where)
        else:
            array = _to_strings(item, where) if "holder" in leaf else to_array(item, where)
        if one_row and leaf.get("squeezed") and array.ndim == leaf["rank"] - 1:
            array = array[None]
        if array.ndim != leaf["rank"]:
            raise StructureError(f"{where} has rank {array.ndim}, but rank {leaf['rank']} in the first sample")
        arrays[leaf["name"]] = np.array(array, order="C", ndmin=1)
    return arrays


def rebuild(
    node: Node, leaf: Callable[[Node], Any], classes: Mapping[str, type], present: Container[str] | None = None
) -> Any:
    """Build the value that a tree describes. `leaf` supplies each tensor; with `present`, only those of these names."""

    def is_absent(part: Node) -> bool:
        return "optional" in part and present is not None and not any(n["name"] in present for _, n in tensors(part))

    if node["type"] == "constant" or is_absent(node):
        return node.get("value")
    if node["type"] == "tensor":
        return leaf(node)
    fields = {
        key: rebuild(item, leaf, classes, present)
        for key, item in zip(node["keys"], node["items"], strict=True)
        if not (item.get("optional") == "omitted" and is_absent(item))
    }
    if node["type"] == "repeated":
        return _unpacked(node, fields, classes)
    items = list(fields.values())
    kind = classes.get(node["class"]) or _loaded_class(node) if "class" in node else None
    if node["type"] == "list":
        return items
    if node["type"] == "tuple":
        return (kind or tuple)(items)
    if node["type"] == "namedtuple":
        return (kind or namedtuple("Result", node["keys"], rename=True))(*items)
    if kind is None:
        return Fields(fields) if "class" in node else fields
    if node["type"] == "dict":  # a Hugging Face output is both a mapping and a dataclass
        return kind(**fields)
    instance: Any = object.__new__(kind)  # not __init__: __post_init__ has already had its effect on these values
    for name, item in fields.items():
        object.__setattr__(instance, name, item)
    return instance


def from_array(node: Node, array: Array, *, as_torch: bool) -> Any:
    """The reverse of `flatten` for one tensor. The result owns its memory."""
    if "holder" in node:
        return _from_strings(node, array)
    if node["form"] not in ("torch", "numpy"):
        return array.item()
    copy = np.array(array.reshape(()) if node["rank"] == 0 else array, order="C")
    if as_torch:
        import torch

        return torch.from_numpy(copy)
    return copy


def bind(parameters: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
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


def with_defaults(parameters: Node, call: Node, arguments: Mapping[str, Any]) -> dict[str, Any]:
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
    return [*args, *kwargs.pop(parameters["rest"], ())], kwargs


def _form(value: Any) -> str:
    if is_torch(value):
        return "torch"
    if isinstance(value, (np.ndarray, np.generic)) or framework_of(value):
        return "numpy"
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"


def _loaded_class(node: Node) -> type | None:
    """The class that a node names, if it is already imported and fits. A server's word never causes an import."""
    module, _, name = node["class"].partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        return None
    if issubclass(found, tuple):
        fits = module == "torch.return_types" or list(getattr(found, "_fields", ())) == node["keys"]
    else:
        fits = dataclasses.is_dataclass(found) and set(node["keys"]) <= {f.name for f in dataclasses.fields(found)}
    return found if fits else None


def step(path: str, key: Any) -> str:
    return f"{path}[{key!r}]" if path else str(key)


def _what(value: Any) -> str:
    return repr(value)[:40] if value is None or isinstance(value, str) else f"a {type(value).__name__}"
