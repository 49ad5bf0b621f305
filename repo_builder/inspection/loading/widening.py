"""Widen the tree of one sample to take another: one that leaves an input out, or has a list of another length."""

from typing import Any

from repo_builder.errors import UsageError
from repo_builder.runtime.structure import Node, flatten, members, outline, tensors

MAX_DEPTH = 90  # the layout is stored as JSON, whose readers end soon after
_NONE = {"type": "constant", "value": None}


def check_depth(value: Any, what: str) -> None:
    """Level by level, since whatever else walks a value recurses."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = list({id(item): item for outer in level for item in (members(outer) or {}).values()}.values())
        if not level:
            return
    raise UsageError(f"{what} is nested over {MAX_DEPTH} deep, which is the limit. Flatten it.")


def widened(node: Node, old: Any, new: Any, classes: dict[str, type], *, optional: bool = True) -> Node:
    """`node` describes `old`. Where `new` differs in any other way it stays, and flattening says what is wrong."""
    if optional and (new is None) != (node == _NONE):
        other = _optional(node if new is None else outline(new, "", classes), "none")
        return other if "optional" in other else node
    before, after = members(old) or {}, members(new)
    if after is None or "items" not in node or node["type"] == "repeated":
        return node
    if node["type"] in ("list", "tuple") and isinstance(new, (list, tuple)) and len(new) != len(node["keys"]):
        return _repeated(node, (new or old)[0], classes) if new or old else node
    items = dict(zip(node["keys"], node["items"], strict=True))
    for key in dict.fromkeys([*items, *after]):
        if key in items and key in after:
            items[key] = widened(items[key], before.get(key), after[key], classes, optional=optional)
        elif optional and node["type"] == "dict" and (key in items or after[key] is not None):
            item = _optional(items.get(key) or outline(after[key], str(key), classes), "omitted")
            items |= {key: item} if "optional" in item else {}
    return node | {"keys": list(items), "items": list(items.values())}


def _optional(node: Node, how: str) -> Node:
    """Only by the tensors that it sends can a request say that it has this part."""
    return {"optional": how, **node} if next(tensors(node), None) else node


def _repeated(node: Node, entry: Any, classes: dict[str, type]) -> Node:
    item, wire = outline(entry, "", classes), dict[str, Node]()
    leaves = list(tensors(item))
    if not leaves or any("holder" in leaf for _, leaf in leaves):
        return node
    for path, leaf in leaves:
        leaf["name"] = "".join(f"{key}." for key in path)
    for (_, leaf), array in zip(leaves, flatten(item, entry, "").values(), strict=True):
        leaf["dtype"] = array.dtype.name
        form = {"form": "torch" if leaf["form"] == "torch" else "numpy"}
        narrow = {"bfloat16": True} if leaf.get("bfloat16") else {}
        wire[f"{leaf['name']}values"] = {"type": "tensor", **form, "rank": 1, **narrow}
        wire[f"{leaf['name']}shapes"] = {"type": "tensor", "form": "numpy", "rank": 2}
    kept = {"optional": node["optional"]} if "optional" in node else {}
    return {"type": "repeated", "as": node["type"], "item": item, "keys": list(wire), "items": [*wire.values()], **kept}
