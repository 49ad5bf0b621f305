"""Requests for a served model, whose config says its tensors' types but not what they mean. Its answers tell that."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from repo_builder.errors import BuildError
from repo_builder.interfaces import Input
from repo_builder.runtime.structure import Arrays
from repo_builder.sources import made_up, made_up_media
from repo_builder.sources.made_up import Style

_SIGNAL = 16_000  # a second of audio
_NUMBERS = ("1", "2", "17", "40")
_OBJECTS = tuple(json.dumps({"text": text}) for text in made_up.WORDS)


def answered_by(call: Callable[[Arrays], object], inputs: Sequence[Input]) -> list[Arrays]:
    """In the first style that the model takes. Optional inputs are there in some requests, and left out of others.

    `call` raises a ValueError or a BuildError for a request that the model refuses. If it refuses every style, the
    plainest requests are given, and the caller meets that refusal.
    """
    choices = _choices(inputs)

    def is_answered(request: Arrays) -> bool:
        try:
            call(request)
        except (ValueError, BuildError):
            return False
        return True

    for style in _styles(inputs):
        by_choice = [made_up.make(chosen, style) for chosen in choices]
        taken = [requests for requests in by_choice if requests and all(map(is_answered, requests[:2]))]
        if taken:
            count = max(len(taken), made_up.COUNT)
            in_turn = [taken[number % len(taken)][number % made_up.COUNT] for number in range(count)]
            return list(filter(is_answered, in_turn))
    return made_up.make(choices[0])


def _choices(inputs: Sequence[Input]) -> list[list[Input]]:
    """Which inputs a request has: all, only those that are required, and those with each optional one."""
    required = [spec.name for spec in inputs if spec.required]
    optional = [spec.name for spec in inputs if not spec.required]
    wanted = [(*required, *optional), tuple(required), *((*required, name) for name in optional)]
    return [[replace(spec, required=True) for spec in inputs if spec.name in names] for names in dict.fromkeys(wanted)]


def _styles(inputs: Sequence[Input]) -> Iterator[Style]:
    """Likeliest first. Much hand-written code takes only one row."""
    for style in _contents({spec.dtype for spec in inputs}):
        yield style
        yield replace(style, one_row=True)


def _contents(dtypes: set[str | None]) -> Iterator[Style]:
    yield Style()
    yield Style(positive=True)
    if "str" in dtypes:
        yield Style(strings=_NUMBERS)
        yield Style(strings=_OBJECTS)
    if dtypes & {"str", "uint8"}:
        pictures = [made_up_media.picture(turn) for turn in (0, 30, 90)]
        sounds = [made_up_media.sound(pitch) for pitch in (220, 440)]
        for media in (pictures, sounds):
            yield Style(strings=media, files=media)
            yield Style(strings=[base64.b64encode(content) for content in media])
    yield Style(signal=_SIGNAL)
