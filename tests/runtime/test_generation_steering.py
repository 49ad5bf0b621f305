"""Schemas, penalties, logprobs, tools and NVIDIA's fields, on the transformers engine in this process."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from chat_templates import HERMES, LLAMA, MISTRAL, XML
from engine_jobs import job_on, started
from tokenizers import processors
from writers import GPT, T5, tiny

from repo_builder.backends import engines
from repo_builder.inspection.services import generation_details, generation_offer
from repo_builder.inspection.services.generation_cases import CaseMaker
from repo_builder.inspection.services.generation_native import Call
from repo_builder.runtime import generation_fields
from repo_builder.runtime.generation import Request
from repo_builder.sources.hub.generation import writer_of

pytestmark = pytest.mark.unit
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "s": {"enum": ["a .", "é"]}},
    "required": ["n", "s"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    generator = writer_of(*tiny("gpt2", **GPT | {"n_positions": 400}))
    generator.tokenizer.chat_template = HERMES
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("steering"))
        job = job_on("cpu")
    engines.with_transformers(job, generator)
    return SimpleNamespace(generator=generator, engine=started(job, generator))


def prepared(generator, prompt="Once upon", fields=None, **parameters):
    pieces = []
    replies = SimpleNamespace(send=pieces.append, is_cancelled=lambda: False, pieces=pieces)
    options = generation_fields.read({"sampling_parameters": json.dumps(parameters), **(fields or {})})
    request = Request(prompt, options, generator.facts, generator.tokenizer, replies)
    request.prepare(None)
    return request


def text_of(request):
    return "".join(piece.text for piece in request.replies.pieces)


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_gives_valid_json_whatever_is_drawn(served, seed):
    request = prepared(served.generator, json_schema=SCHEMA, temperature=3, seed=seed, stream=True)
    served.engine.run([request])
    jsonschema.validate(json.loads(text_of(request)), SCHEMA)
    assert request.replies.pieces[-1].finish_reason == "stop"


def test_json_that_is_cut_short_says_so(served):
    served.engine.run([request := prepared(served.generator, json_schema=SCHEMA, max_tokens=3)])
    assert (text_of(request), request.replies.pieces[-1].finish_reason) == ('{"n', "length")


def test_logprobs_are_the_models_own_whatever_the_request_does_to_its_scores(served):
    request = prepared(served.generator, logprobs=2, max_tokens=20, stream=True, temperature=2, logit_bias={"7": 3})
    served.engine.run([request])
    with torch.no_grad():
        logits = served.generator.model(torch.tensor([request.prompt + request.tokens])).logits[0]
    native = logits[len(request.prompt) - 1 :].log_softmax(-1)
    steps = [step for piece in request.replies.pieces for step in piece.logprobs]
    for step, token, row in zip(steps, request.tokens, native, strict=False):
        assert step["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
        assert [one["logprob"] for one in step["top_logprobs"]] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
    spelt = [bytes(step["bytes"]) for step, token in zip(steps, request.tokens, strict=True) if token < 256]
    assert b"".join(spelt).decode(errors="replace") == text_of(request)


def test_the_gates_cases_are_met_in_one_batch_and_differ_from_a_plain_answer(served):
    make_case = generation_details.DetailedCaseMaker(CaseMaker(served.generator, None, False))
    probes = list(generation_details.probes(served.generator, Call(b"Once upon")))
    answers = [make_case(probe)[1] for probe in probes]
    requests = [
        prepared(
            served.generator, call.content.decode(), {"chat": call.chat}, max_tokens=call.max_tokens, **call.parameters
        )
        for call in (probe.call for probe in probes)
    ]
    served.engine.run(requests)
    for request, answer in zip(requests, answers, strict=True):
        assert request.tokens == answer["token_ids"].tolist()
        assert text_of(request).encode() == answer["text_output"][0]
        assert len(request.prompt) == answer["num_input_tokens"][0]
    assert (len(probes), len({tuple(request.tokens) for request in requests})) == (5, 4)  # logprobs change no token


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"json_schema": {"type": "nothing"}}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "json_schema"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logprobs": 21}, "logprobs"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"n": 2}, "n"),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"stop": [1]}, "stop"),
        ({"tools": [generation_offer.TOOL]}, "tools"),
        ({"structured_outputs": json.dumps({"regex": "a"})}, "structured_outputs"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(served, parameters, name):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        prepared(served.generator, **parameters)


def test_a_model_refuses_what_its_kind_or_its_template_has_no_place_for():
    with pytest.raises(ValueError, match="decoder-only model takes logprobs"):
        prepared(writer_of(*tiny("t5", **T5)), logprobs=0)
    with pytest.raises(ValueError, match="no place for tools"):
        prepared(writer_of(*tiny("gpt2", **GPT)), chat=True, tools=[generation_offer.TOOL])


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_prompt_that_nvidias_frontend_has_templated_gets_the_templates_own_tokens(start):
    generator = writer_of(*tiny("gpt2", **GPT))
    tokenizer = generator.tokenizer
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
    )
    tokenizer.chat_template = start + HERMES
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    theirs = {"exclude_input_in_output": True}
    assert prepared(generator, text, theirs).prompt == prepared(generator, "Hi", chat=True).prompt
    assert prepared(generator, "Hi", theirs).prompt == tokenizer("Hi")["input_ids"]
    assert prepared(generator, text).prompt == tokenizer(text)["input_ids"]


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (HERMES, ('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")),
        (LLAMA, ('{"name": "', '", "parameters": ', "}")),
        (MISTRAL, ('[{"name": "', '", "arguments": ', ', "id": "a1b2c3d4e"}]')),
        (XML, None),
    ],
    ids=["hermes", "llama", "mistral", "xml"],
)
def test_the_form_of_a_tool_call_is_learned_from_the_template(template, form):
    generator = writer_of(*tiny("gpt2", **GPT))
    generator.tokenizer.chat_template = template
    chat = generation_offer.of(generator)["chat"]
    assert chat["takes_tools"]
    assert (chat["tool_call"] and tuple(chat["tool_call"].values())) == form


@pytest.mark.parametrize(
    ("tokens", "forces_an_end", "reason"),
    [
        ([65, 256], False, "stop"),
        ([65, 65, 65], False, "length"),
        ([65, 65, 256], False, "stop"),
        ([65, 65, 256], True, "length"),
    ],
)
def test_the_finish_reason_is_true(served, tokens, forces_an_end, reason):
    generator = replace(served.generator, facts=replace(served.generator.facts, forces_an_end=forces_an_end))
    request = prepared(generator, max_tokens=3)
    request.add_all(tokens)
    assert [piece.finish_reason for piece in request.replies.pieces] == [reason]
