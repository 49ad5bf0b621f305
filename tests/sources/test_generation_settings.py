"""Each setting of a model that generates text is served, or refused by name."""

import copy

import pytest
import transformers
from writers import BART, GPT, LLAMA, STACK, tiny

from repo_builder.errors import UsageError
from repo_builder.inspection.services.generation_native import Call, written
from repo_builder.inspection.services.generation_probes import probes
from repo_builder.options import ModelOptions
from repo_builder.sources.hub import fetching
from repo_builder.sources.hub.generation import of_pipeline, writer_of

pytestmark = [pytest.mark.unit, pytest.mark.xdist_group("tiny writers")]


def piped(**arguments):
    model, tokenizer = tiny("gpt2", **GPT)
    return transformers.pipeline("text-generation", model, tokenizer=tokenizer, **arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *{"num_return_sequences": 2, "max_time": 3.0, "token_healing": True, "penalty_alpha": 0.6}.items(),
        *{"num_beam_groups": 2, "force_words_ids": [[5]], "dola_layers": "low", "assistant_early_exit": 1}.items(),
        *{"cache_implementation": "quantized", "language": "de", "next_years_setting": 0}.items(),
    ],
)
def test_a_generation_config_is_refused_for(name, value):
    model, tokenizer = tiny("gpt2", **GPT)
    setattr(model.generation_config, name, value)
    with pytest.raises(UsageError, match=f"the generation config sets {name},"):
        writer_of(model, tokenizer)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *{"handle_long_generation": "hole", "return_tensors": True, "padding": "max_length"}.items(),
        *{"prefix_allowed_tokens_fn": min, "logits_processor": [min], "max_time": 1, "next_years_argument": 1}.items(),
    ],
)
def test_a_pipeline_is_refused_for(name, value):
    with pytest.raises(UsageError, match=f"the pipeline sets {name},"):
        of_pipeline(piped(**{name: value}))


def test_a_pipeline_keeps_its_defaults_and_is_left_as_it_was():
    pipeline = piped(num_beams=3, top_k=None, prefix="Q: ", max_length=30)
    before = copy.deepcopy(pipeline.model.generation_config)
    writer = of_pipeline(pipeline)
    assert writer.config.items() >= {"num_beams": 3, "temperature": 0.7, "top_k": 0}.items()
    assert (writer.facts.samples, writer.facts.max_length) == (True, 30 + len("Q: "))
    want = pipeline("Once", do_sample=False, return_full_text=False)[0]["generated_text"]
    assert written(writer, Call(b"Once")).text == want != written(of_pipeline(piped(max_length=30)), Call(b"Once")).text
    assert pipeline.model.generation_config == before
    assert "generate" not in vars(pipeline.model)


def test_the_positions_that_a_table_reserves_are_no_part_of_the_context():
    model, tokenizer = tiny("roberta", **STACK, intermediate_size=48, is_decoder=True, pad_token_id=1)
    assert writer_of(model, tokenizer).facts.limit == 94
    assert writer_of(*tiny("bart", **BART)).facts.limit == 96


def test_a_folder_generates_text_even_if_its_class_is_named_like_an_encoder(tmp_path):
    for part in tiny("marian", seq2seq=True, **BART):
        part.save_pretrained(tmp_path)
    assert fetching.load(tmp_path, ModelOptions("m")).facts.kind == "encoder-decoder"


def test_each_side_has_its_own_context():
    sizes = {name: size for name, size in BART.items() if name != "max_position_embeddings"}
    limits = {"max_encoder_position_embeddings": 80, "max_decoder_position_embeddings": 24}
    writer = writer_of(*tiny("led", seq2seq=True, attention_window=[8, 8], **sizes, **limits))
    assert (writer.facts.encoder_limit, writer.facts.limit, writer.thresholds) == (80, 24, {"attention_window": 8})


def test_probes_lie_on_both_sides_of_a_window_and_at_the_end_of_the_context():
    writer = writer_of(*tiny("mistral", **LLAMA | {"max_position_embeddings": 4096, "sliding_window": 1200}))
    lengths = {len(writer.prompt_of(probe.call.content)) for probe in probes(writer, [Call(b"Once upon a time")])}
    assert lengths >= {1196, 1208, 4092}
    assert max(lengths) > 4096
