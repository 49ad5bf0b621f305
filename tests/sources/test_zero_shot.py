"""Zero-shot classification answers as its pipeline does. No server."""

import numpy as np
import pytest
import tiny_hub
import transformers
from hub_services import adapted, through_stages
from tiny_hub import SENTENCES

from repo_builder.options import make_options
from repo_builder.runtime.request_limits import PastLimit, RequestCheck, RequestLimits

pytestmark = pytest.mark.unit
TEXTS = ["Thanks!", "a </s> in", " ".join(SENTENCES)]
LABELS = ["trains", "hot, water", "{0}"]


def pipeline(labels=tiny_hub.NLI["label2id"], **settings):
    tiny_hub.seeded()
    names = {"label2id": labels, "id2label": {number: name for name, number in labels.items()}}
    tokenizer = tiny_hub.tokenizer_for("bert", model_max_length=48)
    folder = tiny_hub.save_text_model("tiny", "ForSequenceClassification", "bert", tokenizer, **names)
    return transformers.pipeline("zero-shot-classification", str(folder), **settings)


def assert_ranked(got, answers):
    assert got["labels"].tolist() == [answer["labels"] for answer in answers]
    np.testing.assert_allclose(got["scores"], [answer["scores"] for answer in answers], atol=1e-5)


@pytest.mark.parametrize("labels", [{"no": 0, "maybe": 1, "ENTAILMENT": 2}, {"entailment": 0, "not": 1}])
@pytest.mark.parametrize("settings", [{}, {"multi_label": True, "hypothesis_template": "{0} or {0}?"}])
def test_the_stages_score_labels_as_the_pipeline(labels, settings):
    native = pipeline(labels, **settings)
    loaded_model = adapted(native)
    for asked in (LABELS, LABELS[:1]):
        got = through_stages(loaded_model, text=TEXTS, candidate_labels=np.array([asked] * 3, object))
        assert_ranked(got, native(TEXTS, asked))


def test_a_request_overrides_the_pipelines_settings():
    native = pipeline(candidate_labels="a, b", multi_label=True)
    loaded_model = adapted(native)
    assert_ranked(through_stages(loaded_model, text=TEXTS), native(TEXTS))
    got = through_stages(loaded_model, text=TEXTS[:1], hypothesis_template=["So {}"], multi_label=np.array([False]))
    assert_ranked(got, native(TEXTS[:1], hypothesis_template="So {}", multi_label=False))
    for template in ("no place", "{:99999999}", "{0.__class__}", "{} {}"):
        with pytest.raises(ValueError, match=r"must have one \{\}"):
            through_stages(loaded_model, text=["a"], hypothesis_template=[template])


def test_samples_give_their_labels_in_any_form_or_none():
    samples = [
        ["a", "b"],
        {"text": ["a", "b"], "candidate_labels": ["x", "y"]},
        {"text": "a", "candidate_labels": "x, y"},
    ]
    made = [tensors["candidate_labels"].tolist() for _, tensors, _ in adapted(pipeline(), samples).samples.loader]
    assert made[-2:] == [[["x", "y"]] * 2, [["x", "y"]]]
    assert len({len(labels[0]) for labels in made[:-2]}) > 1  # or their number would be fixed


def test_a_text_counts_once_for_each_label():
    limits = RequestLimits(**make_options({"name": "m", "max_request_text_bytes": 1000}).request_limits)
    check = RequestCheck(limits, adapted(pipeline()).io.contents, is_task=True)

    def request(labels):
        return {"text": np.array([b"a" * 100], object), "candidate_labels": np.full((1, labels), b"x", object)}

    assert check(request(10))
    with pytest.raises(PastLimit, match=r"once for each label, have 1100 bytes.*--max-request-text-bytes"):
        check(request(11))
    with pytest.raises(PastLimit, match=r"33 labels.*--max-labels"):
        check(request(33))
    with pytest.raises(PastLimit, match=r"1200 pairs of a text and a label.*--max-request-rows"):
        check({name: array.repeat(40, 0) for name, array in request(30).items()})
