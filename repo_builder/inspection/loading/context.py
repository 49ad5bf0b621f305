"""Tell what the preprocess function makes for the model from what it makes for the postprocess function."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.inspection.loading import first_run
from repo_builder.inspection.loading.samples import draw
from repo_builder.interfaces import LoadedModel
from repo_builder.options import ModelOptions
from repo_builder.runtime import stages
from repo_builder.sources import function


def for_the_model(made: Any, context: Collection[str]) -> Any:
    return {key: value for key, value in made.items() if key not in context} if context else made


def kept_from_the_model(loaded_model: LoadedModel, made: Any, options: ModelOptions) -> frozenset[str]:
    """The keys of what the preprocess function `made` that the postprocess function names, and the model does not."""
    if "get_postprocess" not in loaded_model.code.hooks or not isinstance(made, Mapping):
        return frozenset()
    asked = function.parameters(loaded_model.code.hooks["get_postprocess"])
    named = {*loaded_model.source.parameters(loaded_model.model).names, *loaded_model.io.names.get("inputs", ())}
    keys = frozenset(key for key in made if key in asked.names and key not in named)
    with contextlib.suppress(UsageError, ValueError):
        if keys:  # a model that takes them all the same may give a result to which those parameters are bound
            whole = stages.Before(lambda: made)()
            drawn = draw(
                replace(
                    loaded_model, samples=replace(loaded_model.samples, loader=[(0, whole, None)], yields_triples=True)
                ),
                options,
            )
            result = first_run.first_call(loaded_model, drawn).call(drawn.items[0].inputs)
            matched = isinstance(result, Mapping) and any(map(asked.accepts, result))
            return keys - set(result if matched else asked.positional[:1])
    return keys
