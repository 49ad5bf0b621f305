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
        self._model = model
        self._first_id = Turn.new_sequence()
        self._last_rows: list[Arrays] = []
        self._is_over = False

    def send(self, inputs: Arrays) -> Arrays:
        rows = [inputs]
        if self._model.config.max_batch_size:
            rows = [take_rows(inputs, row, row + 1) for row in range(rows_of(inputs))]
        if self._is_over:
            raise UsageError("this sequence has ended. Start another with served.sequence().")
        if self._last_rows and len(rows) != len(self._last_rows):
            raise UsageError(f"this sequence began with {len(self._last_rows)} rows. Send as many in each step.")
        is_first = not self._last_rows
        self._last_rows = rows
        return join(self._send_rows(start=is_first, end=False))

    def _send_rows(self, *, start: bool, end: bool) -> list[Arrays]:
        turns = [Turn(self._first_id + row, start, end) for row in range(len(self._last_rows))]
        return self._model.in_sequences(self._last_rows, turns)

    def close(self) -> None:
        """Only a request can end a sequence. So the last is sent again, and its answer dropped."""
        self._is_over = True
        with contextlib.suppress(RepoBuilderError):  # it has expired, or will
            self._send_rows(start=False, end=True)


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
    if result["type"] in ("tuple", "list") and len(result["items"]) == 1:
        result = result["items"][0]
    return {**layout, "parameters": parameters, "call": call, "result": result}


def _pruned(node: Node) -> Node:
    def is_state(item: Node) -> bool:
        return {"state" in leaf for _, leaf in tensors(item)} == {True}

    if not any("state" in leaf for _, leaf in tensors(node)):
        return node
    kept = {key: _pruned(item) for key, item in zip(node["keys"], node["items"], strict=True) if not is_state(item)}
    if node["type"] in ("tuple", "list"):
        return {"type": node["type"], "keys": list(range(len(kept))), "items": list(kept.values())}
    return {"type": "dict", "keys": list(kept), "items": list(kept.values())}
