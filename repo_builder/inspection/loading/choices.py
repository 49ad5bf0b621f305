"""Inputs by which a request may choose a setting, such as a prompt's name, whether or not the samples do."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from repo_builder.interfaces import LoadedModel, Title
from repo_builder.options import BuildOptions
from repo_builder.runtime.rows import rows_of


def offered(loaded_model: LoadedModel, options: BuildOptions) -> tuple[LoadedModel, BuildOptions]:
    """An input is served as optional if one sample has it and another does not. So the first sample gets a twin."""
    settings = {item.name: item.choices[0] for item in loaded_model.io.inputs if item.choices and not item.required}
    if not settings:
        return loaded_model, options

    def with_twin() -> Iterator[tuple[Any, Any, Any]]:
        for number, (title, sample, label) in enumerate(loaded_model.samples.loader):
            yield title, sample, label
            if number == 0:
                added = {name: value for name, value in settings.items() if name not in sample}
                twin = {name: column for name, column in sample.items() if name not in settings}
                twin |= {name: np.array([value] * rows_of(sample), object) for name, value in added.items()}
                changes = [f"with {name} {added[name]}" if name in added else f"without {name}" for name in settings]
                yield Title(f"{title} {' and '.join(changes)}"), twin, label

    return replace(loaded_model, samples=replace(loaded_model.samples, loader=with_twin())), replace(
        options, max_samples=options.max_samples + 1
    )
