"""Send any number of rows to a model: in pieces that fit its batch, with the answers put back in order."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder.front.bodies import Fields
from repo_builder.front.offers import CHOICES
from repo_builder.front.refusals import Refusal, bad_field, check_repeats
from repo_builder.front.upstream import Triton, together
from repo_builder.runtime.structure import Array
from repo_builder.triton.config import layout_of

MOST_ROWS = 2048  # of a request, as in OpenAI's API
_MOST_AT_ONCE = 8  # pieces, so that one large request does not fill the model's queue

Columns = Mapping[str, Sequence[bytes]]  # by input, a string for each row


@dataclass(frozen=True)
class Answers:
    rows: list[Array]  # each is flat
    tokens: list[int] | None  # that the network read for each row; None if the model cannot say


def choices_in(body: Fields, config: ModelConfig, rows: int) -> dict[str, list[bytes]]:
    """The prompt or route that a request names, for a sentence-transformers model that has them."""
    inputs = {tensor.name: tensor for tensor in config.input}
    columns = {}
    for name in CHOICES:
        value = getattr(body, name)
        if value is not None and name not in inputs:
            raise bad_field(name, f"is not an input of {config.name}. Leave it out.")
        if value is None and name in inputs and not inputs[name].optional:
            raise bad_field(name, f"is required by {config.name}.")
        if value is not None:
            check_repeats(name, len(value.encode()), rows)
            columns[name] = [value.encode()] * rows
    return columns


async def answered_and_counted(triton: Triton, config: ModelConfig, columns: Columns, output: str) -> Answers:
    """A deploy may have changed the batch size, or the names of the stages, since `config` was read."""
    try:
        return await _under_this_config(triton, config, columns, output)
    except Refusal:
        current = await triton.config(config.name)
        if current == config:
            raise
    return await _under_this_config(triton, current, columns, output)


async def _under_this_config(triton: Triton, config: ModelConfig, columns: Columns, output: str) -> Answers:
    answering = asyncio.ensure_future(answered(triton, config, columns, output))
    try:
        tokens = await _tokens_read(triton, config, columns)
        return Answers(await answering, tokens)
    finally:
        if not answering.cancel():
            answering.exception()  # or asyncio would log it, where both have failed


async def answered(
    triton: Triton, config: ModelConfig, columns: Columns, output: str, *, alone: bool = False
) -> list[Array]:
    """Rows of like lengths go together, since padding is work too."""
    lengths = [sum(map(len, row)) for row in zip(*columns.values(), strict=True)]
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    size = 1 if alone or _takes_rows_alone(config) else config.max_batch_size
    ranks = {tensor.name: len(tensor.dims) + min(config.max_batch_size, 1) for tensor in config.input}
    places = asyncio.Semaphore(_MOST_AT_ONCE)
    answers: dict[int, Array] = {}

    async def send(rows: list[int]) -> None:
        inputs = {
            name: np.array([column[row] for row in rows], object).reshape(-1, *[1] * (ranks[name] - 1))
            for name, column in columns.items()
        }
        async with places:
            outputs = await triton.infer(config.name, inputs, [output])
        answers.update(zip(rows, outputs[output].reshape(len(rows), -1), strict=True))

    await together(send(order[start : start + size]) for start in range(0, len(order), size))
    return [answers[row] for row in range(len(order))]


def _takes_rows_alone(config: ModelConfig) -> bool:
    """In the API, an input's answer never depends on the others. In these models' batches, it might."""
    layout = layout_of(config) or {}
    return not config.max_batch_size or "whole_calls" in layout or "by_row" in layout


async def _tokens_read(triton: Triton, config: ModelConfig, columns: Columns) -> list[int] | None:
    """The stage that tokenises is asked as well, so the counts are of the very tokens that the network gets."""
    if not config.ensemble_scheduling.step:
        return None
    first = config.ensemble_scheduling.step[0]
    if any(first.input_map.get(name) != name for name in columns):
        return None
    output = next((name for name in ("attention_mask", "input_ids") if name in first.output_map), None)
    if not output:
        return None
    stage = await triton.recent_config(first.model_name)
    if output == "attention_mask":
        masks = await answered(triton, stage, columns, output, alone=_takes_rows_alone(config))
        return [int(np.count_nonzero(mask)) for mask in masks]
    return [len(ids) for ids in await answered(triton, stage, columns, output, alone=True)]  # so with no padding
