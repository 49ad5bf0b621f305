"""The user's model as a flat function from named arrays to named arrays."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from .structure import Array, Arrays, Node, flatten, from_array, moved, rebuild, unbind


def prepared(module: Any) -> Any:
    """A torch module as it is served, wherever get_model() was called."""
    if hasattr(module, "range_constraints"):  # an exported program's mode is in its graph, so these two only raise
        vars(module).pop("train", None), vars(module).pop("eval", None)
    module.cpu().eval()
    config = getattr(module, "config", None)
    if (
        config is not None
        and type(config).__module__.startswith("transformers.")
        and getattr(config, "use_cache", False)
    ):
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
        value = from_array(node, array, as_torch=node["form"] == "torch")
        if node["form"] == "torch" and node.get("bfloat16"):
            value = value.bfloat16()
        return value.to(self.device) if self.device and node["form"] == "torch" else value

    def arguments(self, leaf: Callable[[Node], Any], present: Container[str]) -> tuple[list[Any], dict[str, Any]]:
        call = rebuild(self.layout["call"], lambda node: moved(node, leaf(node), to_front=False), self.classes, present)
        return unbind(self.layout["parameters"], call)

    def call_with(self, leaf: Callable[[Node], Any], present: Container[str]) -> Any:
        args, kwargs = self.arguments(leaf, present)
        with sys.modules["torch"].no_grad() if sys.modules.get("torch") else contextlib.nullcontext():
            return self.model(*args, **kwargs)

    def call(self, inputs: Arrays) -> Any:
        """The model's own result."""
        return self.call_with(lambda node: self.argument(node, inputs[node["name"]]), inputs)

    def __call__(self, inputs: Arrays) -> Arrays:
        lead = inputs.get(self.layout.get("rows_from", ""))
        return flatten(self.layout["result"], self.call(inputs), "result", one_row=lead is not None and len(lead) == 1)
