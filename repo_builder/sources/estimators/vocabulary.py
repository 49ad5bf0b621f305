"""Texts made of a vectoriser's own words: to stand in for samples, and to probe how text is split and folded."""

import itertools
import unicodedata
from collections.abc import Callable, Iterator

from repo_builder.sources.estimators.parts import Step

_PER_TEXT = 4
_MOST_TERMS = 64
#: What may stand between two words. Python's patterns and ONNX Runtime's disagree on which of these are letters.
_GLUES = (
    *("  ", "\t", "\n", "", ", ", ".", "-", "_", "'", "/", "7", " x ", " 42 ", " #", "\0"),
    *("\N{NO-BREAK SPACE}", "\N{RIGHT SINGLE QUOTATION MARK}", "\N{COMBINING ACUTE ACCENT}", "\N{SOFT HYPHEN}"),
    *("\N{ZERO WIDTH JOINER}", "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "é", " 日本 ", "🙂"),
)
_LOOKALIKES = str.maketrans({"k": "\N{KELVIN SIGN}", "i": "İ", "e": "É", "s": "\N{LATIN SMALL LETTER LONG S}"})
_SPELLINGS: dict[str, Callable[[str], str]] = {
    "as they are": str,
    "in capitals": str.upper,
    "capitalised": str.title,
    "in dotted capitals": lambda text: text.replace("i\N{COMBINING DOT ABOVE}", "İ").upper(),
    "with letters that fold to theirs": lambda text: text.translate(_LOOKALIKES),
    "with their accents apart": lambda text: unicodedata.normalize("NFD", text),
    "twice": lambda text: f"{text} {text}",
}


def sentences(vectoriser: Step) -> list[str]:
    words = sorted(getattr(vectoriser, "vocabulary_", ()))[:2000]
    return [" ".join(words[start::97][:8]) for start in range(min(97, len(words)))]


def variations(vectoriser: Step) -> Iterator[tuple[str, list[str]]]:
    """Groups of texts, each with what they have in common."""
    terms = _telling_terms(sorted(getattr(vectoriser, "vocabulary_", ())))
    if not terms:
        return
    texts = [" ".join(terms[start : start + _PER_TEXT]) for start in range(0, len(terms), _PER_TEXT)]
    for words, respell in _SPELLINGS.items():
        yield f"its words {words}", [respell(text) for text in texts]
    yield "other characters between its words", _with_between(texts, _GLUES)
    if stop_words := sorted(vectoriser.get_stop_words() or ())[:8]:
        yield "stop words between its words", _with_between(texts, tuple(f" {word.title()} " for word in stop_words))


def _with_between(texts: list[str], glues: tuple[str, ...]) -> list[str]:
    return [text.replace(" ", glue) + glue for text, glue in zip(itertools.cycle(texts), glues)]


def _telling_terms(terms: list[str]) -> list[str]:
    """One for each character beyond a to z that they hold, and a spread of the words and of the n-grams."""
    by_character = {character: term for term in terms for character in term if not "a" <= character <= "z"}
    groups = [sorted(set(by_character.values())), [t for t in terms if " " in t], [t for t in terms if " " not in t]]
    most = _MOST_TERMS // len(groups)
    return list(dict.fromkeys(term for group in groups for term in group[:: 1 + len(group) // most]))
