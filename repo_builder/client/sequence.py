"""The client's end of a sequence."""

import contextlib
from collections.abc import Mapping
from typing import Any

from repo_builder.domain import Turn
from repo_builder.errors import RepoBuilderError, UsageError
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays, Node, tensors
from repo_builder.triton.client import Model


class Conversation:
    """Triton takes one row a request, so each row of a call is a sequence of its own."""

    def __init__(self, model: Model) -> None:
        self._model, self._first, self._last, self._is_over = model, Turn.new_sequence(), list[Arrays](), False

    def send(self, inputs: Arrays) -> Arrays:
        batched = self._model.config.max_batch_size
        rows = [take_rows(inputs, row, row + 1) for row in range(rows_of(inputs))] if batched else [inputs]
        if self._is_over:
            raise UsageError("this sequence has ended. Start another with served.sequence().")
        if self._last and len(rows) != len(self._last):
            raise UsageError(f"this sequence began with {len(self._last)} rows. Send as many in each step.")
        start, self._last = not self._last, rows
        return join(self._model.in_sequences(rows, [Turn(self._first + n, start, False) for n in range(len(rows))]))

    def close(self) -> None:
        """Only a request can end a sequence. So the last is sent again, and its answer dropped."""
        self._is_over = True
        with contextlib.suppress(RepoBuilderError):  # it has expired, or will
            self._model.in_sequences(self._last, [Turn(self._first + n, False, True) for n in range(len(self._last))])


def without_states(layout: Mapping[str, Any]) -> Mapping[str, Any]:
    """The call and result as a client sees them. What is left alone of a tuple stands for it."""
    if not any("state" in node for _, node in tensors(layout["call"])):
        return layout
    call, result = _pruned(layout["call"]), _pruned(layout["result"])
    gone = set(layout["call"]["keys"]) - set(call["keys"])
    parameters = {
        **layout["parameters"],
        "positional": [n for n in layout["parameters"]["positional"] if n not in gone],
    }
    is_alone = result["type"] in ("tuple", "list") and len(result["items"]) == 1
    return {**layout, "parameters": parameters, "call": call, "result": result["items"][0] if is_alone else result}


def _pruned(node: Node) -> Node:
    def is_state(item: Node) -> bool:
        return {"state" in leaf for _, leaf in tensors(item)} == {True}

    if not any("state" in leaf for _, leaf in tensors(node)):
        return node
    kept = {key: _pruned(item) for key, item in zip(node["keys"], node["items"], strict=True) if not is_state(item)}
    is_positional = node["type"] in ("tuple", "list")
    keys = list(range(len(kept)) if is_positional else kept)
    return {"type": node["type"] if is_positional else "dict", "keys": keys, "items": list(kept.values())}
