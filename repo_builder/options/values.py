"""Read an option's value, as typed or as given from Python. A converter raises ValueError with what it expected."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar, cast

from repo_builder.errors import UsageError

T = TypeVar("T")
Number = TypeVar("Number", int, float)

HUB = "hf:"
#: Each with the other names that Hugging Face has for it.
TASKS = {
    "embeddings": ("embedding", "feature-extraction", "sentence-similarity"),
    "sparse-embeddings": ("sparse-embedding", "sparse"),
    "image-embeddings": ("image-embedding", "image-feature-extraction"),
    "image-text-embeddings": ("clip", "siglip"),
    "reranking": ("rerank", "text-ranking"),
    "text-classification": ("sentiment-analysis",),
    "zero-shot-classification": ("zero-shot",),
    "image-classification": (),
    "token-classification": ("ner",),
    "object-detection": ("detection",),
    "text-generation": ("generation", "text2text-generation", "translation", "summarization"),
    "speech": ("automatic-speech-recognition", "ctc"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_name(given: Path | str) -> str:
    """The file's stem, with accents dropped and "_" for whatever else a name cannot hold."""
    if isinstance(given, str):
        stem = given.removeprefix(HUB).partition("@")[0].rpartition("/")[2]
    elif given.is_dir():
        stem = given.name
    else:
        stem = given.stem
    letters = "".join(letter for letter in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(letter))
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", letters).lstrip(".-")[:128]
    return name if name.strip("_") else "model"


def check_name(name: str) -> str:
    """A model's name is a folder name and part of a URL, so it is held to what is safe in both."""
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a Triton model. Pass --name with letters, digits, '_', '-' or '.'.")
    return name


def checked(name: str, value: object, convert: Callable[..., T]) -> T:
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{flag(name)} {value}: {error}.") from None


def number(
    kind: type[Number], low: float, high: float = math.inf, *, above: bool = False
) -> Callable[[object], Number]:
    """With `above`, `low` itself is refused."""
    noun = "a whole number" if kind is int else "a number"
    if high < math.inf:
        expected = f"expected {noun} from {low} to {high}"
    elif above:
        expected = f"expected {noun} above {low}"
    else:
        expected = f"expected {noun} of {low} or more"

    def convert(value: object) -> Number:
        try:
            parsed = kind(str(value))
        except ValueError:
            raise ValueError(expected) from None
        if not (math.isfinite(parsed) and low <= parsed <= high) or (above and parsed == low):
            raise ValueError(expected)
        return parsed

    return convert


def boolean(value: object) -> bool:
    if not (isinstance(value, str) and value):
        return bool(value)
    word = value.strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("expected true or false")


def choice(choices: Collection[str]) -> Callable[[object], str]:
    def convert(value: object) -> str:
        word = str(value).lower()
        if word not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return word

    return convert


def several(convert: Callable[[object], T], *, commas: bool = True) -> Callable[[object], tuple[T, ...]]:
    """For one value or a list of them. With `commas`, a text may hold such a list."""

    def convert_all(value: object) -> tuple[T, ...]:
        items: Iterable[object] = [value]
        if isinstance(value, str):
            if commas:
                items = value.replace(",", " ").split() or [""]
        elif isinstance(value, Iterable):
            items = value
        return tuple(dict.fromkeys(map(convert, items)))

    return convert_all


def whole_numbers(value: object) -> tuple[int, ...]:
    return tuple(sorted(several(positive)(value or "")))


def path(value: object) -> Path:
    return Path(cast(str, value)).expanduser().absolute()  # what is no path raises the TypeError that `checked` reports


def model(value: object) -> Path | str:
    """A name on the Hub stays text."""
    if isinstance(value, str) and value.startswith(HUB) and not Path(value).exists():
        return value
    return path(value)


def configs(value: object) -> tuple[str, ...]:
    """Each is a file's path, or fields as JSON."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_config, value))
    return (_config(value),)


def _config(value: object) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    if isinstance(value, str) and value.startswith("{"):
        return value
    return str(path(value))


def pair(value: object) -> str:
    if not isinstance(value, (tuple, list)):
        value = str(value).split("=")
    sides = [side.strip() for side in value]
    if len(sides) != 2 or not all(sides):
        raise ValueError("expected INPUT=OUTPUT, as in h=h")
    return "=".join(sides)


def task(value: object) -> str:
    word = str(value).strip().lower().replace("_", "-").replace(" ", "-")
    for name, other_names in TASKS.items():
        if word in other_names:
            return name
    return choice(TASKS)(word)


positive = number(int, 1)
share = number(float, 0, 1)
amount = number(float, 0)
above_zero = number(float, 0, above=True)
