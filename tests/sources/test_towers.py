"""Models such as CLIP and SigLIP. No server."""

import numpy as np
import pytest
import tiny_hub
import torch
import transformers
from hub_services import adapted, judged, through_stages
from PIL import Image
from tiny_hub import SENTENCES

from repo_builder.errors import UsageError
from repo_builder.runtime.hub_stages import decoded_image
from repo_builder.sources.hub.samples import blurs

pytestmark = pytest.mark.unit
TEXTS = ["Thanks!", SENTENCES[0], " ".join(SENTENCES)]


@pytest.fixture(autouse=True)
def _seeded():
    tiny_hub.seeded()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(("family", "padding"), [("CLIP", True), ("Siglip", "max_length")])
def test_the_towers_give_what_the_model_compares(family, padding):
    folder = tiny_hub.save_towers("tiny", family)
    files = blurs()[:2]
    model, processor = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    inputs = processor(text=TEXTS, images=list(map(decoded_image, files)), padding=padding, truncation=True)
    with torch.no_grad():
        want = model(**inputs.convert_to_tensors("pt"))
    both = adapted((model, processor))
    for got in (judged(both, text=TEXTS), through_stages(adapted(folder, task="embeddings"), text=TEXTS)):
        np.testing.assert_allclose(unit(got["embedding"]), want.text_embeds, atol=1e-5)
    for got in (judged(both, image=files), through_stages(adapted(folder, task="image-embeddings"), image=files)):
        np.testing.assert_allclose(unit(got["embedding"]), want.image_embeds, atol=1e-5)
    with pytest.raises(ValueError, match="either text or image"):
        judged(both, text=TEXTS[:2], image=files)


@pytest.mark.parametrize(
    ("samples", "inputs"),
    [
        ([["a cat"]], ["text", "image", "image"]),
        ([[Image.new("RGB", (9, 9))]], ["image", "text", "text"]),
        ([{"text": ["a cat"], "image": [Image.new("RGB", (9, 9))]}], ["text", "image"]),
    ],
    ids=["texts", "images", "captions"],
)
def test_any_samples_reach_both_towers(samples, inputs):
    loader = adapted(tiny_hub.save_towers("tiny"), samples).samples.loader
    assert [list(tensors) for _, tensors, _ in loader] == [[name] for name in inputs]


def test_a_sentence_transformer_that_takes_images_is_served_with_them():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(tiny_hub.save_towers("tiny")))
    loaded_model, files = adapted(model), blurs()[:2]
    want = model.encode(list(map(decoded_image, files)))
    np.testing.assert_allclose(loaded_model.model(image=files)["embedding"], want, atol=1e-5)
    np.testing.assert_allclose(loaded_model.model(TEXTS[:2])["embedding"], model.encode(TEXTS[:2]), atol=1e-5)


def test_a_model_for_text_has_no_tower_for_images():
    with pytest.raises(UsageError, match="not a model for image-embeddings"):
        adapted(tiny_hub.save_text_model("tiny"), task="image-embeddings")
