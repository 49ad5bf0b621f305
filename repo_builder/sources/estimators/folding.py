"""What a vectoriser does to a text before it splits it, as ONNX: Python's lower-casing, and the stripping of accents.

ONNX Runtime lower-cases by the C library, which differs from Python on İ, on a final Σ and on newer letters. So a text
with such a character is taken apart, each character is replaced by what the vectoriser itself makes of it, and they are
joined again.
"""

import functools
import unicodedata
from collections.abc import Callable

import numpy as np

from repo_builder.runtime.structure import Array
from repo_builder.sources.estimators import token_patterns
from repo_builder.sources.estimators.columns import looked_up, looped
from repo_builder.sources.estimators.parts import Step
from repo_builder.sources.estimators.token_patterns import CLOSE, OPEN, Translation
from repo_builder.sources.sketch import Sketch

_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
_FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"
_PAST_CYRILLIC = "\u0500"  # the capitals below it were paired long ago
_UNCHANGED = "unchanged"  # no character becomes this
_UNCASED = 0
_CASED = 1
_IGNORABLE = 2
_END = 1 << 62


def folded(g: Sketch, step: Step, texts: str, translation: Translation) -> str:
    """From texts of rank 1 to what the translated pattern is to split."""
    matches = g.RegexFullMatch(texts, pattern=f"{token_patterns.class_of(_simple(step, translation))}*")
    are_simple = g.cast(g.ReduceMin(g.cast(matches, np.int64), keepdims=0), bool)
    simple = g.inner()
    other = g.inner()
    lowered = texts
    if step.lowercase:
        lowered = simple.StringNormalizer(texts, case_change_action="LOWER", is_case_sensitive=1, locale="C.UTF-8")
    by_character = _by_character(other, step, texts, translation)
    result = g.If(
        are_simple,
        then_branch=simple.graph({}, [(lowered, object)]),
        else_branch=other.graph({}, [(by_character, object)]),
    )
    return g.Reshape(result, [-1])


def _simple(step: Step, translation: Translation) -> Array:
    """By code point, whether nothing is done to it but what every C library does."""
    fold = step.build_preprocessor()
    is_simple = np.zeros(len(translation.wrapped), bool)
    for character in _assigned():
        by_c = character.lower() if step.lowercase else character
        is_agreed = by_c == character or (len(by_c) == 1 and character < _PAST_CYRILLIC and character != _SIGMA)
        is_simple[ord(character)] = is_agreed and fold(character) == by_c and not translation.wrapped[ord(by_c)]
    is_simple[0] = False  # C would end the text at a NUL
    return is_simple


def _by_character(g: Sketch, step: Step, texts: str, translation: Translation) -> str:
    characters = g.Tokenizer(texts, domain="com.microsoft", separators=[""], mark=0, mincharnum=1, pad_value="")
    fold: Callable[[str], str] = step.build_preprocessor()
    result = characters
    if translation.wrapped.any():
        wrapped = g.StringConcat(g.StringConcat(_text(OPEN), characters), _text(CLOSE))
        needs_it = g.RegexFullMatch(characters, pattern=token_patterns.class_of(translation.wrapped))
        result = g.Where(needs_it, wrapped, characters)
    folds = ((character, fold(character)) for character in _assigned())
    changes = {old: translation.wrap(new) for old, new in folds if new != old}
    if changes:
        table = {"keys_strings": list(changes), "values_strings": list(changes.values()), "default_string": _UNCHANGED}
        changed = g.LabelEncoder(characters, domain="ai.onnx.ml", **table)
        result = g.Where(g.Equal(changed, _text(_UNCHANGED)), result, changed)
    if step.lowercase:
        result = g.Where(_is_final_sigma(g, characters), _text(translation.wrap(fold(_FINAL_SIGMA))), result)
    return g.Reshape(looped(g, result, object, _paired, 64), [-1])


def _text(text: str) -> Array:
    return np.array(text, object)


@functools.cache
def _assigned() -> list[str]:
    return [c for c in token_patterns.every_character() if unicodedata.category(c) not in ("Cn", "Co", "Cs")]


def _is_final_sigma(g: Sketch, characters: str) -> str:
    """The one letter whose lower case depends on its company: it has a cased letter before it, and none after it.

    Characters such as accents and apostrophes are skipped in that. So the others are moved together, from place 1 on.
    """
    kinds = looked_up(g, characters, _case_kinds(), _UNCASED)
    place = g.CumSum(g.cast(g.Not(g.Equal(kinds, _IGNORABLE)), np.int64), np.int64(1))
    is_cased = g.cast(g.Equal(kinds, _CASED), np.int64)
    blank = g.Pad(g.Mul(kinds, 0), [0, 1, 0, 1])
    cased = g.ScatterElements(blank, g.Mul(place, is_cased), is_cased, axis=1)
    before = g.GatherElements(cased, g.Sub(place, 1), axis=1)
    after = g.GatherElements(cased, g.Add(place, 1), axis=1)
    return g.And(g.Equal(characters, _text(_SIGMA)), g.Greater(before, after))


def _case_kinds() -> dict[str, int]:
    """Python has no table of these, but shows them in how it lowers a sigma."""
    kinds = {}
    for character in _assigned():
        if f"A{character}{_SIGMA}".lower().endswith(_FINAL_SIGMA):
            kinds[character] = _CASED if f"{character}{_SIGMA}".lower().endswith(_FINAL_SIGMA) else _IGNORABLE
    return kinds


def _paired(g: Sketch, pieces: str) -> tuple[str, str]:
    """Whether a row still has several pieces, once each has been joined to its neighbour. ONNX joins only two."""
    blank = g.Expand(_text(""), g.Concat(g.Shape(pieces, end=1), [1], axis=0))
    padded = g.Concat(pieces, blank, axis=1)
    paired = g.StringConcat(g.Slice(padded, [0], [-1], [1], [2]), g.Slice(padded, [1], [_END], [1], [2]))
    return g.Greater(g.Squeeze(g.Shape(paired, start=1)), 1), paired
