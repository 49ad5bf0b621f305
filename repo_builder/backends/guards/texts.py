"""Check a graph's inputs of strings. Tokenisers raise on bytes that are not UTF-8, and take memory by the length."""

import math

import onnx_ir as ir

from repo_builder.backends.guards.origins import REFUSED
from repo_builder.backends.onnx.graphs import Nodes

_PIECE = 256  # characters


def add_checks(model: ir.Model, most_characters: int) -> list[ir.Node]:
    """Have each such input wait for a refusal. Returns those.

    ONNX cannot measure a string. But ONNX Runtime's tokeniser can cut it into equal pieces, whose number is a size.
    """
    piece = min(_PIECE, most_characters)
    pieces = math.ceil(most_characters / piece)
    settings = {"tokenexp": f"(?s).{{1,{piece}}}", "mark": 0, "mincharnum": 1, "pad_value": ""}
    refusals = []
    for number, texts in enumerate(model.graph.inputs):
        if texts.dtype != ir.DataType.STRING:
            continue
        uses = list(texts.uses())
        add = Nodes(f"build_repo.text_{number}")
        cut = add("Tokenizer", add("Reshape", texts, [-1]), name=f"{REFUSED}{texts.name} must be UTF-8", **settings)
        add.nodes[-1].domain = "com.microsoft"
        cut.type = texts.type
        text = (
            f"{REFUSED}{texts.name} has a text of over {pieces * piece} characters. To allow more, build the model "
            "with a higher --max-text-bytes"
        )
        one = add.one_unless(add("Greater", add.size(cut, 1), [pieces]), text)
        refusals.append(add.nodes[-1])
        gated = add("Expand", texts, one)
        gated.type = texts.type
        gated.shape = texts.shape
        for node, position in uses:
            node.replace_input_with(position, gated)
        model.graph.insert_before(model.graph[0], add.nodes)
        model.opset_imports.setdefault("com.microsoft", 1)
    return refusals
