"""Each setting of a Hugging Face object is honoured by the stages, or has the library itself served. No server."""

import copy
from pathlib import Path

import numpy as np
import pytest
import tiny_hub
import torch
import transformers
from helpers import write
from tiny_hub import SENTENCES, save_text_model, tokenizer_for

from repo_builder.errors import UsageError
from repo_builder.interfaces import GivenSamples, LoadedModel
from repo_builder.options import make_options
from repo_builder.sources import hub
from repo_builder.sources.hub import fetching, limits, padding

pytestmark = pytest.mark.unit
TEXTS = ["Thanks!", SENTENCES[0], "a <pad> in"]
LONG = " ".join(SENTENCES[:24])


@pytest.fixture(autouse=True)
def _seeded():
    tiny_hub.seeded()


@pytest.fixture
def library():
    import sentence_transformers

    return sentence_transformers


def adapted(model):
    return hub.SOURCE.adapt(
        LoadedModel(model, hub.SOURCE, samples=GivenSamples((), has_loader=False)), make_options({"name": "m"})
    )


def answer(loaded_model, text, **more):
    """What its stages and its network give, or its whole call if it has no stages."""
    if "get_preprocess" not in loaded_model.code.hooks:
        return loaded_model.model(text, **more)
    outputs = padding.through(lambda rows: loaded_model.code.hooks["get_preprocess"](rows, **more), loaded_model.model)(
        text
    )
    return loaded_model.code.hooks.get("get_postprocess", dict)(**outputs)


def why_whole(loaded_model):
    return next((note for note in loaded_model.notes if "not converted" in note), None)


def classifier(architecture="bert", tokenizer=None, config=(), **settings):
    folder = save_text_model("tiny", "ForSequenceClassification", architecture, tokenizer, num_labels=4, **dict(config))
    return transformers.pipeline("text-classification", str(folder), device="cpu", **settings)


def assert_best(got, rows):
    assert got["label"] == [row["label"] for row in rows]
    assert got["score"] == pytest.approx([row["score"] for row in rows], abs=1e-5)


@pytest.mark.parametrize(
    ("config", "settings", "count"),
    [
        ({}, {}, 1),
        ({}, {"top_k": 2, "function_to_apply": "none"}, 2),
        ({}, {"top_k": None}, 4),
        ({"problem_type": "multi_label_classification"}, {}, 4),
        ({"problem_type": "multi_label_classification"}, {"top_k": 1}, 1),
    ],
)
def test_a_classifier_gives_as_many_labels_as_it_is_set_up_for(config, settings, count):
    pipeline = classifier(config=config, **settings)
    stated = copy.deepcopy(pipeline._postprocess_params)
    loaded_model = adapted(pipeline)
    rankings = pipeline(TEXTS, top_k=count)
    for got in (answer(loaded_model, TEXTS), loaded_model.judging.judge(TEXTS)):
        assert_best(got, [ranking[0] for ranking in rankings])
        assert ("labels" in got) == (count > 1)
        if count > 1:
            assert got["labels"] == [[entry["label"] for entry in ranking] for ranking in rankings]
            np.testing.assert_allclose(got["scores"], [[e["score"] for e in r] for r in rankings], atol=1e-5)
    assert pipeline._postprocess_params == stated


@pytest.mark.parametrize(("architecture", "expected"), [("bert", 48), ("roberta", 46), ("mpnet", 46), ("llama", None)])
def test_the_capacity_leaves_out_the_rows_that_a_position_table_reserves(architecture, expected):
    assert limits.capacity(classifier(architecture).model) == expected


def test_a_text_is_cut_only_where_the_pipeline_would_raise():
    pipeline = classifier("roberta", tokenizer_for("roberta", model_max_length=8))
    assert len(pipeline.tokenizer(SENTENCES[0])["input_ids"]) > 8
    got = answer(adapted(pipeline), [SENTENCES[0], LONG])
    assert_best(got, [*pipeline(SENTENCES[0]), *pipeline(LONG, truncation=True)])
    unlimited = classifier("roberta")
    assert_best(answer(adapted(unlimited), [LONG]), unlimited(LONG, truncation=True, max_length=46))
    with pytest.raises(ValueError, match=r"tokens, and the model takes 46"):
        answer(adapted(classifier("roberta", truncation=False)), [LONG])


