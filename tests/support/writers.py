"""Tiny random models that generate text, with a tokenizer of bytes, so that most characters take several tokens."""

# ruff: noqa: E501

TINY = """
import io
import numpy as np
import soundfile
import torch
import transformers as t
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>"]
SPECIAL += ["<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]
END = 256

def tokenizer(ends=False):
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    if ends:
        core.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[(SPECIAL[0], END)])
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), SPECIAL[0])
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}[you]"
    return t.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=96, chat_template=template, **names)

def get_model(kind: str = "decoder"):
    torch.manual_seed(0)
    common = {"vocab_size": 266, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    if kind == "decoder":
        config = t.GPT2Config(n_positions=96, n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **common)
        model, reader = t.GPT2LMHeadModel(config), tokenizer()
    elif kind == "encoder-decoder":
        config = t.T5Config(d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2, initializer_factor=3.0, decoder_start_token_id=257, **common)
        model, reader = t.T5ForConditionalGeneration(config), tokenizer(ends=True)
    else:
        sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))}
        config = t.WhisperConfig(d_model=16, decoder_start_token_id=257, init_std=0.5, begin_suppress_tokens=[END], **sizes, **common)
        model = t.WhisperForConditionalGeneration(config)
        model.generation_config = t.GenerationConfig(
            decoder_start_token_id=257, eos_token_id=END, pad_token_id=END, no_timestamps_token_id=265, is_multilingual=False,
            begin_suppress_tokens=[END], suppress_tokens=list(range(257, 266)), max_new_tokens=24,
        )
        reader = type("Processor", (), {"tokenizer": tokenizer(), "feature_extractor": t.WhisperFeatureExtractor(), "batch_decode": None})
    return model, reader

def get_dataloader(kind: str = "decoder"):
    if kind != "speech":
        return ["Once upon a time", "Hi", "The train left an hour late, and so", "Grüße"]
    files = [io.BytesIO() for _ in range(2)]
    for number, file in enumerate(files):
        soundfile.write(file, np.sin(np.arange(9000) * (0.1 + number)), 16000, format="WAV")
    return [file.getvalue() for file in files]
"""


def native_text(model, tokenizer, prompt, tokens):
    inputs = tokenizer(prompt, return_tensors="pt")
    made = model.eval().generate(**inputs, max_new_tokens=tokens, do_sample=False)[0]
    new = made if model.config.is_encoder_decoder else made[inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def tiny(family, *, seq2seq=False, **config):
    """A model of this family and its tokenizer, with any other fields in its config."""
    import generated_writers
    import torch
    import transformers

    exec(TINY, names := {})
    sizes = {"vocab_size": 266, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 258}
    if seq2seq:
        sizes["decoder_start_token_id"] = 257
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **sizes | config))
    model.generation_config.forced_eos_token_id = None
    return generated_writers.shaken(model), names["tokenizer"](ends=seq2seq)


GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 96}
STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 96}
LLAMA = STACK | {"intermediate_size": 48, "num_key_value_heads": 2}
T5 = {"seq2seq": True, "d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 2, "num_heads": 4}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
BART |= {"d_model": 32, "max_position_embeddings": 96}

# Models of each family that an engine is trusted with, with odd values in the fields that may have any.
ODD_GPT = GPT | {"activation_function": "relu", "layer_norm_epsilon": 0.1, "n_inner": 40}
ODD_LLAMA = LLAMA | {"rms_norm_eps": 0.1}
ODD_BART = BART | {"seq2seq": True, "scale_embedding": True, "activation_function": "silu", "decoder_layers": 1}
ODD_T5 = T5 | {"relative_attention_max_distance": 20, "relative_attention_num_buckets": 8, "layer_norm_epsilon": 0.1}
NEOX = STACK | {"intermediate_size": 48}
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0, **TRAINED}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, **TRAINED}


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, **parameters}}


LINEAR = rope(rope_type="linear", factor=3.0)
EXACT = [
    *((family, ODD_GPT) for family in ("gpt2", "gpt_bigcode")),
    *((family, ODD_GPT | {"rotary_dim": 4}) for family in ("gptj", "codegen")),
    ("gpt_neox", NEOX | {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("gpt_neox", NEOX | {"rotary_pct": 0.5, "use_parallel_residual": False}),
    ("opt", STACK | {"ffn_dim": 48, "activation_function": "gelu", "word_embed_proj_dim": 32, "vocab_size": 272}),
    ("opt", STACK | {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False, "vocab_size": 272}),
    ("bloom", {"hidden_size": 48, "n_head": 6, "layer_norm_epsilon": 0.1}),
    ("falcon", STACK | {"layer_norm_epsilon": 0.1}),
    *(("llama", ODD_LLAMA | kind) for kind in (rope(), LINEAR, rope(**LLAMA3))),
    ("mistral", ODD_LLAMA | LINEAR | {"head_dim": 16, "sliding_window": 96}),
    ("qwen2", ODD_LLAMA | LINEAR | {"tie_word_embeddings": True}),
    ("qwen3", ODD_LLAMA | LINEAR | {"head_dim": 16}),
    ("gemma", ODD_LLAMA | {"head_dim": 16}),
    ("phi3", ODD_LLAMA | rope()),
    ("t5", ODD_T5 | {"num_decoder_layers": 1}),
    ("t5", ODD_T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("mt5", ODD_T5),
    *((family, ODD_BART) for family in ("bart", "mbart", "pegasus")),
]
