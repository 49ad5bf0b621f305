"""Generated text, through stock clients and `connect`."""

import base64
import json
import queue
import re
import shutil
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fronts
import numpy as np
import openai
import psutil
import pytest
import soundfile
import tritonclient.grpc
from helpers import build_cli, cli, import_file, serve, wait_for, write
from writers import LLAMA, TINY, native_text, tiny

import repo_builder

shared = pytest.mark.xdist_group("writer")
PROMPT = "Once upon a time"


def post(server, ending, name="m", **body):
    return urllib.request.urlopen(f"{server.http_url}/v2/models/{name}/{ending}", json.dumps(body).encode()).read()


def generated(server, **body):
    return json.loads(post(server, "generate", **body))["text_output"]


def refusal(server, **fields):
    with pytest.raises(urllib.error.HTTPError) as raised:
        generated(server, text_input=PROMPT, **fields)
    return json.load(raised.value)["error"]


def over_grpc(server, **parameters):
    """The text, or the error."""
    prompt = tritonclient.grpc.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([PROMPT], object))
    replies = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        client.start_stream(lambda result, error: replies.put(error or result.as_numpy("text_output")[0].decode()))
        client.async_stream_infer("m", [prompt], parameters=parameters)
        return replies.get(timeout=60)


def statuses(run):
    return {name: candidate["reason"] or "passed" for name, candidate in run.candidates.items()}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    run = build_cli(write(folder / "m.py", TINY), cwd=folder)
    assert run.code == 0, run.stderr
    return run


@pytest.fixture(scope="module")
def server(decoder):
    with serve(decoder.model.with_name("model_repository")) as server:
        yield server


@shared
def test_each_engine_passes_and_is_measured_in_tokens(decoder):
    assert statuses(decoder) == {
        "ctranslate2-fp32": "passed",
        "openvino-fp32": "passed",
        "python-fp32": "passed",
        "vllm-fp32": "needs an NVIDIA GPU",
    }
    winner = decoder.candidates[decoder.json["promoted"]]
    assert all(winner[key] > 0 for key in ("tokens_per_second", "first_token_p99_ms", "between_tokens_ms"))
    report = Path(decoder.json["report"]).read_text()
    assert "tokens/s" in report
    assert "Wait for the first token, by load" in report
    assert not [note for note in decoder.json["notes"] if "report" in note]


@shared
def test_a_stock_client_gets_the_native_text_whole_and_streamed(decoder, server):
    want = native_text(*import_file(decoder.model).get_model(), PROMPT, 40)
    assert generated(server, text_input=PROMPT, max_tokens=40) == want
    assert generated(server, text_input=PROMPT, parameters={"max_tokens": 40, "temperature": 0}) == want
    events = post(server, "generate_stream", text_input=PROMPT, max_tokens=40, stream=True).split(b"\n\n")[:-1]
    pieces = [json.loads(event.removeprefix(b"data: "))["text_output"] for event in events]
    assert ("".join(pieces), len(pieces) > 5) == (want, True)
    for url in (server.grpc_url, server.http_url):
        with repo_builder.connect(url, "m") as served:
            assert "".join(served.stream(PROMPT, max_tokens=40)) == served(PROMPT, max_tokens=40) == want
            assert "".join(served.stream(PROMPT, stop=[want[9:12], "never"])) == want.partition(want[9:12])[0]


@shared
def test_sampling_chat_and_bad_requests(server):
    with repo_builder.connect(server.grpc_url, "m") as served:
        drawn = [served(PROMPT, temperature=2, top_p=0.95, seed=seed, max_tokens=20) for seed in (1, 2, 1)]
        assert drawn[0] == drawn[2] != drawn[1]
        assert served("Hi", chat=True, max_tokens=9) == served("[user] Hi[you]", max_tokens=9)
        with pytest.raises(repo_builder.BuildError, match="200 tokens, and the model's context limit is 96"):
            served("a" * 200)
    for wrong in ({"max_tokens": 0}, {"temperature": -1}, {"top_p": 2}):
        with pytest.raises(urllib.error.HTTPError):
            generated(server, text_input=PROMPT, **wrong)


