"""One request for generated text, whichever engine serves it: its prompt, and its text so far."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .generation_facts import Facts, heard
from .generation_fields import RequestOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, WhisperFeatureExtractor

UNFINISHED = "\ufffd"  # what a tokenizer makes of the first bytes of a character
#: In the version folder of a model whose engine fetches it from the Hub: its `model` and `revision` there.
HUB_FILE = "hub.json"
_USUAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}  # transformers', where a config says nothing
#: Past these a temperature changes no chance, but dividing by it gives NaN. On a GPU, drawing from NaN trips an
#: assertion in the kernel, after which every request to that process fails.
_COLDEST, _HOTTEST = 1e-20, 1e20
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class EngineSetup:
    """What an engine is started with."""

    folder: Path  # the version folder
    stored: Mapping[str, Any]  # the content of generation.json
    facts: Facts
    tokenizer: PreTrainedTokenizerBase
    parameters: Mapping[str, str]  # of the Triton config
    gpu: int | None  # the instance's device, or None for the CPU

    @property
    def threads(self) -> int:
        """0 leaves the count to the engine."""
        return int(self.parameters.get("INTRA_OP_THREAD_COUNT", 0))


class Engine(Protocol):
    """Each generation_ENGINE.py has a class of this name, which is made from an `EngineSetup`."""

    #: Whether it takes requests at any time, from several threads, and so needs no batches from us.
    batches_by_itself: bool

    def can_share(self, requests: Sequence[Request]) -> bool:
        """Whether each of these gets, in one batch, the answer that it gets alone."""

    def run(self, requests: Sequence[Request]) -> None:
        """Generate for one batch, handing each token to its request."""


class Replies(Protocol):
    """The way back to a request's client."""

    def send(self, text: str, tokens: Sequence[int], is_last: bool) -> None: ...
    def fail(self, message: str, *, is_invalid: bool) -> None: ...
    def is_cancelled(self) -> bool: ...


@dataclass(eq=False)
class Request:
    """An engine calls `add` with each new token, until that returns True."""

    content: Any  # the prompt's text, or an audio file's bytes
    options: RequestOptions
    facts: Facts
    tokenizer: PreTrainedTokenizerBase
    replies: Replies
    prompt: Any = ()  # its tokens, or its audio's features
    max_tokens: int = 0
    done: bool = False
    tokens: list[int] = field(default_factory=list)  # without the end token
    _sent_characters: int = 0
    _sent_tokens: int = 0
    _searched: str = ""  # the text that is known to hold no stop

    def prepare(self, extractor: WhisperFeatureExtractor | None) -> None:
        """Read the prompt. Raises ValueError if the model cannot take it."""
        if extractor and self.options.chat:
            raise ValueError("the model takes audio, and no chat. Leave out `chat`.")
        if extractor:
            self.prompt = heard(extractor, self.content)
        else:
            self.prompt = self.facts.encoded(self.tokenizer, self.content, chat=self.options.chat)
        self.max_tokens = self.facts.room(len(self.prompt), self.options.max_tokens)

    def add(self, token: int) -> bool:
        """Take the next token, and say whether the request has ended."""
        if self.done:
            return True
        if token in self.facts.end_tokens:  # unless it is a special token, it is a part of the text
            self._publish([*self.tokens, token], ends=True)
            return True
        self.tokens.append(token)
        try:
            self.facts.refuse_a_second_pass(self.tokens[-2:])
        except ValueError as error:
            self.fail(str(error), is_invalid=True)
            return True
        ends = len(self.tokens) >= self.max_tokens or self.replies.is_cancelled()
        if ends or self.options.stops or self.options.stream:
            self._publish(self.tokens, ends=ends)
        return self.done

    def add_all(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.add(token):
                break

    def finish(self) -> None:
        if not self.done:
            self._publish(self.tokens, ends=True)

    def fail(self, message: str, *, is_invalid: bool = False) -> None:
        self.done = True
        self.replies.fail(message, is_invalid=is_invalid)

    def _publish(self, tokens: Sequence[int], *, ends: bool) -> None:
        """Send what the client may have of these tokens' text. A stop in the text ends the request."""
        text = self.facts.decoded(self.tokenizer, tokens)
        if not ends:
            text = text.rstrip(UNFINISHED)
        stop_positions = self._stops_in(text)
        if stop_positions:
            text = text[: min(stop_positions)]
        if ends or stop_positions:
            self.done = True
            self._send(text)
        elif self.options.stream:
            settled = self._settled_length(text)
            if settled > self._sent_characters:
                self._send(text[:settled])

    def _stops_in(self, text: str) -> list[int]:
        """Where each stop starts. Only the new end is searched, unless the latest token has changed earlier text."""
        searched = len(self._searched) if text.startswith(self._searched) else 0
        self._searched = text
        positions = (text.find(stop, max(0, searched - len(stop) + 1)) for stop in self.options.stops)
        return [position for position in positions if position >= 0]

    def _send(self, text: str) -> None:
        """Send the part of the text, and the tokens, that the client does not have yet."""
        piece = text[self._sent_characters :]
        if self.facts.echoes and not self.options.chat and not self._sent_characters:
            piece = self.content + piece
        self.replies.send(piece, self.tokens[self._sent_tokens :], self.done)
        self._sent_characters = len(text)
        self._sent_tokens = len(self.tokens)

    def _settled_length(self, text: str) -> int:
        """How much of the text no later token can change, or turn into a stop."""
        if self._is_within_bytes():
            return 0
        tidies = self.facts.decoding.get("clean_up_tokenization_spaces", self.tokenizer.clean_up_tokenization_spaces)
        if tidies:  # it takes the spaces out of "it ' s", so the last two words may still change
            text = " ".join(text.split(" ")[:-2])
        unsent = text[self._sent_characters :]  # whatever may start a stop has been held back
        return len(text) - max((_overlap(unsent, stop) for stop in self.options.stops), default=0)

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
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return len(text) - start
        start = text.find(stop[0], start + 1)
    return 0


def draw_alike(requests: Sequence[Request]) -> bool:
    """Whether they can be one batch, which has one way to sample and one stream of random numbers."""
    sampling = requests[0].options.sampling
    return all(request.options.sampling == sampling and request.options.seed is None for request in requests)


class Sampling(NamedTuple):
    temperature: float
    top_p: float
    top_k: int  # 0 keeps every token


def sampling_of(request: Request, config: Mapping[str, Any]) -> Sampling | None:
    """What the native call would draw with, under this generation config. None if the request does not sample."""
    if request.options.sampling is None:
        return None
    chosen = {**_USUAL_SAMPLING, **config, **request.options.sampling}
    temperature = min(max(chosen["temperature"], _COLDEST), _HOTTEST)
    return Sampling(temperature, chosen["top_p"], chosen["top_k"])


def looks_ahead(config: Mapping[str, Any]) -> bool:
    """Whether a step of `generate` may hold other tokens than the answer's next one."""
    return "num_beams" in config or "prompt_lookup_num_tokens" in config
