"""MiniLM with a head after every second layer. A row leaves once NumPy finds its head's entropy low enough."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from sentences import SENTENCES

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"


class Exits(nn.Module):
    def __init__(self):
        super().__init__()
        bert = AutoModel.from_pretrained(CHECKPOINT)
        self.embeddings, self.layers = bert.embeddings, bert.encoder.layer
        self.heads = nn.ModuleList(nn.Linear(384, 4) for _ in range(3))

    def forward(self, input_ids):
        hidden, waiting = self.embeddings(input_ids), np.arange(len(input_ids))
        answer = np.zeros((len(waiting), 4), np.float32)
        for depth, layer in enumerate(self.layers):
            hidden = layer(hidden)
            if depth % 2:
                answer[waiting] = scores = (6 * self.heads[depth // 2](hidden.mean(1))).softmax(-1).numpy()
                stays = -(scores * np.log(scores + 1e-9)).sum(1) > 0.8
                hidden, waiting = hidden[stays], waiting[stays]
                if not len(waiting):
                    break
        return torch.from_numpy(answer)


def get_model():
    torch.manual_seed(0)
    return Exits()


def get_dataloader():
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    ids = tokenizer(SENTENCES, padding="max_length", truncation=True, max_length=16, return_tensors="pt")["input_ids"]
    return ids.split(2)
