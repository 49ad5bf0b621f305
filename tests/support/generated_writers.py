"""Tiny random models that generate text, each drawn from a seed: an architecture, a tokenizer, settings and a form."""

import io
import random
from dataclasses import dataclass

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

TEXT = (
    "The ferry leaves at noon , and it ' s late . Where is my parcel ? It rained all week, so we stayed in. "
    "Grüße aus Київ 東京 🙂 I do n't know: 12 + 30 = 42!"
)
WORDS = TEXT.split()
PAD, START, END, UNKNOWN = 1, 0, 2, 3
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}] {{ m.content }} {% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)


@dataclass
class Generated:
    family: str
    form: str  # "folder", "pair" or "pipeline"
    model: object
    processor: object
    context: int  # the tokens that it has positions for
    arguments: dict  # of its pipeline

    @property
    def hears(self):
        return self.family == "whisper"

    def given(self):
        """What get_model() returns."""
        if self.form != "pipeline":
            return self.model, self.processor
        if self.hears:
            parts = {"tokenizer": self.processor.tokenizer, "feature_extractor": self.processor.feature_extractor}
            return transformers.pipeline("automatic-speech-recognition", self.model, **parts, **self.arguments)
        return transformers.pipeline("text-generation", self.model, tokenizer=self.processor, **self.arguments)


def _some(rng, chance, **choices):
    """Each setting with this chance, at one of its values."""
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < chance}


def _numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def _tokenizer(rng, context, *, ends):
    letters, style = sorted(set(TEXT) - {" "}), rng.choice(["bytes", "pieces", "words"])
    if style == "bytes":
        merges = [("Ġ", "t"), ("h", "e"), ("Ġ", "a"), ("i", "n")]
        vocabulary = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        core = Tokenizer(models.BPE(_numbered(vocabulary), merges))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif style == "pieces":
        merges = [("▁", letter) for letter in letters[:40]]
        vocabulary = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters[:40], *map("".join, merges)]
        core = Tokenizer(models.BPE(_numbered(vocabulary), merges, unk_token="<unk>", byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    else:
        vocabulary = [*_SPECIAL, *WORDS, *letters, "[", "##b", *(f"##{letter}" for letter in letters)]
        core = Tokenizer(models.WordPiece(_numbered(vocabulary), unk_token="<unk>"))
        core.normalizer, core.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
        core.decoder = decoders.WordPiece(cleanup=False)
    template = rng.choice(["$A </s>", "<s> $A </s>"] if ends else ["$A", "<s> $A"])
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", START), ("</s>", END)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_max_length=context,
        chat_template=None if ends else _TEMPLATE,
        clean_up_tokenization_spaces=style == "words" and rng.random() < 0.7,
        **dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _SPECIAL, strict=True)),
    )


def _rope(rng, context):
    trained = {"original_max_position_embeddings": context // 2}
    scaling = [
        *[{"rope_type": "default"}] * 5,
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0, **trained},
        {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **trained},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, **trained},
    ]
    return {"rope_theta": rng.choice([10000.0, 10000.0, 500.0]), **rng.choice(scaling)}


