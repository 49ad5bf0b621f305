"""The network of each Hugging Face task, as a module on tensors. These are pickled by value."""

from __future__ import annotations

from typing import Any

import torch


def _present(**tensors: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


class Embed(torch.nn.Module):
    """`extras` are what a SentenceTransformer's own tokenising adds beside the tensors, such as a prompt's length."""

    def __init__(self, model: Any, extras: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.extras = model, extras

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> dict[str, Any]:
        features = _present(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        embedding = self.model({**features, **self.extras})["sentence_embedding"]
        return {"embedding": embedding[:, : self.model.truncate_dim].float()}


class Classify(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> dict[str, Any]:
        features = _present(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        return {"logits": self.model(**features).logits.float()}


class Rerank(Classify):
    def __init__(self, model: Any, activation: Any) -> None:
        super().__init__(model)
        self.activation = activation

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> dict[str, Any]:
        logits = Classify.forward(self, input_ids, attention_mask, token_type_ids)["logits"]
        return {"score": self.activation(logits[:, 0] if self.model.config.num_labels == 1 else logits)}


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
