"""See what an ensemble hands its steps, by calling them in turn as Triton does."""

from collections.abc import Mapping
from dataclasses import replace

from repo_builder.commands.adoption import talking
from repo_builder.commands.adoption.survey import Survey
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.triton.fields import Fields
from repo_builder.triton.talks import Talk


def calls_of(survey: Survey, name: str, talk: Talk) -> list[tuple[str, Arrays]]:
    """Each step's name, with a request that it gets during this talk."""
    return [call for request in talk.requests for call in _walk(survey, name, request)]


def _walk(survey: Survey, name: str, request: Arrays) -> list[tuple[str, Arrays]]:
    ensemble = survey.originals.configs[name]
    tensors = dict(request)
    left_out = {tensor["name"] for tensor in ensemble["input"]} - set(request)
    waiting = list(ensemble["ensemble_scheduling"]["step"])
    calls = []
    while step := next((step for step in waiting if _is_ready(step, {*tensors, *left_out})), None):
        waiting.remove(step)
        config = survey.originals.configs[step["model_name"]]
        inputs = _inputs_of(step, config, tensors)
        calls.append((step["model_name"], inputs))
        if waiting:
            outputs = _answer(survey, step, inputs)
            tensors |= {shared: outputs[own] for own, shared in step.get("output_map", {}).items() if own in outputs}
    return calls


def _is_ready(step: Fields, settled: set[str]) -> bool:
    return settled.issuperset(step.get("input_map", {}).values())


def _inputs_of(step: Fields, config: Fields, tensors: Mapping[str, Array]) -> Arrays:
    ranks = {tensor["name"]: len(tensor["dims"]) for tensor in config["input"]}
    batch_axes = 1 if config.get("max_batch_size") else 0
    mapped = sorted(step.get("input_map", {}).items())
    return {own: _of_rank(tensors[shared], ranks[own] + batch_axes) for own, shared in mapped if shared in tensors}


def _of_rank(array: Array, rank: int) -> Array:
    """Between a model that batches and one that does not, Triton adds or drops a batch axis of 1."""
    if array.ndim == rank - 1:
        return array[None]
    if array.ndim == rank + 1 and len(array) == 1:
        return array.reshape(array.shape[1:])
    return array


def _answer(survey: Survey, step: Fields, inputs: Arrays) -> Arrays:
    """Of a stream, its first response. A step with state starts anew. Empty if the step refuses."""
    name = step["model_name"]
    talk = talking.talks_for(survey.originals, survey.calls, name, [inputs])[-1]
    version = int(step.get("model_version", 0))
    talk = replace(talk, requests=(inputs,), version=str(version) if version >= 0 else talk.version)
    (entry,) = talking.listen(survey.originals, name, [talk])
    return next(iter(entry.replies[0].responses), {})
