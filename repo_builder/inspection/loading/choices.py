"""Inputs by which a request may choose a setting, such as a prompt's name, whether or not the samples do."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from repo_builder.interfaces import LoadedModel, Title
from repo_builder.options import ModelOptions
from repo_builder.runtime.rows import rows_of
from repo_builder.runtime.structure import Arrays

Options = TypeVar("Options", bound=ModelOptions)


def offered(loaded_model: LoadedModel, options: Options) -> tuple[LoadedModel, Options]:
    """An input is served as optional if one sample has it and another does not. So the first sample gets a twin."""
    settings = {item.name: item.choices[0] for item in loaded_model.io.inputs if item.choices and not item.required}
    if not settings:
        return loaded_model, options

    def with_twin() -> Iterator[tuple[object, object, object]]:
        for number, (title, sample, label) in enumerate(loaded_model.samples.loader):
            yield title, sample, label
            if number == 0:
                yield *_twin(title, sample, settings), label

    samples = replace(loaded_model.samples, loader=with_twin())
    return replace(loaded_model, samples=samples), replace(options, max_samples=options.max_samples + 1)


def _twin(title: str, sample: Arrays, settings: Mapping[str, str]) -> tuple[Title, Arrays]:
    """The sample with each setting that it lacks, and without each that it has."""
    twin = dict(sample)
    changes = []
    for name, value in settings.items():
        if name in sample:
            del twin[name]
            changes.append(f"without {name}")
        else:
            twin[name] = np.array([value] * rows_of(sample), object)
            changes.append(f"with {name} {value}")
    return Title(f"{title} {' and '.join(changes)}"), twin
