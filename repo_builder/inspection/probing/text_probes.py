"""Probes for inputs that are strings."""

from collections.abc import Iterator, Sequence

import numpy as np

from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.probing.probes import Probe
from repo_builder.interfaces import LoadedModel
from repo_builder.runtime.rows import shared_rows, take_rows
from repo_builder.runtime.structure import Arrays

_LONG = 4000  # bytes: more than the 512 tokens at which many models end
_TEXTS = {
    "empty": "",
    "only white space": " \t\n",
    "in other scripts": "Ünïcödé 日本語の文 русский текст العربية 🙂",
    "holding a NUL": "before\0after",
}


def from_the_model(loaded_model: LoadedModel, samples: Sequence[Sample]) -> list[Probe]:
    """Those that its source makes from its own content."""
    requests = list(loaded_model.judging.request_probes(take_rows(samples[0].inputs, 0, 1)))
    longest = max(_longest_string(sample.inputs) for sample in samples)
    return [
        Probe("text", title, request, outsized=_longest_string(request) > 4 * longest) for title, request in requests
    ]


def _longest_string(inputs: Arrays) -> int:
    return max((len(item) for array in inputs.values() if array.dtype == object for item in array.flat), default=0)


def probes(samples: Sequence[Sample]) -> Iterator[Probe]:
    """The first sample's first row, with each of its string inputs replaced."""
    first = samples[0]
    base = first.inputs
    if shared_rows(base) is not None:
        base = take_rows(base, 0, 1)
    for name, array in base.items():
        if array.dtype != object or not array.size:
            continue
        for words, text in _replacements(array.flat[0] or b"a").items():
            changed = np.array([text] * array.size, dtype=object).reshape(array.shape)
            title = f"{first.title} with {name} {words}"
            yield Probe("text", title, {**base, name: changed}, outsized=words == "very long")


def _replacements(text: bytes) -> dict[str, bytes]:
    """Other strings to send in the place of this one, by the words that describe them."""
    replacements = {words: other.encode() for words, other in _TEXTS.items()}
    replacements["doubled"] = text + b" " + text
    replacements["very long"] = b" ".join([text] * (_LONG // len(text) + 1))
    if text.startswith(b"[") and text.endswith(b"]"):  # a ragged list, as JSON
        replacements["holding no entries"] = b"[]"
        replacements["forty times as long"] = b"[" + b",".join([text[1:-1]] * 40) + b"]"
    return replacements
