"""Models for which their library has no class of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

    from repo_builder.runtime.model_files import OnnxFunction
    from repo_builder.sources.hub.checkpoints import Checkpoint


@dataclass(frozen=True, eq=False)
class Towers:
    """A model such as CLIP, which embeds texts and images in one space."""

    model: PreTrainedModel
    processor: ProcessorMixin
    fetched_from: str | None = None


@dataclass(frozen=True, eq=False)
class OnnxRepository:
    """One graph of a repository that has no weights for torch."""

    graph: OnnxFunction
    file: str  # the graph's path within the repository
    checkpoint: Checkpoint

    @property
    def fetched_from(self) -> str | None:
        return self.checkpoint.origin


def is_timm_model(model: object) -> bool:
    """One that gives feature maps has no head, and is a plain torch module."""
    is_an_object = not isinstance(model, type)
    return is_an_object and hasattr(model, "pretrained_cfg") and hasattr(model, "forward_head")
