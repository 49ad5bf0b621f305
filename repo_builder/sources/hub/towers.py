"""The tasks of a model such as CLIP or SigLIP: its tower for text, its tower for images, or both in one model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from repo_builder.interfaces import Input, LoadedModel, Title
from repo_builder.options import ModelOptions
from repo_builder.runtime import hub_images as images
from repo_builder.runtime import hub_networks as networks
from repo_builder.runtime import hub_stages as stages
from repo_builder.runtime.structure import Arrays
from repo_builder.sources.hub import contents, padding, pipelines, probes, samples
from repo_builder.sources.hub.objects import Towers
from repo_builder.sources.hub.service import SENTENCES, TEXT, TOKEN_TENSORS, Service, Split, Unconvertible, allow_only

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

_Sample = tuple[object, Arrays, object]  # its title, its tensors and its label


def service_of(towers: Towers, task: str, options: ModelOptions) -> Service:
    embed_texts = images.EmbedTexts(towers.model, towers.processor, _text_settings(towers))
    embed_images = images.EmbedImages(towers.model, towers.processor)
    if task == "image-embeddings":
        return _image_service(towers, embed_images)
    text_service = _text_service(towers, embed_texts)
    if task == "embeddings":
        return text_service
    call = images.EmbedEither(embed_texts, embed_images)
    return with_images(text_service, call, towers.processor.image_processor, options)


def _text_settings(towers: Towers) -> dict[str, object]:
    """SigLIP reads a text from its last position, and was trained with every text padded to the full length."""
    config = towers.model.config
    longest = min(config.text_config.max_position_embeddings, towers.processor.tokenizer.model_max_length)
    is_padded = "siglip" in config.text_config.model_type
    return {"truncation": True, "max_length": longest, "padding": "max_length" if is_padded else False}


def _text_service(towers: Towers, call: images.EmbedTexts) -> Service:
    tokenizer = towers.processor.tokenizer

    def split() -> Split:
        names = list(towers.processor(text=[SENTENCES[0]], **call.settings))
        allow_only(names, TOKEN_TENSORS, "its processor")
        rows = stages.TokeniseRows(tokenizer, call.settings, tokenizer.pad_token_id or 0, None, {})
        before = images.TokeniseCaptions(rows, names)
        parts = Split(
            before, networks.TextTower(towers.model), long_texts=contents.long_texts(tokenizer, call.settings)
        )
        pipelines.check_padding(parts, padding.TEXTS, towers.model)
        return parts

    longest = int(str(call.settings["max_length"]))
    return Service(
        (TEXT,), call, towers.model, split, probes.TextProbes(tokenizer, {longest: "its longest text"}, is_cut=True)
    )


def _image_service(towers: Towers, call: images.EmbedImages) -> Service:
    processor = towers.processor.image_processor

    def split() -> Split:
        return pipelines.image_split(
            processor, stages.PrepareImages(processor, "np"), networks.ImageTower(towers.model)
        )

    known = {"image": contents.of_images(processor)}
    return Service((samples.image_input(),), call, towers.model, split, probes.image_probes, contents=known)


def with_images(
    service: Service, call: Callable[..., object], processor: BaseImageProcessor, options: ModelOptions
) -> Service:
    """A service for texts, now through a call that takes `image` in the place of `text` too."""

    def split() -> Split:
        raise Unconvertible("a request chooses one of its two towers")

    image = replace(samples.image_input(), required=False)
    text = replace(TEXT, required=not options.dataloader)  # samples are made up only of what is required
    is_folder = options.dataloader is not None and options.dataloader.is_dir()
    either = (image, text) if is_folder else (text, image)  # samples that have no names are of the first
    return replace(
        service,
        inputs=(*either, *service.inputs[1:]),
        call=call,
        split=split,
        probes=partial(_probes_of_both, service.probes, image),
        unconverted=None,
        contents={"image": contents.of_images(processor)},
        complete=partial(_with_both, image),
    )


def _probes_of_both(
    text_probes: Callable[[Arrays], Iterable[probes.Titled]], image: Input, row: Arrays
) -> Iterator[probes.Titled]:
    yield from text_probes({"text": row.get("text", np.array([SENTENCES[0].encode()], object))})
    yield from probes.image_probes({"image": row.get("image", np.array(image.examples[:1], object))})


def _with_both(image: Input, loaded_model: LoadedModel) -> LoadedModel:
    """Each sample is for one tower. If the first few are all for the same, the other gets made-up ones."""
    apart = _apart(loaded_model.samples.loader)
    first = list(itertools.islice(apart, 8))
    made_up: list[_Sample] = []
    for spec in (TEXT, image):
        if not any(spec.name in tensors for _, tensors, _ in first):
            for number, part in enumerate((spec.examples[:2], spec.examples[2:])):
                made_up.append(
                    (Title(f"made-up {spec.name} sample {number}"), {spec.name: np.array(part, object)}, None)
                )
    return loaded_model.with_loader(itertools.chain(first[:1], made_up, first[1:], apart))


def _apart(given: Iterable[_Sample]) -> Iterator[_Sample]:
    """An image with its caption makes two samples."""
    for title, tensors, label in given:
        if "text" not in tensors or "image" not in tensors:
            yield title, tensors, label
            continue
        for name, other in (("text", "image"), ("image", "text")):
            yield Title(f"the {name} of {title}"), {key: value for key, value in tensors.items() if key != other}, label
