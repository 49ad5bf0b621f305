"""Seeded Hugging Face models: an architecture, a task and its settings, as a folder or as an object."""

import io
import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import sentence_transformers
import soundfile
import tiny_hub
import torch
from PIL import Image
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder import modules as sparse_modules
from tiny_hub import SENTENCES

MODEL_FILE = """
import sentence_transformers, torch, transformers

class Shouting(sentence_transformers.SentenceTransformer):
    def encode(self, texts, **settings):
        return 2 * super().encode([text.upper() for text in texts], **settings)

def get_model():
    return {expression}
"""
PROMPTS = {"query": "search for: ", "passage": "Text to be found, in full: "}


@dataclass
class Generated:
    kind: str  # "pipeline", "encode" or "predict": how its library calls it
    maker: str  # what loads it, with the task if it is a pipeline
    inputs: tuple = ("text",)
    settings: dict = field(default_factory=dict)  # that only an object can have, as Python source
    capacity: int | None = None  # the tokens that its position table has room for
    choices: dict = field(default_factory=dict)  # what a request can name
    all_labels: bool = False
    words: list = field(default_factory=list)  # about it, for a failure

    @property
    def expression(self):
        settings = "".join(f", {name}={value}" for name, value in self.settings.items())
        return f"{self.maker}{str(Path('tiny').absolute())!r}, device='cpu'{settings})"


def some(rng, **options):
    """Each setting with a chance of one in three, as one of its options."""
    return {name: rng.choice(values) for name, values in options.items() if rng.random() < 1 / 3}


def as_source(settings):
    return {name: repr(value) for name, value in settings.items()}


def text_model(rng, head, folder="tiny", architectures=None, **settings):
    """Saves one, and returns its capacity and its description."""
    architecture = rng.choice(architectures or [*tiny_hub.ENCODERS, *tiny_hub.DECODERS])
    positions = rng.choice([40, 64, 130])
    tokenising = some(
        rng, model_max_length=[24, 32, positions], padding_side=["left"], truncation_side=["left"], lowercase=[True]
    )
    tokenising["kind"] = rng.choice(["wordpiece", "bpe", "unigram"])
    tokenizer = tiny_hub.tokenizer_for(architecture, **tokenising)
    tiny_hub.save_text_model(folder, head, architecture, tokenizer, max_position_embeddings=positions, **settings)
    return positions - 2 * (architecture in tiny_hub.RESERVING), [architecture, positions, tokenising, settings]


def labelled(rng, counts):
    settings = {"id2label": {n: f"class {n}" for n in range(rng.choice(counts))}}
    settings |= some(rng, problem_type=["multi_label_classification", "multi_label_classification", "regression"])
    return settings


def ranking(rng, config, top_ks):
    """The pipeline's settings, and whether its labels do not exclude each other."""
    settings = some(rng, top_k=top_ks, function_to_apply=["sigmoid", "softmax", "none"], batch_size=[4])
    is_multi = "problem_type" in config or settings.get("function_to_apply") == "sigmoid"
    return settings, is_multi and "top_k" not in settings


def text_classifier(rng):
    config = labelled(rng, [2, 3, 7, 40])
    capacity, words = text_model(rng, "ForSequenceClassification", **config)
    settings, all_labels = ranking(rng, config, [None, None, 1, 2])
    cutting = [{}, {}, {"truncation": True}, {"truncation": True, "max_length": 20}, {"add_special_tokens": False}]
    settings |= rng.choice([*cutting, {"truncation": True, "max_length": 30, "padding": "max_length"}])
    inputs = rng.choice([("text",), ("text",), ("text", "text_pair")])
    maker = "transformers.pipeline('text-classification', "
    return Generated("pipeline", maker, inputs, as_source(settings), capacity, all_labels=all_labels, words=words)


def tagger(rng):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    _, words = text_model(rng, "ForTokenClassification", id2label=labels)
    settings = some(rng, ignore_labels=[[], ["O", "LOC", "B-LOC"]])
    if rng.random() < 0.7:
        settings["aggregation_strategy"] = rng.choice(["simple", "first", "average", "max"])
        if "model_max_length" in words[2]:
            settings |= some(rng, stride=[4])
    maker = "transformers.pipeline('token-classification', "
    return Generated("pipeline", maker, settings=as_source(settings), words=words)


def image_classifier(rng):
    architecture, config = rng.choice(list(tiny_hub.IMAGE_MODELS)), labelled(rng, [2, 4, 12])
    processors = list(tiny_hub.PROCESSORS)
    processor = rng.choice(processors[:-1] if architecture in ("vit", "deit") else processors)
    tiny_hub.save_image_classifier("tiny", architecture, processor, **config)
    settings, all_labels = ranking(rng, config, [1, 3, 20])
    maker, words = "transformers.pipeline('image-classification', ", [architecture, processor, config]
    return Generated("pipeline", maker, ("image",), as_source(settings), all_labels=all_labels, words=words)


