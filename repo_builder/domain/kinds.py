"""The kinds of model, by how clients talk to them, and what each kind means for the rest of the product.

Code that treats kinds differently reads a field of `signature.kind`. What a kind does is in `repo_builder.kinds`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class KindFacts:
    """The defaults are those of a model that answers each request with one set of tensors."""

    # How it is served.
    in_sequences: bool = False  # each request belongs to a sequence, whose state the server keeps
    is_decoupled: bool = False  # a request may get many responses
    engine_batches: bool = False  # it merges requests itself, so Triton's batching is off at no cost
    has_warmup: bool = True
    #: The fields that the user's config may not set, each with the rest of the sentence that says so.
    refused_fields: Mapping[str, str] = field(default_factory=dict)
    #: Why it cannot have a response cache, as the rest of such a sentence.
    no_response_cache: str | None = None

    # How it is built and judged.
    #: Whether a build says why it skipped the backends that cannot take the model in any form.
    lists_every_backend: bool = True
    compares_tensors: bool = True  # a lower precision is scored on its output tensors, as by their cosine
    example_gate: str = "--min-cosine 0.99"  # for advice on trying lower precisions

    # How it is measured.
    counts_tokens: bool = False  # so its latencies are to the first token, and there is a time between tokens too
    rate_unit: str = "samples/s"
    latency_labels: tuple[str, ...] = ("p50 ms", "p99 ms")
    has_profile: bool = True  # of its operators, and of its speed with no server
    has_perf_analyzer: bool = True

    format_version: int = 1  # the least that a stored file with its signature can have


_KEEPS_NO_STATE = {"sequence_batching": "since the model keeps no state. Leave it out, or see --state"}

REQUESTS = KindFacts(refused_fields=_KEEPS_NO_STATE)

SEQUENCES = KindFacts(
    in_sequences=True,
    has_warmup=False,  # Triton would send it without a state
    refused_fields={"dynamic_batching": "since the model keeps state. Leave it out, or see --state"},
    no_response_cache="since equal requests may get other answers",
)

GENERATION = KindFacts(
    is_decoupled=True,
    engine_batches=True,
    has_warmup=False,  # Triton would not wait for the text
    refused_fields=_KEEPS_NO_STATE,
    no_response_cache="since Triton has none for streams. Leave it out",
    lists_every_backend=False,
    compares_tensors=False,
    example_gate="--min-top1 0.9",
    counts_tokens=True,
    rate_unit="tokens/s",
    latency_labels=("first token p50 ms", "p99 ms", "between ms"),
    has_profile=False,
    has_perf_analyzer=False,  # it counts no tokens
    format_version=3,
)
