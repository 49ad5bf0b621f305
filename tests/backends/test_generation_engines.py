"""What each engine is trusted with. All that CTranslate2 is given, it must compute as transformers does."""

import json

import ctranslate2
import numpy as np
import pytest
import torch
from engine_jobs import job_on, reply, started
from writers import BART, EXACT, GPT, LINEAR, LLAMA, LONG, T5, TRAINED, rope, tiny

from repo_builder.accuracy import draws
from repo_builder.accuracy.tokens import is_a_tie
from repo_builder.backends import BACKENDS, engines, generation_batches, generation_exactness
from repo_builder.interfaces import NotApplicable
from repo_builder.kinds import generation as gate
from repo_builder.sources.hub.generation import writer_of

pytestmark = [pytest.mark.unit, pytest.mark.xdist_group("tiny writers")]


def named(value):
    return value if isinstance(value, str) else ""


def converted(generator, write_files=BACKENDS["ctranslate2"].making.write_files):
    job = job_on("cpu")
    write_files(job, generator)
    return job.folder / "model"


@pytest.mark.parametrize(("family", "config"), EXACT, ids=named)
def test_ctranslate2_gives_the_native_chances_over_the_whole_context(family, config):
    model, tokenizer = tiny(family, **config)
    ids = torch.randint(256, (1, 95))
    with torch.no_grad():  # first, since converting takes the model apart
        if model.config.is_encoder_decoder:
            shifted = torch.cat([torch.tensor([[model.config.decoder_start_token_id]]), ids[:, :-1]], 1)
            targets, logits = ids[0], model(ids, decoder_input_ids=shifted).logits[0]
        else:
            targets, logits = ids[0, 1:], model(ids).logits[0, :-1]
    want = logits.log_softmax(-1)[range(len(targets)), targets]
    folder = converted(writer_of(model, tokenizer))
    names = json.loads(next(folder.glob("*vocabulary.json")).read_bytes())
    tokens = [names[token] for token in ids[0]]
    if model.config.is_encoder_decoder:
        (scored,) = ctranslate2.Translator(str(folder)).score_batch([tokens], [tokens])
    else:
        (scored,) = ctranslate2.Generator(str(folder)).score_batch([tokens])
    np.testing.assert_allclose(scored.log_probs[: len(want)], want, atol=2e-3)


def test_every_architecture_for_text_on_the_list_is_compared():
    compared = {type(tiny(family, **config)[0]).__name__ for family, config in EXACT}
    assert compared == generation_exactness._FREE.keys() - {"WhisperForConditionalGeneration"}


@pytest.mark.parametrize(
    ("name", "family", "config", "settings"),
    [
        ("sliding_window", "mistral", LLAMA | {"max_position_embeddings": 10**6, "sliding_window": 10**5}, {}),
        ("sliding_window", "llama", LLAMA | {"sliding_window": 50}, {}),
        ("rope_parameters", "llama", LLAMA | rope(rope_type="yarn", factor=3.0, **TRAINED), {}),
        ("rope_parameters", "phi3", LLAMA | rope(**LONG), {}),
        ("rope_parameters", "gemma", LLAMA | rope(), {}),
        ("mlp_bias", "llama", LLAMA | {"mlp_bias": True}, {}),
        ("scale_attn_weights", "gpt2", GPT | {"scale_attn_weights": False}, {}),
        ("activation_function", "gpt2", GPT | {"activation_function": "tanh"}, {}),
        ("eos_token_id", "gpt2", GPT, {"eos_token_id": None}),
        ("Gemma2ForCausalLM", "gemma2", LLAMA, {}),
        ("num_beams", "t5", T5, {"num_beams": 2}),
        ("repetition_penalty", "t5", T5, {"repetition_penalty": 1.2}),
        ("bad_words_ids", "gpt2", GPT, {"bad_words_ids": [[5, 6]]}),
        ("min_p", "gpt2", GPT, {"do_sample": True, "min_p": 0.1}),
    ],
    ids=named,
)
def test_ctranslate2_is_skipped_by_name(name, family, config, settings):
    model, tokenizer = tiny(family, **config)
    model.generation_config.update(**settings)
    with pytest.raises(NotApplicable, match=name):
        converted(writer_of(model, tokenizer))