@pytest.mark.parametrize(("architecture", "is_whole"), [("bert", False), ("gpt2", False), ("convbert", True)])
def test_a_row_gets_the_answer_that_it_gets_alone(architecture, is_whole):
    pipeline = classifier(architecture, tokenizer_for(architecture, padding_side="left"), {"num_hidden_layers": 2})
    loaded_model = adapted(pipeline)
    assert bool(why_whole(loaded_model)) == is_whole
    assert_best(answer(loaded_model, TEXTS), pipeline(TEXTS))


def test_an_unknown_setting_is_named_and_left_to_the_library(library):
    assert "the pipeline sets next_years" in why_whole(adapted(classifier(next_years=True)))
    model = library.SentenceTransformer(str(save_text_model("base")), device="cpu")
    assert not why_whole(adapted(model))
    model[0].next_years = True
    assert "its Transformer sets next_years" in why_whole(adapted(model))


def test_code_of_the_users_own_is_what_is_served(library):
    class Shouting(library.SentenceTransformer):
        def encode(self, texts):
            return super().encode([text.upper() for text in texts])

    model = Shouting(str(save_text_model("base", tokenizer=tokenizer_for("bert", padding_side="left"))), device="cpu")
    loaded_model = adapted(model)
    assert "its Shouting has its own encode()" in why_whole(loaded_model)
    np.testing.assert_array_equal(answer(loaded_model, TEXTS)["embedding"], [model.encode([text])[0] for text in TEXTS])
    pipeline = classifier()
    pipeline.postprocess = lambda outputs: {"doubt": 1.0}
    assert adapted(pipeline).model is pipeline


def test_a_request_chooses_a_routers_route(library):
    from sentence_transformers.sentence_transformer import modules

    routes = [[modules.StaticEmbedding(tiny_hub.backend_tokenizer(), embedding_dim=4)] for _ in range(2)]
    model = library.SentenceTransformer(modules=[modules.Router.for_query_document(*routes)], device="cpu")
    loaded_model = adapted(model)
    got = answer(loaded_model, TEXTS[:2], task=["query", "document"])["embedding"]
    np.testing.assert_allclose(got, [model.encode_query(TEXTS[0]), model.encode_document(TEXTS[1])], atol=1e-6)
    with pytest.raises(ValueError, match=r"task is 'other'. Choose from: query, document"):
        answer(loaded_model, TEXTS[:1], task=["other"])


def test_probes_lie_on_both_sides_of_each_window_and_limit():
    pipeline = classifier("mistral", tokenizer_for("mistral", "bpe", model_max_length=32))
    requests = dict(adapted(pipeline).judging.request_probes({"text": np.array([b"Thanks"], object)}))
    lengths = {len(pipeline.tokenizer(request["text"][-1].decode())["input_ids"]) for request in requests.values()}
    assert lengths >= {19, 20, 21, 31, 32, 33, 47, 48, 49}
    assert b"<pad>" in requests["a text of its special tokens among words"]["text"][0]


def test_a_folder_is_loaded_as_the_class_that_saved_it(library):
    def load(folder, **options):
        return fetching.load(Path(folder).absolute(), make_options({"name": "m", **options}))

    base = save_text_model("base", "ForMaskedLM")
    library.SparseEncoder(str(base), device="cpu").save("sparse", create_model_card=False)
    for model in (load("sparse"), load("sparse", task="embeddings"), load("base", task="sparse-embeddings")):
        assert type(model) is library.SparseEncoder
    with pytest.raises(UsageError, match="saved as a SparseEncoder, whose task is sparse-embeddings"):
        load("sparse", task="reranking")
    with pytest.raises(UsageError, match="no weights for sparse-embeddings"):
        load(save_text_model("plain"), task="sparse-embeddings")
    write("sparse/config_sentence_transformers.json", '{"model_type": "MultiVectorEncoder"}')
    with pytest.raises(UsageError, match="is a MultiVectorEncoder, which is not served"):
        load("sparse")


def test_a_cross_encoder_keeps_its_activation_labels_and_prompts(library):
    folder = save_text_model("base", "ForSequenceClassification", num_labels=3)
    model = library.CrossEncoder(str(folder), activation_fn=torch.nn.Softmax(-1), prompts={"ask": "Is it so? "})
    loaded_model, pairs = adapted(model), list(zip(TEXTS, TEXTS[::-1], strict=True))
    assert not why_whole(loaded_model)
    got = answer(loaded_model, TEXTS, text_pair=TEXTS[::-1], prompt_name=["ask"] * 3)["score"]
    np.testing.assert_allclose(got, model.predict(pairs, prompt_name="ask"), atol=1e-5)
