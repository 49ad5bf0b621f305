"""Widen the tree of one sample to take another: one that leaves an input out, or has a list of another length."""

from collections.abc import Mapping
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.runtime.structure import Node, flatten, members, outline, tensors

MAX_DEPTH = 90  # the layout is stored as JSON, whose readers end soon after
_NONE = {"type": "constant", "value": None}


def check_depth(value: object, what: str) -> None:
    """Level by level, since whatever else walks a value recurses."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = list({id(item): item for outer in level for item in (members(outer) or {}).values()}.values())
        if not level:
            return
    raise UsageError(f"{what} is nested over {MAX_DEPTH} deep, which is the limit. Flatten it.")


def widened(node: Node, old: object, new: object, classes: dict[str, type], *, optional: bool = True) -> Node:
    """`node` describes `old`. Where `new` differs in any other way it stays, and flattening says what is wrong."""
    if optional and (new is None) != (node == _NONE):  # one of the two is None, and the other is not
        present = node if new is None else outline(new, "", classes)
        return _optional(present, "none") or node
    new_members = members(new)
    if new_members is None or "items" not in node or node["type"] == "repeated":
        return node
    if node["type"] in ("list", "tuple") and isinstance(new, (list, tuple)) and len(new) != len(node["keys"]):
        return _repeated(node, new or old, classes)
    return _by_member(node, members(old) or {}, new_members, classes, optional)


def _by_member(
    node: Node, old: Mapping[Any, object], new: Mapping[Any, object], classes: dict[str, type], optional: bool
) -> Node:
    items = dict(zip(node["keys"], node["items"], strict=True))
    may_omit = optional and node["type"] == "dict"
    for key, item in items.items():
        if key in new:
            items[key] = widened(item, old.get(key), new[key], classes, optional=optional)
        elif may_omit:
            items[key] = _optional(item, "omitted") or item
    for key, value in new.items():
        if may_omit and key not in items and value is not None:
            added = _optional(outline(value, str(key), classes), "omitted")
            if added:
                items[key] = added
    return node | {"keys": list(items), "items": list(items.values())}


def _optional(node: Node, how: str) -> Node | None:
    """None if it has no tensors: only by those can a request say that it has this part."""
    if not any(tensors(node)):
        return None
    return {"optional": how, **node}


def _repeated(node: Node, entries: Any, classes: dict[str, type]) -> Node:
    """As a list of any length, whose entries are like the first of these."""
    if not entries:
        return node
    item = outline(entries[0], "", classes)
    leaves = list(tensors(item))
    if not leaves or any("holder" in leaf for _, leaf in leaves):
        return node
    for path, leaf in leaves:
        leaf["name"] = "".join(f"{key}." for key in path)
    wire: dict[str, Node] = {}
    for (_, leaf), array in zip(leaves, flatten(item, entries[0], "").values(), strict=True):
        leaf["dtype"] = array.dtype.name
        values: Node = {"type": "tensor", "form": "torch" if leaf["form"] == "torch" else "numpy", "rank": 1}
        if leaf.get("bfloat16"):
            values["bfloat16"] = True
        wire[f"{leaf['name']}values"] = values
        wire[f"{leaf['name']}shapes"] = {"type": "tensor", "form": "numpy", "rank": 2}
    repeated = {"type": "repeated", "as": node["type"], "item": item, "keys": list(wire), "items": list(wire.values())}
    if "optional" in node:
        repeated["optional"] = node["optional"]
    return repeated
