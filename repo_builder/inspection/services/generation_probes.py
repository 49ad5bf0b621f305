"""What a model that generates text is asked beside the samples: other prompts and lengths, and each field."""

import bisect
import io
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from repo_builder.inspection.services import generation_recordings
from repo_builder.inspection.services.generation_native import Call
from repo_builder.interfaces import TextGenerator

_TOKENS = 12  # that are compared for a probe
_LONGEST, _LONGEST_IF_SMALL = 1024, 4224  # the tokens in a prompt that is tried
_WORK = 10**11  # tokens times parameters, which a prompt between those two may cost
_START_TOKENS = 75  # that some prompts share
_TEXTS = {
    "an empty prompt": "",
    "only spaces and line breaks": " \n\t \n",
    "one letter": "a",
    "other scripts": "Grüße aus Київ, 東京 و القاهرة: ",
    "emoji": "🙂🙂🙂 👩‍👩‍👧 🙂🙂",
}
_BAD_FIELDS: dict[str, float] = {"logprobs": 1, "n": 2, "max_tokens": 0, "temperature": -1.0, "top_p": 2.0, "top_k": -1}
_WIDE_SAMPLING: dict[str, dict[str, float]] = {
    "top_p over every token": {"top_p": 0.9, "top_k": 0},
    "a large top_k": {"top_k": 10_000},
}


@dataclass(frozen=True)
class Probe:
    """A request, and the native call that it stands for."""

    kind: str
    title: str
    call: Call
    fields: Mapping[str, float] | None = None  # of the request, if they are not the call's own under the same names
    stops: bool = False  # a stop is added, from the middle of the native answer
    draws: int = 0  # it is sent this often, and the answers are held to their native chances
    is_bad: bool = False  # its one field must be refused by name
    shares_a_start: bool = False  # with the others that do, of which the first is the start itself
    next_turn: bytes = b""  # the prompt goes on with the native answer, and then with this
    label: object = field(default=None, compare=False)


def probes(generator: TextGenerator, samples: Sequence[Call]) -> Iterator[Probe]:
    first = replace(samples[0], max_tokens=_TOKENS)
    yield Probe("length", "the first sample, with no max_tokens", replace(first, max_tokens=None))
    yield Probe("length", "the first sample, for one token", replace(first, max_tokens=1))
    if generator.extractor:
        yield from _sounds(generator.extractor.chunk_length)
        for title, content in generation_recordings.recordings(generator, [sample.content for sample in samples]):
            yield Probe("length", title, Call(content, _TOKENS))
    else:
        yield from _texts(generator, first)
        yield from _lengths(generator, samples)
    if generator.facts.kind == "decoder":
        yield from _shared_starts(generator, samples)
    yield from _fields(generator, first)
    yield from _draws(generator, first)


def _sounds(longest_seconds: int) -> Iterator[Probe]:
    import soundfile

    sounds = {  # the seconds and the volume of each
        "silence": (1, 0),
        "a click": (0.05, 1),
        "long noise": (longest_seconds, 0.1),
    }
    for title, (seconds, volume) in sounds.items():
        sound = volume * np.random.default_rng(0).uniform(-1, 1, int(8000 * seconds))
        file = io.BytesIO()
        soundfile.write(file, sound, 8000, format="WAV")
        yield Probe("length", title, Call(file.getvalue(), _TOKENS))


def _texts(generator: TextGenerator, first: Call) -> Iterator[Probe]:
    special = "so".join(generator.tokenizer.all_special_tokens[:4])
    for title, text in {**_TEXTS, "special tokens": f"The {special} and"}.items():
        yield Probe("text", title, Call(text.encode(), _TOKENS))
    if generator.tokenizer.chat_template:
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
        yield Probe("text", "the first sample, as a chat", replace(first, chat=True))
        yield Probe("text", "a chat of two turns", Call(json.dumps(messages).encode(), _TOKENS, chat=True))


