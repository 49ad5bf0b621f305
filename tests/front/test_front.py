"""The front before a real Triton, whose models are written by hand so that they can be slow, full or scripted."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import fronts
import httpx
import openai
import psutil
import pytest
from helpers import cli, serve, wait_for, write

pytestmark = pytest.mark.xdist_group("front")

EMBEDDER = """
import time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request.inputs()[0].as_numpy()[:, 0]) for request in requests]

    def answer(self, texts):
        if texts[0] == b"slow":
            time.sleep(0.25)
        if texts[0] == b"crash":
            return pb.InferenceResponse([], error=pb.TritonError("a kernel failed"))
        vectors = np.array([[len(text), sum(text), len(texts)] for text in texts], np.float32)
        return pb.InferenceResponse([pb.Tensor("embedding", vectors)])
"""
EMBEDDER_CONFIG = """
backend: "python" max_batch_size: 4
input { name: "text" data_type: TYPE_STRING dims: 1 }
output { name: "embedding" data_type: TYPE_FP32 dims: 3 }
dynamic_batching { default_queue_policy { max_queue_size: 8 } }
"""
# It says the last message again, a few letters at a time. Its own folder gets what it was sent.
PARROT = """
import json, pathlib, threading, time
import numpy as np
import triton_python_backend_utils as pb

HERE = pathlib.Path(__file__).parent
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sent = {tensor.name(): json.loads(tensor.as_numpy()[0]) for tensor in request.inputs()}
            (HERE / "sent.json").write_text(json.dumps(sent))
            threading.Thread(target=self.say, args=(sent, request.get_response_sender())).start()

    def say(self, sent, sender):
        text = sent["text_input"][-1]["content"]
        if text == "busy":
            error = pb.TritonError("the server is busy, so try again later", pb.TritonError.UNAVAILABLE)
            return sender.send(pb.InferenceResponse([], error=error), flags=FINAL)
        if text == "wait":
            self.wait(sender)
        size = 3 if sent["sampling_parameters"]["stream"] else len(text)
        for start in range(0, len(text), size):
            if text == "fail late" and start:
                return sender.send(pb.InferenceResponse([], error=pb.TritonError("a kernel failed")), flags=FINAL)
            is_last = start + size >= len(text)
            strings = {"text_output": text[start : start + size], **({"finish_reason": "stop"} if is_last else {})}
            tensors = [pb.Tensor(name, np.array([value.encode()], object)) for name, value in strings.items()]
            tensors += [pb.Tensor(f"num_{side}_tokens", np.array([1], np.uint32)) for side in ("input", "output")]
            sender.send(pb.InferenceResponse(tensors), flags=FINAL if is_last else 0)
            time.sleep(0.1 if text == "fail late" else 0)
            if text == "go and wait" and not start:
                self.wait(sender)

    def wait(self, sender):
        (HERE / "waiting").touch()
        while not sender.is_cancelled():
            time.sleep(0.02)
        (HERE / "waiting").unlink()
