"""What the clients of a chat model send. Each seed gives other questions of the same lengths, so none is cached."""

import random
import sys
from dataclasses import dataclass

from benchmarks.running import EXAMPLES

CLIENTS = 8
SYSTEM = (
    "You are the assistant of a small town's lending library, which has books, films and tools. Members write to you "
    "with notes about what they borrowed, and you reply on behalf of the staff. Be warm, patient and thorough. Take "
    "each of their points in turn, and explain your reasoning in plain words. Never make up opening hours, fees or "
    "names. If a note is unclear, say what you think it means before you answer. End by suggesting something else "
    "that they might enjoy."
)
_ASKING = "Write a long reply."


@dataclass(frozen=True)
class Turn:
    question: str
    max_tokens: int


def single_questions(seed, count=3 * CLIENTS):
    """Talks of one turn: 10 to 200 words, for 16 to 96 new tokens."""
    words, tokens = _spread(10, 200, count, 0), _spread(16, 96, count, 1)
    chance = random.Random(f"single {seed}")
    return [[Turn(_question(chance, length), most)] for length, most in zip(words, tokens, strict=True)]


def conversations(seed, count=CLIENTS):
    """Talks of five turns: each of 10 to 40 words, for 16 to 32 new tokens."""
    words, tokens = _spread(10, 40, 5 * count, 0), _spread(16, 32, 5 * count, 1)
    chance = random.Random(f"conversation {seed}")
    turns = [Turn(_question(chance, length), most) for length, most in zip(words, tokens, strict=True)]
    return [turns[start : start + 5] for start in range(0, len(turns), 5)]


def samples():
    """For the build."""
    return [
        {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": turn.question}]}
        for (turn,) in single_questions("samples", CLIENTS)
    ]


def sentences():
    sys.path.append(str(EXAMPLES))
    from sentences import SENTENCES

    return SENTENCES


def _spread(least, most, count, order):
    even = [least + (most - least) * step // max(1, count - 1) for step in range(count)]
    return random.Random(order).sample(even, count)


def _question(chance, length):
    words = " ".join(chance.choices(sentences(), k=length)).split()
    return " ".join([*words[: length - len(_ASKING.split())], _ASKING])
