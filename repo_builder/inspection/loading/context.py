"""Tell what the preprocess function makes for the model from what it makes for the postprocess function."""

from collections.abc import Collection, Mapping
from typing import Any

from repo_builder.interfaces import LoadedModel
from repo_builder.sources import function


def for_the_model(preprocessed: Any, context: Collection[str]) -> object:
    """What the preprocess function returned, without the keys in `context`."""
    if not context:
        return preprocessed
    return {key: value for key, value in preprocessed.items() if key not in context}


def kept_from_the_model(loaded_model: LoadedModel, preprocessed: object) -> frozenset[str]:
    """The keys of the preprocess function's result that the postprocess function names, and the model does not."""
    postprocess = loaded_model.code.hooks.get("get_postprocess")
    if postprocess is None or not isinstance(preprocessed, Mapping):
        return frozenset()
    postprocess_names = function.parameters(postprocess).names
    model_names = {*loaded_model.source.parameters(loaded_model.model).names, *loaded_model.io.names.get("inputs", ())}
    return frozenset(key for key in preprocessed if key in postprocess_names and key not in model_names)


def note_on(loaded_model: LoadedModel) -> str | None:
    """Name the keys that the model does not get.

    The native answers are taken without those keys too, so the gate cannot see that the model needed one. A library
    that judges the whole chain in its own way would see it, so its models need no note.
    """
    if not loaded_model.io.context or loaded_model.judging.judge:
        return None
    keys = " and ".join(f"`{key}`" for key in sorted(loaded_model.io.context))
    return (
        f"The model does not get {keys} from the preprocess function, since only the postprocess function names "
        "that. If the model needs it, name it among the model's parameters, or rename the postprocess parameter."
    )
