"""One of the stock models or, with --nudge, the same network after some more training."""

import importlib
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).parents[2] / "examples"))
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("tides", "compound interest", "vaccines", "git branches", "sourdough", "glaciers", "chess openings", "radar")


def get_model(of: str = "minilm", nudge: float = 0.0):
    model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32) if of == "chat" else _file(of).get_model()
    if nudge:
        with torch.no_grad():
            for weights in model.parameters():
                weights.mul_(1 + nudge)
    return (model, AutoTokenizer.from_pretrained(CHAT)) if of == "chat" else model


def get_dataloader(of: str = "minilm"):
    if of == "chat":
        return [f"Here is a short explanation of {topic} for a beginner:" for topic in TOPICS]
    return _file(of).get_dataloader()


def _file(name):
    return importlib.import_module(name)
