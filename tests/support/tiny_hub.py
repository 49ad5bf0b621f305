"""Tiny Hugging Face models with random weights, saved as their libraries save them."""

import json
import re
import string
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from helpers import ROOT, import_file

SENTENCES = import_file(ROOT / "examples/sentences.py").SENTENCES
WORDS = sorted(set(re.findall(r"[A-Za-z]+", " ".join(SENTENCES[:24]))))
SPECIAL = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SIZES |= {"initializer_range": 0.3}
_DECODER = {"num_key_value_heads": 1, "head_dim": 8}

#: What each architecture needs beside SIZES.
ENCODERS = {
    "bert": {},
    "distilbert": {"hidden_dim": 16},
    "roberta": {},
    "xlm-roberta": {},
    "mpnet": {},
    "albert": {"embedding_size": 8},
    "electra": {"embedding_size": 8},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "pooler_hidden_size": 16,
    },
    "modernbert": {"num_hidden_layers": 2, "local_attention": 12, "cls_token_id": 0, "sep_token_id": 2},
    "roformer": {"embedding_size": 16},
    "convbert": {"embedding_size": 16, "conv_kernel_size": 3},
    "fnet": {},
}
DECODERS = {
    "gpt2": {},
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": 20},
    "qwen3": _DECODER,
}
RESERVING = ("roberta", "xlm-roberta", "mpnet")  # two rows of the position table
WITH_TOKEN_TYPES = ("bert", "albert", "electra", "roformer", "convbert", "fnet")


def backend_tokenizer(kind="wordpiece", lowercase=False):
    models, pieces = tokenizers.models, tokenizers.pre_tokenizers
    special, letters = list(SPECIAL.values()), [*string.ascii_letters, *string.digits, *string.punctuation]
    if kind == "wordpiece":
        vocabulary = dict.fromkeys([*special, *WORDS, *letters, *(f"##{letter}" for letter in letters)])
        backend = tokenizers.Tokenizer(models.WordPiece({t: n for n, t in enumerate(vocabulary)}, unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pieces.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    elif kind == "unigram":
        vocabulary = [*special, *(f"\u2581{word}" for word in WORDS), "\u2581", *letters]
        backend = tokenizers.Tokenizer(models.Unigram([(token, -1.0) for token in vocabulary], unk_id=3))
        backend.pre_tokenizer, backend.decoder = pieces.Metaspace(), tokenizers.decoders.Metaspace()
    else:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pieces.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        settings = {"special_tokens": special, "initial_alphabet": pieces.ByteLevel.alphabet(), "show_progress": False}
        backend.train_from_iterator(SENTENCES[:24], tokenizers.trainers.BpeTrainer(vocab_size=600, **settings))
    if lowercase:
        backend.normalizer = tokenizers.normalizers.Lowercase()
    return backend


def tokenizer_for(architecture, kind="wordpiece", lowercase=False, **settings):
    backend, names = backend_tokenizer(kind, lowercase), ["input_ids"]
    if architecture not in DECODERS:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>",
            "<s> $A </s> $B:1 </s>:1",
            [("<s>", 0), ("</s>", 2)],
        )
    if architecture in WITH_TOKEN_TYPES:
        names.append("token_type_ids")
    if architecture != "fnet":
        names.append("attention_mask")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **SPECIAL | settings)


def save_text_model(folder, head="", architecture="bert", tokenizer=None, **settings):
    """`head` is such as "ForSequenceClassification"."""
    tokenizer = tokenizer or tokenizer_for(architecture)
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    own = (ENCODERS | DECODERS)[architecture]
    config = transformers.AutoConfig.for_model(
        architecture, **SIZES | tokens | {"max_position_embeddings": 48} | own | settings
    )
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder).absolute()


IMAGE_MODELS = {
    "vit": {**SIZES, "image_size": 32, "patch_size": 8},
    "deit": {**SIZES, "image_size": 32, "patch_size": 8, "architectures": ["DeiTForImageClassification"]},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
    "convnext": {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "initializer_range": 0.3},
    "regnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "groups_width": 4},
}
PROCESSORS = {
    "resized": {"image_processor_type": "ViTImageProcessor", "size": 32},
    "unnormalised": {"image_processor_type": "ViTImageProcessor", "size": 32, "do_normalize": False, "resample": 0},
    "cropped": {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.8},
    "in proportion": {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 24},
        "do_center_crop": False,
    },
}


def save_image_classifier(folder, architecture="vit", processor="resized", **settings):
    config = transformers.AutoConfig.for_model(architecture, **IMAGE_MODELS[architecture] | settings)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(PROCESSORS[processor]))
    return Path(folder).absolute()


