"""Probes for inputs that are strings."""

from collections.abc import Iterator, Sequence

import numpy as np

from repo_builder.inspection.loading.samples import Sample
from repo_builder.inspection.probing.probes import Probe
from repo_builder.interfaces import LoadedModel
from repo_builder.runtime.rows import take_rows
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
    return [Probe("text", title, request, _longest_string(request) > 4 * longest) for title, request in requests]


def _longest_string(inputs: Arrays) -> int:
    return max((len(item) for array in inputs.values() if array.dtype == object for item in array.flat), default=0)


def probes(samples: Sequence[Sample]) -> Iterator[Probe]:
    """The first sample's first row, with each of its string inputs replaced."""
    first = samples[0]
    one_batch = len({len(array) for array in first.inputs.values()}) == 1
    base = {name: array[:1] if one_batch else array for name, array in first.inputs.items()}
    for name, array in base.items():
        if array.dtype == object and array.size:
            own = array.flat[0] or b"a"
            changes = {words: text.encode() for words, text in _TEXTS.items()}
            changes |= {"doubled": own + b" " + own, "very long": b" ".join([own] * (_LONG // len(own) + 1))}
            if own.startswith(b"[") and own.endswith(b"]"):  # a ragged list, as JSON
                changes |= {
                    "holding no entries": b"[]",
                    "forty times as long": b"[" + b",".join([own[1:-1]] * 40) + b"]",
                }
            for words, value in changes.items():
                changed = np.array([value] * array.size, dtype=object).reshape(array.shape)
                yield Probe("text", f"{first.title} with {name} {words}", {**base, name: changed}, words == "very long")
