"""Bind the postprocess function's parameters: to the model's result first, then to what came before the model."""

import copy
from dataclasses import dataclass
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.runtime import stages, structure
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Node
from repo_builder.sources import function


@dataclass(frozen=True)
class Finish:
    native: NativeModel
    #: For each tensor that it takes beside the model's outputs: "request" or "pre", and that one's name for it.
    sources: dict[str, tuple[str, str]]


def bind_postprocess(model: NativeModel, postprocess: Any, request: Node, pre: NativeModel | None) -> Finish:
    """`request` is the tree of the service's call. The function's result is outlined later, with the whole chain's."""
    tree, parameters = copy.deepcopy(model.layout["result"]), function.parameters(postprocess)
    offered = {"request": _items(request), "pre": _items(pre.layout["result"]) if pre else {}}
    where = {key: side for side, items in offered.items() for key in items}  # the later one wins
    keys = None
    if tree["type"] == "dict":
        tree.pop("class", None)  # or the stage would import the model's library to rebuild it
        keys = [key for key in tree["keys"] if parameters.accepts(key)]
        unknown = [name for name in parameters.required if name not in where]
        keys = None if not keys and (len(parameters.required) == 1 or unknown == parameters.positional[:1]) else keys
    left = [name for name in parameters.names if name not in (parameters.positional[:1] if keys is None else keys)]
    if missing := [name for name in left if name in parameters.required and name not in where]:
        given = ", ".join(map(str, tree["keys"])) if tree["type"] == "dict" else "what goes to its first parameter"
        raise UsageError(
            f"the postprocess function takes {missing[0]}, but the model returns {given}, and before it come "
            f"{', '.join(map(str, where))}. Name its parameters after those."
        )
    asked = {name: copy.deepcopy(offered[where[name]][name]) for name in left if name in where}
    sources = {}
    for name, item in asked.items():
        for _, node in structure.tensors(item):
            sources[own := f"{where[name]}:{node['name']}"] = where[name], node["name"]
            node["name"] = own
    items = {"result": tree, **({"context": _dict(asked)} if asked else {})}
    structure.without_torch(call := _dict(items))
    used = {key: kind for key, kind in model.classes.items() if repr(key) in repr(call)}
    layout = {"parameters": {"positional": list(items), "rest": None, "by_position": len(items)}, "call": call}
    return Finish(NativeModel(stages.After(postprocess, keys), layout, used), sources)


def _items(tree: Node) -> dict[Any, Node]:
    return dict(zip(tree["keys"], tree["items"], strict=True)) if tree["type"] == "dict" else {}


def _dict(items: dict[str, Node]) -> Node:
    return {"type": "dict", "keys": list(items), "items": list(items.values())}
