import ctranslate2
import numpy as np
import pytest
import torch
import transformers
from ctranslate2.converters import TransformersConverter
from helpers import import_file, write
from writers import TINY

from repo_builder.backends import ctranslate2_int8

SIZES = {
    "tie_word_embeddings": False,
    "vocab_size": 266,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
IDS = np.arange(40, dtype=np.int32)[None]


def logits(model, precision, evened):
    states = model.base_model(torch.tensor(IDS))[0][0].detach()  # first, since converting takes the model apart

    class Converter(TransformersConverter):
        def load_model(self, *_, **__):
            return model

        def load_tokenizer(self, *_, **__):
            return import_file(write("m.py", TINY)).tokenizer()

        def _load(self):
            spec = super()._load()
            if evened:
                ctranslate2_int8.even_out(spec.decoder, states)
            if precision == "int8":
                ctranslate2_int8.quantise(spec)
            return spec

    model.config.save_pretrained("config")
    engine = ctranslate2.Generator(Converter("config").convert("converted", force=True))
    return np.array(engine.forward_batch(IDS.tolist()))


def with_a_huge_channel(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, num_key_value_heads=2, head_dim=16, bos_token_id=1, eos_token_id=2, **SIZES
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    (*_, norm) = (module for module in model.modules() if "Norm" in type(module).__name__)
    norm.weight.data[3] = 300
    model.lm_head.weight.data[:, 3] /= 300
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma"])
def test_evening_out_keeps_the_logits_and_brings_int8_nearer(family):
    want = logits(with_a_huge_channel(family), "float32", False)
    np.testing.assert_allclose(logits(with_a_huge_channel(family), "float32", True), want, atol=1e-4)
    plain, evened = (abs(logits(with_a_huge_channel(family), "int8", flag) - want).mean() for flag in (False, True))
    assert evened < plain / 5


def test_int8_does_not_saturate_where_every_weight_and_activation_is_at_its_largest():
    model = with_a_huge_channel("gpt2")
    model.transformer.ln_f.weight.data[:], model.transformer.ln_f.bias.data[:], model.lm_head.weight.data[:] = 0, 1, 1
    np.testing.assert_allclose(logits(model, "int8", False), SIZES["hidden_size"], rtol=1e-3)
