"""One command builds each further kind of Hub model, and the server then answers as the kind's library does."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import programs
import pytest
import tiny_hub
import torch
import transformers
from helpers import UNTIMED, build_cli, cli, serve, write
from PIL import Image
from tiny_hub import SENTENCES, melody, save_text_model, with_adapter

import repo_builder
from repo_builder.sources.hub.samples import as_file
from repo_builder.triton.client import RequestError

ONNX = "--only=onnx-legacy-fp32"
NEW = ["Thanks!", SENTENCES[30], "a </s> in"]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _samples():
    tiny_hub.seeded()
    write("texts.txt", "Water boils\nThanks\nThe train left\ncheap flights")


@pytest.fixture
def photos():
    Path("photos").mkdir()
    grids = np.random.default_rng(0).integers(256, size=(4, 5, 5, 3), dtype=np.uint8)
    images = [Image.fromarray(grid).resize((60 + 9 * number, 50)) for number, grid in enumerate(grids)]
    for number, image in enumerate(images[:2]):
        image.save(f"photos/{number}.png")
    return images[2:]


@pytest.fixture
def with_timm(monkeypatch):
    folder = programs.installed("slow/timm", "ready").parent
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])))


def build(model, *words):
    run = build_cli(model, "--name=m", "--batch-sizes=1,2,4", "--batch-limit=4", *UNTIMED, *words)
    assert run.code == 0, run.stderr
    return run


def assert_ranked(got, answers):
    assert np.array(got["labels"]).tolist() == [answer["labels"] for answer in answers]
    np.testing.assert_allclose(got["scores"], [answer["scores"] for answer in answers], atol=1e-4)
    assert list(got["label"]) == [answer["labels"][0] for answer in answers]


@slow
def test_zero_shot_takes_its_labels_from_each_request():
    folder = tiny_hub.save_bart_for_entailment("nli")
    words = "--task=zero-shot-classification", "--dataloader=texts.txt"
    build(folder, *words, ONNX)
    native = transformers.pipeline("zero-shot-classification", "nli")
    labels = ["trains", "water, hot", "x", "the delivery", "price"]
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served, ThreadPoolExecutor(5) as pool:

        def ask(count):
            assert_ranked(served(NEW, candidate_labels=[labels[:count]] * 3), wanted[count])

        wanted = {count: native(NEW, labels[:count]) for count in (1, 2, 5)}
        list(pool.map(ask, [1, 2, 5] * 4))
        assert_ranked(
            served(NEW[:1], [labels], multi_label=np.array([True])), native(NEW[:1], labels, multi_label=True)
        )
        got = served(NEW[:1], [labels], hypothesis_template=["So {}!"])
        assert_ranked(got, native(NEW[:1], labels, hypothesis_template="So {}!"))
        long = " ".join(SENTENCES)
        assert_ranked(served([long * 2000], [labels]), native([long], labels))
        with pytest.raises(RequestError, match=r"33 labels, and the limit is 32.*--max-labels"):
            served(["a"], [["x"] * 33])
        with pytest.raises(RequestError, match=r"must have one \{\}"):
            served(["a"], [labels], hypothesis_template=["{:999999999}"])


@slow
def test_a_zero_shot_pipeline_keeps_its_own_settings():
    save_text_model("nli", "ForSequenceClassification", **tiny_hub.NLI)
    settings = {"candidate_labels": "trains, water", "hypothesis_template": "Of {}", "multi_label": True}
    call = f"transformers.pipeline('zero-shot-classification', 'nli', **{settings})"
    code = f"import transformers\ndef get_model(): return {call}"
    write(
        "rows.jsonl", '{"text": "Hi", "candidate_labels": ["a", "b", "c"]}\n{"text": "Ho", "candidate_labels": "d, e"}'
    )
    build(write("m.py", code), "--dataloader=rows.jsonl", ONNX)
    native = transformers.pipeline("zero-shot-classification", "nli", **settings)
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert_ranked(served(NEW), native(NEW))
        assert_ranked(served(NEW[:1], [["x", "y", "z"]]), native(NEW[:1], ["x", "y", "z"]))
        assert (
            cli("check", "--model=m.py", "--dataloader=rows.jsonl", "--batch-sizes=1,2", "--url", server.grpc_url).code
            == 0
        )


def tower_answers(folder, photos, **padding):
    model = transformers.AutoModel.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    with torch.no_grad():
        tokens = [processor(text=[text], truncation=True, return_tensors="pt", **padding) for text in NEW]
        texts = torch.cat([model.get_text_features(**row).pooler_output for row in tokens])
        return texts, model.get_image_features(**processor(images=photos, return_tensors="pt")).pooler_output


@slow
def test_one_model_has_both_towers(photos):
    build(tiny_hub.save_towers("clip"), "--dataloader=photos")
    texts, images = tower_answers("clip", photos)
    files = list(map(as_file, photos))
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        np.testing.assert_allclose(served(text=NEW)["embedding"], texts, atol=1e-4)
        np.testing.assert_allclose(served(image=files)["embedding"], images, atol=1e-4)
        with pytest.raises(RequestError, match="either text or image"):
            served(text=NEW[:2], image=files)
        with pytest.raises(RequestError, match="--max-resized-pixels"):
            served(image=[as_file(Image.new("L", (1, 40_000)))])


@slow
def test_each_tower_can_be_a_model_of_its_own(photos):
    folder = tiny_hub.save_towers("siglip", "Siglip")
    build(folder, "--task=embeddings", "--dataloader=texts.txt", ONNX)
    build(folder, "--task=image-embeddings", "--dataloader=photos", "--name=eye", ONNX)
    texts, images = tower_answers(folder, photos, padding="max_length")
    with serve() as server:
        with repo_builder.connect(server.grpc_url, "m") as served:
            np.testing.assert_allclose(served(NEW)["embedding"], texts, atol=1e-4)
        with repo_builder.connect(server.grpc_url, "eye") as served:
            np.testing.assert_allclose(served(list(map(as_file, photos)))["embedding"], images, atol=1e-4)


@slow
def test_an_adapters_folder_is_served_merged():
    base = save_text_model("base")
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    adapted = with_adapter(network, task_type="SEQ_CLS")
    adapted.save_pretrained("adapter")
    run = build("adapter", "--dataloader=texts.txt", "--only=onnx-legacy-fp32,python-fp32")
    assert {candidate["status"] for candidate in run.candidates.values()} == {"promoted", "passed"}
    want = transformers.pipeline("text-classification", adapted, tokenizer=tiny_hub.tokenizer_for("bert"))(NEW)
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        got = served(NEW)
    assert got["label"] == [row["label"] for row in want]
    np.testing.assert_allclose(got["score"], [row["score"] for row in want], atol=1e-4)


PLAIN = """
import peft, torch

