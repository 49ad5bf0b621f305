"""Requests for the gate, from what a Hugging Face model holds: its limits, its vocabulary and its prompts."""

from __future__ import annotations

import bisect
import io
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from repo_builder.runtime.rows import join
from repo_builder.runtime.structure import Arrays
from repo_builder.sources.hub.samples import as_file

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LONGEST = 8192  # tokens. Attention over more takes more memory than a build can count on.
_CHEAP = 1024  # up to here, a limit gets further probes
_WORDS = 24
_FAR_TOO_LONG = 40  # bytes for each token that the model keeps
Titled = tuple[str, Arrays]


def _with(row: Arrays, **values: str | bytes) -> Arrays:
    """A request of one row, with these values in the place of its own."""
    encoded = {name: value.encode() if isinstance(value, str) else value for name, value in values.items()}
    return {**row, **{name: np.array([value], object) for name, value in encoded.items()}}


@dataclass(frozen=True)
class TextProbes:
    """Given one row of a sample, it makes requests from a tokenizer's vocabulary and at the model's limits."""

    tokenizer: PreTrainedTokenizerBase
    limits: Mapping[int, str]  # numbers of tokens, each with the name of its setting
    prompt: str = ""  # that goes before a text, unless the request names another
    adds_special_tokens: bool = True
    is_cut: bool = False  # no more tokens than the highest of `limits` reach the network

    def __call__(self, row: Arrays) -> Iterator[Titled]:
        words = self._words()
        yield from self._vocabulary(row, words)
        yield from self._lengths(row, words)

    @property
    def notes(self) -> tuple[str, ...]:
        if max(self.limits, default=0) <= LONGEST:
            return ()
        return (f"It takes texts of over {LONGEST} tokens, and the gate tries none that long.",)

    def _words(self) -> list[str]:
        """Some from all over the vocabulary, with its first and its last."""
        ids = sorted(set(self.tokenizer.get_vocab().values()) - set(self.tokenizer.all_special_ids))
        chosen = [*ids[:1], *ids[-1:], *random.Random(0).sample(ids, min(len(ids), 8 * _WORDS))]
        words = [self.tokenizer.decode([number]).strip() for number in chosen]
        return [word for word in words if word] or ["a"]

    def _vocabulary(self, row: Arrays, words: Sequence[str]) -> Iterator[Titled]:
        special = [*self.tokenizer.all_special_tokens, *self.tokenizer.get_added_vocab()]
        special = list(dict.fromkeys(special))[:_WORDS]
        some = " ".join(words[:8])
        sample = row["text"][0].decode()
        texts = {
            "words of the vocabulary": some,
            "words of the vocabulary in capitals": f"{some.upper()} \u0130\u1e9e\u03a3 {sample.title()}",
            "words of the vocabulary with no spaces": "".join(words[:8]),
            "words of the vocabulary with odd spaces": " " + "  \t\n\xa0".join(words[8:12]) + " ",
        }
        if special:
            texts["its special tokens among words"] = " ".join(itertools.chain(*zip(words, special, strict=False)))
            texts["its special tokens in the other case"] = "".join(special).swapcase()
        if padding := self.tokenizer.pad_token:
            texts["its padding token at both ends"] = f"{padding}{sample}{padding}"
        for title, text in texts.items():
            yield f"a text of {title}", _with(row, text=text)
        if "text_pair" in row:
            yield "a pair of empty texts", _with(row, text="", text_pair="")

    def _lengths(self, row: Arrays, words: Sequence[str]) -> Iterator[Titled]:
        limits = {limit: name for limit, name in sorted(self.limits.items()) if limit <= LONGEST}
        for limit, name in limits.items():
            shortest = limit - 1 if limit <= _CHEAP else limit
            for length in range(shortest, limit + 2):
                yield f"a text of {length} tokens, where {name} is {limit}", self._of_length(row, words, length)
            if limit <= _CHEAP:
                longer = self._of_length(row, words, limit + 2)
                yield f"a short text beside one over {name}, which is {limit}", join([row, longer])
        if limits and max(limits) <= _CHEAP:
            length = 2 * max(limits) + 3
            longer = self._of_length(row, words, length)
            yield f"a text of {length} tokens", longer
            if "text_pair" in row:
                yield "a pair of texts that are both too long", _with(longer, text_pair=longer["text"][0])
            if self.is_cut:  # the server tokenises only the start of this one
                repeats = 1 + _FAR_TOO_LONG * max(limits) // len(longer["text"][0])
                yield "a text that is far too long", _with(longer, text=b" ".join([longer["text"][0]] * repeats))

    def _of_length(self, row: Arrays, words: Sequence[str], length: int) -> Arrays:
        """With its prompt, its pair and its special tokens, the text comes to this many tokens."""
        drawn = random.Random(length).choices(words, k=length)
        pair = words[0] if "text_pair" in row else None

        def tokens(chosen: Sequence[str]) -> int:
            settings = {"add_special_tokens": self.adds_special_tokens, "verbose": False}
            return len(self.tokenizer(self.prompt + " ".join(chosen), pair, **settings)["input_ids"])

        # A word may be several tokens. So the last few are words of one.
        fitting = bisect.bisect_right(range(1, length + 1), length, key=lambda count: tokens(drawn[:count]))
        chosen = drawn[:fitting]
        single = next((word for word in words if tokens(["a", word]) == tokens(["a"]) + 1), words[0])
        missing = length - tokens(chosen)
        request = _with(row, text=" ".join(chosen + [single] * missing))
        if pair is None:
            return request
        return _with(request, text_pair=pair)


