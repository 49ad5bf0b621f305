"""A 16-bit checkpoint, loaded and judged as for a GPU. Here a CPU serves it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from helpers import write
from tiny_hub import save_text_model

import repo_builder
from repo_builder.commands.stages import Stages


@pytest.mark.slow
def test_a_bf16_classifier_keeps_its_type_and_passes_the_strict_gate(monkeypatch):
    monkeypatch.setattr(Stages, "_native_options", property(lambda self: replace(self.options, for_gpu=True)))
    folder = Path("classifier").absolute()
    save_text_model(folder, "ForSequenceClassification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.bfloat16)
    model.classifier.bias.data += 1  # logits that all but cancel would have probes dropped at random, as unstable
    model.save_pretrained(folder)
    texts = write("texts.txt", "the train left late\nthanks\nis there a cheaper plan\nwater boils\n")
    names = ["onnx-legacy-fp32", "python-fp32"]
    result = repo_builder.build(folder, name="m", dataloader=texts, only=names, batch_limit=8, time_budget=1)
    assert [(candidate.name, candidate.reason) for candidate in result.candidates] == [(name, None) for name in names]
    inner = result.chain.reference
    assert (inner.coarsest_float, inner.signature.batched) == ("bfloat16", True)
    assert inner.rounding.keys() == {"logits"}
    assert any("own type is bf16, which counts as full precision" in note for note in result.notes)
    if not torch.cuda.is_available():
        assert any("made on the CPU, since this Python's torch" in note for note in result.notes)
