"""One request for generated text, whichever engine serves it: its prompt, and its text so far."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .generation_facts import Facts, heard, is_templated
from .generation_fields import RequestOptions
from .generation_steering import Logprob, Steering

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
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

    @property
    def max_requests(self) -> int:
        """How many run at once."""
        return int(self.parameters.get("max_requests", 32))


class Engine(Protocol):
    """Each generation_ENGINE.py has a class of this name, which is made from an `EngineSetup`."""

    #: Whether it takes requests at any time, from several threads, and so needs no batches from us.
    batches_by_itself: bool

    def can_share(self, requests: Sequence[Request]) -> bool:
        """Whether each of these gets, in one batch, the answer that it gets alone."""

    def run(self, requests: Sequence[Request]) -> None:
        """Generate for one batch, handing each token to its request."""


@dataclass(frozen=True)
class Piece:
    """One response to a request."""

    text: str
    tokens: Sequence[int]
    logprobs: Sequence[Logprob]  # of those tokens, if they were asked for
    prompt_tokens: int | None  # None for audio
    finish_reason: str | None  # "stop" or "length", in the last response only


class Replies(Protocol):
    """The way back to a request's client."""

    def send(self, piece: Piece) -> None: ...
    def fail(self, message: str, *, is_invalid: bool) -> None: ...
    def is_cancelled(self) -> bool: ...


