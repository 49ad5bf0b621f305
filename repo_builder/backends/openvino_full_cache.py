"""The part of the gate that needs a full cache. To fill the served one would take minutes, so this has a small one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from repo_builder.accuracy.tokens import first_difference, is_a_tie
from repo_builder.domain import Case
from repo_builder.interfaces import ConversionError, Job, TextGenerator
from repo_builder.runtime.generation_openvino import batch_setup
from repo_builder.runtime.generation_paged import PagedBatch
from repo_builder.runtime.generation_paged_orders import Order, blocks_for


def check(job: Job, generator: TextGenerator, stored: Mapping[str, Any]) -> None:
    """Send the prompts that share a start all at once, and twice over, to a cache with room for one of them.

    So each waits for its blocks, and finds its own from the first time overwritten, in part or in whole.
    """
    cases = [case for case in job.gate.reference.cases if "shares_a_start" in job.gate.store.answer(case)] * 2
    if not cases:
        return
    orders = [_order(job, generator, case) for case in cases]
    blocks = max(blocks_for(len(order.prompt) + order.max_tokens) for order in orders)
    batch = PagedBatch(replace(batch_setup(job.folder, stored, job.server.cpus, len(cases)), blocks=blocks))
    for number, order in enumerate(orders):
        batch.add(number, order)
    written: dict[int, list[int]] = {}
    while not batch.is_idle:
        written |= batch.step()
    for number, case in enumerate(cases):
        native = job.gate.store.answer(case)
        tokens = [token for token in written[number] if token not in generator.facts.end_tokens]
        step = first_difference(tokens, native)
        if step is not None and not is_a_tie(tokens, step, native):
            raise ConversionError(f"with a full cache, token {step} differs from the native model's for {case.title}")


def _order(job: Job, generator: TextGenerator, case: Case) -> Order:
    inputs = job.gate.store.inputs(case)
    prompt = generator.prompt_of(inputs["text_input"][0])
    return Order(prompt, generator.facts.room(len(prompt), int(inputs["max_tokens"][0])))
