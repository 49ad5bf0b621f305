"""Vary the prompts of a load, so that an engine gains nothing from having seen a sample before.

What samples have in common, such as a system prompt, stays as it is: real requests share that too.
"""

import itertools
import json
import os
import random
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from repo_builder.runtime.generation_facts import messages_in
from repo_builder.runtime.structure import Arrays

_LETTERS = 3  # of the made-up word that starts a prompt's own part
_REPLACED = 12  # characters give way to it, at most, so that a prompt near the context limit still fits

Messages = list[dict[str, Any]]  # a plain prompt is one message


def never_repeated(requests: Sequence[Arrays]) -> Iterator[Arrays]:
    """The requests without end, in an order that is mixed and the same each time."""
    mixed = random.Random(0).sample(list(requests), len(requests))
    if "text_input" not in mixed[0]:  # no engine keeps anything of audio
        yield from itertools.cycle(mixed)
        return
    chats = {request["text_input"][0]: _messages(request) for request in mixed}
    starts = {prompt: _own_start(chat, list(chats.values())) for prompt, chat in chats.items()}
    for request in itertools.cycle(mixed):
        prompt = request["text_input"][0]
        marked = _marked(chats[prompt], *starts[prompt])
        text = json.dumps(marked, ensure_ascii=False) if "chat" in request else marked[0]["content"]
        yield request | {"text_input": np.array([text.encode()], object)}


def _messages(request: Arrays) -> Messages:
    text = request["text_input"][0].decode()
    if "chat" in request:
        return messages_in(text)
    return [{"content": text}]


def _own_start(chat: Messages, chats: Sequence[Messages]) -> tuple[int, int]:
    """The first message that no other sample has there, and how many of its characters one has."""
    rivals = [other for other in chats if other != chat]
    for number, message in enumerate(chat):
        rivals = [other for other in rivals if len(other) > number]
        alike = [other for other in rivals if other[number] == message]
        if not alike or number == len(chat) - 1:
            break
        rivals = alike
    text = str(chat[number].get("content"))
    shared = (os.path.commonprefix([text, str(other[number].get("content"))]) for other in rivals)  # noqa: RUF071
    longest = max(shared, key=len, default="")
    return number, longest.rfind(" ") + 1 or len(longest)


def _marked(chat: Messages, number: int, start: int) -> Messages:
    text = chat[number].get("content")
    if not isinstance(text, str):  # a call of a tool, or a list of parts
        return _marked(chat, number + 1, 0) if number + 1 < len(chat) else chat
    word = "".join(random.choices(string.ascii_lowercase, k=_LETTERS))
    replaced = min(_REPLACED, (len(text) - start) // 4)
    message = chat[number] | {"content": f"{text[:start]}{word} {text[start + replaced :]}"}
    return [*chat[:number], message, *chat[number + 1 :]]