def test_a_field_that_nothing_reads_keeps_no_engine_out():
    assert converted(writer_of(*tiny("llama", **LLAMA, rope_interleaved=False, is_llama_config=True))).is_dir()


@pytest.mark.parametrize(
    ("batches", "family", "config", "settings"),
    [
        ("any lengths", "gpt2", GPT, {"min_new_tokens": 4}),
        ("any lengths", "mistral", LLAMA | {"sliding_window": 8}, {}),
        ("any lengths", "t5", T5, {"repetition_penalty": 1.2}),
        ("equal lengths", "gpt2", GPT, {"no_repeat_ngram_size": 1}),
        ("equal lengths", "llama", LLAMA | rope(**LONG), {}),
        ("equal lengths", "bart", BART, {}),
        ("none", "gpt2", GPT, {"num_beams": 2}),
        ("none", "gpt2", GPT | {"dtype": "bfloat16"}, {}),
    ],
    ids=named,
)
def test_transformers_batches_only_what_gets_the_same_answers(batches, family, config, settings):
    model, tokenizer = tiny(family, **config)
    model.generation_config.update(**settings)
    assert generation_batches.safe_batches(writer_of(model, tokenizer), "fp32", "cpu") == batches


@pytest.mark.parametrize(("kind", "has_cache"), [(LINEAR, True), (rope(**LONG), False)])
def test_a_cache_that_is_turned_off_is_turned_on_only_where_it_changes_nothing(kind, has_cache):
    folder = converted(writer_of(*tiny("llama", **LLAMA, **kind, use_cache=False)), engines.with_transformers)
    assert json.loads(folder.with_name("generation.json").read_text())["config"]["use_cache"] is has_cache


def in_bfloat16():
    model, tokenizer = tiny("llama", **LLAMA)
    return writer_of(model.bfloat16(), tokenizer)


def test_a_16_bit_checkpoint_is_batched_in_its_own_type_on_a_gpu():
    engines.with_transformers(job := job_on("gpu"), in_bfloat16())
    stored = json.loads((job.folder / "generation.json").read_text())
    assert (stored["batches"], stored["dtype"], stored["tf32"]) == ("any lengths", "auto", False)
    assert json.loads((job.folder / "model/config.json").read_text())["dtype"] == "bfloat16"


def test_a_16_bit_checkpoint_keeps_other_engines_out_on_a_cpu():
    with pytest.raises(NotApplicable, match="the rounding of bfloat16"):
        converted(in_bfloat16())


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_transformers_uses_tf32_only_for_that_precision(precision):
    generator = writer_of(*tiny("gpt2", **GPT))
    engines.with_transformers(job := job_on("gpu", precision), generator)
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    try:
        started(job, generator)
        assert [matmul.allow_tf32, cudnn.allow_tf32] == [precision == "tf32"] * 2
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def test_no_request_reaches_a_kernel_with_what_would_trip_its_assertion():
    """On a CPU, torch raises for NaN chances and for a token past the table. On a GPU, the process is lost."""
    model, tokenizer = tiny("gpt2", **GPT)
    tokenizer.add_tokens(["<unheard>"])
    model.generation_config.suppress_tokens = [5]
    generator = writer_of(model, tokenizer)
    engines.with_transformers(job := job_on("cpu"), generator)
    engine = started(job, generator)
    assert reply(engine, generator, temperature=1e-42) == reply(engine, generator)
    assert 5 not in reply(engine, generator, temperature=1e300, top_k=0)
    with pytest.raises(IndexError, match="the token 266, and the model has only 266"):
        reply(engine, generator, "<unheard>")


def test_the_gate_excuses_any_token_that_ties_and_no_other():
    native = {"ties": np.array([[-1, -1], [7, 9]]), "end_tokens": np.array([9])}
    excused = [is_a_tie(tokens, 1, native) for tokens in ([3, 7], [3, 9], [3], [3, 8])]
    assert (excused, is_a_tie([7], 0, native)) == ([True, True, True, False], False)


def test_in_16_bits_a_few_draws_may_be_of_tokens_that_rounding_let_in():
    chances = {b"a": 0.5, b"b": 0.5}
    few, most = [b"a", b"b"] * 30 + [b"c"] * 4, [b"a", b"b"] * 2 + [b"c"] * 60
    assert draws.fault(gate._without_rounded_in(few, chances), chances) is None
    assert "never does" in draws.fault(gate._without_rounded_in(most, chances), chances)