def choice_probes(row: Arrays, choices: Mapping[str, Sequence[str]]) -> Iterator[Titled]:
    """Each prompt or task that a request can name: before a text, no text and a long one, and beside another."""
    long = b" ".join([row["text"][0]] * 12)
    for name, values in choices.items():
        for value, other in zip(values, [*values[1:], values[0]], strict=True):
            chosen = _with(row, **{name: value})
            yield f"{name} {value}", chosen
            yield f"{name} {value} with an empty text", _with(chosen, text="")
            yield f"{name} {value} with a short text and a long one", join([chosen, _with(chosen, text=long)])
            yield f"{name} {value} beside {other}", join([chosen, _with(row, **{name: other})])
    if len(choices) > 1:  # as encode_query and encode_document name a prompt and a task
        for value in sorted(set.intersection(*map(set, choices.values()))):
            yield f"{' and '.join(choices)} {value}", _with(row, **dict.fromkeys(choices, value))


def image_probes(row: Arrays) -> Iterator[Titled]:
    """Files whose colours or orientation must be changed before a processor sees them, and odd sizes."""
    from PIL import ExifTags, Image

    image = Image.open(io.BytesIO(row["image"][0])).convert("RGB")
    image.thumbnail((512, 512))
    for mode, words in {"L": "grey", "RGBA": "with transparency", "P": "with a palette"}.items():
        yield f"an image {words}", _with(row, image=as_file(image.convert(mode)))
    for size in ((3, 3), (40, 130)):  # a side of 3 can be taken for the channels
        yield f"an image of {size[0]} by {size[1]} pixels", _with(row, image=as_file(image.resize(size)))
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6  # a quarter turn
    content = io.BytesIO()
    image.save(content, "JPEG", exif=tags)
    yield "an image that its EXIF data turns", _with(row, image=content.getvalue())


def audio_probes(row: Arrays, rate: int) -> Iterator[Titled]:
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (3 * rate, 2))
    short, long = (_with(row, audio=as_file(noise[:length, 0], rate)) for length in (rate // 5, 3 * rate))
    yield "a short clip beside a long one", join([short, long])
    yield "a clip in stereo, at another rate", _with(row, audio=as_file(noise[:rate], rate * 3 // 2))