@shared
def test_a_field_is_honoured_or_refused_by_name_wherever_it_is_sent(decoder, server):
    three = native_text(*import_file(decoder.model).get_model(), PROMPT, 3)
    for fields in ({"max_new_tokens": 3}, {"max_tokens": 3, "top_k": 1, "id": "7"}):
        assert generated(server, text_input=PROMPT, **fields) == three
        assert generated(server, text_input=PROMPT, parameters=fields) == three
        assert over_grpc(server, **fields) == three
    for name, value in {"logprobs": 1, "n": 2, "max_new_tokens": 2.5, "top_k": "3", "do_sample": 1}.items():
        assert name in refusal(server, **{name: value})
        assert name in refusal(server, parameters={name: value})
        assert name in str(over_grpc(server, **{name: value}))
    assert "stream must be true or false" in str(over_grpc(server, stream="false"))
    for url in (server.grpc_url, server.http_url):
        with repo_builder.connect(url, "m") as served:
            assert served(PROMPT, max_new_tokens=3, do_sample=True, top_k=1) == three
            with pytest.raises(repo_builder.UsageError, match="max_tokens cannot be 2"):
                served(PROMPT, max_tokens=2.5)


@shared
def test_the_openai_client_gets_the_native_text_through_the_api(decoder, server):
    want = native_text(*import_file(decoder.model).get_model(), "[user] Hi[you]", 9)
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
    with fronts.command("api", "--url", server.grpc_url, "--port=0") as front:
        chat = front.client.chat.completions.create
        whole = chat(**request)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (want, "length")
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (14, 9)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(**request, stream=True)) == want
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
        assert json.loads(chat(**request, response_format=schema).choices[0].message.content) in ("yes", "no")
        with pytest.raises(openai.BadRequestError) as raised:
            chat(model="m", messages=[{"role": "user", "content": "a" * 200}])
        assert (raised.value.param, raised.value.code) == ("messages", "context_length_exceeded")


@shared
def test_a_request_past_a_limit_is_refused_and_the_next_is_answered(server):
    want = generated(server, text_input=PROMPT, max_tokens=8)
    assert "2000000 bytes, and the limit is 1024" in refusal(server, stop="never" * 400_000)
    assert "--max-stop-strings" in refusal(server, stop=["never"] * 65)
    assert "--max-stop-bytes" in str(over_grpc(server, stop="x" * 1025))
    with repo_builder.connect(server.grpc_url, "m") as served:
        for size, words in ((2_000_000, "--max-text-bytes"), (900_000, "over 95 tokens.*context limit is 96")):
            with pytest.raises(repo_builder.BuildError, match=words):
                served("a" * size)
    assert generated(server, text_input=PROMPT, max_tokens=8, stop=["x" * 1024] * 64) == want


#: It writes nothing until a file exists, so that requests stay in the queue.
HELD_ENGINE = """
import os, time

class Engine:
    batches_by_itself = {batches_by_itself}

    def __init__(self, setup): pass
    def can_share(self, requests): return False

    def run(self, requests):
        while not os.path.exists({go!r}):
            time.sleep(0.1)
        requests[0].add(70)
"""


@shared
@pytest.mark.parametrize("batches_by_itself", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_full_queue_refuses_and_cancelled_requests_free_their_places(decoder, batches_by_itself):
    shutil.copytree(decoder.model.with_name("model_repository"), "held")
    (stored,) = Path("held").glob("m/*/generation.json")
    engine = stored.with_name("triton_glue") / f"generation_{json.loads(stored.read_text())['engine']}.py"
    go = Path("go").absolute()
    engine.write_text(HELD_ENGINE.format(batches_by_itself=batches_by_itself, go=str(go)))
    config = Path("held/m/config.pbtxt")
    config.write_text(re.sub(r"\bcount: \d+", "count: 1", config.read_text()))
    prompt = tritonclient.grpc.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([PROMPT], object))

    def send(client, count):
        """The list that gets each request's error, or None for an answer."""
        errors = []
        client.start_stream(lambda result, error: errors.append(error))
        for _ in range(count):
            client.async_stream_infer("m", [prompt])
        return errors

    def has_a_place():
        return "logprobs" in refusal(server, logprobs=1)  # a full queue refuses before it reads any field

    with serve("held") as server, tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        try:
            errors = send(client, 300)
            running = 0 if batches_by_itself else 1
            wait_for(lambda: len(errors) >= 300 - 256 - running)
            assert not has_a_place()
            assert len(errors) <= 300 - 256
            assert all("limit is 256" in str(error) and "--max-waiting-requests" in str(error) for error in errors)
            client.stop_stream(cancel_requests=True)
            wait_for(has_a_place)
        finally:
            go.touch()
        assert generated(server, text_input=PROMPT)


