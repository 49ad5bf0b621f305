"""Find the source that a model is of."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.interfaces import Source
from repo_builder.options import ModelOptions
from repo_builder.options.values import HUB
from repo_builder.sources import SOURCES

MODELS = "a torch, scikit-learn, Keras or JAX model, a function on NumPy arrays, or the path of a saved model"


def opened(given: Any, folder: Path, options: ModelOptions) -> tuple[Any, Source, dict[str, list[str]]]:
    """The model, its source, and the tensor names that came with it. A relative path may be within `folder`."""
    sources, names = list(SOURCES.values())[::-1], {}
    # A Flax module comes with its variables in the same way.
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping) and "params" not in given[1]:
        given, raw = given
        if odd := raw.keys() - {"inputs", "outputs"}:
            raise UsageError(f'get_model() returned names under {min(odd)!r}. Use "inputs" and "outputs".')
        names = {side: [items] if isinstance(items, str) else list(items) for side, items in raw.items()}
    if isinstance(given, (str, os.PathLike)):
        given = place = next((p.absolute() for p in (Path(given), folder / given) if p.exists()), os.fspath(given))
        if isinstance(place, str) and not place.startswith(HUB):
            raise UsageError(f"{Path(place).absolute()} does not exist. Give the path of a saved model, or hf:NAME.")
        given = next((held for source in sources if (held := source.read(place, options)) is not None), place)
        if isinstance(given, Path) and given.is_dir():
            raise UsageError(
                f"{given} is a folder, with neither a Hugging Face model's config.json nor a saved_model.pb in it. "
                "Give --model a saved model, a Python file, or one model's folder in a Triton repository."
            )
    for source in sources:
        if (model := source.open(given)) is not None:
            return model, source, names
    what = "a class" if isinstance(given, type) else type(given).__name__
    raise UsageError(f"the model is {what}, which cannot be served. Give {MODELS}.")