def get_model():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    return peft.get_peft_model(network, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))

def get_dataloader():
    return [torch.randn(rows, 4) for rows in (2, 3)]
"""


@pytest.mark.builds
def test_a_peft_model_of_no_task_is_served_without_peft():
    build(write("m.py", PLAIN), "--only=python-fp32")
    assert "peft" not in next(Path("model_repository/m").glob("*/requirements.txt")).read_text()
    exec(PLAIN, names := {})
    x = torch.randn(2, 4)
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served, torch.no_grad():
        torch.testing.assert_close(served(x), names["get_model"]()(x))


@slow
def test_an_adapter_with_new_tokens_generates_on_every_engine():
    base = save_text_model("base", "ForCausalLM", "llama", tie_word_embeddings=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>", "<end>"])
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = with_adapter(network, task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])
    adapted.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    run = build_cli("adapter", "--name=m", "--dataloader=texts.txt", "--only=python-fp32,ctranslate2-fp32")
    assert {candidate["status"] for candidate in run.candidates.values()} == {"promoted", "passed"}, run.stderr
    prompt = tokenizer("Thanks <tool>", return_tensors="pt")
    made = adapted.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served("Thanks <tool>", max_tokens=9) == tokenizer.decode(made, skip_special_tokens=True)


def mean_of_tokens(tokenizer, graph, text):
    tokens = tokenizer(text, return_tensors="np")
    return onnxruntime.InferenceSession(graph).run(None, dict(tokens))[0][0].mean(0)


@slow
def test_a_folder_with_only_a_graph_and_its_data():
    folder = tiny_hub.as_onnx(save_text_model("tiny"), external=True)
    build(folder, "--dataloader=texts.txt", "--only=onnx-fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        want = [mean_of_tokens(tokenizer, "tiny/onnx/model.onnx", text) for text in NEW]
        np.testing.assert_allclose(served(NEW)["embedding"], want, atol=1e-4)


@slow
def test_a_name_with_only_graphs():
    from huggingface_hub import hf_hub_download

    name = "Xenova/all-MiniLM-L6-v2"
    run = build(f"hf:{name}", "--dataloader=texts.txt")
    assert run.json["promoted"].startswith("onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        want = [mean_of_tokens(tokenizer, hf_hub_download(name, "onnx/model.onnx"), text) for text in NEW]
        np.testing.assert_allclose(served(NEW)["embedding"], want, atol=1e-4)


TIMM_ANSWERS = """
import json, sys, timm, torch
from PIL import Image
from m import get_model
model = get_model().eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
best = model(transform(Image.open("new.png"))[None]).softmax(1)[0].topk(5)
print(json.dumps([best.indices.tolist(), best.values.tolist()]))
"""
TIMM = {
    "hf:timm/resnet18.a1_in1k": "timm.create_model('resnet18.a1_in1k', pretrained=True)",
    "m.py": "timm.create_model('test_vit', num_classes=7)",
}


@slow
@pytest.mark.parametrize("given", TIMM)
def test_a_timm_model_has_its_own_preprocessing(given, photos, with_timm):
    write("m.py", f"import timm, torch\ndef get_model():\n    torch.manual_seed(0)\n    return {TIMM[given]}")
    build(given, "--dataloader=photos", ONNX)
    photos[0].save("new.png")
    indices, scores = json.loads(subprocess.check_output([sys.executable, "-c", TIMM_ANSWERS]))
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        got = served([as_file("new.png")])
    np.testing.assert_allclose(got["scores"][0], scores, atol=1e-4)
    if given == "m.py":
        assert got["labels"][0] == [f"LABEL_{index}" for index in indices]
    else:
        config = transformers.AutoConfig.from_pretrained("microsoft/resnet-50")  # for ImageNet's names
        assert got["labels"][0] == [config.id2label[index] for index in indices]


def save_clips(*seconds):
    Path("clips").mkdir()
    for number, length in enumerate(seconds):
        Path(f"clips/{number}.wav").write_bytes(as_file(melody(length, number), 16000))


@slow
def test_whisper_hears_a_recording_in_chunks_on_every_engine():
    save_clips(1, 37)
    folder = tiny_hub.save_whisper("whisper")
    run = build_cli(folder, "--name=m", "--dataloader=clips", "--max-audio-seconds=200")
    assert {run.candidates[name]["status"] for name in ("python-fp32", "ctranslate2-fp32")} == {"promoted", "passed"}
    sound = melody(191.3, seed=5)
    want = transformers.pipeline("automatic-speech-recognition", "whisper", chunk_length_s=30)(sound, num_beams=1)[
        "text"
    ]
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served(as_file(sound, 16000)) == want
        with pytest.raises(RequestError, match=r"201.0 s, and the limit is 200.*--max-audio-seconds"):
            served(as_file(melody(201), 16000))


@slow
def test_a_whisper_pipeline_with_timestamps_hears_a_recording_in_sequence():
    save_clips(1, 5)
    tiny_hub.save_whisper("whisper", seconds=2, suppress_tokens=list(range(27, 35)))
    code = "transformers.pipeline('automatic-speech-recognition', 'whisper', return_timestamps=True, num_beams=2)"
    run = build_cli(write("m.py", f"import transformers\ndef get_model(): return {code}"), "--dataloader=clips")
    assert run.code == 0, run.stderr
    assert "timestamps" in run.candidates["ctranslate2-fp32"]["reason"]
    sound = melody(9, seed=5)
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served(as_file(sound, 16000)) == eval(code)(sound)["text"]
