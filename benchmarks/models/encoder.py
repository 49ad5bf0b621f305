"""A text encoder of BERT-base's size with random weights, on sentences of 8 to 128 tokens. `small` is for a CPU."""

import torch
from transformers import BertConfig, BertModel

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}


class Encoder(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state[:, 0]


def get_model(small: bool = False):
    torch.manual_seed(0)
    return Encoder(BertConfig(**SMALL) if small else BertConfig()).eval()


def get_dataloader():
    rng = torch.Generator().manual_seed(1)
    for length in torch.randint(8, 129, (32,), generator=rng).tolist():
        ids = torch.randint(1000, 30000, (1, length), generator=rng)
        yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
