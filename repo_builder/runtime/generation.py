"""One request for generated text, whichever engine serves it: its settings, its prompt, and its text so far."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

UNFINISHED = "\ufffd"  # what a tokenizer makes of the first bytes of a character
#: Each optional input, with its type.
SETTINGS = {
    "max_tokens": "int32",
    "temperature": "float32",
    "top_p": "float32",
    "seed": "int64",
    "stop": "object",
    "stream": "bool",
    "chat": "bool",
    "return_num_output_tokens": "bool",
    "return_token_ids": "bool",
}


@dataclass(frozen=True)
class Facts:
    """What serving must know of the model. It is stored as generation.json."""

    kind: str  # "decoder", "encoder-decoder" or "speech"
    limit: int | None  # the tokens in its context
    max_tokens: int  # for a request that states none
    max_length: int | None = None  # in the place of that: a bound that counts the prompt too
    end_tokens: Sequence[int] = ()
    forces_end: bool = False  # the last token that it may make is always an end token

    @property
    def takes(self) -> str:
        return "audio" if self.kind == "speech" else "text_input"

    def room(self, prompt: int, asked: int | None) -> int:
        """How many new tokens a prompt of this many gets."""
        before = {"decoder": prompt, "encoder-decoder": 1, "speech": 4}[self.kind]
        if self.limit and self.kind != "speech" and prompt > self.limit - (self.kind == "decoder"):
            advice = "Shorten it." if prompt > self.limit else "That leaves no room for a new one."
            raise ValueError(f"the prompt has {prompt} tokens, and the model's context limit is {self.limit}. {advice}")
        asked = asked or (max(1, self.max_length - before) if self.max_length else self.max_tokens)
        return min(asked, self.limit - before) if self.limit else asked


def encoded(tokenizer: Any, text: str, *, chat: bool = False) -> list[int]:
    """With `chat`, the text is a user's message, or a JSON list of messages."""
    text = templated(tokenizer, text) if chat else text
    ids: list[int] = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
    start = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), None)
    if not ids and start is None:
        raise ValueError("the prompt is empty, and the model has no token to start from. Send some text.")
    return ids or [start or 0]


def templated(tokenizer: Any, text: str) -> str:
    import json

    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template. Leave out `chat`.")
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError):
        messages = None
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
        messages = [{"role": "user", "content": text}]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def heard(extractor: Any, content: bytes) -> Any:
    """The features of an audio file, given as it is or, since JSON has no bytes, in base64."""
    import soundfile

    from .hub_stages import decoded_audio

    try:
        content = base64.b64decode(content) if content.isascii() else content
        seconds = soundfile.info(io.BytesIO(content)).duration
    except (ValueError, RuntimeError):
        raise ValueError("audio is not a file that can be decoded. Send a WAV, FLAC, OGG or MP3 file.") from None
    if seconds > extractor.chunk_length:
        raise ValueError(f"the audio has {seconds:.1f} s, and the model's limit is {extractor.chunk_length}. Cut it.")
    rate = extractor.sampling_rate
    return extractor(decoded_audio(content, rate), sampling_rate=rate, return_tensors="np")["input_features"][0]


@dataclass(eq=False)
class Request:
    """An engine calls `add` with each new token, until that returns True."""

    given: Mapping[str, Any]
    facts: Facts
    tokenizer: Any
    send: Callable[[str, Sequence[int], int, bool], None]  # text, its tokens, their number, and whether it is the last
    is_cancelled: Callable[[], bool]
    prompt: Any = ()  # its tokens, or its audio's features
    max_tokens: int = 0
    done: bool = False
    tokens: list[int] = field(default_factory=list)
    _made: int = 0
    _sent: tuple[int, int] = (0, 0)  # characters and tokens

    def __post_init__(self) -> None:
        given = self.given
        self.temperature, self.top_p = float(given.get("temperature", 0)), float(given.get("top_p", 1))
        if "temperature" not in given and self.top_p < 1:
            self.temperature = 1.0
        self.seed = int(given["seed"]) if "seed" in given and self.temperature else None
        stops = given.get("stop", ())
        self._stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1 and int(given.get("max_tokens", 1)) > 0):
            raise ValueError("max_tokens must be 1 or more, temperature 0 or more, and top_p above 0 and at most 1.")

    def prepare(self, extractor: Any) -> None:
        content = self.given[self.facts.takes]
        chat = bool(self.given.get("chat"))
        self.prompt = heard(extractor, content) if extractor else encoded(self.tokenizer, content, chat=chat)
        self.max_tokens = (
            self.facts.room(len(self.prompt), int(self.given.get("max_tokens", 0))) - self.facts.forces_end
        )
        if not self.max_tokens:
            self.finish()

    def add(self, token: int) -> bool:
        if self.done:
            return True
        if token not in self.facts.end_tokens:
            self.tokens.append(token)
            self._made += 1
        ends = token in self.facts.end_tokens or self._made >= self.max_tokens or self.is_cancelled()
        if ends or self._stops or self.given.get("stream"):
            self._say(self._text(), ends=ends)
        return self.done

    def add_text(self, text: str, tokens: int) -> bool:
        """For an engine that gives no tokens: its whole text so far, and how many more it has made."""
        self._made += tokens
        self._say(text, ends=self.is_cancelled())
        return self.done

    def finish(self, text: str | None = None) -> None:
        self._say(self._text() if text is None else text, ends=True)

    def _text(self) -> str:
        return str(self.tokenizer.decode(self.tokens, skip_special_tokens=True))

    def _say(self, text: str, *, ends: bool) -> None:
        if self.done:
            return
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            text, ends = text[: min(found)], True
        characters, tokens = self._sent
        settled = len(text) if ends else self._settled(text)
        if ends or (self.given.get("stream") and settled > characters):
            self.done, self._sent = ends, (settled, self._made)
            self.send(text[characters:settled], self.tokens[tokens:], self._made - tokens, ends)

    def _settled(self, text: str) -> int:
        """How much of the text no later token can change, or turn into a stop."""
        text = text.rstrip(UNFINISHED)
        if getattr(self.tokenizer, "clean_up_tokenization_spaces", False):  # it takes the spaces out of "it ' s"
            text = " ".join(text.split(" ")[:-2])
        started = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return len(text) - max(started, default=0)
