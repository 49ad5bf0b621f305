"""The worked example's project on tiny models: the real clients must get the native models' answers."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from typing import Literal

import fronts
import numpy as np
import openai
import pydantic
import pytest
import tiny_hub
import torch
from chat_templates import HERMES
from helpers import ROOT, UNPROBED, UNTIMED, build_cli, cli, write
from writers import LLAMA, TINY, tiny

import repo_builder
from repo_builder.sources.hub.samples import as_file
from repo_builder.triton.client import Client

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("clients")]
EXAMPLE = ROOT / "examples/answers"
PORTS = ("--api-port=0", "--http-port=0", "--grpc-port=0")
TEXTS = [*tiny_hub.SENTENCES[:30], "", "so long " * 60]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße!"}]


class Sky(pydantic.BaseModel):
    colour: Literal["blue", "grey"]


class Weather(pydantic.BaseModel):
    sky: Sky
    is_wet: bool


def save_models(folder):
    from sentence_transformers import SentenceTransformer
    from tokenizers.processors import TemplateProcessing

    tiny_hub.seeded()
    encoder = tiny_hub.save_text_model(folder / "encoder")
    SentenceTransformer(str(encoder), prompts={"query": "find: "}).save(str(folder / "embedder"))
    tiny_hub.save_text_model(folder / "reranker", "ForSequenceClassification", num_labels=1)
    model, tokenizer = tiny("llama", **LLAMA | {"max_position_embeddings": 512})
    # As Llama's do, the tokenizer and its template each write a start token. A prompt must get only one.
    start = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    tokenizer.chat_template, tokenizer.model_max_length = "{{ bos_token }}" + HERMES, 512
    model.save_pretrained(folder / "chat")
    tokenizer.save_pretrained(folder / "chat")


def build_project(folder):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    save_models(folder)
    project = folder / "build-repo.toml"
    project.write_text(re.sub(r'\[models\.(\w+)\]\nmodel = ".*"', r'[models.\1]\nmodel = "\1"', project.read_text()))
    run = cli("build", "--only=python-fp32", "--time-budget=0.2", "--batch-sizes=1,4", UNPROBED, *UNTIMED, cwd=folder)
    assert run.code == 0, run.stderr
    adapter = shutil.copytree(ROOT / "examples/nvidia_frontend/embeddings", folder / "model_repository/embeddings")
    (adapter / "config.pbtxt").write_text((adapter / "config.pbtxt").read_text().replace("count: 4", "count: 1"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build_project(folder := tmp_path_factory.mktemp("answers"))
    return folder


@pytest.fixture(scope="module")
def front(folder):
    with fronts.command("serve", folder / "model_repository", *PORTS) as running:
        yield running


@pytest.fixture(scope="module")
def native(folder):
    import sentence_transformers
    import transformers

    return SimpleNamespace(
        embedder=sentence_transformers.SentenceTransformer(str(folder / "embedder")),
        reranker=sentence_transformers.CrossEncoder(str(folder / "reranker")),
        chat=transformers.AutoModelForCausalLM.from_pretrained(folder / "chat"),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "chat"),
    )


def native_answer(native, prompt=MESSAGES, tokens=12, **template):
    if isinstance(prompt, str):
        inputs = native.tokenizer(prompt, return_tensors="pt")
    else:
        inputs = native.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt", **template
        )
    given = inputs["input_ids"].shape[1]
    made = native.chat.generate(
        inputs["input_ids"], max_new_tokens=tokens, do_sample=False, output_scores=True, return_dict_in_generate=True
    )
    new = made.sequences[0, given:]
    assert len(new) == tokens
    logprobs = torch.cat(made.scores).log_softmax(-1).amax(-1).tolist()
    return SimpleNamespace(text=native.tokenizer.decode(new, skip_special_tokens=True), given=given, logprobs=logprobs)


def test_only_the_projects_models_are_listed(front):
    assert [model.id for model in front.client.models.list()] == ["chat", "embedder", "reranker"]


@pytest.mark.parametrize("prompt_name", [None, "query"])
def test_embeddings_and_their_usage_are_the_native_ones(front, native, prompt_name):
    answer = front.client.embeddings.create(model="embedder", input=TEXTS, extra_body={"prompt_name": prompt_name})
    expected = native.embedder.encode(TEXTS, prompt_name=prompt_name)
    np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-4)
    read = native.embedder.preprocess(TEXTS, prompt=native.embedder.prompts.get(prompt_name))
    assert answer.usage.prompt_tokens == read["attention_mask"].sum()


def test_a_refusal_of_the_models_own_is_a_400(front):
    with pytest.raises(openai.BadRequestError, match="prompt_name is 'nothing'"):
        front.client.embeddings.create(model="embedder", input=TEXTS, extra_body={"prompt_name": "nothing"})
    for fields, param in [
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"stop": ["a"] * 100}, "stop"),
        ({"messages": [{"role": "user", "content": "a" * 600}], "stream": True}, "messages"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            front.client.chat.completions.create(**{"model": "chat", "messages": MESSAGES, **fields})
        assert refusal.value.param == param


def test_coheres_and_jinas_requests_get_the_native_ranking(front, native):
    import cohere

    pairs = [("Was it late?", text) for text in TEXTS[:20]]
    scores = native.reranker.predict(pairs)
    request = {"model": "reranker", "query": "Was it late?", "documents": TEXTS[:20], "top_n": 5}
    address = {"base_url": front.api_url.removesuffix("/v1"), "api_key": fronts.KEY}
    for answer in (
        cohere.Client(**address).rerank(**request),
        cohere.ClientV2(**address).rerank(**request, max_tokens_per_doc=4000),
    ):
        assert [result.index for result in answer.results] == np.argsort(-scores)[:5].tolist()
        assert [result.relevance_score for result in answer.results] == pytest.approx(np.sort(scores)[:-6:-1], abs=1e-4)
    jina = front.http.post("/v1/rerank", json=request | {"documents": [{"text": text} for text in TEXTS[:20]]}).json()
    assert jina["results"][0]["document"] == {"text": TEXTS[scores.argmax()]}
    assert jina["usage"]["total_tokens"] == native.reranker.preprocess(pairs)["attention_mask"].sum()
    assert (
        "max_tokens_per_doc"
        in front.http.post("/v2/rerank", json=request | {"max_tokens_per_doc": 3}).json()["message"]
    )


def test_a_chat_has_the_native_text_usage_and_logprobs_whole_or_streamed(front, native):
    expected = native_answer(native)
    request = {"model": "chat", "messages": MESSAGES, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = front.client.chat.completions.create(**request)
    *chunks, last = front.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert whole.usage == last.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.given, 12)
    (choice,), parts = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert choice.message.content == "".join(part.delta.content or "" for part in parts) == expected.text
    assert [choice.finish_reason] == [part.finish_reason for part in parts if part.finish_reason] == ["length"]
    for steps in (choice.logprobs.content, [step for part in parts if part.logprobs for step in part.logprobs.content]):
        assert [step.logprob for step in steps] == pytest.approx(expected.logprobs, abs=1e-3)
        assert {len(step.top_logprobs) for step in steps} == {2}


def test_completions_have_a_stop_an_echo_and_several_prompts(front, native):
    first, second = (native_answer(native, prompt, 16) for prompt in ("Once", "The train"))
    answer = front.client.completions.create(model="chat", prompt=["Once", "The train"], echo=True, n=2, temperature=0)
    assert [choice.text for choice in answer.choices] == ["Once" + first.text] * 2 + ["The train" + second.text] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (first.given + second.given, 64)
    stop = [character for character in first.text if character.isascii()][-1]
    (choice,) = front.client.completions.create(model="chat", prompt="Once", stop=stop, logprobs=0).choices
    assert (choice.text, choice.finish_reason) == (first.text.partition(stop)[0], "stop")
    assert choice.logprobs.token_logprobs[0] == pytest.approx(first.logprobs[0], abs=1e-3)


def test_several_answers_differ_and_a_seed_repeats_them(front):
    def texts():
        answer = front.client.chat.completions.create(model="chat", messages=MESSAGES, n=3, seed=5, max_tokens=12)
        return [choice.message.content for choice in answer.choices]

    assert len(set(texts())) == 3
    assert texts() == texts()


def test_schemas_and_forced_tools_give_valid_objects(front, native):
    request = {"model": "chat", "messages": MESSAGES, "temperature": 2}
    parsed = front.client.chat.completions.parse(**request, response_format=Weather).choices[0].message.parsed
    assert isinstance(parsed, Weather)
    tools = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Weather, name="Other")]
    for choice in ("required", {"type": "function", "function": {"name": "Weather"}}):
        answer = front.client.chat.completions.parse(**request, tools=tools, tool_choice=choice)
        (call,) = answer.choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Weather)
        assert answer.choices[0].finish_reason == "tool_calls"
        assert answer.usage.prompt_tokens == native_answer(native, tokens=1, tools=tools).given
    with repo_builder.connect(front.http_url, "chat") as served:
        Sky.model_validate_json(served("Hi", json_schema=Sky.model_json_schema() | {"additionalProperties": False}))


def test_langchains_classes_get_the_native_answers(front, native):
    from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

    address = {"base_url": front.api_url, "api_key": fronts.KEY}
    # By default it would download OpenAI's vocabulary. test_reading.py has the token ids that it then sends.
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **address)
    np.testing.assert_allclose(embeddings.embed_documents(TEXTS), native.embedder.encode(TEXTS), atol=1e-4)
    chat = ChatOpenAI(model="chat", max_tokens=12, **address)
    expected = native_answer(native).text
    assert chat.invoke(MESSAGES).content == "".join(chunk.content for chunk in chat.stream(MESSAGES)) == expected
    assert isinstance(ChatOpenAI(model="chat", **address).with_structured_output(Weather).invoke("Hi"), Weather)
    writer = OpenAI(model="chat", temperature=0, max_tokens=12, **address)
    assert writer.invoke("Once") == native_answer(native, "Once").text


def as_tensors(**values):
    return {
        name: np.array([value.encode()], object) if isinstance(value, str) else np.array([value])
        for name, value in values.items()
    }


@pytest.mark.parametrize("stream", [False, True])
def test_the_requests_of_nvidias_frontend_get_the_native_answers(front, native, stream):
    """It names no outputs, applies the chat template itself, and always sends these fields."""
    client, expected = Client(front.grpc_url), native_answer(native)
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    sampling = {
        "max_tokens": 12,
        "temperature": 0.0,
        "top_p": 1.0,
        "n": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
    }
    request = as_tensors(
        text_input=native.tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True),
        sampling_parameters=json.dumps(sampling | {"ignore_eos": False}),
        stream=stream,
        exclude_input_in_output=True,
        return_logprobs=False,
        **counts,
    )
    responses = list(client.stream("chat", "", request))
    assert stream or len(responses) == 1
    assert b"".join(response["text_output"].item() for response in responses).decode() == expected.text
    assert {response["num_input_tokens"].item() for response in responses} == {expected.given}
    assert sum(response["num_output_tokens"].item() for response in responses) == 12

    request = as_tensors(embedding_request=json.dumps({"input": TEXTS[0], "pooling_params": {}}), **counts)
    answer = client.model("embeddings")(request)
    np.testing.assert_allclose(json.loads(answer["text_output"].item()), native.embedder.encode(TEXTS[0]), atol=1e-4)
    assert answer["num_input_tokens"].item() == native.embedder.preprocess(TEXTS[:1])["attention_mask"].sum()


@pytest.mark.skipif("OPENAI_FRONTEND_DIR" not in os.environ, reason="OPENAI_FRONTEND_DIR names no NVIDIA frontend")
def test_nvidias_frontend_itself_gets_the_native_answers(folder, front, native):
    source = os.environ["OPENAI_FRONTEND_DIR"]
    with fronts.nvidias(source, front.grpc_url, folder / "model_repository", folder / "chat") as client:
        expected, chat = native_answer(native), partial(client.chat.completions.create, model="chat", messages=MESSAGES)
        whole = chat(max_tokens=12, temperature=0)
        *chunks, last = chat(max_tokens=12, temperature=0, stream=True, stream_options={"include_usage": True})
        assert whole.choices[0].message.content == expected.text
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
        assert chunks[-1].choices[0].finish_reason
        for usage in (whole.usage, last.usage):
            assert (usage.prompt_tokens, usage.completion_tokens) == (expected.given, 12)
        sampled = [chat(seed=seed, presence_penalty=0.5).choices[0].message.content for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]

        text = native_answer(native, "Once", 16).text
        stop = [character for character in text if character.isascii()][-1]
        complete = partial(client.completions.create, model="chat", prompt="Once", temperature=0)
        assert complete(echo=True).choices[0].text == "Once" + text
        assert "".join(chunk.choices[0].text for chunk in complete(stop=stop, stream=True)) == text.partition(stop)[0]

        answer = client.embeddings.create(model="embeddings", input=TEXTS[0])
        np.testing.assert_allclose(answer.data[0].embedding, native.embedder.encode(TEXTS[0]), atol=1e-4)
        assert answer.usage.prompt_tokens == native.embedder.preprocess(TEXTS[:1])["attention_mask"].sum()


def asked(front, question):
    env = {**os.environ, "OPENAI_BASE_URL": front.api_url, "BUILD_REPO_API_KEY": fronts.KEY}
    words = [sys.executable, EXAMPLE / "ask.py", EXAMPLE / "texts", question]
    context, _, answer = subprocess.check_output(words, env=env).decode().partition("\n\n")
    return context, answer.removesuffix("\n")


def test_the_examples_script_answers_from_the_passages_that_it_found(front, native):
    context, answer = asked(front, "When?")
    assert len(set(context.split("\n")) & set((EXAMPLE / "samples/passages.txt").read_text().split("\n"))) == 2
    messages = [{"role": "system", "content": "Answer the question from the passages, in one sentence."}]
    messages.append({"role": "user", "content": f"{context}\n\nQuestion: When?"})
    assert answer == native_answer(native, messages, 60).text


def test_the_example_as_it_is_finds_the_right_answer(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run = cli("build", "--time-budget=1")
    assert run.code == 0, run.stderr
    with fronts.command("serve", *PORTS) as real:
        context, answer = asked(real, "How long does a loan last?")
    assert context.startswith("A loan lasts for ten days")
    assert re.search("ten days|10 days", answer)


def test_whisper_and_a_ctc_model_transcribe_as_they_do_for_triton(tmp_path):
    exec(TINY, names := {})
    clips = names["get_dataloader"]("speech")
    (tmp_path / "clips").mkdir()
    for number, clip in enumerate(clips):
        (tmp_path / f"clips/{number}.wav").write_bytes(clip)
    quick = ("--only=python-fp32", UNPROBED, *UNTIMED)
    tiny_hub.seeded()
    for run in (
        build_cli(write("whisper.py", TINY), "--kind=speech", *quick),
        build_cli(tiny_hub.save_listener("ctc"), "--dataloader=clips", *quick),
    ):
        assert run.code == 0, run.stderr
    with fronts.command("serve", *PORTS) as both:
        transcribe, file = both.client.audio.transcriptions.create, ("a.wav", clips[0])
        with (
            repo_builder.connect(both.grpc_url, "whisper") as whisper,
            repo_builder.connect(both.grpc_url, "ctc") as ctc,
        ):
            expected = {"whisper": whisper(clips[0]), "ctc": ctc([clips[0]])[0]["text"]}
        for model, text in expected.items():
            assert transcribe(model=model, file=file, temperature=0).text == text
            assert transcribe(model=model, file=file, response_format="text") == text
            assert list(transcribe(model=model, file=file, stream=True))[-1].text == text
            for name, value in {
                "language": "xx",
                "prompt": "a",
                "response_format": "srt",
                "file": ("a", b"\xff"),
            }.items():
                with pytest.raises(openai.BadRequestError) as refusal:
                    transcribe(**{"model": model, "file": file, name: value})
                assert refusal.value.param == name
        assert transcribe(model="whisper", file=file, language="en").text == expected["whisper"]


def test_a_long_recording_gets_its_pipelines_text_in_the_language_that_is_named(tmp_path):
    import transformers

    tiny_hub.seeded()
    folder = tiny_hub.save_whisper("whisper", seconds=2, **tiny_hub.BILINGUAL)
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.wav").write_bytes(as_file(tiny_hub.melody(1.5), 16000))
    run = build_cli(
        folder, "--dataloader=clips", "--only=python-fp32", "--max-audio-seconds=20", "--time-budget=0.2", *UNTIMED
    )
    assert run.code == 0, run.stderr
    native = transformers.pipeline("automatic-speech-recognition", str(folder), num_beams=1)
    sound = tiny_hub.melody(9, seed=3)
    with fronts.command("serve", *PORTS) as front:
        transcribe = partial(front.client.audio.transcriptions.create, model="whisper")
        file = ("a.wav", as_file(sound, 16000))
        for language in ({}, {"language": "en"}, {"language": "de"}):
            expected = native(sound, chunk_length_s=2, **language)["text"]
            assert transcribe(file=file, **language).text == expected
            assert list(transcribe(file=file, stream=True, **language))[-1].text == expected
        for name, value in {"language": "fr", "file": ("a.wav", as_file(tiny_hub.melody(21), 16000))}.items():
            with pytest.raises(openai.BadRequestError) as refusal:
                transcribe(**{"file": file, name: value})
            assert refusal.value.param == name
