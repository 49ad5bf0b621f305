"""The model between its pre- and postprocess functions, as one native function that the gate can judge by."""

import copy
from dataclasses import replace

from repo_builder.errors import UsageError
from repo_builder.inspection.loading import calls, context, strings
from repo_builder.inspection.loading.loading import Loaded, preprocessed
from repo_builder.inspection.loading.samples import as_sample
from repo_builder.inspection.services.finish import Finish
from repo_builder.runtime import stages, structure
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node

_CONTEXT = "context:"  # before the name of a preprocess output that is not for the model


def is_context(name: str) -> bool:
    return name.startswith(_CONTEXT)


class Whole:
    def __init__(self, model: NativeModel, request: Node, pre: NativeModel | None, post: Finish | None) -> None:
        """`request` is the layout of the service's call."""
        self._model = model
        self._request = request
        self._pre = pre
        self._post = post

    def handed_on(self, request: Arrays, prepared: Arrays) -> Arrays:
        """What the postprocess function gets: the model's answer, and what it asks for of all that came before."""
        answer = self._model(prepared)
        if not self._post:
            return answer
        before = {"request": request, "pre": prepared}
        return answer | {name: before[side][name_there] for name, (side, name_there) in self._post.sources.items()}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        arguments = structure.bind(self._request["parameters"], args, kwargs)
        request = prepared = structure.flatten(self._request["call"], arguments, "")
        if self._pre:
            prepared = structure.flatten(self._pre.layout["result"], self._pre.model(*args, **kwargs), "result")
        answer = self.handed_on(request, prepared)
        if self._post:
            return self._post.native.call(answer)

        def leaf(node: Node) -> object:
            return structure.from_array(node, answer[node["name"]], as_torch=node["form"] == "torch")

        return structure.rebuild(self._model.layout["result"], leaf, self._model.classes)


def preprocessor(loaded: Loaded) -> NativeModel:
    """The preprocess function, from the ensemble's inputs to the model's."""
    loaded_model = loaded.loaded_model
    before = stages.Before(
        loaded_model.code.hooks["get_preprocess"], loaded_model.io.context, loaded_model.io.long_texts
    )
    pre = NativeModel(before, copy.deepcopy(loaded.raw.layout), dict(loaded.raw.classes))
    tree = _outline(pre, loaded)
    _name_outputs(tree, loaded)
    return replace(pre, layout={**pre.layout, "result": tree})


def _outline(pre: NativeModel, loaded: Loaded) -> Node:
    """The tree of the preprocess function's result."""
    context_keys = loaded.loaded_model.io.context
    result = preprocessed(pre, loaded.raw.items[0])
    others = (preprocessed(pre, item) for item in loaded.raw.items)
    texts = strings.data_paths(result, others, "", lists=loaded.loaded_model.source.text_lists)
    # A list for the postprocess function travels as JSON, unless it has one string a row. A list of lists stands in
    # for it here, since that is outlined as JSON.
    for key in context_keys:
        if isinstance(result[key], list) and not all(isinstance(item, (str, bytes)) for item in result[key]):
            result = result | {key: [[0]]}
    try:
        return structure.outline(result, "", {}, texts | context_keys)
    except structure.StructureError as error:
        raise UsageError(f"the preprocess function's {error}.") from error


class _Slot:
    """Stands in for a tensor, to see which of the model's inputs it becomes."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _name_outputs(tree: Node, loaded: Loaded) -> None:
    """Give each tensor that reaches the model the model's name for it, and mark the others as context."""
    loaded_model = loaded.loaded_model
    layout = loaded.samples.layout
    for keys, node in structure.tensors(tree):
        node["name"] = _CONTEXT + ".".join(map(str, keys))
    parameters = loaded_model.source.parameters(loaded_model.model)
    slots = context.for_the_model(structure.rebuild(tree, _Slot, {}), loaded_model.io.context)
    args, kwargs = calls.as_call(as_sample(slots, parameters), parameters, loaded_model.io.names.get("inputs", ()))
    arguments = structure.bind(layout["parameters"], args, kwargs)
    for node, slot, path in structure.leaves(layout["call"], arguments, ""):
        if not isinstance(slot, _Slot):
            raise UsageError(f"the preprocess function's {path} cannot be served. Return it as an array.")
        slot.node["name"] = node["name"]
