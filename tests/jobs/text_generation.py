"""A text-generation pipeline."""

from transformers import pipeline


def get_model():
    return pipeline("text-generation", "distilbert/distilgpt2", do_sample=False, max_new_tokens=8)


def get_dataloader():
    return [["The weather today is"], ["Once upon a time", "Triton is"]]
