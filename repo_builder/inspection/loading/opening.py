"""Find the source that a model is of."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.interfaces import Source
from repo_builder.options import ModelOptions
from repo_builder.options.values import HUB
from repo_builder.sources import SOURCES

MODELS = "a torch, scikit-learn, Keras or JAX model, a function on NumPy arrays, or the path of a saved model"


def opened(given: object, folder: Path, options: ModelOptions) -> tuple[object, Source, dict[str, list[str]]]:
    """The model, its source, and the tensor names that came with it. A relative path may be within `folder`."""
    sources = list(SOURCES.values())[::-1]
    given, names = _without_names(given)
    if isinstance(given, (str, os.PathLike)):
        given = _read(_located(given, folder), sources, options)
    for source in sources:
        model = source.open(given)
        if model is not None:
            return model, source, names
    what = "a class" if isinstance(given, type) else type(given).__name__
    raise UsageError(f"the model is {what}, which cannot be served. Give {MODELS}.")


def _without_names(given: object) -> tuple[object, dict[str, list[str]]]:
    """get_model() may return `model, {"inputs": ..., "outputs": ...}`."""
    if not (isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)):
        return given, {}
    model, names = given
    if "params" in names:  # a Flax module comes with its variables in the same way
        return given, {}
    if unknown := names.keys() - {"inputs", "outputs"}:
        raise UsageError(f'get_model() returned names under {min(unknown)!r}. Use "inputs" and "outputs".')
    return model, {side: [items] if isinstance(items, str) else list(items) for side, items in names.items()}


def _located(given: str | os.PathLike[str], folder: Path) -> Path | str:
    """A path that exists, or a name on the Hub."""
    for path in (Path(given), folder / given):
        if path.exists():
            return path.absolute()
    name = os.fspath(given)
    if not name.startswith(HUB):
        raise UsageError(f"{Path(name).absolute()} does not exist. Give the path of a saved model, or hf:NAME.")
    return name


def _read(place: Path | str, sources: Sequence[Source], options: ModelOptions) -> object:
    """What a source loads from there, or else the place itself, for a source that opens files."""
    given: object = place
    for source in sources:
        content = source.read(place, options)
        if content is not None:
            given = content
            break
    if isinstance(given, Path) and given.is_dir():
        raise UsageError(
            f"{given} is a folder, with neither a Hugging Face model's config.json nor a saved_model.pb in it. "
            "Give --model a saved model, a Python file, or one model's folder in a Triton repository."
        )
    return given
