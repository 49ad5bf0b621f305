"""An export to ONNX reports each condition of the model as a further output, a flag that is true if it fails."""

import re
from collections.abc import Sequence

import onnx_ir as ir


def refusal(words: str) -> str:
    """In characters that every runtime passes on."""
    return "refused: " + re.sub(r"[^ -~]|[\\'\"]", " ", words)


def name(model: ir.Model, refusals: Sequence[str]) -> None:
    """Name the last outputs by their refusals. Each is copied, since several may be one value."""
    graph = model.graph
    for position, words in enumerate(refusals, start=len(graph.outputs) - len(refusals)):
        copy = ir.node("Identity", [graph.outputs[position]], outputs=[ir.Value(name=words)])
        graph.append(copy)
        graph.outputs[position] = copy.outputs[0]
