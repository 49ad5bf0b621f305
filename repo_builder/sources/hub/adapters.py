"""A torch module with PEFT adapters in it. It is the judge as it is, and its candidates are made of a merged copy."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from repo_builder.interfaces import Exported, Job, LoadedModel, Parameters, Route, When, none_passed
from repo_builder.options import ModelOptions
from repo_builder.sources import function
from repo_builder.sources.torch import module

if TYPE_CHECKING:
    import torch


def has_adapters(model: object) -> bool:
    if "peft" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        return False
    return any(type(part).__module__.startswith("peft.") for part in model.modules())


def why_not_merged(model: torch.nn.Module) -> str | None:
    from repo_builder.sources.hub import merging

    try:
        merging.merged(model)
    except merging.CannotMerge as reason:
        return str(reason)
    return None


def note_on_merging(model: torch.nn.Module) -> str:
    from repo_builder.sources.hub import merging

    names = ", ".join(merging.active_adapters(model)) or "none"
    return f"Its active adapters ({names}) are merged into a copy, which must answer as the unmerged model does."


def as_a_module(loaded_model: LoadedModel) -> LoadedModel:
    """Under the source for its torch module: this one if it has adapters that can be merged."""
    model = loaded_model.model
    if not has_adapters(model):
        return replace(loaded_model, source=module.SOURCE)
    if reason := why_not_merged(model):
        note = f"Its adapter is not merged, because {reason}. The model is converted with it in place."
        source = replace(module.SOURCE, parameters=_parameters)
        return replace(loaded_model, source=source, notes=(*loaded_model.notes, note))
    return replace(loaded_model, source=SOURCE, notes=(*loaded_model.notes, note_on_merging(model)))


def _open(given: object) -> object:
    if has_adapters(given):
        return module.SOURCE.open(given)
    return None


def _adapt(loaded_model: LoadedModel, _: ModelOptions) -> LoadedModel:
    return as_a_module(loaded_model)


def _parameters(model: Any) -> Parameters:
    """A PeftModel of no task hands all its arguments on."""
    if type(model) is sys.modules["peft"].PeftModel:
        model = model.get_base_model()
    return function.parameters(model.forward)


def _on_the_merged(route: Route) -> Route:
    def make(job: Job) -> Exported:
        from repo_builder.sources.hub import merging

        network = job.network
        model = merging.merged(network.loaded_model.model)
        loaded_model = replace(network.loaded_model, model=model)
        network = replace(network, loaded_model=loaded_model, native=replace(network.native, model=model))
        return route.make(replace(job, network=network))

    return replace(route, make=make)


def _exports() -> dict[str, tuple[Route, ...]]:
    """A split model runs the user's own code around its parts, and a model from its file is what get_model() gives."""
    exports = dict(module.SOURCE.exports)
    for form in ("onnx", "torchscript", "program"):
        exports[form] = tuple(map(_on_the_merged, exports[form]))
    pickled = [route for route in exports["callable"] if not route.label]
    from_its_file = [route for route in exports["callable"] if route.label]
    unmerged = Route("unmerged", function.AS_IT_IS.make, when=When(round=1, wanted=none_passed))
    exports["callable"] = (*map(_on_the_merged, pickled), unmerged, *from_its_file)
    return exports


SOURCE = replace(
    module.SOURCE,
    name="adapter",
    noun="a model with a PEFT adapter",
    open=_open,
    adapt=_adapt,
    parameters=_parameters,
    exports=_exports(),
)
