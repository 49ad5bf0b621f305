"""PEFT adapters: a merged copy answers as the unmerged model, which stays as it was. No server."""

import copy
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny_hub
import torch
import transformers
from hub_services import adapted, judged, through_stages
from tiny_hub import save_text_model, with_adapter

from repo_builder.errors import UsageError
from repo_builder.sources.hub import merging

pytestmark = pytest.mark.unit
IDS = torch.tensor([[0, 9, 17, 30, 2]])
TEXTS = ["Thanks!", "The train left"]
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(autouse=True)
def _seeded():
    tiny_hub.seeded()


def llama():
    folder = save_text_model("base", "ForCausalLM", "llama", tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits


def assert_merges(model):
    """Also once it is saved and loaded, as an engine does."""
    want, weights = logits(model), copy.deepcopy(model.state_dict())
    merged = merging.merged(model)
    merged.save_pretrained("merged")
    for served in (merged, transformers.AutoModelForCausalLM.from_pretrained("merged")):
        torch.testing.assert_close(logits(served), want, atol=1e-4, rtol=0)
    assert not any(type(part).__module__.startswith("peft") for part in merged.modules())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    torch.testing.assert_close(logits(model), want, atol=0, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, **ATTENTION, task_type="CAUSAL_LM"),
        peft.LoraConfig(r=2, **ATTENTION, use_dora=True, use_rslora=True),
        peft.LoraConfig(r=2, target_modules=["lm_head"]),  # which is tied to the embeddings
        peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
        peft.LoraConfig(r=2, **ATTENTION, modules_to_save=["lm_head"]),
        peft.LoraConfig(r=2, **ATTENTION, trainable_token_indices=[9, 17]),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["lora", "dora", "head", "embeddings", "modules_to_save", "tokens", "ia3"],
)
def test_a_merged_copy_answers_as_the_model(config):
    base = llama()
    before = logits(base)
    model = with_adapter(base, config)
    assert not torch.allclose(logits(model), before, atol=1e-3)
    assert_merges(model)


def test_only_the_active_adapters_are_merged():
    model = with_adapter(llama(), **ATTENTION)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["k_proj"], init_lora_weights=False))
    for names in (["default"], ["other"], ["default", "other"]):
        model.base_model.set_adapter(names)
        assert merging.active_adapters(model) == names
        assert_merges(model.eval())
    model.disable_adapter_layers()
    assert merging.active_adapters(model) == []
    assert_merges(model)


def test_an_adapter_that_transformers_holds_is_merged_too():
    model = llama()
    model.add_adapter(peft.LoraConfig(r=2, **ATTENTION, init_lora_weights=False))
    assert_merges(model.eval())


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[9], **ATTENTION),
    ],
    ids=["prompt", "activated"],
)
def test_an_adapter_that_cannot_be_merged_stays_in_a_module_and_is_refused_in_a_generator(config):
    model = with_adapter(llama(), config)
    loaded_model = adapted(model)
    assert (loaded_model.source.name, loaded_model.model) == ("module", model)
    assert "is not merged" in loaded_model.notes[-1]
    with pytest.raises(UsageError, match="only once it is merged"):
        adapted((model, tiny_hub.tokenizer_for("llama")))


def save_adapter(head, folder="adapter", labels=3, **settings):
    base = save_text_model("base")
    network = getattr(transformers, f"AutoModel{head}").from_pretrained(base, num_labels=labels)
    model = with_adapter(network, **settings)
    model.save_pretrained(folder)
    return model


def served(loaded_model, **request):
    assert loaded_model.source.name == "adapter"
    return through_stages(loaded_model, merging.merged(loaded_model.model), **request)


def test_a_classifiers_folder_gets_its_own_labels():
    model = save_adapter("ForSequenceClassification", task_type="SEQ_CLS")
    Path("adapter/config.json").write_text(json.dumps({"id2label": dict(enumerate("xyz"))}))
    tokens = tiny_hub.tokenizer_for("bert")(TEXTS, padding=True, return_tensors="pt")
    want = model(**tokens).logits.softmax(1).max(1)
    loaded_model = adapted("adapter")
    for got in (served(loaded_model, text=TEXTS), judged(loaded_model, text=TEXTS)):
        assert got["label"] == ["xyz"[index] for index in want.indices]
        np.testing.assert_allclose(got["score"], want.values.detach(), atol=1e-5)


def test_an_adapter_with_one_score_is_a_reranker():
    model = save_adapter("ForSequenceClassification", labels=1, task_type="SEQ_CLS")
    tokens = tiny_hub.tokenizer_for("bert")(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    got = served(adapted("adapter"), text=TEXTS, text_pair=TEXTS[::-1])
    np.testing.assert_allclose(got["score"], model(**tokens).logits.sigmoid()[:, 0].detach(), atol=1e-5)


def test_an_encoders_adapter_is_pooled_as_its_base_is():
    model = save_adapter("", task_type="FEATURE_EXTRACTION")
    want = model(**tiny_hub.tokenizer_for("bert")(TEXTS[:1], return_tensors="pt")).last_hidden_state.mean(1).detach()
    loaded_model = adapted("adapter")
    np.testing.assert_allclose(served(loaded_model, text=TEXTS[:1])["embedding"], want, atol=1e-5)
    loaded_model.judging.judge.__wrapped__.model.save("saved", create_model_card=False)
    np.testing.assert_allclose(served(adapted("saved"), text=TEXTS[:1])["embedding"], want, atol=1e-5)


def test_a_folder_that_cannot_be_loaded_says_why():
    save_adapter("", task_type="FEATURE_EXTRACTION")
    with pytest.raises(UsageError, match="adapter has no weights for classifier"):
        adapted("adapter", task="text-classification")
    file = Path("adapter/adapter_config.json")
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"target_modules": ["key"]}))
    with pytest.raises(UsageError, match=r"no weights for .*key\.lora_A"):
        adapted("adapter")
    file.write_text(json.dumps(settings | {"base_model_name_or_path": "/gone/base"}))
    with pytest.raises(UsageError, match=r"adapts /gone/base, which does not exist.*base_model_name_or_path"):
        adapted("adapter")
