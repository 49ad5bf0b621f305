"""The network of each Hugging Face task, as a module on tensors. These are pickled by value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def _present(**tensors: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


class Encoder(torch.nn.Module):
    """A sentence-transformers model's modules. `extras` are what its own tokenising adds beside the tensors."""

    def __init__(self, steps: Sequence[Any], extras: dict[str, Any]) -> None:
        super().__init__()
        self.steps, self.extras = torch.nn.ModuleList(steps), extras

    def features(self, **tensors: Any) -> Any:
        features = {**_present(**tensors), **self.extras}
        for step in self.steps:
            features = step(features)
        return features


class Embed(Encoder):
    """It keeps the first `width` values, or zeroes all but the `most_active` largest."""

    def __init__(
        self, steps: Sequence[Any], extras: dict[str, Any], width: int | None, most_active: int | None
    ) -> None:
        super().__init__(steps, extras)
        self.width, self.most_active = width, most_active

    def forward(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None, pooled_mask: Any = None
    ) -> dict[str, Any]:
        features = self.features(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids, pooled_mask=pooled_mask
        )
        embedding = features["sentence_embedding"][:, : self.width].float()
        if self.most_active is not None:
            largest = embedding.abs().topk(self.most_active, dim=1).indices
            embedding = torch.zeros_like(embedding).scatter(1, largest, embedding.gather(1, largest))
        return {"embedding": embedding}


class Rerank(Encoder):
    def __init__(self, steps: Sequence[Any], extras: dict[str, Any], activation: Any, has_one_label: bool) -> None:
        super().__init__(steps, extras)
        self.activation, self.has_one_label = activation, has_one_label

    def forward(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> dict[str, Any]:
        features = self.features(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        scores = features["scores"].float()
        if self.activation is not None:
            scores = self.activation(scores)
        if self.has_one_label and scores.ndim > 1:
            scores = scores[:, 0]
        return {"score": scores.float()}


class PoolAfterPrompt(torch.nn.Module):
    """The library's Pooling leaves one prompt out of all rows, in code that no export can follow."""

    def __init__(self, pooling: Any) -> None:
        super().__init__()
        self.pooling = pooling

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        pooled = self.pooling({**features, "attention_mask": features["pooled_mask"]})
        return {**pooled, "attention_mask": features["attention_mask"]}


class PoolTerms(torch.nn.Module):
    """SpladePooling without its loop over the length, which a trace would freeze."""

    def __init__(self, strategy: str, activation: str) -> None:
        super().__init__()
        self.strategy, self.activation = strategy, activation

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        logits = features["token_embeddings"]
        logits = logits * features["attention_mask"].unsqueeze(-1).to(logits.dtype)
        # A weight rises with its logit, so the largest can be found first.
        weights = self._weighed(logits.amax(1)) if self.strategy == "max" else self._weighed(logits).sum(1)
        return {**features, "sentence_embedding": weights}

    def _weighed(self, logits: Any) -> Any:
        weights = logits.relu().log1p()
        return weights.log1p() if self.activation == "log1p_relu" else weights


class AverageTokens(torch.nn.Module):
    """A StaticEmbedding on padded rows, where the library's takes all tokens end to end."""

    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        mask = features["attention_mask"].unsqueeze(-1).float()
        vectors = torch.nn.functional.embedding(features["input_ids"], self.weight).float()
        mean = (vectors * mask).sum(1) / mask.sum(1).clamp(min=1)
        return {**features, "sentence_embedding": mean.to(self.weight.dtype)}


class Classify(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> dict[str, Any]:
        features = _present(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        return {"logits": self.model(**features).logits.float()}


class ClassifyImages(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> dict[str, Any]:
        return {"logits": self.model(pixel_values=pixel_values.to(self.model.dtype)).logits.float()}


class Detect(ClassifyImages):
    def forward(self, pixel_values: Any) -> dict[str, Any]:
        found = self.model(pixel_values=pixel_values.to(self.model.dtype))
        return {"logits": found.logits.float(), "pred_boxes": found.pred_boxes.float()}


class Listen(torch.nn.Module):
    """wav2vec 2.0's base models normalise over all of a clip, so padding would change its transcript. Not here."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: Any, attention_mask: Any) -> dict[str, Any]:
        lengths, hook = attention_mask.sum(-1), None
        layers = getattr(getattr(self.model.base_model, "feature_extractor", None), "conv_layers", [None])
        if isinstance(norm := getattr(layers[0], "layer_norm", None), torch.nn.GroupNorm):
            steps = (lengths - self.model.config.conv_kernel[0]) // self.model.config.conv_stride[0] + 1
            hook = norm.register_forward_hook(lambda module, given, _: _normalised(module, given[0], steps))
        try:
            logits = self.model(values.to(self.model.dtype), attention_mask=attention_mask).logits
        finally:
            if hook:
                hook.remove()
        return {"logits": logits.float(), "frames": self.model._get_feat_extract_output_lengths(lengths)}


def _normalised(norm: Any, x: Any, steps: Any) -> Any:
    """Each channel is a group of its own."""
    mask = (torch.arange(x.shape[2], device=x.device) < steps[:, None, None]).to(x.dtype)
    count = mask.sum(2, keepdim=True).clamp(min=1)
    centred = x - (x * mask).sum(2, keepdim=True) / count
    variance = (centred * centred * mask).sum(2, keepdim=True) / count
    return centred * torch.rsqrt(variance + norm.eps) * norm.weight[:, None] + norm.bias[:, None]
