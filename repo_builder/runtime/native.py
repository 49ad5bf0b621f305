"""The user's model as a flat function from named arrays to named arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from .structure import Array, Arrays, Node, flatten, from_array, moved, rebuild, unbind

if TYPE_CHECKING:
    import torch

Module = TypeVar("Module", bound="torch.nn.Module")


def prepared(module: Module) -> Module:
    """A torch module as it is served, wherever get_model() was called."""
    if hasattr(module, "range_constraints"):  # an exported program's mode is in its graph, so these two only raise
        vars(module).pop("train", None)
        vars(module).pop("eval", None)
    module.cpu().eval()
    config: Any = getattr(module, "config", None)
    if type(config).__module__.startswith("transformers.") and getattr(config, "use_cache", False):
        config.use_cache = False  # a key-value cache is an object, not a tensor
    return module


@dataclass(frozen=True)
class NativeModel:
    model: Any
    layout: Node
    classes: dict[str, type]
    device: str | None = None  # where a torch model's inputs go, if not the CPU

    def argument(self, node: Node, array: Array) -> Any:
        """A copy of an input, since some models write to theirs, in the form that the model takes."""
        if node["form"] != "torch":
            return from_array(node, array, as_torch=False)
        tensor = from_array(node, array, as_torch=True)
        if node.get("bfloat16"):
            tensor = tensor.bfloat16()
        if self.device:
            tensor = tensor.to(self.device)
        return tensor

    def arguments(
        self, leaf: Callable[[Node], object], present: Container[str]
    ) -> tuple[list[object], dict[str, object]]:
        """Those of the native call. `leaf` gives the value for each tensor whose name is `present`."""
        call = rebuild(self.layout["call"], lambda node: moved(node, leaf(node), to_front=False), self.classes, present)
        return unbind(self.layout["parameters"], call)

    def call_with(self, leaf: Callable[[Node], object], present: Container[str]) -> Any:
        args, kwargs = self.arguments(leaf, present)
        if torch := sys.modules.get("torch"):
            with torch.no_grad():
                return self.model(*args, **kwargs)
        return self.model(*args, **kwargs)

    def call(self, inputs: Arrays) -> Any:
        """The model's own result."""
        return self.call_with(lambda node: self.argument(node, inputs[node["name"]]), inputs)

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = inputs.get(self.layout.get("rows_from", ""))
        is_one_row = rows is not None and len(rows) == 1
        return flatten(self.layout["result"], self.call(inputs), "result", one_row=is_one_row)
