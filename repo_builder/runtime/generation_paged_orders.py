"""What a model tells the process of its running batch. It imports no engine."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .generation import Sampling

BLOCK = 32  # the tokens in a block of the cache, on a CPU
MODEL_FILE = "openvino_model.xml"


@dataclass(frozen=True)
class BatchSetup:
    folder: Path  # that holds the model
    properties: Mapping[str, object]  # of OpenVINO's CPU plugin
    blocks: int  # of the cache
    max_requests: int  # that run at once
    vocabulary: int
    end_tokens: Sequence[int]
    repetition_penalty: float = 1
    min_new_tokens: int = 0


@dataclass(frozen=True)
class Order:
    """What the batch must know of a request."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling | None = None


def blocks_for(tokens: int) -> int:
    """One is spare, for the copy that the engine makes of a block that is shared."""
    return math.ceil(tokens / BLOCK) + 1
