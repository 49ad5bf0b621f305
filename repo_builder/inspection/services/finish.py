"""Bind the postprocess function's parameters: to the model's result first, then to what came before the model."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass

from repo_builder.errors import UsageError
from repo_builder.interfaces import Parameters
from repo_builder.runtime import stages, structure
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Node
from repo_builder.sources import function


@dataclass(frozen=True)
class Finish:
    native: NativeModel
    #: For each tensor that it takes beside the model's outputs: "request" or "pre", and that one's name for it.
    sources: dict[str, tuple[str, str]]


def bind_postprocess(
    model: NativeModel, postprocess: Callable[..., object], request: Node, pre: NativeModel | None
) -> Finish:
    """`request` is the tree of the service's call. The function's result is outlined later, with the whole chain's."""
    parameters = function.parameters(postprocess)
    result = copy.deepcopy(model.layout["result"])
    if result["type"] == "dict":
        result.pop("class", None)  # or the stage would import the model's library to rebuild it
    earlier = {key: ("request", item) for key, item in _items(request).items()}
    if pre:  # its outputs win over the request's inputs
        earlier |= {key: ("pre", item) for key, item in _items(pre.layout["result"]).items()}

    keys = _keys_taken(result, parameters, earlier)
    bound = parameters.positional[:1] if keys is None else keys
    context: dict[str, Node] = {}
    sources: dict[str, tuple[str, str]] = {}
    for name in parameters.names:
        if name in bound:
            continue
        if name in earlier:
            side, item = earlier[name]
            context[name] = copy.deepcopy(item)
            sources |= _prefix_names(context[name], side)
        elif name in parameters.required:
            raise _unbound(name, result, earlier)

    items = {"result": result}
    if context:
        items["context"] = _dict(context)
    call = _dict(items)
    structure.without_torch(call)
    classes = {key: kind for key, kind in model.classes.items() if repr(key) in repr(call)}
    layout = {"parameters": {"positional": list(items), "rest": None, "by_position": len(items)}, "call": call}
    return Finish(NativeModel(stages.After(postprocess, keys), layout, classes), sources)


def _keys_taken(result: Node, parameters: Parameters, earlier: Collection[str]) -> list[str] | None:
    """The result's keys that the function takes by name. None if its first parameter gets the whole result."""
    if result["type"] != "dict":
        return None
    keys = [key for key in result["keys"] if parameters.accepts(key)]
    if keys:
        return keys
    unexplained = [name for name in parameters.required if name not in earlier]
    if len(parameters.required) == 1 or unexplained == parameters.positional[:1]:
        return None
    return []


def _prefix_names(item: Node, side: str) -> dict[str, tuple[str, str]]:
    """Rename its tensors, so that none clashes with the model's outputs, and say where each comes from."""
    sources = {}
    for _, node in structure.tensors(item):
        name = f"{side}:{node['name']}"
        sources[name] = side, node["name"]
        node["name"] = name
    return sources


def _unbound(name: str, result: Node, earlier: Collection[str]) -> UsageError:
    returned = "what goes to its first parameter"
    if result["type"] == "dict":
        returned = ", ".join(map(str, result["keys"]))
    return UsageError(
        f"the postprocess function takes {name}, but the model returns {returned}, and before it come "
        f"{', '.join(map(str, earlier))}. Name its parameters after those."
    )


def _items(tree: Node) -> dict[str, Node]:
    if tree["type"] != "dict":
        return {}
    return dict(zip(tree["keys"], tree["items"], strict=True))


def _dict(items: dict[str, Node]) -> Node:
    return {"type": "dict", "keys": list(items), "items": list(items.values())}
