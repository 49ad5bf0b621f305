"""What every engine must know of a model that generates text: how it reads a prompt, and how much it may write."""

from __future__ import annotations

import base64
import io
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from .request_limits import PastLimit

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from transformers import PreTrainedTokenizerBase, WhisperFeatureExtractor

DEFAULT_TOKENS = 128


@dataclass(frozen=True)
class Facts:
    """It is stored in generation.json."""

    kind: str  # "decoder", "encoder-decoder" or "speech"
    limit: int | None = None  # the tokens in its decoder's context
    encoder_limit: int | None = None
    max_new_tokens: int | None = None  # its own setting
    max_length: int | None = None  # in the place of that: a bound that counts what the decoder starts from too
    #: What the decoder starts from, where None is the language that Whisper detects. A decoder-only model starts from
    #: its prompt, and from these only if that is empty.
    start_tokens: Sequence[int | None] = ()
    #: What Whisper starts from instead, by the code of each language that a request may name.
    start_by_language: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    end_tokens: Sequence[int] = ()
    first_timestamp: int | None = None  # Whisper's tokens are timestamps from this one on
    #: How Whisper's recordings are cut, in samples: a chunk's length, and its overlap on the left and on the right.
    #: With none, it hears a recording in sequence, each time going on from its last timestamp.
    chunking: Sequence[int] = ()
    has_timestamps: bool = False  # it writes them for a short clip too, and may listen again from one
    samples: bool = False  # the `do_sample` of its config
    forces_an_end: bool = False  # where it runs out of tokens, its last is an end token
    # These two are the options of those names. The native model is asked within them too.
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    # The rest is what a pipeline was made with.
    prefix: str = ""
    echoes: bool = False  # its text starts with the prompt
    encoding: Mapping[str, object] = field(default_factory=dict)  # for the tokenizer
    templating: Mapping[str, object] = field(default_factory=dict)  # for its chat template
    continues_chats: bool = False  # it goes on with a last message that is the assistant's
    decoding: Mapping[str, object] = field(default_factory=lambda: {"skip_special_tokens": True})

    @property
    def takes(self) -> str:
        """The name of the input that holds the prompt."""
        return "audio" if self.kind == "speech" else "text_input"

    @property
    def longest_prompt(self) -> int | None:
        if self.kind == "decoder" and self.limit:
            return self.limit - 1
        return self.encoder_limit

    def in_language(self, code: str | None) -> Facts:
        """For a request that may name one. Raises ValueError if the model does not know it."""
        if code is None:
            return self
        if not self.start_by_language:
            raise ValueError("language can be chosen only for a Whisper that knows several. Leave it out.")
        if code not in self.start_by_language:
            raise ValueError(f"language is {code!r:.40}. Choose from: {', '.join(sorted(self.start_by_language))}.")
        return replace(self, start_tokens=self.start_by_language[code])

    def before(self, prompt: int) -> int:
        """How many tokens the decoder has before its first new one, for a prompt of this many."""
        return prompt if self.kind == "decoder" else len(self.start_tokens)

    def wanted(self, prompt: int, asked: int | None) -> int:
        """How many new tokens a prompt of this many would get in a context without a limit."""
        if asked:
            return asked
        if self.max_new_tokens:
            return self.max_new_tokens
        if not self.max_length:
            return DEFAULT_TOKENS
        if self.kind == "speech":  # Whisper does not count its start
            return self.max_length
        if self.before(prompt) >= self.max_length:
            raise ValueError(
                f"the prompt has {prompt} tokens, and the model's max_length is {self.max_length}. Send max_tokens."
            )
        return self.max_length - self.before(prompt)

    def room(self, prompt: int, asked: int | None) -> int:
        """How many new tokens a prompt of this many gets within the context. Raises ValueError if it does not fit."""
        if self.longest_prompt and prompt > self.longest_prompt:
            limit = self.encoder_limit or self.longest_prompt + 1
            advice = "Shorten it." if prompt > limit else "That leaves no room for a new one."
            raise ValueError(f"the prompt has {prompt} tokens, and the model's context limit is {limit}. {advice}")
        takes_any_length = not self.longest_prompt and self.kind != "speech"
        if takes_any_length and self.max_input_tokens and prompt > self.max_input_tokens:
            raise PastLimit(f"the prompt has {prompt} tokens", "max_input_tokens", self.max_input_tokens)
        wanted = self.wanted(prompt, asked)
        if self.limit:
            wanted = min(wanted, self.limit - self.before(prompt))
        if not self.max_output_tokens or wanted <= self.max_output_tokens:
            return wanted
        if asked:
            raise PastLimit(f"max_tokens is {asked}", "max_output_tokens", self.max_output_tokens)
        return self.max_output_tokens

    def encoded(
        self, tokenizer: PreTrainedTokenizerBase, text: str, *, chat: bool = False, tools: Sequence[object] = ()
    ) -> list[int]:
        """With `chat`, the text is a user's message, or a JSON list of messages."""
        if chat:
            ids = self._encoded_chat(tokenizer, messages_in(text), tools)
        else:
            ids = tokenizer(self.prefix + text, **{"verbose": False, **self.encoding})["input_ids"]
        if not ids and self.kind == "decoder":
            ids = [token for token in self.start_tokens if token is not None]
        if not ids:
            raise ValueError("the prompt is empty, and the model has no token to start from. Send some text.")
        return list(ids)

    def _encoded_chat(
        self, tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, object]], tools: Sequence[object]
    ) -> list[int]:
        if not tokenizer.chat_template:
            raise ValueError("the model has no chat template. Leave out `chat`.")
        continues = self.continues_chats and messages[-1]["role"] == "assistant"
        settings: dict[str, object] = {"continue_final_message": continues}
        settings |= {name: value for name, value in self.encoding.items() if name != "add_special_tokens"}
        settings |= self.templating
        if tools:
            if not shows_tools(tokenizer, messages, tools):
                raise ValueError("the model's chat template has no place for tools. Leave them out.")
            settings["tools"] = tools
        settings["add_generation_prompt"] = not settings["continue_final_message"]
        return list(tokenizer.apply_chat_template(messages, return_dict=True, **settings)["input_ids"])

    def decoded(self, tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
        return str(tokenizer.decode(list(tokens), **self.decoding))

    def heard_at_once(self, extractor: WhisperFeatureExtractor) -> int:
        """In samples."""
        return int(self.chunking[0] if self.chunking else extractor.n_samples)

    def is_long(self, extractor: WhisperFeatureExtractor, content: bytes) -> bool:
        """Whether an audio file holds more than that, by its header."""
        import soundfile

        header = soundfile.info(io.BytesIO(audio_file(content)))
        return bool(header.frames * extractor.sampling_rate > self.heard_at_once(extractor) * header.samplerate)

    def is_recording(self, extractor: WhisperFeatureExtractor | None, content: bytes) -> bool:
        """Whether it may take Whisper more than one pass."""
        return extractor is not None and (self.has_timestamps or self.is_long(extractor, content))

    def refuse_a_second_pass(self, tokens: Sequence[int]) -> None:
        """After two timestamps in a row, transformers has Whisper listen again from there. No engine here does."""
        if self.first_timestamp and any(min(pair) >= self.first_timestamp for pair in itertools.pairwise(tokens)):
            raise ValueError("Whisper would transcribe this audio in several passes, which is not served. Cut it.")


def messages_in(text: str) -> list[dict[str, object]]:
    """A chat's messages: the JSON list that the text is, or else the text as one message from the user."""
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError):
        messages = None
    if isinstance(messages, list) and messages and all(isinstance(one, dict) and "role" in one for one in messages):
        return messages
    return [{"role": "user", "content": text}]