@shared
def test_the_gate_fails_an_engine_that_draws_from_other_tokens(decoder):
    shutil.copytree(decoder.model.with_name("model_repository"), "model_repository")
    stored = json.loads((path := Path("model_repository/m/1/generation.json")).read_text())
    stored["config"]["top_k"] = 0
    path.write_text(json.dumps(stored))
    with serve() as server:
        run = cli("check", "--model", decoder.model, "--url", server.grpc_url)
    assert run.code == 1
    assert "which the native model never does" in " ".join((run.stdout + run.stderr).split())


@pytest.mark.slow
def test_a_window_that_starts_far_into_the_context():
    model, tokenizer = tiny("mistral", **LLAMA | {"max_position_embeddings": 4096, "sliding_window": 1200})
    model.save_pretrained("m")
    tokenizer.save_pretrained("m")
    run = build_cli("m", "--dataloader", write("prompts.txt", f"{PROMPT}\nHi"))
    assert (run.json["promoted"], "sliding_window" in statuses(run)["ctranslate2-fp32"]) == ("python-fp32", True)
    rng = np.random.default_rng(0)
    prompts = ["".join(rng.choice(list("abcde fgh"), length)) for length in (40, 1190, 1230, 3500)]
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert served(prompts, max_tokens=16) == [native_text(model, tokenizer, prompt, 16) for prompt in prompts]


@shared
@pytest.mark.slow
def test_check_compare_and_pack(decoder, server):
    home = decoder.model.parent
    assert cli("check", "--model", decoder.model, "--url", server.grpc_url, "--json").json["passed"]
    points = cli("compare", "--concurrency=2", "--interval=0.1", "--json", cwd=home).json["points"]
    assert [point["between_tokens_ms"] > 0 for point in points] == [True] * 3
    package = Path("m.zip").absolute()
    assert cli("pack", "--output-path", package, cwd=home).code == 0
    run = cli("--package", package, "--trust-code", "--only=ctranslate2-fp32", "--time-budget=0.2", "--json")
    assert run.json["promoted"], run.stderr


def endure(server, name, requests, want):
    """A tenth are cancelled midway."""
    with repo_builder.connect(server.grpc_url, name) as served, ThreadPoolExecutor(8) as pool:

        def one(number):
            pieces = served.stream(PROMPT, max_tokens=40)
            return (next(pieces), pieces.close()) and want if number % 10 == 0 else "".join(pieces)

        assert set(pool.map(one, range(requests))) == {want}


