"""What the API adds to a request: its time through the front, over its time straight to Triton's gRPC port."""

import base64
import json
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial

import httpx
import numpy as np
import openai

import repo_builder
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import EXAMPLES, once, show

COMMAND = [sys.executable, "-m", "repo_builder"]
TEXTS, TOKENS = 32, 32
MESSAGES = [{"role": "user", "content": "Tell me a long story about a tool library."}]
REPEATS = {"32 embeddings": 20, "a streamed chat": 3}  # of each way, in each round
#: The winners are named, so that models built on a busy machine are the same as on a quiet one. Probes only take time.
FLAGS = {"embedder": ["--only=onnx-fp32"], "chat": ["--only=openvino-fp32", "--skip-probes=length,scalar,text"]}


def _built(folder):
    shutil.copytree(EXAMPLES / "answers", folder, dirs_exist_ok=True)
    for name, flags in FLAGS.items():
        words = [*COMMAND, "build", name, *flags, "--server=embedded", "--time-budget=1"]
        subprocess.run(words, cwd=folder, stdout=sys.stderr, check=True)
    return folder / "model_repository"


def _embedding_ways(started, http, client):
    sys.path.append(str(EXAMPLES))
    from sentences import SENTENCES

    # As the front sorts them, so that it gains nothing by that.
    texts = sorted(SENTENCES[:TEXTS], key=len, reverse=True)
    assert len(texts) == TEXTS
    served = repo_builder.connect(started["grpc_url"], "embedder")

    def over_http():
        answer = http.post("embeddings", json={"model": "embedder", "input": texts, "encoding_format": "base64"}).json()
        return [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in answer["data"]]

    def by_openai():
        return [item.embedding for item in client.embeddings.create(model="embedder", input=texts).data]

    ways = {"direct": lambda: served(texts)["embedding"], "plain HTTP": over_http, "the openai client": by_openai}
    for way in ways.values():
        np.testing.assert_allclose(way(), ways["direct"](), atol=1e-4)
    return ways


def _chat_ways(started, http, client):
    served = repo_builder.connect(started["grpc_url"], "chat")
    request = {"model": "chat", "messages": MESSAGES, "max_tokens": TOKENS, "stream": True}

    def direct():
        return "".join(served.stream(json.dumps(MESSAGES), chat=True, max_tokens=TOKENS))

    def over_http():
        with http.stream("POST", "chat/completions", json=request) as response:
            events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)

    def by_openai():
        return "".join(chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**request))

    ways = {"direct": direct, "plain HTTP": over_http, "the openai client": by_openai}
    assert len({way() for way in ways.values()}) == 1
    return ways


def _seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _cells(ways, rounds):
    seconds = interleaved({name: partial(_seconds, call) for name, call in ways.items()}, rounds)
    direct = seconds.pop("direct")
    ratios = {f"times that, by {name}": Ratio.of(taken, direct) for name, taken in seconds.items()}
    return {"straight to Triton, ms": f"{1000 * statistics.median(direct):.0f}", **ratios}


def overhead(folder, arguments):
    """`arguments.answers` is a repository of examples/answers that is built already, or None."""
    repository = arguments.answers or once(folder / "built.pickle", partial(_built, folder))
    words = [*COMMAND, "serve", repository, "--server=embedded", "--json"]
    words += ["--api-port=0", "--http-port=0", "--grpc-port=0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            started = json.loads(process.stdout.readline())
            if started["error"]:
                sys.exit(started["error"])
            http = httpx.Client(base_url=started["api_url"], timeout=120)
            client = openai.OpenAI(base_url=started["api_url"], api_key="none")
            loads = {"32 embeddings": _embedding_ways, "a streamed chat": _chat_ways}
            rounds = {load: 2 * arguments.rounds * repeats for load, repeats in REPEATS.items()}
            show({load: _cells(ways_of(started, http, client), rounds[load]) for load, ways_of in loads.items()})
        finally:
            process.terminate()
