"""Hold the samples and the probes to the limits that the server will hold requests to."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from repo_builder.errors import UsageError
from repo_builder.inspection.loading.samples import Samples
from repo_builder.interfaces import LoadedModel, TextGenerator
from repo_builder.options import LimitOptions
from repo_builder.runtime import generation_limits
from repo_builder.runtime.request_limits import Content, PastLimit, RequestCheck, RequestLimits
from repo_builder.runtime.rows import shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, tensors

_KINDS = {"str": "text", "bytes": "bytes", "json": "bytes"}  # by the form in which a model takes its strings


def with_request_check(loaded_model: LoadedModel, raw: Samples, options: LimitOptions) -> LoadedModel:
    """The model with the check for its requests, if they hold strings. Raises if a sample's row is past a limit."""
    limits = RequestLimits(**options.request_limits)
    if isinstance(loaded_model.model, TextGenerator):
        return _generator_within(loaded_model, raw, limits)
    nodes = [node for _, node in tensors(raw.layout["call"]) if node["form"] in _KINDS]
    if not nodes:
        return loaded_model
    io = loaded_model.io
    contents = {node["name"]: io.contents.get(node["name"], Content(_KINDS[node["form"]])) for node in nodes}
    check = RequestCheck(limits, contents, bool(io.contents), io.long_texts)
    for sample in raw.items:
        with _naming(sample.title):
            for row in _rows(sample.inputs):  # a sample with many rows becomes several requests
                check(row)
    return replace(loaded_model, io=replace(io, request_check=check))


def _generator_within(loaded_model: LoadedModel, raw: Samples, limits: RequestLimits) -> LoadedModel:
    generator = loaded_model.model
    for sample in raw.items:
        with _naming(sample.title):
            for array in sample.inputs.values():
                for prompt in array.flat:
                    generation_limits.check_sizes(limits, {generator.facts.takes: prompt}, generator.extractor)
    facts = replace(
        generator.facts, max_input_tokens=limits.max_input_tokens, max_output_tokens=limits.max_output_tokens
    )
    return replace(loaded_model, model=replace(generator, facts=facts))


def _rows(inputs: Arrays) -> list[Arrays]:
    rows = shared_rows(inputs)
    if not rows:
        return [inputs]
    return [take_rows(inputs, row, row + 1) for row in range(rows)]


@contextlib.contextmanager
def _naming(title: str) -> Iterator[None]:
    """Turn the refusal of a sample into the build's error."""
    try:
        yield
    except PastLimit as error:
        raise UsageError(
            f"{title} would be refused by the server: {error.cause}. Raise {error.flag}, or leave that sample out."
        ) from None
    except ValueError as error:
        raise UsageError(f"{title} cannot be used: {error}") from None


def refusal(check: RequestCheck | None, kind: str, title: str, inputs: Arrays) -> str | None:
    """Why the server would refuse this case, which then cannot judge a candidate. For a sample, it raises."""
    if not check:
        return None
    if kind == "sample":
        with _naming(title):
            check(inputs)
        return None
    try:
        check(inputs)
    except ValueError as error:
        return f"the server refuses it: {error}"
    return None
