"""The network of each Hugging Face task, as a module on tensors. These are pickled by value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

#: What the modules of a sentence-transformers model hand on to each other: tensors, and a few settings.
Features = dict[str, Any]


def _present(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


class Encoder(torch.nn.Module):
    """A sentence-transformers model's modules. `extras` are what its own tokenising adds beside the tensors."""

    def __init__(self, steps: Sequence[torch.nn.Module], extras: Features) -> None:
        super().__init__()
        self.steps = torch.nn.ModuleList(steps)
        self.extras = extras

    def features(self, **tensors: Tensor | None) -> Features:
        features = {**_present(**tensors), **self.extras}
        for step in self.steps:
            features = step(features)
        return features


class Embed(Encoder):
    """It keeps the first `width` values, or zeroes all but the `most_active` largest."""

    def __init__(
        self, steps: Sequence[torch.nn.Module], extras: Features, width: int | None, most_active: int | None
    ) -> None:
        super().__init__(steps, extras)
        self.width = width
        self.most_active = most_active

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pooled_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        features = self.features(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids, pooled_mask=pooled_mask
        )
        embedding = features["sentence_embedding"][:, : self.width].float()
        if self.most_active is not None:
            largest = embedding.abs().topk(self.most_active, dim=1).indices
            embedding = torch.zeros_like(embedding).scatter(1, largest, embedding.gather(1, largest))
        return {"embedding": embedding}


class Rerank(Encoder):
    def __init__(
        self,
        steps: Sequence[torch.nn.Module],
        extras: Features,
        activation: Callable[[Tensor], Tensor] | None,
        has_one_label: bool,
    ) -> None:
        super().__init__(steps, extras)
        self.activation = activation
        self.has_one_label = has_one_label

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features = self.features(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        scores = features["scores"].float()
        if self.activation is not None:
            scores = self.activation(scores)
        if self.has_one_label and scores.ndim > 1:
            scores = scores[:, 0]
        return {"score": scores.float()}


class PoolAfterPrompt(torch.nn.Module):
    """The library's Pooling leaves one prompt out of all rows, in code that no export can follow."""

    def __init__(self, pooling: torch.nn.Module) -> None:
        super().__init__()
        self.pooling = pooling

    def forward(self, features: Features) -> Features:
        pooled = self.pooling({**features, "attention_mask": features["pooled_mask"]})
        return {**pooled, "attention_mask": features["attention_mask"]}


class PoolTerms(torch.nn.Module):
    """SpladePooling without its loop over the length, which a trace would freeze."""

    def __init__(self, strategy: str, activation: str) -> None:
        super().__init__()
        self.strategy = strategy
        self.activation = activation

    def forward(self, features: Features) -> Features:
        logits = features["token_embeddings"]
        logits = logits * features["attention_mask"].unsqueeze(-1).to(logits.dtype)
        if self.strategy == "max":  # a weight rises with its logit, so the largest can be found first
            return {**features, "sentence_embedding": self._weighed(logits.amax(1))}
        return {**features, "sentence_embedding": self._weighed(logits).sum(1)}

    def _weighed(self, logits: Tensor) -> Tensor:
        weights = logits.relu().log1p()
        if self.activation == "log1p_relu":
            return weights.log1p()
        return weights


class AverageTokens(torch.nn.Module):
    """A StaticEmbedding on padded rows, where the library's takes all tokens end to end."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, features: Features) -> Features:
        mask = features["attention_mask"].unsqueeze(-1).float()
        vectors = torch.nn.functional.embedding(features["input_ids"], self.weight).float()
        mean = (vectors * mask).sum(1) / mask.sum(1).clamp(min=1)
        return {**features, "sentence_embedding": mean.to(self.weight.dtype)}


class Classify(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features = _present(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        return {"logits": self.model(**features).logits.float()}


class ClassifyImages(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return {"logits": self.model(pixel_values=pixel_values.to(self.model.dtype)).logits.float()}


class Detect(ClassifyImages):
    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        outputs = self.model(pixel_values=pixel_values.to(self.model.dtype))
        return {"logits": outputs.logits.float(), "pred_boxes": outputs.pred_boxes.float()}


class Listen(torch.nn.Module):
    """A CTC speech model on padded clips.

    wav2vec 2.0's base models normalise over all of a clip, so padding would change its transcript. A hook makes them
    normalise over the clip's own steps.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        lengths = attention_mask.sum(-1)
        layers = getattr(getattr(self.model.base_model, "feature_extractor", None), "conv_layers", [None])
        norm = getattr(layers[0], "layer_norm", None)
        hook = None
        if isinstance(norm, torch.nn.GroupNorm):
            steps = (lengths - self.model.config.conv_kernel[0]) // self.model.config.conv_stride[0] + 1
            hook = norm.register_forward_hook(lambda module, given, _: _normalised(module, given[0], steps))
        try:
            logits = self.model(values.to(self.model.dtype), attention_mask=attention_mask).logits
        finally:
            if hook:
                hook.remove()
        return {"logits": logits.float(), "frames": self.model._get_feat_extract_output_lengths(lengths)}


def _normalised(norm: torch.nn.GroupNorm, x: Tensor, steps: Tensor) -> Tensor:
    """The norm of each row over its first `steps` steps. Each channel is a group of its own."""
    mask = (torch.arange(x.shape[2], device=x.device) < steps[:, None, None]).to(x.dtype)
    count = mask.sum(2, keepdim=True).clamp(min=1)
    centred = x - (x * mask).sum(2, keepdim=True) / count
    variance = (centred * centred * mask).sum(2, keepdim=True) / count
    return centred * torch.rsqrt(variance + norm.eps) * norm.weight[:, None] + norm.bias[:, None]


class Entail(torch.nn.Module):
    """A classifier of pairs, on tensors with the axes row, label and token."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.is_bart = type(model).__name__ in ("BartForSequenceClassification", "MBartForSequenceClassification")

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        given = _present(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        pairs = {name: tensor.flatten(0, 1) for name, tensor in given.items()}
        logits = self._of_bart(pairs) if self.is_bart else self.model(**pairs).logits
        return {"logits": logits.float().reshape(input_ids.shape[0], input_ids.shape[1], logits.shape[1])}

    def _of_bart(self, pairs: dict[str, Tensor]) -> Tensor:
        """BART reads a pair at its last end token. Its own code needs all pairs to have as many of those."""
        states = self.model.model(**pairs, use_cache=False)[0]
        positions = torch.arange(states.shape[1], device=states.device)
        last = torch.where(pairs["input_ids"] == self.model.config.eos_token_id, positions, 0).amax(1)
        at_last = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))
        logits: Tensor = self.model.classification_head(at_last[:, 0])
        return logits


class TextTower(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features = _present(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        return {"embedding": self.model.get_text_features(**features).pooler_output.float()}


class ImageTower(ClassifyImages):
    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        features = self.model.get_image_features(pixel_values=pixel_values.to(self.model.dtype))
        return {"embedding": features.pooler_output.float()}


class TimmLogits(ClassifyImages):
    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return {"logits": self.model(pixel_values.to(next(self.model.parameters()).dtype)).float()}


class TimmFeatures(ClassifyImages):
    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        maps = self.model.forward_features(pixel_values.to(next(self.model.parameters()).dtype))
        return {"embedding": self.model.forward_head(maps, pre_logits=True).float()}
