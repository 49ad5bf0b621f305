"""One request for generated text, whichever engine serves it: its prompt, and its text so far."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .generation_facts import Facts, heard
from .generation_fields import Asked

UNFINISHED = "\ufffd"  # what a tokenizer makes of the first bytes of a character
_USUAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}  # transformers', where a config says nothing
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class Replies(Protocol):
    def send(self, text: str, tokens: Sequence[int], count: int, is_last: bool) -> None: ...
    def fail(self, message: str, *, is_invalid: bool) -> None: ...
    def is_cancelled(self) -> bool: ...


@dataclass(eq=False)
class Request:
    """An engine calls `add` with each new token, until that returns True."""

    content: Any  # the prompt's text, or an audio file
    asked: Asked
    facts: Facts
    tokenizer: Any
    replies: Replies
    prompt: Any = ()  # its tokens, or its audio's features
    max_tokens: int = 0
    done: bool = False
    tokens: list[int] = field(default_factory=list)  # without the end token
    _made: int = 0
    _sent_characters: int = 0
    _sent_tokens: int = 0

    def prepare(self, extractor: Any) -> None:
        if extractor and self.asked.chat:
            raise ValueError("the model takes audio, and no chat. Leave out `chat`.")
        if extractor:
            self.prompt = heard(extractor, self.content)
        else:
            self.prompt = self.facts.encoded(self.tokenizer, self.content, chat=self.asked.chat)
        self.max_tokens = self.facts.room(len(self.prompt), self.asked.max_tokens)

    def add(self, token: int) -> bool:
        if self.done:
            return True
        if token in self.facts.end_tokens:  # unless it is a special token, it is a part of the text
            self._say(self._text(token), ends=True)
            return True
        self.tokens.append(token)
        self._made += 1
        try:
            self.facts.refuse_a_second_pass(self.tokens[-2:])
        except ValueError as error:
            self.fail(str(error), is_invalid=True)
        ends = self._made >= self.max_tokens or self.replies.is_cancelled()
        if ends or self.asked.stops or self.asked.stream:
            self._say(self._text(), ends=ends)
        return self.done

    def add_all(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.add(token):
                break

    def add_text(self, text: str, tokens: int) -> bool:
        """For an engine that gives no tokens: its whole text so far, and how many more it has made."""
        self._made += tokens
        self._say(text, ends=self.replies.is_cancelled())
        return self.done

    def finish(self, text: str | None = None) -> None:
        if not self.done:
            self._say(self._text() if text is None else text, ends=True)

    def fail(self, message: str, *, is_invalid: bool = False) -> None:
        self.done = True
        self.replies.fail(message, is_invalid=is_invalid)

    def _text(self, *further: int) -> str:
        return self.facts.decoded(self.tokenizer, [*self.tokens, *further])

    def _say(self, text: str, *, ends: bool) -> None:
        if self.done:
            return
        if not ends:
            text = text.rstrip(UNFINISHED)
        if found := [text.index(stop) for stop in self.asked.stops if stop in text]:
            text, ends = text[: min(found)], True
        if ends:
            self.done = True
            self._send(text)
        elif self.asked.stream and (settled := self._settled(text)) > self._sent_characters:
            self._send(text[:settled])

    def _send(self, text: str) -> None:
        piece = text[self._sent_characters :]
        if self.facts.echoes and not self.asked.chat and not self._sent_characters:
            piece = self.content + piece
        self.replies.send(piece, self.tokens[self._sent_tokens :], self._made - self._sent_tokens, self.done)
        self._sent_characters, self._sent_tokens = len(text), self._made

    def _settled(self, text: str) -> int:
        """How much of the text no later token can change, or turn into a stop."""
        if self._is_within_bytes():
            return 0
        tidies = self.facts.decoding.get("clean_up_tokenization_spaces", self.tokenizer.clean_up_tokenization_spaces)
        if tidies:  # it takes the spaces out of "it ' s"
            text = " ".join(text.split(" ")[:-2])
        return len(text) - max((_overlap(text, stop) for stop in self.asked.stops), default=0)

    def _is_within_bytes(self) -> bool:
        """A tokenizer that falls back on bytes decodes a run of them at once, and one bad byte spoils the whole run."""
        for token in reversed(self.tokens):
            if _BYTE_TOKEN.fullmatch(self.tokenizer.convert_ids_to_tokens(token) or ""):
                return True
            if self.facts.decoded(self.tokenizer, [token]):  # a token that is left out does not end the run
                break
        return False


def _overlap(text: str, stop: str) -> int:
    """The length of the longest start of the stop that the text ends with."""
    return next((size for size in range(min(len(stop) - 1, len(text)), 0, -1) if text.endswith(stop[:size])), 0)


def draw_alike(requests: Sequence[Request]) -> bool:
    """Whether they can be one batch, which has one way to sample and one stream of random numbers."""
    first = requests[0].asked
    return all(request.asked.sampling == first.sampling and request.asked.seed is None for request in requests)


def sampling_of(request: Request, config: Mapping[str, Any]) -> dict[str, Any]:
    """The temperature, top_p and top_k that the native call would draw with, under this generation config."""
    return {name: config.get(name, usual) for name, usual in _USUAL_SAMPLING.items()} | {
        **(request.asked.sampling or {})
    }


def looks_ahead(config: Mapping[str, Any]) -> bool:
    """Whether a step of `generate` may hold other tokens than the answer's next one."""
    return "num_beams" in config or "prompt_lookup_num_tokens" in config
