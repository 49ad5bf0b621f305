"""`served.profile`: time a served model from the client, and ask Triton where the time went."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from repo_builder.client import sample
from repo_builder.errors import UsageError
from repo_builder.runtime.rows import rows_of
from repo_builder.runtime.structure import Arrays
from repo_builder.system.latency import repeat, summarise
from repo_builder.triton.client import Model, RequestError, seconds_by_phase

_WARMUP, _TIMED = (1, 10, 0.25), (3, 100, 1.0)  # the least and most runs, and the seconds to aim for


def profile(model: Model, infer: Callable[[Arrays], Arrays], inputs: Arrays | None) -> tuple[float, dict[str, Any]]:
    source, inputs = _request(model, inputs)
    warmup = repeat(partial(infer, inputs), *_WARMUP)
    before = _statistics(model)
    timings = repeat(partial(infer, inputs), *_TIMED)
    after = _statistics(model)
    rows = rows_of(inputs) if model.config.max_batch_size else 1
    latency = summarise(rows, len(warmup), timings)
    server_ms = {}
    if before and after:
        server_ms = {phase: 1e3 * seconds for phase, seconds in seconds_by_phase(before, after).items()}
    return latency.median_ms, {
        "model": model.name,
        "version": int(after.version) if after else None,
        "inputs": source,
        "shapes": {name: array.shape for name, array in inputs.items()},
        **asdict(latency),
        "server_ms": server_ms,
    }


def _request(model: Model, given: Arrays | None) -> tuple[str, Arrays]:
    """Where the inputs to time come from, and those inputs."""
    if given is not None:
        return "arguments", given
    if saved := sample.saved(model):
        return "saved sample", saved
    return "zeros", _accepted_zeros(model)


def _accepted_zeros(model: Model) -> Arrays:
    refusals = []
    for inputs in sample.zeros(model.config):
        try:
            model(inputs)
            return inputs
        except RequestError as error:
            refusals.append(error)
    raise UsageError(
        f"{model.name} refuses zeros ({refusals[0]}), and this machine has no sample of it. "
        "Give profile() the arguments of a call."
    )


def _statistics(model: Model) -> Any:
    """None from a server that keeps none, or does not share them."""
    try:
        return model.statistics()
    except RequestError:
        return None
