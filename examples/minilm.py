"""Sentence embeddings: sentence-transformers/all-MiniLM-L6-v2, with its mean pooling and normalisation."""

import torch
from sentences import SENTENCES
from transformers import AutoModel, AutoTokenizer

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(CHECKPOINT)
        self.encoder.pooler = None

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).to(tokens.dtype)
        mean = (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        return {"embedding": torch.nn.functional.normalize(mean, dim=-1)}


def get_model():
    return Embedder()


def get_dataloader(length: int = 0):
    """One sentence a sample, at its own length, or padded or cut to --length tokens."""
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    fixed = {"padding": "max_length", "max_length": length, "truncation": True} if length else {}
    return [tokenizer([text], return_tensors="pt", return_token_type_ids=False, **fixed) for text in SENTENCES]
