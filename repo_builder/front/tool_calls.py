"""Find the tool calls in a model's text.

Each reader takes an answer piece by piece. `feed` gives the text that is surely no part of a call, and `finish` the
rest of that text, with the calls.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from repo_builder.front.bodies import Json

_LONGEST_OPENING = 512  # characters of a call, up to the end of its name


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON

    def as_json(self) -> Json:
        call_id = secrets.token_hex(5)[:9]  # Mistral's templates take only nine letters or digits
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Reader(Protocol):
    def feed(self, text: str) -> str: ...
    def finish(self) -> tuple[str, list[ToolCall]]: ...


class NoCalls:
    def feed(self, text: str) -> str:
        return text

    def finish(self) -> tuple[str, list[ToolCall]]:
        return "", []


@dataclass
class ForcedCall:
    """The whole text was held to a schema: that of one tool's arguments, or else of {"name", "arguments"}."""

    name: str | None
    _text: str = ""

    def feed(self, text: str) -> str:
        self._text += text
        return ""

    def finish(self) -> tuple[str, list[ToolCall]]:
        if self.name:
            return "", [ToolCall(self.name, self._text)]
        try:
            call = json.loads(self._text)
        except (ValueError, RecursionError):  # it was cut short
            return self._text, []
        return "", [ToolCall(call["name"], json.dumps(call["arguments"], ensure_ascii=False))]


class WrittenCalls:
    """The model decides. `form` has the text that its template writes `before`, `between` and `after` a name and
    its arguments. A model may space that text in its own way.
    """

    def __init__(self, form: Mapping[str, str], names: Sequence[str]) -> None:
        before = form["before"]
        brace = max(before.rfind("{"), 0)  # what comes before this may be written once, for a list of calls
        self._marker = re.compile(_loosely(before[:brace]) + r"\Z")
        any_name = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        self._call = re.compile(f"{_loosely(before[brace:])}({any_name}){_loosely(form['between'])}(?={{)")
        self._after = re.compile(_loosely(form["after"]))
        self._openings = [_squeezed(before + name) for name in names]
        self._held = ""

    def feed(self, text: str) -> str:
        self._held += text
        starts = (place for place in range(len(self._held)) if self._may_open_a_call(place))
        plain = self._held[: next(starts, None)].rstrip()  # the spaces before a call are not content
        self._held = self._held[len(plain) :]
        return plain

    def _may_open_a_call(self, place: int) -> bool:
        openings = [opening for opening in self._openings if opening[0] == self._held[place]]
        if not openings:
            return False
        rest = _squeezed(self._held[place : place + _LONGEST_OPENING])
        return any(opening.startswith(rest) or rest.startswith(opening) for opening in openings)

    def finish(self) -> tuple[str, list[ToolCall]]:
        """If any call is malformed, all the text is content, so that nothing is lost."""
        with contextlib.suppress(ValueError, RecursionError):
            return self._parsed(self._held)
        return self._held, []

    def _parsed(self, text: str) -> tuple[str, list[ToolCall]]:
        calls: list[ToolCall] = []
        prose = ""
        position = 0
        while found := self._call.search(text, position):
            gap = self._marker.sub("", text[position : found.start()])
            prose += self._after_a_call(gap) if calls else gap
            _, position = json.JSONDecoder().raw_decode(text, found.end())
            calls.append(ToolCall(found[1], text[found.end() : position]))
        if not calls:
            raise ValueError("there is no call")
        return (prose + self._after_a_call(text[position:])).rstrip(), calls

    def _after_a_call(self, text: str) -> str:
        """What the model says after a call's closing text. If that text is not there, it is all punctuation."""
        closing = self._after.match(text)
        if closing and text[closing.end() :]:
            return "\n" + text[closing.end() :]
        return ""


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _loosely(text: str) -> str:
    """A pattern for this text, with any spacing."""
    return r"\s*" + "".join(rf"{re.escape(character)}\s*" for character in _squeezed(text))
