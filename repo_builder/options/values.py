"""Read an option's value, as typed or as given from Python. A converter raises ValueError with what it expected."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from repo_builder.errors import UsageError

HUB = "hf:"
#: Each with the other names that Hugging Face has for it.
TASKS = {
    "embeddings": ("embedding", "feature-extraction", "sentence-similarity"),
    "sparse-embeddings": ("sparse-embedding", "sparse"),
    "reranking": ("rerank", "text-ranking"),
    "text-classification": ("sentiment-analysis",),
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
    else:
        stem = given.name if given.is_dir() else given.stem
    letters = "".join(c for c in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", letters).lstrip(".-")[:128]
    return name if name.strip("_") else "model"


def check_name(name: str) -> str:
    """A model's name is a folder name and part of a URL, so it is held to what is safe in both."""
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a Triton model. Pass --name with letters, digits, '_', '-' or '.'.")
    return name


def checked(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{flag(name)} {value}: {error}.") from None


def number(kind: type, low: float, high: float = math.inf, *, above: bool = False) -> Callable[[Any], Any]:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"from {low} to {high}" if high < math.inf else f"above {low}" if above else f"of {low} or more"

    def convert(value: Any) -> Any:
        try:
            parsed = kind(str(value))
        except ValueError:
            parsed = math.nan
        if not (math.isfinite(parsed) and low <= parsed <= high) or (above and parsed == low):
            raise ValueError(f"expected {noun} {bounds}")
        return parsed

    return convert


def boolean(value: Any) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    if isinstance(value, str) and value and value.strip().lower() not in words:
        raise ValueError("expected true or false")
    return words[value.strip().lower()] if isinstance(value, str) and value else bool(value)


def choice(choices: Collection[str]) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return str(value).lower()

    return convert


def several(convert: Callable[[Any], Any], *, commas: bool = True) -> Callable[[Any], tuple[Any, ...]]:
    def convert_all(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and commas:
            value = value.replace(",", " ").split() or [""]
        elif isinstance(value, str) or not isinstance(value, Iterable):
            value = [value]
        return tuple(dict.fromkeys(convert(item) for item in value))

    return convert_all


def whole_numbers(value: Any) -> tuple[int, ...]:
    return tuple(sorted(several(number(int, 1))(value or "")))


def path(value: Any) -> Path:
    return Path(value).expanduser().absolute()


def model(value: Any) -> Path | str:
    """A name on the Hub stays text."""
    return value if isinstance(value, str) and value.startswith(HUB) and not Path(value).exists() else path(value)


def configs(value: Any) -> tuple[str, ...]:
    """Each is a file's path, or fields as JSON."""

    def one(item: Any) -> str:
        item = json.dumps(item, default=str) if isinstance(item, Mapping) else item
        return item if isinstance(item, str) and item.startswith("{") else str(path(item))

    return tuple(map(one, value if isinstance(value, (list, tuple)) else [value]))


def pair(value: Any) -> str:
    sides = [side.strip() for side in (value if isinstance(value, (tuple, list)) else str(value).split("="))]
    if len(sides) != 2 or not all(sides):
        raise ValueError("expected INPUT=OUTPUT, as in h=h")
    return "=".join(sides)


def task(value: Any) -> str:
    word = str(value).strip().lower().replace("_", "-").replace(" ", "-")
    return choice(TASKS)(next((name for name, others in TASKS.items() if word in others), word))


positive, share, amount = number(int, 1), number(float, 0, 1), number(float, 0)
above_zero = number(float, 0, above=True)