@dataclass(eq=False)
class Request:
    """An engine calls `add` with each new token, until that returns True.

    If the request `needs_scores`, the engine chooses each token from what `steered` makes of that step's scores.
    """

    content: Any  # the prompt's text, or an audio file's bytes
    options: RequestOptions
    facts: Facts
    tokenizer: PreTrainedTokenizerBase
    replies: Replies
    prompt: Any = ()  # its tokens, or its audio's features
    max_tokens: int = 0
    is_recording: bool = False  # audio that may take several passes, which `Recordings` prepares when its turn comes
    done: bool = False
    tokens: list[int] = field(default_factory=list)  # without the end token
    _sent_characters: int = 0
    _sent_tokens: int = 0
    _searched: str = ""  # the text that is known to hold no stop
    _steering: Steering | None = None

    @property
    def needs_scores(self) -> bool:
        return bool(self.options.scored_fields)

    def prepare(self, extractor: WhisperFeatureExtractor | None) -> None:
        """Read the prompt. Raises ValueError if the model cannot take it."""
        if extractor and self.options.chat:
            raise ValueError("the model takes audio, and no chat. Leave out `chat`.")
        if self.needs_scores and self.facts.kind != "decoder":
            raise ValueError(f"only a decoder-only model takes {self.options.scored_fields[0]}. Leave it out.")
        self.facts = self.facts.in_language(self.options.language)
        self.is_recording = self.facts.is_recording(extractor, self.content)
        if not extractor:
            self.prompt = self._prompt_tokens()
        elif not self.is_recording:
            self.prompt = heard(extractor, self.content)
        self.max_tokens = self.facts.room(len(self.prompt), self.options.max_tokens)
        if self.needs_scores:
            self._steering = Steering(self.options, self.tokenizer, self.facts.end_tokens)
        if self.options.json_schema is not None:  # tidying the spaces would change the strings within it
            self.facts = replace(self.facts, decoding={**self.facts.decoding, "clean_up_tokenization_spaces": False})

    def _prompt_tokens(self) -> list[int]:
        options = self.options
        if options.may_be_templated and not options.chat and is_templated(self.tokenizer, self.content):
            return list(self.tokenizer(self.content, add_special_tokens=False, verbose=False)["input_ids"])
        return self.facts.encoded(self.tokenizer, self.content, chat=options.chat, tools=options.tools)

    def steered(self, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        """The scores to choose the next token from. Raises ValueError if the request leaves none to choose.

        `scores` are of every token: after the model's own penalties and bans, and before any temperature or filter.
        """
        assert self._steering
        if self.facts.forces_an_end and self._is_at_the_last_step():
            return scores
        return self._steering.steered(scores)

    def _is_at_the_last_step(self) -> bool:
        return len(self.tokens) == self.max_tokens - 1

    def add(self, token: int) -> bool:
        """Take the next token, and say whether the request has ended."""
        if self.done:
            return True
        if token in self.facts.end_tokens:
            self._end_with(token)
            return True
        self.tokens.append(token)
        try:
            self.facts.refuse_a_second_pass(self.tokens[-2:])
            if self._steering:
                self._steering.take(token)
        except ValueError as error:
            self.fail(str(error), is_invalid=True)
            return True
        if (self._steering and self._steering.is_complete) or self.replies.is_cancelled():
            self._publish(self.tokens, "stop")
        elif len(self.tokens) >= self.max_tokens:
            self._publish(self.tokens, "length")
        elif self.options.stops or self.options.stream:
            self._publish(self.tokens, None)
        return self.done

    def _end_with(self, end_token: int) -> None:
        """Unless it is a special token, it is a part of the text. It is no part of a JSON value."""
        is_forced = self.facts.forces_an_end and self._is_at_the_last_step()
        tokens = [*self.tokens, end_token] if self.options.json_schema is None else self.tokens
        self._publish(tokens, "length" if is_forced else "stop")

    def add_all(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.add(token):
                break

    def finish(self) -> None:
        if not self.done:
            self._publish(self.tokens, "stop")

    def end_with_text(self, text: str, tokens: Sequence[int], finish_reason: str) -> None:
        """For a recording, whose text is joined from several passes."""
        self.tokens = list(tokens)
        self._publish_text(text, finish_reason)

    def fail(self, message: str, *, is_invalid: bool = False) -> None:
        self.done = True
        self.replies.fail(message, is_invalid=is_invalid)

    def _publish(self, tokens: Sequence[int], finish_reason: str | None) -> None:
        self._publish_text(self.facts.decoded(self.tokenizer, tokens), finish_reason)

    def _publish_text(self, text: str, finish_reason: str | None) -> None:
        """Send what the client may have of the text so far. A stop in it ends the request."""
        if not finish_reason:
            text = text.rstrip(UNFINISHED)
        if stop_positions := self._stops_in(text):
            text = text[: min(stop_positions)]
            finish_reason = "stop"
        if finish_reason:
            self.done = True
            self._send(text, finish_reason)
        elif self.options.stream:
            settled = self._settled_length(text)
            if settled > self._sent_characters:
                self._send(text[:settled], None)

    def _stops_in(self, text: str) -> list[int]:
        """Where each stop starts. Only the new end is searched, unless the latest token has changed earlier text."""
        searched = len(self._searched) if text.startswith(self._searched) else 0
        self._searched = text
        positions = (text.find(stop, max(0, searched - len(stop) + 1)) for stop in self.options.stops)
        return [position for position in positions if position >= 0]

    def _echoes(self) -> bool:
        if self.options.chat or self.facts.kind == "speech":
            return False
        return self.facts.echoes if self.options.echo is None else self.options.echo

    def _send(self, text: str, finish_reason: str | None) -> None:
        """Send the part of the text, and the tokens, that the client does not have yet."""
        new_text = text[self._sent_characters :]
        if self._echoes() and not self._sent_characters:
            new_text = self.content + new_text
        logprobs = self._steering.logprobs[self._sent_tokens :] if self._steering else []
        prompt_tokens = None if self.facts.kind == "speech" else len(self.prompt)
        self.replies.send(Piece(new_text, self.tokens[self._sent_tokens :], logprobs, prompt_tokens, finish_reason))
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


def hear_alike(requests: Sequence[Request]) -> bool:
    """Whether they name one language, or none. Naming one can lengthen Whisper's start, which a batch shares."""
    return len({request.options.language for request in requests}) == 1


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
    return any(name in config for name in ("num_beams", "prompt_lookup_num_tokens", "return_timestamps"))
