"""Merge PEFT adapters into a copy of a model, which then needs no PEFT and does no extra work."""

from __future__ import annotations

import copy
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from repo_builder.errors import describe


class CannotMerge(Exception):
    """Why not, in words."""


def merged(model: torch.nn.Module) -> Any:
    """A copy with the active adapters in its weights. It shares those that no adapter changes with the model."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    try:
        with torch.no_grad():
            plain = _without_adapters(copy.deepcopy(model, shared))
    except CannotMerge:
        raise
    except Exception as error:
        raise CannotMerge(f"PEFT raises {describe(error, 120)}") from error
    for module in plain.modules():
        if type(module).__module__.startswith("peft."):
            raise CannotMerge(f"its {type(module).__name__} is no change of a weight")
        vars(module).pop("peft_config", None)  # or its pickle would need PEFT
        if hasattr(module, "get_output_embeddings"):
            _make_plain(module)
    return plain


def active_adapters(model: torch.nn.Module) -> list[str]:
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    return sorted({name for layer in layers if not layer.disable_adapters for name in layer.active_adapters})


def _without_adapters(module: torch.nn.Module) -> torch.nn.Module:
    """What takes this module's place."""
    if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
        raise CannotMerge("it learns a prompt, and changes no weight")
    if isinstance(module, (PeftModel, PeftMixedModel)):
        return _without_adapters(module.base_model)
    if isinstance(module, BaseTuner):
        return _without_adapters(module.model)
    if isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper)):
        return _without_adapters(_merged_layer(module))
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = _without_adapters(child)
    return module


def _merged_layer(layer: Any) -> Any:
    """PEFT merges in place. So the layer gets weights of its own first, which also unties it from any other layer."""
    for part in layer.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            setattr(part, name, copy.deepcopy(parameter))
    is_active = not layer.disable_adapters
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=is_active, safe_merge=True, adapter_names=None)
    if is_active:
        layer.merge(safe_merge=True)
    return layer.get_base_layer()


def _make_plain(model: Any) -> None:
    """Have transformers save and load this model of its own as it now is."""
    vars(model).pop("_hf_peft_config_loaded", None)
    if not getattr(model.config, "tie_word_embeddings", False):
        return
    head = model.get_output_embeddings()
    if head is None:
        return
    table = model.get_input_embeddings()
    if torch.equal(head.weight, table.weight):
        head.weight = table.weight
    else:  # or loading would tie them again, and lose one of the two
        model.config.tie_word_embeddings = False
