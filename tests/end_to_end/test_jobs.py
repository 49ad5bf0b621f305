"""Build each first attempt in tests/jobs, serve it, and compare it with the user's own code on new requests."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import tiny_hub
import torch
import writers
from helpers import ROOT, UNTIMED, build_cli, import_file, serve, write
from judging import assert_same, call

import repo_builder

JOBS = ROOT / "tests/jobs"
TEXTS = ["Thanks!", tiny_hub.SENTENCES[2], "The train left Oslo an hour late."]


@pytest.fixture
def build():
    """A function that builds and serves a job. It returns the job's module, the build's result and a client."""
    with contextlib.ExitStack() as stack:

        def build_job(name, *words, stand_ins=None):
            text = (JOBS / f"{name}.py").read_text()
            for pretrained, folder in (stand_ins or {}).items():
                assert pretrained in text
                text = text.replace(pretrained, str(folder))
            path = write(f"job_{name}.py", text)
            run = build_cli(path, "--name=m", *UNTIMED, *words)
            assert run.code == 0, run.stderr
            server = stack.enter_context(serve())
            return import_file(path), run, stack.enter_context(repo_builder.connect(server.grpc_url, "m"))

        yield build_job


def passes(run, candidate):
    return run.candidates[candidate]["status"] in ("passed", "promoted")


def test_every_job_has_a_test():
    assert [path.stem for path in JOBS.glob("*.py") if f"test_{path.stem}" not in globals()] == []


@pytest.mark.slow
def test_detector(build):
    job, _, served = build("detector")
    images = [job.jpeg(7, 33, 120), job.jpeg(8, 200, 40), job.jpeg(9, 64, 64)]
    decoded = job.get_preprocess()(images)
    outputs = call(job.get_model(), torch.from_numpy(decoded["pixels"]))
    wanted = job.get_postprocess()(outputs["boxes"].numpy(), outputs["scores"].numpy(), decoded["size"])
    assert any(len(row["scores"]) for row in wanted)
    for got, want in zip(served(images), wanted, strict=True):
        np.testing.assert_allclose(got["boxes"], want["boxes"], atol=1e-2)
        np.testing.assert_allclose(got["scores"], want["scores"], atol=1e-4)


@pytest.mark.slow
def test_exported_program(build):
    job, run, served = build("exported_program")
    assert passes(run, "onnx-fp32")
    rows = torch.linspace(-3, 3, 20).reshape(5, 4)
    assert_same(served(rows), call(job.get_model(), rows), 1e-4)


@pytest.mark.slow
def test_ragged_history(build):
    job, _, served = build("ragged_history")
    history = [[999], [1, 2, 3, 4, 5, 6, 7], [40, 40]]
    want = call(job.get_model(), torch.from_numpy(job.get_preprocess()(history)))
    np.testing.assert_allclose(served(history=history), want, atol=1e-5)


@pytest.mark.slow
def test_recommender(build):
    job, _, served = build("recommender")
    request = {"user": torch.tensor([7, 99]), "history": torch.tensor([5, 900, 31, 5]), "offsets": torch.tensor([0, 3])}
    for sample in (request, {**request, "context": torch.ones(2, 4)}):
        assert_same(call(served, sample), call(job.get_model(), sample), 1e-4)


@pytest.mark.slow
def test_sentence_transformer(build):
    tiny_hub.seeded()
    stand_ins = {"sentence-transformers/all-MiniLM-L6-v2": tiny_hub.save_text_model("tiny")}
    job, _, served = build("sentence_transformer", "--only=onnx-legacy-fp32", stand_ins=stand_ins)
    np.testing.assert_allclose(served(TEXTS)["embedding"], job.get_model().encode(TEXTS), atol=1e-4)


@pytest.mark.builds
def test_sklearn_pipeline(build):
    job, run, served = build("sklearn_pipeline")
    assert passes(run, "onnx-fp32")
    rows, model = job.df[100:].replace("Pune", "Quito"), job.get_model()
    got = served(rows)
    np.testing.assert_allclose(got["probabilities"], model.predict_proba(rows), atol=1e-5)
    assert list(got["label"]) == list(model.predict(rows))


@pytest.mark.builds
def test_streaming_gru(build):
    job, run, served = build("streaming_gru", "--state", "h=h")
    assert passes(run, "onnx-legacy-fp32")
    model, state = job.get_model(), torch.zeros(1, 2, 16)
    with served.sequence() as step:
        for frames in torch.randn(6, 2, 5, 8, generator=torch.Generator().manual_seed(2)):
            want = call(model, (frames, state))
            state = want.pop("h")
            assert_same(step(frames), want, 1e-4)


@pytest.mark.slow
def test_tagger(build):
    tiny_hub.seeded()
    tokenizer = tiny_hub.tokenizer_for("bert", model_max_length=48)
    folder = tiny_hub.save_text_model("tiny", "ForTokenClassification", tokenizer=tokenizer, num_labels=3)
    job, _, served = build("tagger", "--only=onnx-legacy-fp32", stand_ins={"dslim/bert-base-NER": folder})
    tokens = dict(job.get_preprocess()(TEXTS))
    offsets = tokens.pop("offset_mapping")
    logits = call(job.get_model(), {name: torch.from_numpy(ids) for name, ids in tokens.items()}).logits
    want = job.get_postprocess()(logits.numpy(), TEXTS, offsets)
    assert any(want)
    assert served(TEXTS) == want


@pytest.mark.slow
def test_text_generation(build):
    for part in writers.tiny("gpt2", **writers.GPT):
        part.save_pretrained("tiny")
    stand_ins = {"distilbert/distilgpt2": Path("tiny").absolute()}
    job, _, served = build("text_generation", "--only=ctranslate2-fp32", stand_ins=stand_ins)
    pipeline = job.get_model()
    assert served(TEXTS) == [writers.native_text(pipeline.model, pipeline.tokenizer, text, 8) for text in TEXTS]


@pytest.mark.slow
def test_wide_table(build):
    job, _, served = build("wide_table")
    columns = {f"c{number}": np.full((3, 4), number, np.float32) for number in range(30)}
    assert_same(served(columns), job.get_model()(columns), 0)


@pytest.mark.parametrize("as_method", [False, True])
@pytest.mark.slow
def test_xgboost_classifier(build, as_method):
    job, run, served = build("xgboost_classifier", *(["--method"] if as_method else []))
    assert passes(run, "onnx-fp32")
    got = served(job.X[200:])
    np.testing.assert_allclose(got if as_method else got["probabilities"], job.get_model(True)(job.X[200:]), atol=1e-5)
