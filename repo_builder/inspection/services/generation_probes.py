"""What a model that generates text is asked beside the samples: other prompts and lengths, and each field."""

import bisect
import io
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from repo_builder.inspection.services.generation_native import Call
from repo_builder.interfaces import TextGenerator

_TOKENS = 12  # that are compared for a probe
_LONGEST, _LONGEST_IF_SMALL = 1024, 4224  # the tokens in a prompt that is tried
_WORK = 10**11  # tokens times parameters, which a prompt between those two may cost
_TEXTS = {
    "an empty prompt": "",
    "only spaces and line breaks": " \n\t \n",
    "one letter": "a",
    "other scripts": "Grüße aus Київ, 東京 و القاهرة: ",
    "emoji": "🙂🙂🙂 👩‍👩‍👧 🙂🙂",
}
_BAD_FIELDS: dict[str, Any] = {"logprobs": 1, "n": 2, "max_tokens": 0, "temperature": -1.0, "top_p": 2.0, "top_k": -1}


@dataclass(frozen=True)
class Probe:
    """A request, and the native call that it stands for."""

    kind: str
    title: str
    call: Call
    fields: Mapping[str, Any] | None = None  # of the request, if they are not the call's own under the same names
    stops: bool = False  # a stop is added, from the middle of the native answer
    draws: int = 0  # it is sent this often, and the answers are held to their native chances
    is_bad: bool = False  # its one field must be refused by name
    label: Any = field(default=None, compare=False)


def probes(writer: TextGenerator, samples: Sequence[Call]) -> Iterator[Probe]:
    first = replace(samples[0], max_tokens=_TOKENS)
    yield Probe("length", "the first sample, with no max_tokens", replace(first, max_tokens=None))
    yield Probe("length", "the first sample, for one token", replace(first, max_tokens=1))
    if writer.extractor:
        yield from _sounds(writer.extractor.chunk_length)
    else:
        yield from _texts(writer, first)
        yield from _lengths(writer, samples)
    yield from _fields(first)
    yield from _draws(writer, first)


def _sounds(most: int) -> Iterator[Probe]:
    import soundfile

    sounds = {"silence": (1, 0), "a click": (0.05, 1), "long noise": (most, 0.1), "audio past the limit": (most + 1, 0)}
    for title, (seconds, volume) in sounds.items():
        sound = volume * np.random.default_rng(0).uniform(-1, 1, int(8000 * seconds))
        soundfile.write(content := io.BytesIO(), sound, 8000, format="WAV")
        yield Probe("length", title, Call(content.getvalue(), _TOKENS))


def _texts(writer: TextGenerator, first: Call) -> Iterator[Probe]:
    special = "so".join(writer.tokenizer.all_special_tokens[:4])
    for title, text in {**_TEXTS, "special tokens": f"The {special} and"}.items():
        yield Probe("text", title, Call(text.encode(), _TOKENS))
    if writer.tokenizer.chat_template:
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
        yield Probe("text", "the first sample, as a chat", replace(first, chat=True))
        yield Probe("text", "a chat of two turns", Call(json.dumps(messages).encode(), _TOKENS, chat=True))


def _lengths(writer: TextGenerator, samples: Sequence[Call]) -> Iterator[Probe]:
    """A prompt that is a few tokens short of a threshold crosses it while the model writes."""
    facts = writer.facts
    affordable = min(max(_WORK // writer.model.num_parameters(), _LONGEST), _LONGEST_IF_SMALL)
    longest = min(facts.longest_prompt or _LONGEST, affordable)
    lengths = {"a longer prompt": min(48, longest), "a long prompt": longest - 3}
    for name, size in writer.thresholds.items():
        lengths |= {f"a prompt just short of {name}": size - 4, f"a prompt past {name}": size + 8}
    if facts.max_length:
        lengths["a prompt as long as max_length"] = facts.max_length
    words = b" ".join([*(sample.content for sample in samples), b"so the 7 quiet boats left"]).decode().split()
    text = " ".join(random.Random(0).choices(words, k=longest + 8))  # in a cycle, every window would see the same

    def of_length(tokens: int) -> bytes:
        def length(characters: int) -> int:
            return len(writer.tokenizer(facts.prefix + text[:characters], verbose=False)["input_ids"])

        return text[: max(1, bisect.bisect_right(range(len(text)), tokens, key=length) - 1)].encode()

    for tokens, title in {tokens: title for title, tokens in lengths.items() if 0 < tokens <= longest}.items():
        yield Probe("length", title, Call(of_length(tokens), None if tokens == facts.max_length else _TOKENS))
    if facts.longest_prompt and facts.longest_prompt < 300_000:
        repeats = facts.longest_prompt // longest + 1
        yield Probe("length", "a prompt past the context limit", Call(" ".join([text] * repeats).encode(), _TOKENS))


def _fields(first: Call) -> Iterator[Probe]:
    short = replace(first, max_tokens=5)
    yield Probe("scalar", "max_new_tokens", short, {"max_new_tokens": 5})
    yield Probe("scalar", "a temperature of 0", short, {"max_tokens": 5, "temperature": 0.0, "top_p": 0.5, "seed": 1})
    yield Probe("scalar", "a stop", first, stops=True)
    seeded = replace(first, max_tokens=8, seed=7)
    yield Probe("scalar", "a seed, with do_sample", replace(seeded, sampling={}))
    yield Probe("scalar", "a seed, with a temperature", replace(seeded, sampling={"temperature": 1.5, "top_k": 20}))
    for name, value in _BAD_FIELDS.items():
        yield Probe("scalar", f"{name} of {value}", first, {name: value}, is_bad=True)


def _draws(writer: TextGenerator, first: Call) -> Iterator[Probe]:
    """Each has few enough answers to work out the chance of every one. Beams have no such chances."""
    config = writer.config
    if writer.looks_ahead:
        return
    forced = [name for name in ("forced_bos_token_id", "forced_eos_token_id") if name in config]
    # Before a forced end, each answer takes a call of its own.
    few: dict[str, float] = {"top_k": 6} if "forced_eos_token_id" in config else {}
    ways: dict[str, tuple[int, dict[str, float]]] = {
        "a high temperature": (1, {"temperature": 4.0, **few}),
        "the model's own sampling": (1, few),
        "top_p and a low temperature": (1, {"temperature": 0.5, "top_p": 0.75, **few}),
        "top_k, for several tokens": (3, {"temperature": 2.0, "top_k": 2}),
    }
    draws = 64
    if writer.extractor:  # each draw encodes 30 s of audio
        ways, draws = {"top_k, for two tokens": (2, {"temperature": 4.0, "top_k": 2})}, 6
    prompt = first.content if writer.extractor else first.content.decode()[:16].encode()
    for title, (tokens, sampling) in ways.items():
        yield Probe("scalar", f"draws with {title}", Call(prompt, tokens + len(forced), sampling=sampling), draws=draws)
