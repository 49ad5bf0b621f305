"""Whole builds of Hugging Face models whose settings change the answer, judged by the user's own object."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_hub
import transformers
from helpers import build_cli, cli, serve, write
from PIL import Image
from tiny_hub import SENTENCES, save_text_model

import repo_builder
from repo_builder.sources.hub.samples import as_file
from repo_builder.triton.client import RequestError

QUICK = "--name=m", "--only=onnx-legacy-fp32", "--batch-sizes=1,2,4", "--batch-limit=4", "--timed-runs=1"
NEW = ["Thanks!", "", SENTENCES[30], " ".join(SENTENCES)]
TOPICS = """
import transformers
def get_model(): return transformers.pipeline("text-classification", "topics", top_k=None, device="cpu")
"""


@pytest.fixture(autouse=True)
def _samples():
    tiny_hub.seeded()
    write("texts.txt", "Water boils\nThanks\nThe train left\ncheap flights")


@pytest.fixture
def library():
    import sentence_transformers

    return sentence_transformers


def build(model):
    run = build_cli(model, "--dataloader=texts.txt", *QUICK)
    assert run.code == 0, run.stderr
    return run


def test_a_multi_label_classifier_gives_all_its_labels():
    labels = dict(enumerate(["billing", "delivery", "refund", "praise"]))
    save_text_model("topics", "ForSequenceClassification", id2label=labels, problem_type="multi_label_classification")
    build(write("m.py", TOPICS))
    rankings = transformers.pipeline("text-classification", "topics", top_k=None)(NEW[:3])
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        got = served(NEW[:3])
        # The start of a long text decides its answer. One that has no words to cut between is refused.
        np.testing.assert_allclose(served([NEW[3] * 3000])["scores"], served([NEW[3][:700]])["scores"], atol=1e-6)
        with pytest.raises(RequestError, match=r"text has 5000000 bytes.*--max-text-bytes"):
            served(["x" * 5_000_000])
    assert got["labels"] == [[entry["label"] for entry in ranking] for ranking in rankings]
    np.testing.assert_allclose(got["scores"], [[entry["score"] for entry in row] for row in rankings], atol=1e-4)
    assert got["label"] == [row[0] for row in got["labels"]]
    np.testing.assert_array_equal(got["score"], got["scores"][:, 0])


@pytest.mark.slow
def test_a_thin_image_is_refused_alone():
    def png(width, height):
        return as_file(Image.new("L", (width, height)))

    tiny_hub.save_image_classifier("tiny", "resnet", "cropped")
    run = build_cli("tiny", *QUICK, "--max-resized-pixels=100000")
    assert run.code == 0, run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served, ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(served, [png(*size)]) for size in [(40, 160), (1, 4000)] * 8]
        assert all(reply.result()["label"] for reply in replies[::2])
        for reply in replies[1::2]:
            with pytest.raises(RequestError, match="would make 6400000 pixels, and the limit is 100000"):
                reply.result()


@pytest.mark.slow
def test_a_sparse_encoder_gives_its_term_weights(library):
    library.SparseEncoder(str(save_text_model("base", "ForMaskedLM"))).save("retriever", create_model_card=False)
    build("retriever")
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        got = served(NEW)["embedding"]
    np.testing.assert_allclose(got, library.SparseEncoder("retriever").encode(NEW).to_dense(), atol=1e-4)


@pytest.mark.slow
def test_a_static_embedding_is_converted(library):
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    model = library.SentenceTransformer(modules=[StaticEmbedding(tiny_hub.backend_tokenizer(), embedding_dim=8)])
    model.save("embedder", create_model_card=False)
    build("embedder")
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        np.testing.assert_allclose(served(NEW)["embedding"], model.encode(NEW), atol=1e-4)
        assert not served([""])["embedding"].any()


@pytest.mark.slow
def test_a_request_can_choose_a_prompt(library):
    prompts = {"query": "search for: ", "passage": "text to be found: "}
    model = library.SentenceTransformer(str(save_text_model("base")), prompts=prompts, default_prompt_name="query")
    model.set_pooling_include_prompt(False)
    model.save("embedder", create_model_card=False)
    build("embedder")
    names = [None, "passage", "query", "document"] * 6
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served, ThreadPoolExecutor(8) as pool:

        def ask(name):
            return served(NEW[:2], **({"prompt_name": [name] * 2} if name else {}))["embedding"]

        for name, got in zip(names, pool.map(ask, names), strict=True):
            np.testing.assert_allclose(got, model.encode(NEW[:2], prompt_name=name), atol=1e-4)
        with pytest.raises(RequestError, match=r"prompt_name is 'pasage'. Choose from: query, document, passage"):
            ask("pasage")
        words = "check", "--model=embedder", "--name=m", "--dataloader=texts.txt", "--batch-sizes=1,2"
        assert cli(*words, "--url", server.grpc_url).code == 0
