"""The size of the paged cache, for the engines with a running batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from repo_builder.interfaces import Job, NotApplicable, TextGenerator
from repo_builder.runtime.generation_paged_orders import BLOCK, blocks_for

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

_MOST_CONTEXTS = 32  # as many requests run at once, so a small model needs no more room than that
_LEAST_BLOCKS = 4
_NOTING = "build_repo_noting"


@dataclass(frozen=True)
class KeyShape:
    """Of the keys that a token leaves in the cache. Its values are as many."""

    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Cache:
    blocks: int
    bytes: int

    @property
    def note(self) -> str:
        size = f"{self.bytes / 2**20:,.0f} MiB"
        return f"Each instance has a cache of {size}, for {self.blocks * BLOCK:,} tokens. --cache-mb bounds that."


def key_shape(model: PreTrainedModel) -> KeyShape:
    """Raises NotApplicable unless every layer attends through transformers' interface, and all alike."""
    import torch
    import transformers

    shapes = []

    def note(
        _layer: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, None]:
        shapes.extend([(key.shape[1], key.shape[3]), (value.shape[1], value.shape[3])])
        return query.transpose(1, 2), None

    if model.is_backend_compatible():
        own_attention = model.config._attn_implementation
        transformers.AttentionInterface.register(_NOTING, note)
        model.set_attn_implementation(_NOTING)
        try:
            with torch.no_grad():
                model(input_ids=torch.zeros(1, 1, dtype=torch.int64), use_cache=False)
        finally:
            model.set_attn_implementation(own_attention)
    layers = model.config.num_hidden_layers
    if len(shapes) != 2 * layers or len(set(shapes)) != 1:
        raise NotApplicable(f"paged attention cannot stand in for that of {type(model).__name__}")
    return KeyShape(layers, *shapes[0])


def cache_for(job: Job, generator: TextGenerator, shape: KeyShape, value_bytes: int) -> Cache:
    block_bytes = BLOCK * 2 * shape.layers * shape.heads * shape.head_size * value_bytes
    blocks = (job.options.cache_mb << 20) // block_bytes
    if blocks < _LEAST_BLOCKS:
        raise NotApplicable(f"--cache-mb {job.options.cache_mb} holds too few of this model's tokens")
    if generator.facts.limit:
        blocks = min(blocks, _MOST_CONTEXTS * blocks_for(generator.facts.limit))
    return Cache(blocks, blocks * block_bytes)