def detector(rng):
    tiny_hub.save_detector("tiny", num_labels=3)
    settings = as_source(some(rng, threshold=[0.1, 0.3, 0.7]))
    return Generated("pipeline", "transformers.pipeline('object-detection', ", ("image",), settings)


def listener(rng):
    architecture = rng.choice(["wav2vec2", "wav2vec2", "hubert", "wavlm", "data2vec-audio"])
    config = rng.choice([{}, {"feat_extract_norm": "layer", "do_stable_layer_norm": True}])
    tiny_hub.save_listener("tiny", architecture, rng.random() < 0.7, **config)
    settings = rng.choice([{}, {}, {}, {"return_timestamps": "word"}, {"chunk_length_s": 0.4}])
    maker = "transformers.pipeline('automatic-speech-recognition', "
    return Generated("pipeline", maker, ("audio",), as_source(settings), words=[architecture, config])


def prompting(rng):
    """Arguments for the model, and what a request can then name."""
    if rng.random() < 0.5:
        return {}, {}
    return {"prompts": PROMPTS, **some(rng, default_prompt_name=list(PROMPTS))}, {"prompt_name": list(PROMPTS)}


def pooled_transformer(rng, folder):
    capacity, words = text_model(rng, "", folder)
    settings = some(rng, max_seq_length=[20, 28], do_lower_case=[True])
    if rng.random() < 0.15:
        settings["processing_kwargs"] = {"text": rng.choice([{"max_length": 18}, {"pad_to_multiple_of": 2}])}
    mode = rng.choice(
        ["mean", "mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens", ("cls", "mean")]
    )
    pooling = modules.Pooling(16, mode, include_prompt=rng.random() < 0.7)
    words += [settings, mode, f"include_prompt={pooling.include_prompt}"]
    return [modules.Transformer(folder, **settings), pooling], capacity, words


def static_embedding(rng):
    tokenizer = tiny_hub.backend_tokenizer(rng.choice(["wordpiece", "bpe", "unigram"]), rng.random() < 0.5)
    if rng.random() < 0.3:
        tokenizer.enable_truncation(20)
    return modules.StaticEmbedding(tokenizer, embedding_dim=16)


def embedder(rng):
    shape = rng.choice(["transformer"] * 7 + ["static"] * 2 + ["router"])
    arguments, choices = prompting(rng)
    steps, capacity, words = [static_embedding(rng)], None, []
    if shape != "static":
        query, (steps, capacity, words) = steps, pooled_transformer(rng, "base")
    width = steps[-1].get_embedding_dimension()
    if shape == "router":
        steps = [modules.Router.for_query_document([*query, modules.Dense(16, width)], steps)]
        choices["task"] = ["query", "document"]
    later = [modules.LayerNorm(width), modules.Dropout(0.5), modules.Dense(width, 12), modules.Normalize()]
    steps += [module for module in later if rng.random() < 0.35]
    arguments |= some(rng, truncate_dim=[8])
    sentence_transformers.SentenceTransformer(modules=steps, **arguments).save("tiny", create_model_card=False)
    maker = "Shouting(" if rng.random() < 0.08 else "sentence_transformers.SentenceTransformer("
    settings = as_source(some(rng, truncate_dim=[6]))
    words += [shape, arguments, [type(step).__name__ for step in steps]]
    return Generated("encode", maker, ("text",), settings, capacity, choices, words=words)


def sparse_encoder(rng):
    arguments, choices = prompting(rng)
    if rng.random() < 0.2:
        steps, capacity, words = pooled_transformer(rng, "base")
        steps.append(sparse_modules.SparseAutoEncoder(steps[-1].get_embedding_dimension(), 64, k=8, k_aux=8))
    else:
        capacity, words = text_model(rng, "ForMaskedLM", "base", list(tiny_hub.ENCODERS))
        pooling = [rng.choice(["max", "max", "sum"]), rng.choice(["relu", "log1p_relu"])]
        first = modules.Transformer("base", transformer_task="fill-mask")
        steps, words = [first, sparse_modules.SpladePooling(*pooling, **some(rng, chunk_size=[8]))], [*words, pooling]
        arguments |= some(rng, max_active_dims=[16])
    sentence_transformers.SparseEncoder(modules=steps, **arguments).save("tiny", create_model_card=False)
    maker = "sentence_transformers.SparseEncoder("
    return Generated("encode", maker, ("text",), {}, capacity, choices, words=[*words, arguments])


def reranker(rng):
    arguments, choices = prompting(rng)
    capacity, words = text_model(rng, "ForSequenceClassification", "base", num_labels=rng.choice([1, 1, 3]))
    arguments |= some(rng, max_length=[30], activation_fn=[torch.nn.Identity(), torch.nn.Tanh()])
    sentence_transformers.CrossEncoder("base", **arguments).save("tiny", create_model_card=False)
    settings = some(rng, activation_fn=["torch.nn.Softplus()", "lambda scores: 3 * scores + 1"])
    maker, inputs = "sentence_transformers.CrossEncoder(", ("text", "text_pair")
    return Generated("predict", maker, inputs, settings, capacity, choices, words=[*words, arguments])


