"""Ragged id lists as a client has them, one list a row, padded by a preprocess function."""

import numpy as np
import torch


def get_model():
    torch.manual_seed(0)
    return torch.nn.EmbeddingBag(1000, 8, padding_idx=0)


def get_dataloader():
    return [{"history": [[3, 7, 9], [4]]}, {"history": [[5, 6]]}, {"history": [[1], [2, 3], [8, 8, 8, 9]]}]


def get_preprocess():
    return lambda history: np.array([list(h) + [0] * (max(map(len, history)) - len(h)) for h in history])