def _decoder(rng, context):
    """A family, and its config."""
    window = rng.choice([9, context // 2, context - 10, 4 * context])
    epsilon, activations = [1e-6, 1e-2], ["relu", "gelu", "silu", "tanh"]
    gpt = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": context}
    gpt |= _some(rng, 0.3, activation_function=activations, layer_norm_epsilon=epsilon, n_inner=[48])
    stack = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": context}
    wide = stack | {"intermediate_size": 48}
    grouped = wide | {"num_key_value_heads": rng.choice([1, 2, 4])} | _some(rng, 0.3, tie_word_embeddings=[True, False])
    llama = grouped | _some(rng, 0.25, rms_norm_eps=epsilon) | _some(rng, 0.1, hidden_act=["gelu"])
    roped = llama | {"rope_parameters": _rope(rng, context)}
    windowed = _some(rng, 0.3, use_sliding_window=[True]) | {"sliding_window": window, "max_window_layers": 1}
    gemma = grouped | {"head_dim": 8, "sliding_window": window, "query_pre_attn_scalar": rng.choice([8, 20])}
    gemma |= {"layer_types": ["sliding_attention", "full_attention"]}
    families = {
        "gpt2": gpt | _some(rng, 0.15, scale_attn_by_inverse_layer_idx=[True], scale_attn_weights=[False]),
        "gptj": gpt | {"rotary_dim": rng.choice([4, 8])},
        "codegen": gpt | {"rotary_dim": 4},
        "gpt_bigcode": gpt | _some(rng, 0.3, multi_query=[False]),
        "gpt_neox": wide | _some(rng, 0.3, use_parallel_residual=[False], rotary_pct=[0.5, 1.0], rotary_emb_base=[99]),
        "gpt_neo": stack | {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": window},
        "opt": stack | {"ffn_dim": 48} | _some(rng, 0.3, word_embed_proj_dim=[16], do_layer_norm_before=[False]),
        "bloom": {"hidden_size": 32, "n_head": 4} | _some(rng, 0.2, apply_residual_connection_post_layernorm=[True]),
        "falcon": stack | _some(rng, 0.2, alibi=[True], parallel_attn=[False], bias=[True], multi_query=[False]),
        "mpt": {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": context},
        "xglm": {
            "d_model": 32,
            "attention_heads": 4,
            "num_layers": 2,
            "ffn_dim": 48,
            "max_position_embeddings": context,
        },
        "llama": roped | _some(rng, 0.15, attention_bias=[True], mlp_bias=[True]),
        "mistral": roped | {"sliding_window": rng.choice([None, window])},
        "mixtral": roped | {"num_local_experts": 3, "sliding_window": rng.choice([None, window])},
        "qwen2": roped | windowed,
        "qwen3": roped | windowed | {"head_dim": 8},
        "gemma": grouped | {"head_dim": rng.choice([8, 16])} | _some(rng, 0.2, rope_theta=[500.0]),
        "gemma2": gemma | _some(rng, 0.5, attn_logit_softcapping=[2.0], attn_implementation=["eager"]),
        "gemma3_text": gemma,
        "phi": grouped,
        "phi3": llama | _some(rng, 0.3, sliding_window=[window], rope_theta=[500.0]),
        "olmo2": roped,
        "granite": roped | {"logits_scaling": 0.5, "attention_multiplier": 0.3},
        "starcoder2": grouped | {"sliding_window": window},
        "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
        "roberta": wide | {"is_decoder": True, "max_position_embeddings": context + 2},
        "bart": _sides(rng, context),
    }
    family = rng.choice([*families, *["gpt2", "llama", "mistral", "qwen2"] * 2])
    return family, families[family]


def _sides(rng, context):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config |= _some(rng, 0.3, scale_embedding=[True, False], activation_function=["relu", "silu"])
    return config | {"d_model": 32, "max_position_embeddings": context}


def _encoder_decoder(rng, context):
    t5 = {"d_model": 32, "d_kv": rng.choice([8, 12]), "d_ff": 48, "num_layers": 2, "num_heads": 4}
    t5 |= _some(rng, 0.4, feed_forward_proj=["gated-gelu", "relu"], num_decoder_layers=[1], layer_norm_epsilon=[1e-2])
    t5 |= _some(rng, 0.4, relative_attention_max_distance=[20], tie_word_embeddings=[False])
    families = {
        **dict.fromkeys(("t5", "mt5", "umt5"), t5 | {"decoder_start_token_id": PAD}),
        "longt5": t5 | {"decoder_start_token_id": PAD, "local_radius": 7},
        **dict.fromkeys(("bart", "mbart", "m2m_100"), _sides(rng, context) | {"decoder_start_token_id": END}),
        **dict.fromkeys(
            ("pegasus", "marian"), _sides(rng, context) | {"decoder_start_token_id": PAD, "forced_eos_token_id": END}
        ),
    }
    family = rng.choice([*families, "t5", "t5", "bart"])
    return family, families[family]


def _settings(rng, size, *, is_decoder):
    """Of a generation config. Half of the models have only those that are common."""

    def tokens(count):
        return rng.sample(range(4, size), count)

    settings = _some(rng, 0.2, max_new_tokens=[7, 20], max_length=[20, 40], min_new_tokens=[6], use_cache=[False])
    settings |= _some(rng, 0.2, eos_token_id=[[END, *tokens(size // 20)]], suppress_tokens=[[PAD, *tokens(size // 4)]])
    if rng.random() < 0.4:
        settings |= {"do_sample": True, **_some(rng, 0.5, temperature=[0.6, 1.4], top_k=[0, 3, 20], top_p=[0.8])}
        settings |= _some(rng, 0.05, min_p=[0.2], typical_p=[0.7], epsilon_cutoff=[0.02], eta_cutoff=[0.02])
    if rng.random() < 0.5:
        return settings
    words = [[token] for token in tokens(20)]
    settings |= _some(
        rng,
        0.2,
        repetition_penalty=[1.3, 0.8],
        no_repeat_ngram_size=[1, 2, 3],
        min_length=[15],
        bad_words_ids=[words, [*words, *(tokens(2) for _ in range(200))]],
        forced_eos_token_id=[END, END, *tokens(1)],
        **({} if is_decoder else {"forced_bos_token_id": [START]}),
    )
    if settings.get("forced_eos_token_id") in settings.get("suppress_tokens", ()):  # transformers refuses both
        del settings["suppress_tokens"]
    if rng.random() < 0.3:
        settings |= {
            "num_beams": rng.choice([2, 4]),
            **_some(rng, 0.5, length_penalty=[0.5, 2.0], early_stopping=[True]),
        }
    return settings | _some(
        rng,
        0.05,
        sequence_bias=[[[tokens(1), 2.5], [tokens(2), 9.0]]],
        begin_suppress_tokens=[tokens(size // 2)],
        exponential_decay_length_penalty=[(4, 1.5)],
        encoder_repetition_penalty=[1.5],
        encoder_no_repeat_ngram_size=[1],
        renormalize_logits=[True],
        stop_strings=[["e", "a"]],
    )


def shaken(model):
    """Fresh norms are all ones and biases all zeros, which would hide an engine that leaves them out."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.requires_grad and "A_log" not in name:
            weight.data.normal_(0, 0.25)
        elif weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def _of_text(rng):
    is_decoder, context = rng.random() < 0.72, rng.choice([64, 96, 160, 300, 300, 1500])
    tokenizer = _tokenizer(rng, context, ends=not is_decoder)
    family, sizes = (_decoder if is_decoder else _encoder_decoder)(rng, context)
    sizes |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": PAD, "vocab_size": len(tokenizer)}
    auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSeq2SeqLM
    model = shaken(auto.from_config(transformers.AutoConfig.for_model(family, **sizes)))
    form = rng.choice(["folder", "pair", "pipeline"] if is_decoder else ["folder", "pair"])
    settings, arguments = _settings(rng, len(tokenizer), is_decoder=is_decoder), {}
    if form == "pipeline":
        arguments = _some(
            rng,
            0.2,
            prefix=["Q: "],
            add_special_tokens=[False],
            return_full_text=[True, False],
            skip_special_tokens=[False],
            clean_up_tokenization_spaces=[False],
            stop_sequence=["o"],
        )
        if rng.random() < 0.6:
            settings, arguments = {}, settings | arguments
    model.generation_config.update(**settings)
    return Generated(family, form, model, tokenizer, context, arguments)


def _of_speech(rng):
    named = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startoflm", "startofprev"]
    special = [f"<|{name}|>" for name in (*named, "nospeech", "notimestamps")]
    vocabulary = _numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), *special])
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    ids = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256, "decoder_start_token_id": 257}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(vocab_size=266, d_model=16, max_target_positions=48, **sizes, **ids)
    model = shaken(transformers.WhisperForConditionalGeneration(config))
    settings = {"no_timestamps_token_id": 265, "begin_suppress_tokens": [256], "max_length": rng.choice([20, 48])}
    settings |= {"suppress_tokens": list(range(257, 266)), "is_multilingual": rng.random() < 0.7}
    chosen = _some(rng, 0.15, num_beams=[2], repetition_penalty=[1.4], max_new_tokens=[9])
    if settings["is_multilingual"]:
        settings |= {"lang_to_id": {"<|en|>": 258, "<|de|>": 259}, "task_to_id": {"translate": 260, "transcribe": 261}}
        settings |= _some(rng, 0.5, forced_decoder_ids=[[[1, None], [2, 261]]])
        chosen |= _some(rng, 0.5, language=["german", "en"], task=["translate"])
    form, arguments = rng.choice(["folder", "pair", "pipeline"]), {}
    if form == "pipeline":
        prompted = _some(rng, 0.3, prompt_ids=[torch.tensor([263, 70, 71])])
        chosen, arguments = {}, {"generate_kwargs": {"max_new_tokens": 12, **chosen, **prompted}}
    model.generation_config = transformers.GenerationConfig(**ids, **settings, **chosen)
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer)
    return Generated("whisper", form, model, processor, 48, arguments)


def generated(seed):
    rng = random.Random(f"writer {seed}")
    torch.manual_seed(seed)
    return _of_speech(rng) if rng.random() < 0.07 else _of_text(rng)


def prompt(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def sound(rng):
    steps = np.arange(rng.randint(2000, 40000))
    soundfile.write(file := io.BytesIO(), np.sin(steps ** rng.uniform(1, 1.3) / 30) / 3, 16000, format="WAV")
    return file.getvalue()


def samples(seed):
    """Short enough for any max_length here."""
    rng = random.Random(f"samples {seed}")
    if generated(seed).hears:
        return [sound(rng) for _ in range(2)]
    return [prompt(rng, words) for words in (1, 3, 4)]
