"""The user's model as a flat function from named arrays to named arrays."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

from .structure import Arrays, Node, flatten, from_array, rebuild, unbind


@dataclass(frozen=True)
class NativeModel:
    model: Any
    layout: Node
    classes: dict[str, type]
    device: str | None = None  # where a torch model's inputs go, if not the CPU

    def call(self, inputs: Arrays) -> Any:
        """The model's own result. It gets copies of the inputs, since some models write to theirs."""

        def leaf(node: Node) -> Any:
            value = from_array(node, inputs[node["name"]], as_torch=node["form"] == "torch")
            return value.to(self.device) if self.device and node["form"] == "torch" else value

        args, kwargs = unbind(self.layout["parameters"], rebuild(self.layout["call"], leaf, self.classes))
        with sys.modules["torch"].no_grad() if sys.modules.get("torch") else contextlib.nullcontext():
            return self.model(*args, **kwargs)

    def __call__(self, inputs: Arrays) -> Arrays:
        lead = inputs.get(self.layout.get("rows_from", ""))
        return flatten(self.layout["result"], self.call(inputs), "result", one_row=lead is not None and len(lead) == 1)
