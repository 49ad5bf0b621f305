"""Rows that hold chats, as prompts: each is the JSON list of its messages, which a request sends with `chat`."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.inspection.loading.sample_files.rows import Cell, Row, find

ANSWER = "(its answer)"  # the column that is the label of a chat which ends with the assistant's turn
_COLUMNS = ("messages", "prompt", "conversations")  # the likeliest, where a row has several chats
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
Message = dict[str, Any]


def is_chat(value: object) -> bool:
    if not isinstance(value, (list, np.ndarray)) or not np.iterable(value) or not len(value):
        return False
    if not all(isinstance(turn, dict) for turn in value):
        return False
    return any(keys <= value[0].keys() for keys in ({"role", "content"}, {"from", "value"}))


def as_prompts(rows: Sequence[Row], name: str, has_template: bool) -> list[Row]:
    """`name` is the model's input. Rows that hold no chat stay as they are."""
    return [_as_prompt(row, name, has_template) for row in rows]


def _as_prompt(row: Row, name: str, has_template: bool) -> Row:
    chats = {column: chat for column, cell in row.cells.items() if (chat := _chat_in(cell))}
    column = _chat_column(row, chats, name)
    if not column:
        return row
    if not has_template:
        raise UsageError(f"{row.title} is a chat, and the model has no chat template. Give it prompts as plain text.")
    messages = [_message(turn, row.title) for turn in chats[column]]
    cells = {other: cell for other, cell in row.cells.items() if other != column}
    # A file for fine-tuning has the wanted answer too, which is no part of the request.
    while messages and messages[-1]["role"] == "assistant":
        cells[ANSWER] = messages.pop()["content"]
    if not messages:
        raise UsageError(f"{row.title} has only the assistant's turns. Add the message that it answers.")
    return Row(row.title, {name: json.dumps(messages, ensure_ascii=False, default=np.ndarray.tolist), **cells})


def _chat_column(row: Row, with_chats: Collection[str], name: str) -> str | None:
    """Which column holds the prompt. None if that is no chat."""
    for wanted in (name, *_COLUMNS):
        if column := find(wanted, with_chats):
            return column
    if not with_chats or find(name, row.cells):
        return None
    if len(with_chats) > 1:
        raise UsageError(f"{row.title} has several chats: {', '.join(with_chats)}. Name the one to use `messages`.")
    return next(iter(with_chats))


def _chat_in(cell: object) -> list[Message]:
    """A table has it as text: JSON, or what pandas writes for a list. OpenAI's batch files have it under `body`."""
    value: Any = cell.text if isinstance(cell, Cell) else cell
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
                break
    if isinstance(value, dict):
        value = value.get("messages")
    return list(value) if is_chat(value) else []


def _message(turn: Message, title: str) -> Message:
    if "from" in turn and "role" not in turn:
        turn = {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn.get("value")}
    if not isinstance(turn.get("role"), str):
        raise UsageError(f"{title} has a message with no role. Give each a `role` and a `content`.")
    stated = {key: value for key, value in turn.items() if value is not None}
    return stated | {"content": _text(stated.get("content", ""), title)}


def _text(content: object, title: str) -> str:
    """A template that is given a list of parts may print it as Python does."""
    if isinstance(content, str):
        return content
    parts: list[Any] = [content]
    if isinstance(content, (list, np.ndarray)):
        parts = list(content)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise UsageError(
            f"{title} has a message whose content is not text, which is all that the model takes. Remove it."
        )
    return "\n".join(part["text"] for part in parts)
