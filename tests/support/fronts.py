"""Start the API as a user does, and talk to it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import httpx
import openai
from helpers import BUILD_REPO, ROOT, wait_for

KEY = "a-dummy-key"


@contextlib.contextmanager
def command(*words, key=KEY):
    """`serve` or `api`, until the block ends. It must then stop when it is told to, with no traceback or key shown."""
    env = {**os.environ, "BUILD_REPO_API_KEY": key}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [BUILD_REPO, *map(str, words), "--json"], stdout=subprocess.PIPE, stderr=log, env=env
        ) as process,
    ):
        try:
            started = json.loads(process.stdout.readline())
            assert not started["error"], started["error"]
            url = started["api_url"]
            with (
                openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client,
                httpx.Client(
                    base_url=url.removesuffix("/v1"), headers={"Authorization": f"Bearer {KEY}"}, timeout=120
                ) as http,
            ):
                yield SimpleNamespace(**started, process=process, client=client, http=http)
        finally:
            process.terminate()
            process.wait(60)
        log.seek(0)
        said = log.read()
    assert "Traceback" not in said, said
    assert KEY not in said


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def nvidias(source, grpc_url, repository, tokenizer):
    """An openai client of NVIDIA's frontend, which runs from its `source` with the flags that docs/api.md gives."""
    port = free_port()
    words = [sys.executable, "openai_frontend/main.py", "--model-repository", repository, "--backend", "vllm"]
    words += ["--tokenizer", tokenizer, "--host", "127.0.0.1", "--openai-port", str(port)]
    path = [str(ROOT / "tests/support/in_process"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "TRITON_GRPC_URL": grpc_url, "PYTHONPATH": os.pathsep.join(path)}

    def is_ready():
        assert process.poll() is None, "NVIDIA's frontend has stopped."
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health/ready").is_success
        return False

    with subprocess.Popen(words, cwd=source, env=env) as process:
        try:
            wait_for(is_ready, 300)
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0) as client:
                yield client
        finally:
            process.terminate()
