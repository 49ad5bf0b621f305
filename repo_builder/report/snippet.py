"""A client for the promoted model that needs only tritonclient."""

import math

from repo_builder import kinds
from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import BuildResult, Case


def client(result: BuildResult) -> str | None:
    """It sends the smallest sample, since a model may well refuse zeros."""
    if not (result.reference and result.folder):
        return None
    store = CaseStore.of(result.folder)
    is_batched = bool(result.max_batch_size)
    case = min(result.reference.samples, key=lambda sample: _values_sent(sample, is_batched))
    if not store.inputs_file(case).is_file():
        return None
    return kinds.client_snippet(result.model, result.reference.signature, store.inputs(case), is_batched=is_batched)


def _values_sent(case: Case, is_batched: bool) -> float:
    """Of a batched model's sample, one row is sent. An empty tensor makes a poor example, so it counts as huge."""
    shapes = [shape[1:] if is_batched else shape for shape in case.shapes]
    return sum(math.prod(shape) or 1e18 for shape in shapes)
