"""Two networks in one function: an encoder finds the passages nearest a question, and a reranker picks the best.

No exporter takes the whole, so the build compiles each network and keeps this code as their host.
"""

import numpy as np
import torch
from sentences import SENTENCES
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def get_model(shortlist: int = 2):
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)  # the two share a vocabulary
    encoder = AutoModel.from_pretrained(ENCODER)
    reranker = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    encoder.config.use_cache = reranker.config.use_cache = False

    def tokens(*texts):
        return tokenizer(*texts, padding=True, truncation=True, max_length=64, return_tensors="pt")

    @torch.no_grad()
    def embed(texts):
        given = tokens(texts)
        summed = (encoder(**given).last_hidden_state * given["attention_mask"][..., None]).sum(1).numpy()
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)

    index = embed(SENTENCES)

    def search(question):
        nearest = np.argsort(-embed(question) @ index.T)[:, :shortlist]
        pairs = tokens([one for one in question for _ in range(shortlist)], [SENTENCES[n] for n in nearest.flat])
        scores = reranker(**pairs).logits.numpy().reshape(nearest.shape)
        best = np.take_along_axis(nearest, scores.argmax(1)[:, None], 1)
        return {"passage": [SENTENCES[n] for n in best.flat], "score": scores.max(1)}

    return search


def get_dataloader():
    return [
        ["How was the hotel?"],
        ["Will it rain?", "How long does the battery last on one charge?"],
        ["I forgot my password"],
        ["Was the food any good?", "When did the parcel arrive?"],
    ]
