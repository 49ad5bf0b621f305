"""The sentiment example's model alone, on token ids; or with --whole, its native chain as one function."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import sentiment


def get_model(whole: bool = False):
    model, pre, post = sentiment.get_model(), sentiment.get_preprocess(), sentiment.get_postprocess()

    def chain(text):
        with torch.inference_mode():
            return post(model(**{name: torch.from_numpy(ids) for name, ids in pre(text).items()}).logits.numpy())

    return chain if whole else model


def get_dataloader(whole: bool = False):
    return sentiment.get_dataloader() if whole else list(map(sentiment.get_preprocess(), sentiment.get_dataloader()))