def shows_tools(tokenizer: PreTrainedTokenizerBase, messages: Sequence[object], tools: Sequence[object]) -> bool:
    """A template that knows nothing of tools drops them without a word."""
    with_tools = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    return bool(with_tools != tokenizer.apply_chat_template(messages, tokenize=False))


def is_templated(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    """Whether a prompt is what the chat template writes, which has all its special tokens already."""
    if not tokenizer.chat_template:
        return False
    if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
        return True
    chat = [{"role": "user", "content": "a"}]
    asking = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    cue = asking.removeprefix(tokenizer.apply_chat_template(chat, tokenize=False))
    return bool(cue) and text.endswith(cue)


def audio_file(content: bytes) -> bytes:
    """It is given as it is or, since JSON has no bytes, in base64."""
    if not content.isascii():
        return content
    try:
        return base64.b64decode(content)
    except ValueError:
        raise ValueError("audio is not a file that can be decoded. Send a WAV, FLAC, OGG or MP3 file.") from None


def waveform(extractor: WhisperFeatureExtractor, content: bytes) -> NDArray[np.float32]:
    """The sound in an audio file."""
    from .hub_stages import decoded_audio

    sound: NDArray[np.float32] = decoded_audio(audio_file(content), extractor.sampling_rate)
    return sound


def heard(extractor: WhisperFeatureExtractor, content: bytes) -> NDArray[np.float32]:
    """An audio file's features."""
    sound = waveform(extractor, content)
    batch = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")
    features: NDArray[np.float32] = batch["input_features"][0]
    return features