@shared
@pytest.mark.parametrize("requests", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_cancelled_requests_leave_nothing_behind(server, requests):
    def memory():
        stubs = (p for p in psutil.Process().children(recursive=True) if p.name().startswith(("triton", "Triton")))
        return sum(process.memory_info().rss for process in stubs)

    want = generated(server, text_input=PROMPT, max_tokens=40)
    endure(server, "m", requests // 5, want)
    before = memory()
    endure(server, "m", requests, want)
    assert 0 < memory() < before + (16 << 20)
    assert generated(server, text_input=PROMPT, max_tokens=40) == want


@pytest.mark.slow
def test_a_deploy_cuts_off_no_stream():
    path, words = write("m.py", TINY), ["--skip-probes=length,text"]
    Path("served").mkdir()
    with serve("served") as server, ThreadPoolExecutor(4) as pool:
        assert build_cli(path, "--only=python-fp32", *words).code == 0
        assert cli("deploy", "--url", server.grpc_url).code == 0
        assert build_cli(path, "--only=ctranslate2-fp32", *words).code == 0
        served, texts, going = repo_builder.connect(server.grpc_url, "m"), [], [True]
        want = served(PROMPT, max_tokens=70)

        def client():
            while going:
                texts.append("".join(served.stream(PROMPT, max_tokens=70)))
                time.sleep(0.05)

        clients = [pool.submit(client) for _ in range(4)]
        deployed = cli("deploy", "--url", server.grpc_url, "--json")
        going.clear()
        assert (deployed.json["version"], [one.result() for one in clients]) == (2, [None] * 4), deployed.stderr
    assert set(texts) == {want}


@pytest.mark.slow
def test_an_encoder_decoder_in_int8():
    words = ["--kind=encoder-decoder", "--min-top1=0.5", "--precisions=fp32,int8"]
    run = build_cli(write("m.py", TINY), *words)
    assert [statuses(run)[name] for name in ("python-fp32", "ctranslate2-fp32", "ctranslate2-int8")] == ["passed"] * 3
    assert 0.5 <= run.candidates["ctranslate2-int8"]["scores"]["top1"] <= 1


@pytest.mark.slow
def test_whisper():
    run = build_cli(path := write("m.py", TINY), "--kind=speech")
    assert [statuses(run)[name] for name in ("python-fp32", "ctranslate2-fp32")] == ["passed"] * 2, run.stderr
    audio = import_file(path).get_dataloader("speech")[0]
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert generated(server, audio=base64.b64encode(audio).decode()) == served(audio) != ""


@pytest.mark.slow
def test_a_pipeline_is_served_with_the_settings_that_it_was_given():
    def piped(settings):
        line = f"return t.pipeline('text-generation', model=model, tokenizer=reader, {settings})"
        samples = "def get_dataloader(): return [['Once'], ['Hi', 'Ho']]"
        return write("m.py", TINY.replace("return model, reader", line) + samples)

    assert "sets handle_long_generation" in build_cli(piped("handle_long_generation='hole'")).json["error"]
    run = build_cli(
        path := piped("max_new_tokens=7, prefix='Q:'"), "--only=ctranslate2-fp32", "--skip-probes=length,text"
    )
    assert run.code == 0, run.stderr
    native = import_file(path).get_model()
    with serve() as server:
        assert generated(server, text_input=PROMPT) == native_text(native.model, native.tokenizer, f"Q:{PROMPT}", 7)


@pytest.mark.builds
def test_an_engine_that_writes_other_tokens_is_not_promoted():
    """The hook is in the native model alone, since saved weights do not hold it."""
    hook = "    model.lm_head.register_forward_hook(lambda _, __, out: out + 9 * (torch.arange(266) == 70))\n"
    run = build_cli(
        write("m.py", TINY.replace("    return model, reader", f"{hook}    return model, reader")),
        "--only=ctranslate2-fp32",
    )
    assert (run.code, "differs: it wrote" in run.candidates["ctranslate2-fp32"]["reason"]) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_a_pretrained_model(name):
    import transformers

    prompts = ["translate English to German: The house is small.", "summarize: It rained all day, so we stayed in."]
    samples = write("prompts.txt", "\n".join(prompts))
    run = build_cli(f"hf:{name}", "--name=m", "--backends=ctranslate2", "--dataloader", samples)
    assert statuses(run)["ctranslate2-fp32"] == "passed", run.stderr
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    want = native_text(kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name), PROMPT, 128)
    with serve() as server:
        assert generated(server, text_input=PROMPT) == want


@pytest.mark.slow
def test_pretrained_whisper():
    import transformers

    name, steps = "openai/whisper-tiny", np.arange(32000)
    Path("clips").mkdir()
    for number in range(2):
        soundfile.write(f"clips/{number}.wav", np.sin(steps**1.2 / (30 + 9 * number)) / 4, 16000)
    run = build_cli(f"hf:{name}", "--name=m", "--dataloader=clips")
    assert statuses(run)["ctranslate2-fp32"] == "passed", run.stderr
    processor = transformers.AutoProcessor.from_pretrained(name)
    heard = processor(soundfile.read("clips/0.wav")[0], sampling_rate=16000, return_tensors="pt")
    made = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(**heard, max_new_tokens=20)
    with serve() as server:
        got = generated(server, audio=base64.b64encode(Path("clips/0.wav").read_bytes()).decode(), max_tokens=20)
    assert got == processor.decode(made[0], skip_special_tokens=True)