def save_detector(folder, **settings):
    config = transformers.YolosConfig(image_size=[32, 32], patch_size=8, num_detection_tokens=4, **SIZES, **settings)
    transformers.YolosForObjectDetection(config).save_pretrained(folder)
    processor = {"image_processor_type": "YolosImageProcessor", "size": {"shortest_edge": 32, "longest_edge": 64}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return Path(folder).absolute()


def save_listener(folder, architecture="wav2vec2", normalise=True, **settings):
    sizes = {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [40, 16], "num_conv_pos_embeddings": 4}
    config = transformers.AutoConfig.for_model(architecture, vocab_size=8, **SIZES | sizes | settings)
    transformers.AutoModelForCTC.from_config(config).save_pretrained(folder)
    vocabulary = Path(folder, "vocab.json")
    vocabulary.write_text(json.dumps({token: n for n, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC"])}))
    transformers.Wav2Vec2CTCTokenizer(str(vocabulary)).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalise).save_pretrained(folder)
    return Path(folder).absolute()


NLI = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
NLI["label2id"] = {name: number for number, name in NLI["id2label"].items()}


def save_bart_for_entailment(folder):
    tokenizer = tokenizer_for("bart", model_max_length=48)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=len(tokenizer), d_model=16, max_position_embeddings=48, init_std=0.3, **sizes, **NLI
    )
    transformers.BartForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder).absolute()


def save_towers(folder, family="CLIP"):
    """`family` is "CLIP" or "Siglip"."""
    tokenizer = tokenizer_for("clip", model_max_length=24)
    if family == "Siglip":
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
    text = {**SIZES, "vocab_size": len(tokenizer), "max_position_embeddings": 24}
    text |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    vision = {**SIZES, "image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision, projection_dim=16)
    getattr(transformers, f"{family}Model")(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    size = {"shortest_edge": 32} if family == "CLIP" else {"height": 32, "width": 32}
    processor = {"image_processor_type": f"{family}ImageProcessor", "size": size, "crop_size": 32}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return Path(folder).absolute()


def with_adapter(model, config=None, **settings):
    """As after training: no weight of the adapter is left at a value that does nothing."""
    import peft

    adapted = peft.get_peft_model(model, config or peft.LoraConfig(r=2, **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn_like(parameter)
    return adapted.eval()


def as_onnx(folder, head="", file="onnx/model.onnx", external=False):
    """Put a graph in the place of a text model's weights."""
    import onnx

    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, attn_implementation="eager")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    output = "logits" if head else "last_hidden_state"

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return self.model(**dict(zip(names, tensors, strict=True)))[output]

    path = Path(folder, file)
    path.parent.mkdir(exist_ok=True)
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    axes = {name: {0: "batch", 1: "tokens"} for name in names} | {
        output: {0: "batch"} if head else {0: "batch", 1: "tokens"}
    }
    settings = {"input_names": names, "output_names": [output], "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(Exported().eval(), (mask + 5, mask, 0 * mask), path, **settings)
    if external:
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}_data")
    Path(folder, "model.safetensors").unlink()
    return Path(folder).absolute()


#: The settings that make `save_whisper`'s model know two languages.
BILINGUAL = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 28, "<|de|>": 29},
    "task_to_id": {"translate": 30, "transcribe": 31},
}


def save_whisper(folder, seconds=30, **generation):
    """It hears this many seconds at a time, and its text has only letters."""
    named = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startoflm", "startofprev"]
    special = [f"<|{name}|>" for name in (*named, "nospeech", "notimestamps")]
    vocabulary = {token: number for number, token in enumerate([*string.ascii_lowercase, *special])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(50 * seconds + 1)])
    ids = {"bos_token_id": 26, "eos_token_id": 26, "pad_token_id": 26, "decoder_start_token_id": 27}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    positions = {"max_source_positions": 50 * seconds, "max_target_positions": 48}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer), d_model=16, init_std=0.5, **positions, **sizes, **ids
    )
    model = transformers.WhisperForConditionalGeneration(config)
    settings = {"no_timestamps_token_id": 35, "begin_suppress_tokens": [26], "max_new_tokens": 10}
    settings |= {"is_multilingual": False, "return_timestamps": False, "max_initial_timestamp_index": 10}
    settings["suppress_tokens"] = list(range(27, len(tokenizer)))  # or it would write timestamps unasked
    model.generation_config = transformers.GenerationConfig(**ids, **settings | generation)
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return Path(folder).absolute()


def melody(seconds, seed=0):
    """Sound at 16 kHz that changes its pitch five times a second. A WAV file holds these values exactly."""
    pitches = np.random.default_rng(seed).uniform(0.05, 2.5, int(seconds * 5) + 1).repeat(3200)
    sound = np.sin(pitches.cumsum())[: int(seconds * 16000)]
    return (np.round(sound * 8192) / 32768).astype(np.float32)


def seeded(seed=0):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
