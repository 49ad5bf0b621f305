"""Whole builds of stock Hugging Face models with no wrapper, and of a model too large for one ONNX file."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, UNTIMED, build_cli, import_file, write

import repo_builder

pytestmark = pytest.mark.slow

TEXT = """
import sys
import transformers
sys.path.append({examples!r})
from sentences import SENTENCES

def get_model(): return transformers.{kind}.from_pretrained({name!r})
def get_dataloader():
    tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
    return [tokenizer(SENTENCES[n : n + 2], padding=True, return_tensors="pt") for n in range(0, 12, 2)]
"""
IMAGES = """
import numpy as np, transformers

def get_model(): return transformers.{kind}.from_pretrained({name!r})
def get_dataloader():
    blocks = np.random.default_rng(0).integers(0, 256, (3, 14, 14, 3), dtype=np.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained({name!r})
    return [processor(image, return_tensors="pt") for image in blocks.repeat(16, 1).repeat(16, 2)]
"""
CLIPS = """
import numpy as np, transformers

def get_model(): return transformers.{kind}.from_pretrained({name!r})
def get_dataloader():
    extractor, rng = transformers.AutoFeatureExtractor.from_pretrained({name!r}), np.random.default_rng(0)
    clips = [np.sin(np.arange(n) ** 1.2 / 30) + rng.standard_normal(n) / 10 for n in (8000, 11000, 16000)]
    return [extractor(clip, sampling_rate=16000, return_tensors="pt") for clip in clips]
"""
MODELS = {
    "classifier": (
        TEXT,
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "tagger": (TEXT, "AutoModelForTokenClassification", "dslim/bert-base-NER"),
    "vit": (IMAGES, "AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "speech": (CLIPS, "AutoModelForCTC", "facebook/wav2vec2-base-960h"),
}


@pytest.mark.parametrize("task", MODELS)
def test_a_stock_model_gets_onnx_with_dynamic_batching(task):
    text, kind, name = MODELS[task]
    path = write("m.py", text.format(kind=kind, name=name, examples=str(ROOT / "examples")))
    run = build_cli(path, "--backends", "onnx", *UNTIMED)
    assert run.code == 0, run.stderr
    assert run.json["max_batch_size"] >= 8, run.json["batching"]
    configs = Path("model_repository").glob("*/config.pbtxt")  # a ragged winner batches in one of its steps
    assert any("dynamic_batching" in config.read_text() for config in configs)

    file = import_file(path)
    sample = file.get_dataloader()[1]
    if task != "vit":  # a length that no sample has
        sample = {key: value[:, :-3] for key, value in sample.items()}
    with repo_builder.serve() as server, repo_builder.connect(server.grpc_url, "m") as served, torch.no_grad():
        torch.testing.assert_close(served(**sample).logits, file.get_model()(**sample).logits, rtol=0, atol=0.02)


def test_a_model_over_2_gib_is_served_through_external_data():
    text = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = torch.nn.ModuleList(torch.nn.Embedding(1 << 20, 136) for _ in range(4))

        def forward(self, ids):
            return sum(table(ids) for table in self.tables).mean(1)

    def get_model():
        model = Model()
        torch.save(model(torch.tensor([[0, 5, (1 << 20) - 1]])).detach(), "answer.pt")
        return model

    def get_dataloader(): return [torch.randint(1 << 20, (2, n)) for n in (2, 4)]
    """
    run = build_cli(write("m.py", text), "--backends", "onnx", *UNTIMED)
    assert run.code == 0, run.stderr
    assert [c["reason"] for c in run.json["candidates"] if c["status"] == "failed"] == []
    assert next(Path("model_repository").glob("m.*.network/1/model.onnx/weights.data")).stat().st_size > 2 << 30
    with repo_builder.serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        torch.testing.assert_close(served(torch.tensor([[0, 5, (1 << 20) - 1]])), torch.load("answer.pt"))