"""
FORM = {"before": '<tool_call>\n{"name": "', "between": '", "arguments": ', "after": "}\n</tool_call>"}
LAYOUT = {"generation": {"takes": "text_input", "chat": {"max_tokens": 99, "takes_tools": True, "tool_call": FORM}}}
PARROT_CONFIG = f"""
backend: "python" model_transaction_policy {{ decoupled: true }}
input [{{ name: "text_input" data_type: TYPE_STRING dims: 1 }}, {{ name: "sampling_parameters" data_type: TYPE_STRING dims: 1 }}]
output [{{ name: "text_output" data_type: TYPE_STRING dims: 1 }}, {{ name: "finish_reason" data_type: TYPE_STRING dims: 1 }}]
output [{{ name: "num_input_tokens" data_type: TYPE_UINT32 dims: 1 }}, {{ name: "num_output_tokens" data_type: TYPE_UINT32 dims: 1 }}]
parameters {{ key: "build_repo.layout" value {{ string_value: {json.dumps(json.dumps(LAYOUT))} }} }}
"""  # noqa: E501
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CHAT = "/v1/chat/completions"


def repository_in(folder, **models):
    for name, (code, config) in models.items():
        write(folder / name / "config.pbtxt", config + "instance_group { kind: KIND_CPU }")
        write(folder / name / "1/model.py", code)
    return folder


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    models = {"embedder": (EMBEDDER, EMBEDDER_CONFIG), "parrot": (PARROT, PARROT_CONFIG)}
    folder = repository_in(tmp_path_factory.mktemp("front"), **models)
    ports = ("--api-port=0", "--http-port=0", "--grpc-port=0")
    with fronts.command("serve", folder, *ports, "--max-body-bytes=2000000") as running:
        running.parrot = folder / "parrot/1"
        processes = psutil.Process(running.process.pid).children(recursive=True)
        yield running
    assert not psutil.wait_procs(processes, 20)[1]


def said(text, **fields):
    return {"model": "parrot", "messages": [{"role": "user", "content": text}], **fields}


def test_each_model_is_listed_with_what_it_offers(front):
    listed = {model.id: model.endpoints for model in front.client.models.list()}
    assert listed == {"embedder": ["/v1/embeddings"], "parrot": [CHAT, "/v1/completions"]}
    assert front.client.models.retrieve("parrot").id == "parrot"


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_a_large_request_is_split_to_the_batch_and_put_back_in_order(front, encoding):
    texts = [f"{number} " + "é" * (number * 7 % 13) for number in range(101)]
    answer = front.client.embeddings.create(model="embedder", input=texts, encoding_format=encoding, dimensions=3)
    assert [item.embedding[:2] for item in answer.data] == [[len(text.encode()), sum(text.encode())] for text in texts]
    assert [item.index for item in answer.data] == list(range(101))
    assert {item.embedding[2] for item in answer.data} == {4, 1}
    assert answer.usage is None  # this model cannot count its tokens


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/v1/embeddings", b"{", 400, None),
        ("/v1/embeddings", b"[]", 400, None),
        ("/v1/embeddings", b"\xff", 400, None),
        ("/v1/embeddings", b"[" * 50_000, 400, None),
        ("/v1/embeddings", rb'{"model": "embedder", "input": "\ud800"}', 400, None),
        ("/v1/embeddings", {"input": "a"}, 400, "model"),
        ("/v1/embeddings", {"model": "embedder"}, 400, "input"),
        ("/v1/embeddings", {"model": "embedder", "input": []}, 400, "input"),
        ("/v1/embeddings", {"model": "embedder", "input": ["a", 1]}, 400, "input"),
        ("/v1/embeddings", {"model": "embedder", "input": ["a"] * 2049}, 400, "input"),
        ("/v1/embeddings", {"model": "embedder", "input": "a", "dimensions": 2}, 400, "dimensions"),
        ("/v1/embeddings", {"model": "embedder", "input": "a", "prompt_name": "query"}, 400, "prompt_name"),
        ("/v1/embeddings", {"model": "embedder", "input": "a" * 20_000_000}, 413, None),
        ("/v1/embeddings", {"model": "embedder", "input": "crash"}, 500, None),
        ("/v1/embeddings", {"model": "parrot", "input": "a"}, 400, "model"),
        ("/v1/embeddings", {"model": "../nothing", "input": "a"}, 404, "model"),
        ("/v1/rerank", {"model": "embedder", "query": "a", "documents": ["b"]}, 400, "model"),
        ("/v1/rerank", {"model": "embedder", "query": "a", "documents": [{"image": "b"}]}, 400, "documents[0].text"),
        ("/v1/audio/transcriptions", {"model": "embedder"}, 400, "file"),
        ("/v1/completions", {"model": "parrot", "prompt": [1, 2]}, 400, "prompt"),
        ("/v1/completions", {"model": "parrot", "prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/v1/completions", {"model": "parrot", "prompt": "a", "best_of": 3}, 400, "best_of"),
        ("/chat/completions", said("a"), 404, None),
        ("/v1/models", {}, 405, None),
        (CHAT, said("a", messages=[]), 400, "messages"),
        (CHAT, said("a", messages=[{"role": "king", "content": "a"}]), 400, "messages[0].role"),
        (CHAT, said(None), 400, "messages[0].content"),
        (CHAT, said([{"type": "image_url", "image_url": {}}]), 400, "messages[0].content"),
        (CHAT, said("a", reasoning_effort="high"), 400, "reasoning_effort"),
        (CHAT, said("a", stream="yes"), 400, "stream"),
        (CHAT, said("a", top_logprobs=2), 400, "top_logprobs"),
        (CHAT, said("a", max_tokens=2, max_completion_tokens=3), 400, "max_tokens"),
        (CHAT, said("a", response_format={"type": "json_schema"}), 400, "response_format"),
        (CHAT, said("a", tool_choice="required"), 400, "tool_choice"),
        (CHAT, said("a", tools=[{"type": "web_search"}]), 400, "tools[0].type"),
        (CHAT, said("a", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "b"}}), 400, "tool_choice"),
        (CHAT, said("a" * 1_100_000, n=128), 400, "n"),
        (CHAT, said("busy"), 429, None),
        (CHAT, said("busy", stream=True), 429, None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_request_gets_its_status_in_the_apis_form(front, path, body, status, param):
    response = front.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param), error
    assert error["message"]
    assert error["type"]


def test_a_body_that_states_no_length_has_the_limit_too(front):
    assert front.http.post("/v1/embeddings", content=iter([b" " * 1_100_000] * 2)).status_code == 413


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", f"Basic {fronts.KEY}", f"Bearer {fronts.KEY}x"])
def test_the_key_is_demanded_everywhere_but_for_health(front, header):
    for path, status in {"/v1/models": 401, "/nothing": 401, "/health/live": 200, "/health/ready": 200}.items():
        assert front.http.get(path, headers={"Authorization": header}).status_code == status


def test_a_full_queue_is_a_429(front):
    def status(_):
        return front.http.post("/v1/embeddings", json={"model": "embedder", "input": ["slow", "", "", ""]}).status_code

    with ThreadPoolExecutor(24) as pool:
        assert set(pool.map(status, range(24))) == {200, 429}


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_the_request(front, stream):
    body, address = json.dumps(said("wait", stream=stream)), urlsplit(front.api_url)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {fronts.KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for((front.parrot / "waiting").exists)
    wait_for(lambda: not (front.parrot / "waiting").exists(), 30)


def test_closing_a_stream_that_has_begun_cancels_it(front):
    with front.client.chat.completions.create(**said("go and wait", stream=True)) as stream:
        assert next(stream).choices[0].delta.role == "assistant"
        wait_for((front.parrot / "waiting").exists)
    wait_for(lambda: not (front.parrot / "waiting").exists(), 30)


def test_a_failure_within_a_stream_is_an_error_and_no_quiet_end(front):
    with pytest.raises(openai.APIError, match="a kernel failed"):
        list(front.client.chat.completions.create(**said("fail late", stream=True)))


def test_tool_calls_come_back_whole_or_streamed_and_can_be_sent_again(front):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    request = said("If 1 < 2:\n" + call % "Oslo" + "\n" + call % "Lima", tools=TOOLS)
    with front.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (front.client.chat.completions.create(**request).choices, streamed.choices):
        calls = [(one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls]
        assert calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
        assert (choice.message.content, choice.finish_reason) == ("If 1 < 2:", "tool_calls")

    call_id = choice.message.tool_calls[0].id
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    messages = [{"role": "developer", "content": parts}, choice.message.model_dump()]
    messages.append({"role": "tool", "tool_call_id": call_id, "content": "Rain"})
    front.client.chat.completions.create(model="parrot", messages=messages, tools=TOOLS, stop=None, seed=None)
    sent = json.loads((front.parrot / "sent.json").read_text())
    system, assistant, tool = sent["text_input"]
    assert (system, tool) == ({"role": "system", "content": "Be\nbrief"}, messages[2])
    assert assistant["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Oslo"}}
    assert (sent["sampling_parameters"]["tools"], sent["sampling_parameters"]["max_tokens"]) == (TOOLS, 99)


def test_it_follows_a_triton_that_starts_changes_a_model_and_dies(tmp_path):
    repository = repository_in(tmp_path / "models", embedder=(EMBEDDER, EMBEDDER_CONFIG))
    port = fronts.free_port()

    def statuses():
        embedding = alone.http.post("/v1/embeddings", json={"model": "embedder", "input": "a"})
        return [embedding.status_code, *(alone.http.get(path).status_code for path in ("/v1/models", "/health/ready"))]

    with fronts.command("api", "--url", f"127.0.0.1:{port}", "--port=0", key="") as alone:
        assert statuses() == [503] * 3
        with serve(repository, grpc_port=port) as server:
            wait_for(lambda: statuses() == [200] * 3)
            smaller = server.client.model("embedder").config
            smaller.max_batch_size = 2
            smaller.dynamic_batching.ClearField("preferred_batch_size")
            server.client.load("embedder", smaller)
            assert alone.client.embeddings.create(model="embedder", input=["a"] * 4).data[0].embedding[2] == 2
        assert statuses() == [503] * 3
        assert httpx.get(alone.api_url.replace("/v1", "/health/live")).status_code == 200
    assert alone.process.returncode == 130


def test_a_triton_that_is_killed_fails_the_requests_under_way(tmp_path):
    repository = repository_in(tmp_path / "models", parrot=(PARROT, PARROT_CONFIG))
    with (
        serve(repository) as server,
        fronts.command("api", "--url", server.grpc_url, "--port=0") as alone,
        ThreadPoolExecutor(1) as pool,
    ):
        whole = pool.submit(alone.http.post, CHAT, json=said("wait"))
        wait_for((repository / "parrot/1/waiting").exists)
        stream = alone.client.chat.completions.create(**said("go and wait", stream=True))
        server.process.stop(at_once=True)
        assert whole.result().status_code == 503
        with pytest.raises(openai.APIError, match="Triton does not answer"):
            list(stream)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["api", "--url=127.0.0.1:1", "--host=0.0.0.0"], 2, "BUILD_REPO_API_KEY"),
        (["serve", "--api-port=0", "--host=0.0.0.0"], 2, "--behind-gateway"),
        (["serve", "--behind-gateway"], 2, "need --api-port"),
        (["api", "--url=http://127.0.0.1:1"], 2, "gRPC port"),
        (["api", "--url=127.0.0.1:1", "--port=70000"], 3, "Choose another --port"),
    ],
    ids=str,
)
def test_it_does_not_start_where_it_should_not(monkeypatch, words, code, message):
    monkeypatch.delenv("BUILD_REPO_API_KEY", raising=False)
    run = cli(*words)
    assert run.code == code
    assert message in run.stderr
