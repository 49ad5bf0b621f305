"""A repository with graphs and no weights: its choice of graph, and its task as the weights would have had it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_hub
import transformers
from helpers import scaling_graph, write
from hub_services import adapted, judged, through_stages
from tiny_hub import SENTENCES, as_onnx, save_text_model

from repo_builder.errors import UsageError
from repo_builder.options import make_options
from repo_builder.sources import hub
from repo_builder.sources.hub import onnx_repositories

pytestmark = pytest.mark.unit
TEXTS = ["Thanks!", SENTENCES[0], " ".join(SENTENCES)]


@pytest.fixture(autouse=True)
def _seeded():
    tiny_hub.seeded()


def answers(given, **request):
    loaded_model = adapted(given)
    assert loaded_model.source.name == "onnx"
    return through_stages(loaded_model, **request), judged(loaded_model, **request)


def test_it_pools_as_its_files_say():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    first = Transformer(str(save_text_model("base")), max_seq_length=20)
    model = SentenceTransformer(modules=[first, Pooling(16, modes), Normalize()])
    model.save("tiny", create_model_card=False)
    for got in answers(as_onnx("tiny", external=True), text=TEXTS):
        np.testing.assert_allclose(got["embedding"], model.encode(TEXTS), atol=1e-5)

    write("tiny/1_Pooling/config.json", '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    model[1] = Pooling(16, "cls")
    np.testing.assert_allclose(answers("tiny", text=TEXTS)[0]["embedding"], model.encode(TEXTS), atol=1e-5)
    assert adapted("tiny", [{"input_ids": np.ones((2, 3), int)}]).io.inputs[0].name == "input_ids"
    Path("tiny/1_Pooling/config.json").unlink()
    with pytest.raises(UsageError, match="names no known pooling"):
        adapted("tiny")
    Path("tiny/onnx/model.onnx_data").unlink()
    with pytest.raises(UsageError, match=r"keeps its weights in model\.onnx_data, which .* lacks"):
        adapted("tiny")


def test_a_classifier_answers_as_its_pipeline():
    folder = save_text_model(
        "tiny", "ForSequenceClassification", "roberta", tiny_hub.tokenizer_for("bert"), num_labels=3
    )
    want = transformers.pipeline("text-classification", str(folder))(TEXTS, truncation=True, max_length=46)
    for got in answers(as_onnx(folder, "ForSequenceClassification"), text=TEXTS):
        assert got["label"] == [row["label"] for row in want]
        np.testing.assert_allclose(got["score"], [row["score"] for row in want], atol=1e-5)


def test_a_reranker_answers_as_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    folder = save_text_model("tiny", "ForSequenceClassification", num_labels=1)
    want = CrossEncoder(str(folder)).predict(list(zip(TEXTS, TEXTS[::-1], strict=True)))
    for got in answers(as_onnx(folder, "ForSequenceClassification"), text=TEXTS, text_pair=TEXTS[::-1]):
        np.testing.assert_allclose(got["score"], want, atol=1e-5)


def test_which_of_several_graphs_is_the_model():
    Path("tiny/onnx").mkdir(parents=True)
    scaling_graph("tiny/onnx/encoder.onnx", 2)
    assert adapted("tiny").notes == (
        "Its graph is onnx/encoder.onnx.",
        "It is served on the graph's own tensors, because it has no tokenizer.",
    )
    shutil.copy("tiny/onnx/encoder.onnx", "tiny/onnx/model_int8.onnx")
    with pytest.raises(UsageError, match=r"several graphs.*encoder.onnx, onnx/model_int8.onnx.*--model \S+/encoder"):
        adapted("tiny")
    scaling_graph("tiny/onnx/model.onnx", 3)
    assert adapted("tiny").model(np.ones((1, 3), np.float32))["y"].tolist() == [[3, 3, 3]]
    with pytest.raises(UsageError, match="--task is embeddings, and it has no tokenizer"):
        adapted("tiny/onnx/model_int8.onnx", task="embeddings")


def test_a_folder_with_a_tokenizer_and_no_graph_is_left_to_other_sources():
    write("saved/tokenizer.json", "{}")
    options = make_options({"name": "m"})
    assert hub.SOURCE.read(Path("saved").absolute(), options) is None
    scaling_graph("saved/model.onnx", 2)
    assert hub.SOURCE.read(Path("saved").absolute(), options).file == "model.onnx"


def test_a_name_may_go_on_to_a_graph():
    assert onnx_repositories.named("hf:a/b/onnx/q.onnx@v1") == ("hf:a/b@v1", "onnx/q.onnx")
    assert onnx_repositories.named("hf:a/b.onnx") == ("hf:a/b.onnx", None)
