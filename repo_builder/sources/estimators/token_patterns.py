r"""A vectoriser's `token_pattern`, from Python's `re` to the RE2 of ONNX Runtime's tokenizer.

They differ in three ways. Their classes, such as \w, hold other characters: so each class is written out, as Python's
own engine finds it. RE2's \b knows only ASCII: so each other word character is wrapped in two ASCII letters, in the
text and in the pattern. And Python takes the first match at a place where this tokenizer takes the longest: so a
pattern is converted only if those are proved to be the same.
"""

import functools
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from repo_builder.runtime.structure import Array
from repo_builder.sources.estimators.allowed import unknown

if sys.version_info >= (3, 11):
    _parser = importlib.import_module("re._parser")
    _compiler = importlib.import_module("re._compiler")
else:
    _parser = importlib.import_module("sre_parse")
    _compiler = importlib.import_module("sre_compile")

OPEN, CLOSE = "Q", "Z"  # around a wrapped character. These two are wrapped themselves.
_CODES = 0x110000
_SURROGATES = slice(0xD800, 0xE000)  # UTF-8 has none
_MOST_STATES = 5000


@dataclass(frozen=True, eq=False)
class _Class:
    members: Array  # by code point


@dataclass(frozen=True)
class _Boundary:
    is_wanted: bool


@dataclass(frozen=True)
class _Either:
    options: tuple["_Items", ...]


@dataclass(frozen=True)
class _Repeat:
    body: "_Items"
    least: int
    most: int | None


_Items = tuple[_Class | _Boundary | _Either | _Repeat, ...]


@dataclass(frozen=True)
class Translation:
    pattern: str
    wrapped: Array  # by code point, whether it must be wrapped in the text
    takes_spaces: bool  # whether a token may hold one

    def wrap(self, text: str) -> str:
        return "".join(OPEN + c + CLOSE if self.wrapped[ord(c)] else c for c in text)


class _Untranslatable(Exception):
    pass


def translate(pattern: str) -> Translation:
    parsed = _parser.parse(pattern)
    try:
        if not parsed.getwidth()[0]:
            raise _Untranslatable("can match no text at all")
        items = _read(_without_its_group(parsed), parsed.state.flags)
        words = _members(re.compile(r"\w", parsed.state.flags & re.ASCII))
        if _takes_whole_words(items, words):  # so the usual patterns need no wrapping, which is slow
            items = items[1:-1]
        leaves = list(_leaves(items))
        classes = [leaf for leaf in leaves if isinstance(leaf, _Class)]
        if not _first_is_longest(items, classes, words):
            raise _Untranslatable("may prefer a shorter match to a longer one")
    except _Untranslatable as error:
        raise unknown(f"token_pattern={pattern!r:.80}, which {error}") from None
    wrapped = np.zeros(_CODES, bool)
    if len(classes) < len(leaves) and words[128:].any():
        wrapped[128:] = words[128:]
        wrapped[[ord(OPEN), ord(CLOSE)]] = True
    return Translation(_written(items, wrapped), wrapped, any(one_class.members[ord(" ")] for one_class in classes))


