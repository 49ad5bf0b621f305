"""The tasks of a timm model, with the transform that its own `pretrained_cfg` describes."""

from typing import Any

import timm.data
import torch

from repo_builder.errors import UsageError
from repo_builder.runtime import hub_images as images
from repo_builder.runtime import hub_networks as networks
from repo_builder.runtime import hub_stages as stages
from repo_builder.sources.hub import contents, probes, samples
from repo_builder.sources.hub.service import Service, Split

_LABELS = 5  # that are given, as by transformers' pipeline


def task_of(model: Any, stated: str | None) -> str:
    if stated == "image-embeddings" or not model.num_classes:
        return "image-embeddings"
    return "image-classification"


def service_of(model: Any, task: str) -> Service:
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config, is_training=False)
    mode = "L" if config["input_size"][0] == 1 else "RGB"
    before = images.TransformImages(transform, mode)
    image = samples.image_input()
    known = {"image": contents.of_timm(config)}
    if task == "image-embeddings":
        embed = images.EmbedWithTimm(model, transform, mode)
        split = Split(before, networks.TimmFeatures(model))
        return Service((image,), embed, model, lambda: split, probes.image_probes, contents=known)

    network = networks.TimmLogits(model)
    with torch.no_grad():  # a fine-tuned model may have another head than it was made with
        logits = network(torch.from_numpy(before(samples.blurs()[:1])["pixel_values"]))["logits"]
    if logits.ndim != 2:
        raise UsageError("the timm model does not give one score for each class. Give it samples that are tensors.")
    labels = _labels(model, logits.shape[1])
    count = min(_LABELS, len(labels))
    classify = images.ClassifyWithTimm(images.TimmCall(model, transform, mode), labels, count)
    split = Split(before, network, stages.Rank(labels, "softmax" if len(labels) > 1 else "sigmoid", count))
    return Service((image,), classify, model, lambda: split, probes.image_probes, ranks=count > 1, contents=known)


def _labels(model: Any, count: int) -> list[str]:
    """Those that it was saved with, or ImageNet's if it has as many classes as a set of ImageNet."""
    names = model.pretrained_cfg.get("label_names") or ()
    if len(names) == count:
        return list(names)
    if subset := timm.data.infer_imagenet_subset({"num_classes": count}):
        dataset = timm.data.ImageNetInfo(subset)
        return [dataset.index_to_description(index) for index in range(count)]
    return [f"LABEL_{index}" for index in range(count)]