def _lengths(generator: TextGenerator, samples: Sequence[Call]) -> Iterator[Probe]:
    """A prompt that is a few tokens short of a threshold crosses it while the model writes."""
    facts = generator.facts
    affordable = min(max(_WORK // generator.model.num_parameters(), _LONGEST), _LONGEST_IF_SMALL)
    longest = min(facts.longest_prompt or _LONGEST, affordable)
    lengths = {"a longer prompt": min(48, longest), "a long prompt": longest - 3}
    for name, size in generator.thresholds.items():
        lengths |= {f"a prompt just short of {name}": size - 4, f"a prompt past {name}": size + 8}
    if facts.max_length:
        lengths["a prompt as long as max_length"] = facts.max_length
    text = _random_words(samples, longest + 8, seed=0)
    titles = {tokens: title for title, tokens in lengths.items() if 0 < tokens <= longest}  # one for each length
    for tokens, title in titles.items():
        max_tokens = None if tokens == facts.max_length else _TOKENS
        yield Probe("length", title, Call(_cut(generator, text, tokens), max_tokens))
    if facts.longest_prompt and facts.longest_prompt < 300_000:
        repeats = facts.longest_prompt // longest + 1
        yield Probe("length", "a prompt past the context limit", Call(" ".join([text] * repeats).encode(), _TOKENS))


def _random_words(samples: Sequence[Call], words: int, seed: int) -> str:
    """In a cycle, every window would see the same."""
    known = b" ".join([*(sample.content for sample in samples), b"so the 7 quiet boats left"]).decode().split()
    return " ".join(random.Random(seed).choices(known, k=words))


def _cut(generator: TextGenerator, text: str, tokens: int) -> bytes:
    """The longest start of the text that has at most this many tokens."""

    def length(characters: int) -> int:
        return len(generator.tokenizer(generator.facts.prefix + text[:characters], verbose=False)["input_ids"])

    return text[: max(1, bisect.bisect_right(range(len(text)), tokens, key=length) - 1)].encode()


def _shared_starts(generator: TextGenerator, samples: Sequence[Call]) -> Iterator[Probe]:
    """For an engine that keeps what it has computed, in blocks of 16 or 32 tokens. The start ends within one."""
    tokens = min(_START_TOKENS, (generator.facts.longest_prompt or _LONGEST) // 2)
    words = _random_words(samples, tokens, seed=1)
    start = _cut(generator, f"A {words}", tokens)
    prompts = {
        "that prompt, going on one way": start + b" and so we",
        "that prompt, going on another way": start + b", but not 7",
        "that prompt, with another first word": b"I" + start[1:],
        "half of that prompt, with another end": _cut(generator, start.decode(), tokens * 2 // 3) + b" is what",
    }
    yield Probe("text", "a prompt that others start with", Call(start, 1), shares_a_start=True)
    for title, prompt in prompts.items():
        yield Probe("text", title, Call(prompt, _TOKENS), shares_a_start=True)
    earlier_turn = Call(prompts["that prompt, going on one way"], _TOKENS)
    yield Probe("text", "a turn after that prompt's answer", earlier_turn, shares_a_start=True, next_turn=b" Why?")


def _fields(generator: TextGenerator, first: Call) -> Iterator[Probe]:
    short = replace(first, max_tokens=5)
    yield Probe("scalar", "max_new_tokens", short, {"max_new_tokens": 5})
    yield Probe("scalar", "a temperature of 0", short, {"max_tokens": 5, "temperature": 0.0, "top_p": 0.5, "seed": 1})
    if not generator.facts.has_timestamps:  # its text is then cut at the stop, and its tokens are not
        yield Probe("scalar", "a stop", first, stops=True)
    seeded = replace(first, max_tokens=8, seed=7)
    yield Probe("scalar", "a seed, with do_sample", replace(seeded, sampling={}))
    yield Probe("scalar", "a seed, with a temperature", replace(seeded, sampling={"temperature": 1.5, "top_k": 20}))
    if not generator.extractor:  # CTranslate2's Whisper refuses top_p
        # On a GPU, an engine's kernels may take fewer tokens than a whole vocabulary.
        for name, sampling in _WIDE_SAMPLING.items():
            yield Probe("scalar", f"a seed, with {name}", replace(seeded, sampling=sampling))
    for name, value in _BAD_FIELDS.items():
        yield Probe("scalar", f"{name} of {value}", first, {name: value}, is_bad=True)


def _draws(generator: TextGenerator, first: Call) -> Iterator[Probe]:
    """Each has few enough answers to work out the chance of every one. Beams have no such chances."""
    config = generator.config
    if generator.looks_ahead:
        return
    forced = [name for name in ("forced_bos_token_id", "forced_eos_token_id") if name in config]
    if generator.extractor:  # each draw encodes 30 s of audio
        call = Call(first.content, 2 + len(forced), sampling={"temperature": 4.0, "top_k": 2})
        yield Probe("scalar", "draws with top_k, for two tokens", call, draws=6)
        return
    narrowing: dict[str, float] = {}
    if "forced_eos_token_id" in config:  # before a forced end, each answer takes a native call of its own
        narrowing["top_k"] = 6
    ways: dict[str, tuple[int, dict[str, float]]] = {  # the new tokens and the sampling of each
        "a high temperature": (1, {"temperature": 4.0, **narrowing}),
        "the model's own sampling": (1, narrowing),
        "top_p and a low temperature": (1, {"temperature": 0.5, "top_p": 0.75, **narrowing}),
        "top_k, for several tokens": (3, {"temperature": 2.0, "top_k": 2}),
    }
    prompt = first.content.decode()[:16].encode()
    for title, (tokens, sampling) in ways.items():
        yield Probe("scalar", f"draws with {title}", Call(prompt, tokens + len(forced), sampling=sampling), draws=64)
