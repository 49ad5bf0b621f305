"""The client's end of a sequence."""

import contextlib
from collections.abc import Mapping
from typing import Any

from repo_builder.domain import Turn
from repo_builder.errors import RepoBuilderError, UsageError
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays, Node, tensors
from repo_builder.triton.client import Model, RequestError


class Conversation:
    """Triton takes one row a request, so each row of a call is a sequence of its own."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first_id = Turn.new_sequence()
        self._last_rows: list[Arrays] = []  # of the last step that was answered
        self._first_rows: list[Arrays] = []  # which open the sequences on the server even if they are refused
        self._why_over: str | None = None

    def send(self, inputs: Arrays) -> Arrays:
        """A step that the server refuses leaves the sequence as it was. After any other failure, it is over."""
        rows = [inputs]
        if self._model.config.max_batch_size:
            rows = [take_rows(inputs, row, row + 1) for row in range(rows_of(inputs))]
        if self._why_over:
            raise UsageError(f"{self._why_over}. Start another with served.sequence().")
        if not rows:
            raise UsageError("this step has no rows. Send one for each sequence.")
        if self._last_rows and len(rows) != len(self._last_rows):
            raise UsageError(f"this sequence began with {len(self._last_rows)} rows. Send as many in each step.")

        is_first = not self._last_rows
        if is_first:
            self._first_rows = rows
        self._why_over = "a step of this sequence failed in a way that leaves its state unknown"
        outcomes = self._model.outcomes(rows, self._turns(len(rows), start=is_first, end=False))
        errors = [outcome for outcome in outcomes if isinstance(outcome, RequestError)]
        if not errors:
            self._last_rows = rows
        # If only some rows were refused, the others are now a step ahead.
        is_refused_whole = len(errors) == len(rows) and all(error.is_refusal for error in errors)
        if not errors or is_refused_whole:
            self._why_over = None
        if errors:
            raise errors[0]
        return join([outcome for outcome in outcomes if not isinstance(outcome, RequestError)])

    def _turns(self, rows: int, *, start: bool, end: bool) -> list[Turn]:
        return [Turn(self._first_id + row, start, end) for row in range(rows)]

    def close(self) -> None:
        """Only a request can end a sequence. So the last is sent again, and its answer dropped."""
        self._why_over = "this sequence has ended"
        rows = self._last_rows or self._first_rows
        with contextlib.suppress(RepoBuilderError):  # it has expired, or will
            self._model.outcomes(rows, self._turns(len(rows), start=False, end=True))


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
