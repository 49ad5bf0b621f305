"""Hugging Face models: tiny ones in folders, and pretrained ones by name."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from helpers import ROOT, build_cli, import_file, serve, write
from PIL import Image

import repo_builder
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.interfaces import GivenSamples, LoadedModel, ModelCode
from repo_builder.options import make_options
from repo_builder.sources import hub

SENTENCES = import_file(ROOT / "examples/sentences.py").SENTENCES
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY |= {"initializer_range": 0.5}
slow = pytest.mark.slow


def bert(kind=transformers.BertModel, **settings):
    torch.manual_seed(0)
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(re.findall(r"\w+", " ".join(SENTENCES).lower()))),
    ]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=24).save_pretrained("tiny")
    kind(
        transformers.BertConfig(vocab_size=len(words), max_position_embeddings=24, **TINY, **settings)
    ).save_pretrained("tiny")
    return Path("tiny").absolute()


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **TINY)
    transformers.ViTForImageClassification(config).save_pretrained("tiny")
    write("tiny/preprocessor_config.json", '{"image_processor_type": "ViTImageProcessor", "size": 16}')
    return Path("tiny").absolute()


def yolos():
    torch.manual_seed(0)
    config = transformers.YolosConfig(image_size=[32, 32], patch_size=8, num_detection_tokens=4, num_labels=3, **TINY)
    transformers.YolosForObjectDetection(config).save_pretrained("tiny")
    size = {"shortest_edge": 64, "longest_edge": 96}
    write("tiny/preprocessor_config.json", json.dumps({"image_processor_type": "YolosImageProcessor", "size": size}))
    return Path("tiny").absolute()


def wav2vec():
    torch.manual_seed(0)
    write("vocab.json", json.dumps({token: n for n, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC"])}))
    transformers.Wav2Vec2CTCTokenizer("vocab.json").save_pretrained("tiny")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("tiny")
    sizes = {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [40, 16], "num_conv_pos_embeddings": 16}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=8, **sizes, **TINY)).save_pretrained("tiny")
    return Path("tiny").absolute()


def texts():
    write("texts.txt", "\n".join(SENTENCES[:8]))
    return "texts.txt", {"text": SENTENCES[8:19]}


def pairs():
    rows = [json.dumps({"text": SENTENCES[n], "text_pair": SENTENCES[n + 1]}) for n in range(8)]
    write("pairs.jsonl", "\n".join(rows))
    return "pairs.jsonl", {"text": SENTENCES[8:13], "text_pair": SENTENCES[13:18]}


def images():
    Path("images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 5, 5, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((60 + number, 50)).save(f"images/{number}.{('png', 'jpg')[number % 2]}")
    return "images", {"image": [path.read_bytes() for path in sorted(Path("images").iterdir())]}


def clips():
    Path("clips").mkdir()
    for number in range(4):
        soundfile.write(f"clips/{number}.wav", np.sin(np.arange(6000 + 1500 * number) ** 1.3 / (9 + number)) / 2, 16000)
    return "clips", {"audio": [path.read_bytes() for path in sorted(Path("clips").iterdir())]}


def embedded(name, text):
    from sentence_transformers import SentenceTransformer

    return {"embedding": SentenceTransformer(name).encode(text)}


def reranked(name, text, text_pair):
    from sentence_transformers import CrossEncoder

    return {"score": CrossEncoder(name).predict(list(zip(text, text_pair, strict=True)))}


def classified(name, text=None, image=None):
    ranked = {}
    if text:
        best = transformers.pipeline("text-classification", name)(text, truncation=True)
    else:
        files = list(map(str, sorted(Path("images").iterdir())))
        rankings = transformers.pipeline("image-classification", name)(files)
        best = [ranking[0] for ranking in rankings]
        ranked = {f"{key}s": [[entry[key] for entry in ranking] for ranking in rankings] for key in ("label", "score")}
    return {key: [row[key] for row in best] for key in ("label", "score")} | ranked


def transcribed(name, audio):
    listen = transformers.pipeline("automatic-speech-recognition", name)
    return [listen(soundfile.read(path, dtype="float32")[0]) for path in sorted(Path("clips").iterdir())]


def tagged(name, text):
    return transformers.pipeline("token-classification", name)(text)


def detected(name, image):
    return transformers.pipeline("object-detection", name)(list(map(str, sorted(Path("images").iterdir()))))


def assert_alike(got, want):
    if isinstance(want, dict):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
    else:
        assert got == (want if isinstance(want, str) else pytest.approx(want, abs=1e-3))


def assert_serves(given, samples, library, *words):
    (file, request), name = samples(), str(given).removeprefix("hf:")
    run = build_cli(given, "--dataloader", file, "--name=m", "--warmup-runs=0", "--timed-runs=1", *words)
    assert run.code == 0, run.stderr
    assert (run.json["promoted"].partition("-")[0], run.json["max_batch_size"] > 1) == ("onnx", True), run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert_alike(served(**request), library(name, **request))


CLASSIFIER = transformers.BertForSequenceClassification
TASKS = {
    "embeddings": (bert, texts, embedded),
    "reranking": (lambda: bert(CLASSIFIER, num_labels=1), pairs, reranked),
    "text-classification": (lambda: bert(CLASSIFIER, num_labels=3), texts, classified),
    "image-classification": (vit, images, classified),
    "token-classification": (lambda: bert(transformers.BertForTokenClassification, num_labels=3), texts, tagged),
    "object-detection": (yolos, images, detected),
    "speech": (wav2vec, clips, transcribed),
}
PRETRAINED = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "reranking": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "text-classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "image-classification": "microsoft/resnet-50",
    "token-classification": "dslim/bert-base-NER",
    "speech": "facebook/wav2vec2-base-960h",
}


@slow
@pytest.mark.parametrize("task", TASKS)
def test_a_folder_is_served_as_its_library_answers(task):
    make, *rest = TASKS[task]
    assert_serves(make(), *rest, "--only=onnx-legacy-fp32", "--batch-sizes=1,2")


@slow
def test_a_model_with_parametrised_weights_has_a_python_candidate():
    run = build_cli(wav2vec(), "--dataloader", clips()[0], "--only=python-fp32", "--batch-sizes=1,2")
    assert run.json["promoted"] == "python-fp32", run.stderr


@slow
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("task", PRETRAINED)
def test_a_name_is_served_as_its_library_answers(task):
    assert_serves(f"hf:{PRETRAINED[task]}", *TASKS[task][1:], "--backends=onnx", "--batch-sizes=1,2,4")
    origin = json.loads(Path("model_repository/m/manifest.json").read_text())["origin"]
    assert re.fullmatch(rf"hf:{PRETRAINED[task]}@[0-9a-f]{{40}}", origin)


def tensors_of(reference):
    return [spec.name for spec in (*reference.signature.inputs, *reference.signature.outputs)]


PIPELINE = """
import transformers
def get_model(): return transformers.pipeline("text-classification", "tiny")
def get_dataloader(): return {samples}
"""


def adapted(model, samples, **hooks):
    loaded_model = LoadedModel(model, hub.SOURCE, GivenSamples(samples), code=ModelCode(hooks=hooks))
    return hub.SOURCE.adapt(loaded_model, make_options({"name": "m"}))


@pytest.mark.parametrize(
    "samples",
    [["a cat", ["the", "a dog"]], [["a cat"], ["the dog"]], [np.array(["a cat"]), np.array(["the dog"])]],
    ids=["mixed", "lists of one length", "arrays"],
)
def test_a_known_pipeline_is_split_whatever_its_samples(samples):
    loaded_model = adapted(transformers.pipeline("text-classification", bert(CLASSIFIER)), samples)
    assert loaded_model.source.name == "module"
    assert set(loaded_model.code.hooks) == {"get_preprocess", "get_postprocess"}
    _, tensors, _ = next(iter(loaded_model.samples.loader))
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {"text": ["a cat"]}


def test_a_text_generation_pipeline_generates_whatever_its_samples():
    folder = bert(transformers.BertLMHeadModel, is_decoder=True)
    loaded_model = adapted(transformers.pipeline("text-generation", folder), [["a cat"], ["the dog"]])
    assert loaded_model.source.name == "generation"


def test_a_pipeline_of_another_task_or_with_the_users_stages_is_a_function():
    samples = [["a cat"], ["the dog"]]
    folder = bert(CLASSIFIER)
    for pipeline, hooks in [
        (transformers.pipeline("feature-extraction", folder), {}),
        (transformers.pipeline("text-classification", folder), {"get_postprocess": str}),
    ]:
        loaded_model = adapted(pipeline, samples, **hooks)
        assert (loaded_model.source.name, loaded_model.model) == ("function", pipeline)
        assert list(loaded_model.samples.loader) == samples


def test_an_encoder_is_a_torch_module_only_on_tokenised_samples():
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(str(bert()))
    assert adapted(encoder, [(encoder.preprocess(["a cat"]),)]).model is encoder
    assert [spec.name for spec in adapted(encoder, [["a cat"]]).io.inputs] == ["text"]


@slow
def test_a_pipeline_on_lists_of_one_length_is_converted(convert):
    bert(CLASSIFIER)
    model = write("alike.py", PIPELINE.format(samples=[["a cat"], ["the dog"]]))
    gate, candidates = convert(model, only="onnx-legacy-fp32", batch_sizes="1,2")
    assert tensors_of(gate.reference) == ["input_ids", "attention_mask", "token_type_ids", "logits"]
    assert candidates["onnx-legacy-fp32"].passing


def test_what_cannot_be_loaded_says_why(convert):
    folder = bert(transformers.BertForMaskedLM)
    with pytest.raises(UsageError, match=r"BertForMaskedLM, which is of none of these tasks.*--task"):
        convert(folder)
    with pytest.raises(UsageError, match="no weights for text-classification"):
        convert(folder, task="sentiment_analysis")
    write("tiny/own.py", "open('ran', 'w')")
    write("tiny/modules.json", '[{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]')
    with pytest.raises(UsageError, match=r"code of its own.*--trust-code"):
        convert(folder)
    assert not Path("ran").exists()
    write("timm/config.json", '{"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}')
    with pytest.raises(UnavailableError, match="needs timm, which the hf extra leaves out"):
        convert(Path("timm").absolute())