@functools.cache
def every_character() -> str:
    return np.arange(_CODES, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _members(one: re.Pattern[str]) -> Array:
    """Of a pattern that matches one character."""
    matched = "".join(one.findall(every_character()))
    members = np.zeros(_CODES, bool)
    members[np.frombuffer(matched.encode("utf-32-le", "surrogatepass"), "<u4")] = True
    members[_SURROGATES] = False
    return members


def _without_its_group(parsed: Any) -> Sequence[Any]:
    """A capturing group is the token. That is the whole match if only boundaries stand beside it."""
    consuming = [(code, value) for code, value in parsed if code.name != "AT"]
    is_whole = len(consuming) == 1 and consuming[0][0].name == "SUBPATTERN" and consuming[0][1][0] == 1
    if parsed.state.groups > 1 and not is_whole:
        raise _Untranslatable("captures a part of its match")
    return list(parsed)


def _read(parsed: Sequence[Any], flags: int) -> _Items:
    items: list[_Class | _Boundary | _Either | _Repeat] = []
    for code, value in parsed:
        if code.name in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            alone = _parser.SubPattern(_parser.State(), [(code, value)])
            items.append(_Class(_members(_compiler.compile(alone, flags))))
        elif code.name == "AT" and value.name in ("AT_BOUNDARY", "AT_NON_BOUNDARY"):
            items.append(_Boundary(value.name == "AT_BOUNDARY"))
        elif code.name == "BRANCH":
            items.append(_Either(tuple(_read(option, flags) for option in value[1])))
        elif code.name == "SUBPATTERN" and not value[1] and not value[2]:  # those two are flags of its own
            items += _read(value[3], flags)
        elif code.name == "MAX_REPEAT" and value[2].getwidth()[0]:
            least, most, body = value
            if most == _parser.MAXREPEAT:
                most = None
            items.append(_Repeat(_read(body, flags), least, most))
        else:
            raise _Untranslatable("has an anchor, a look-around, a reference, a lazy repeat or a group with flags")
    return tuple(items)


def _takes_whole_words(items: _Items, words: Array) -> bool:
    r"""As \b\w\w+\b does, whose boundaries say nothing: any match of \w\w+ is a whole run of word characters."""
    if len(items) < 3 or not items[0] == items[-1] == _Boundary(True):
        return False
    *first, last = items[1:-1]
    if not isinstance(last, _Repeat) or last.most is not None or len(last.body) != 1:
        return False
    return all(isinstance(item, _Class) and np.array_equal(item.members, words) for item in (*first, *last.body))


def _leaves(items: _Items) -> Iterator[_Class | _Boundary]:
    for item in items:
        if isinstance(item, _Either):
            for option in item.options:
                yield from _leaves(option)
        elif isinstance(item, _Repeat):
            yield from _leaves(item.body)
        else:
            yield item


def _ways_on(items: _Items, at_boundary: bool) -> Iterator[_Items]:
    """In the order that Python tries them: what is left to match, from a class on. () is the end of a match."""
    if not items or isinstance(items[0], _Class):
        yield items
        return
    first = items[0]
    rest = items[1:]
    if isinstance(first, _Boundary):
        if first.is_wanted == at_boundary:
            yield from _ways_on(rest, at_boundary)
    elif isinstance(first, _Either):
        for option in first.options:
            yield from _ways_on(option + rest, at_boundary)
    else:
        if first.most != 0:
            again = replace(first, least=max(0, first.least - 1), most=first.most and first.most - 1)
            yield from _ways_on((*first.body, again, *rest), at_boundary)
        if not first.least:
            yield from _ways_on(rest, at_boundary)


def _first_is_longest(items: _Items, classes: Sequence[_Class], words: Array) -> bool:
    """Runs both engines over every text at once, with one character for each set that the pattern treats alike.

    Python gives up all the ways that it would try after one that matches. If only those can match later on, RE2 has a
    longer token.
    """
    signatures = np.packbits([words, *(one_class.members for one_class in classes)], axis=0)
    changes = np.flatnonzero((signatures[:, 1:] != signatures[:, :-1]).any(0)) + 1
    alphabet = {signatures[:, code].tobytes(): code for code in (0, *changes.tolist())}.values()
    pending: list[tuple[tuple[_Items, ...], frozenset[_Items], bool]]
    pending = [((items,), frozenset([items]), after_word) for after_word in (False, True)]
    seen = set(pending)
    while pending and len(seen) < _MOST_STATES:
        preferred, possible, after_word = pending.pop()
        for code in alphabet:
            at_boundary = after_word != words[code]
            ordered = [way for rest in preferred for way in _ways_on(rest, at_boundary)]
            every = [way for rest in possible for way in _ways_on(rest, at_boundary)]
            if () in ordered:
                ordered = ordered[: ordered.index(())]
            elif () in every:
                return False
            state = (_after(code, ordered), frozenset(_after(code, every)), bool(words[code]))
            if state not in seen:
                seen.add(state)
                pending.append(state)
    return not pending


def _after(code: int, ways: Sequence[_Items]) -> tuple[_Items, ...]:
    taking = (way[1:] for way in ways if way and isinstance(way[0], _Class) and way[0].members[code])
    return tuple(dict.fromkeys(taking))


def _written(items: _Items, wrapped: Array) -> str:
    return "".join(_written_one(item, wrapped) for item in items)


def _written_one(item: _Class | _Boundary | _Either | _Repeat, wrapped: Array) -> str:
    if isinstance(item, _Boundary):
        if item.is_wanted:
            return r"\b"
        return r"\B"
    if isinstance(item, _Repeat):
        most = "" if item.most is None else item.most
        return f"(?:{_written(item.body, wrapped)}){{{item.least},{most}}}"
    if isinstance(item, _Either):
        return f"(?:{'|'.join(_written(option, wrapped) for option in item.options)})"
    bare = item.members & ~wrapped
    within = item.members & wrapped
    if within.any():
        return f"(?:{class_of(bare)}|{OPEN}{class_of(within)}{CLOSE})"
    return class_of(bare)


def class_of(members: Array) -> str:
    """In RE2's syntax."""
    edges = np.flatnonzero(np.diff(members, prepend=False, append=False)).reshape(-1, 2)
    if not len(edges):
        return r"[^\x{0}-\x{10ffff}]"
    return "[" + "".join(rf"\x{{{first:x}}}-\x{{{end - 1:x}}}" for first, end in edges.tolist()) + "]"
