"""How long a text a transformers network takes, and the lengths at which it changes its ways."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SPARE = 8  # a table may have this many rows more, or fewer, than a text can use
_WINDOW = re.compile(
    r"window(_size)?$|max_position|n_positions|max_seq|max_distance|max_relative|position_buckets|local_attention$"
    r"|local_radius|chunk_(size|length)$|block_size"
)


class _Passed(Exception):
    """The input has got through the embeddings and the first layer."""


def capacity(model: PreTrainedModel) -> int | None:
    """The most tokens that it takes, or None if no table limits them.

    Its config states a table's length. RoBERTa and MPNet reserve two rows of that, so the network itself is asked.
    """
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(stated, int) or stated <= 0 or not _has_table(model, stated):
        return None
    lengths = range(stated + _SPARE, max(0, stated - _SPARE), -1)
    longest = next((length for length in lengths if _takes(model, length)), None)
    if longest == lengths[0]:  # it takes more than the table has rows, so that table is not what limits it
        return None
    return longest


def _has_table(model: PreTrainedModel, rows: int) -> bool:
    sizes = (size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape)
    return any(rows <= size < rows + _SPARE for size in sizes)


def _takes(model: PreTrainedModel, length: int) -> bool:
    """Whether a text of this many tokens gets through the first layer. The later ones would only cost time."""

    def stop(*_: object) -> None:
        raise _Passed

    # A padding token takes no position, so the text is of another.
    token = 2 if getattr(model.config, "pad_token_id", None) == 1 else 1
    layers = next((part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part)), [model])
    hook = layers[0].register_forward_hook(stop)
    ids = torch.full((1, length), token)
    try:
        with torch.no_grad():
            model(input_ids=ids, attention_mask=torch.ones_like(ids))
    except _Passed:
        pass
    except Exception:
        return False
    finally:
        hook.remove()
    return True


def windows(settings: Mapping[str, object]) -> Iterator[tuple[str, int]]:
    """The numbers of tokens that a config names, at any depth."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from windows(value)
        elif _WINDOW.search(str(name)):
            sizes = value if isinstance(value, (list, tuple)) else [value]
            yield from ((name, size) for size in sizes if type(size) is int and size > 1)


def rotates_by_length(settings: Mapping[str, object]) -> bool:
    """Whether its rotary frequencies depend on the length of the batch, padding included."""
    nested = (value for value in settings.values() if isinstance(value, Mapping))
    return settings.get("rope_type") in ("dynamic", "longrope") or any(map(rotates_by_length, nested))