MAKERS = [embedder, text_classifier, reranker, image_classifier, embedder, tagger, sparse_encoder, text_classifier]
MAKERS += [embedder, listener, text_classifier, reranker, embedder, sparse_encoder, image_classifier, tagger, detector]


def model(seed):
    """Saves it in the working folder, with m.py. Returns it, and the arguments that build it."""
    rng = random.Random(seed)
    tiny_hub.seeded(seed)
    made = MAKERS[seed % len(MAKERS)](rng)
    Path("m.py").write_text(MODEL_FILE.format(expression=made.expression))
    is_folder = not made.settings and not made.maker.startswith("Shouting") and rng.random() < 0.8
    return made, [Path("tiny" if is_folder else "m.py").absolute(), "--dataloader", _save_samples(made.inputs)]


def _image(rng, size, mode="RGB", kind="PNG"):
    content = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize(size).convert(mode).save(content, kind)
    return content.getvalue()


def _clip(rng, length):
    content = io.BytesIO()
    wave = np.sin(np.arange(length) ** 1.3 / rng.uniform(5, 20)) / 2 + rng.normal(0, 0.05, length)
    soundfile.write(content, wave, 16000, format="WAV")
    return content.getvalue()


def _save_samples(inputs):
    rng = np.random.default_rng(0)
    if inputs[0] == "text":
        texts = [" ".join(sentence.split()[: 2 + number % 3]) for number, sentence in enumerate(SENTENCES[:8])]
        rows = [dict(zip(inputs, texts[number:], strict=False)) for number in range(4)]
        Path("samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return "samples.jsonl"
    Path("samples").mkdir()
    for number in range(4):
        if inputs == ("image",):
            Path(f"samples/{number}.png").write_bytes(_image(rng, (40 + 4 * number, 40)))
        else:
            Path(f"samples/{number}.wav").write_bytes(_clip(rng, 4000 + 700 * number))
    return "samples"


def holdout(seed, made):
    """Requests that no build has seen, each a list of rows for every input."""
    rng = np.random.default_rng([seed, 1])
    if made.inputs == ("image",):
        modes = [("RGB", "JPEG"), ("L", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "WEBP")]
        singles = [[_image(rng, tuple(rng.integers(30, 90, 2)), *mode)] for mode in modes]
        return [{"image": rows} for rows in [*singles, [_image(rng, (50, 70)) for _ in range(3)]]]
    if made.inputs == ("audio",):
        clips = [_clip(rng, length) for length in rng.integers(1500, 30000, 8)]
        return [{"audio": rows} for rows in [*([clip] for clip in clips[:5]), clips[5:]]]
    odd = ["", " ", "ÉCOLE İstanbul straße 東京 🙂", "a <pad> in </s> the <mask>", "<pad>", "TWO  spaces\tand\nlines "]
    texts = [
        *odd,
        *SENTENCES[24:30],
        *(" ".join(rng.choice(tiny_hub.WORDS, n)) for n in (1, 3, 9, 17, 23, 35, 60, 200)),
    ]
    groups = [[text] for text in texts] + [list(map(str, rng.choice(texts[2:-2], size))) for size in (2, 2, 2)]
    requests = [{"text": rows} for rows in groups]
    for request in requests:
        if "text_pair" in made.inputs:
            request["text_pair"] = [str(rng.choice(texts[:-2])) for _ in request["text"]]
        for name, values in made.choices.items():
            if rng.random() < 0.6:
                request[name] = [str(rng.choice(values))] * len(request["text"])
    return requests


def _pipeline_answers(made, pipeline, request, cut):
    settings = {"top_k": pipeline.model.config.num_labels} if made.all_labels else {}

    def answer(item):
        try:
            return pipeline([item], **settings)[0]
        except (IndexError, RuntimeError, ValueError):
            if not cut:
                raise
        length = min(made.capacity, pipeline.tokenizer.model_max_length)
        return pipeline([item], **settings, truncation=True, max_length=length)[0]

    if "image" in request:
        items = [Image.open(io.BytesIO(content)) for content in request["image"]]
    elif "audio" in request:
        items = [soundfile.read(io.BytesIO(content), dtype="float32")[0] for content in request["audio"]]
    elif "text_pair" in request:
        items = [{"text": a, "text_pair": b} for a, b in zip(request["text"], request["text_pair"], strict=True)]
    else:
        items = request["text"]
    return list(map(answer, items))


def native_answer(made, native, request, cut=False):
    """What the untouched object gives, for each row. With `cut`, on text that is cut to what its network takes."""
    if made.kind == "pipeline":
        return _pipeline_answers(made, native, request, cut)
    settings = {name: request[name][0] for name in made.choices if name in request}
    if cut:
        settings["processing_kwargs"] = {"text": {"max_length": made.capacity}}
    if made.kind == "predict":
        return native.predict(list(zip(request["text"], request["text_pair"], strict=True)), **settings)
    found = native.encode(request["text"], **settings)
    return found.to_dense().numpy() if torch.is_tensor(found) else found
