"""A decoder of GPT-2's size with random weights, and a tokenizer of bytes. `small` is for a CPU."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

END = "<|endoftext|>"
SMALL = {"n_embd": 64, "n_layer": 2, "n_head": 2}
STORY = "The night train left the coast an hour late, and by morning nobody on board could say which valley this was."


def _tokenizer(size):
    """Prompts are read byte by byte. The other tokens are there so that the last layer has its real size."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{number}" for number in range(size - len(pieces) - 1)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([END])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=END, eos_token=END, pad_token=END)


def get_model(small: bool = False):
    torch.manual_seed(0)
    size = 1000 if small else 50257
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), size - 1)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=size, **ends, **(SMALL if small else {})))
    return model.eval(), _tokenizer(size)


def get_dataloader():
    return [STORY[start : start + length] for start, length in enumerate(range(16, 80, 8))]
