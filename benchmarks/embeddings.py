"""Embeddings by text, over the OpenAI API: what is promoted, beside Infinity's engines. All are in float32."""

import base64
import contextlib
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks import servers
from benchmarks.chat_loads import CLIENTS, sentences
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import show

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
AS_ONNX = "Xenova/all-MiniLM-L6-v2"  # the same weights. Infinity's ONNX Runtime engine exports nothing itself
LOADS = {"1 text a request": 1, "32 texts a request": 32}
SECONDS = 2.5  # of each window


def _texts(chance, count):
    """Of one to three sentences."""
    return [" ".join(chance.choices(sentences(), k=chance.randint(1, 3))) for _ in range(count)]


def _embedded(url, texts):
    with servers.post(f"{url}/embeddings", {"model": "m", "input": texts, "encoding_format": "base64"}) as response:
        return [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in json.load(response)["data"]]


def _rate(url, size):
    started = time.perf_counter()

    def client(number):
        chance = random.Random(number)
        texts = 0
        while time.perf_counter() - started < SECONDS:
            texts += len(_embedded(url, _texts(chance, size)))
        return texts

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS))) / (time.perf_counter() - started)


def _infinity_engines(folder):
    """The flags of each."""
    from huggingface_hub import snapshot_download

    as_onnx = snapshot_download(AS_ONNX, allow_patterns=["*.json", "onnx/model.onnx"], local_dir=folder / "onnx")
    return {
        "Infinity, optimum": ["--engine", "optimum", "--model-id", as_onnx, "--pooling-method", "mean"],
        "Infinity, torch": ["--engine", "torch", "--model-id", MODEL, "--dtype", "float32", "--no-bettertransformer"],
    }


def _cells(urls, size, rounds):
    rates = interleaved({name: partial(_rate, url, size) for name, url in urls.items()}, rounds)
    cells = {f"{name}: texts a second": f"{statistics.geometric_mean(own):.0f}" for name, own in rates.items()}
    ours = rates.pop("ours")
    return cells | {f"ours over {name}": Ratio.of(ours, theirs) for name, theirs in rates.items()}


def by_text(folder, arguments):
    home = arguments.builds or folder
    for needed in (home, folder):
        needed.mkdir(parents=True, exist_ok=True)
    samples = _texts(random.Random("samples"), 64)
    (home / "texts.txt").write_text("\n".join(samples))
    result = servers.built(home / "embedder", f"hf:{MODEL}", "--dataloader", home / "texts.txt")
    engines = _infinity_engines(folder) if arguments.infinity else {}
    with contextlib.ExitStack() as stack:
        _, started = stack.enter_context(servers.ours(home / "embedder/models", "--api-port=0"))
        urls = {"ours": started["api_url"].rstrip("/")}
        for name, flags in engines.items():
            command = [arguments.infinity, "v2", *flags, "--served-model-name", "m", "--device", "cpu"]
            command += ["--no-model-warmup", "--no-trust-remote-code", "--log-level", "warning"]
            _, urls[name] = stack.enter_context(servers.theirs(command, folder / f"{flags[1]}.txt"))
        for url in urls.values():
            np.testing.assert_allclose(_embedded(url, samples), _embedded(urls["ours"], samples), atol=1e-3)
        promoted = {"promoted": f"{result.promoted}; {result.winner.trial.config_in_words}"}
        show({title: promoted | _cells(urls, size, arguments.rounds) for title, size in LOADS.items()})
