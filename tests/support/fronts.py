"""Start the API as a user does, and talk to it."""

import contextlib
import json
import os
import subprocess
import tempfile
from types import SimpleNamespace

import httpx
import openai
from helpers import BUILD_REPO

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
