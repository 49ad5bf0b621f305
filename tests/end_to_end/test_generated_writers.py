"""Build seeded models that generate text, and judge every engine that passed on requests that the builder never saw."""

import json
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import generated_writers
import judging_writers
import pytest
from helpers import build_cli, seeds, serve, write

from repo_builder.backends import ctranslate2
from repo_builder.sources.hub.generation import of_pipeline, writer_of
from repo_builder.workspace import Workspace

MODEL_FILE = """
import generated_writers

def get_model():
    return generated_writers.generated({seed}).given()

def get_dataloader():
    return generated_writers.samples({seed})
"""


def engines_to_try(seed, made):
    """Each engine takes seconds to start, so most seeds build one. CTranslate2 has its turn wherever it is trusted."""
    if seed % 10 == 1:
        return [[]]
    writer = of_pipeline(made.given()) if made.form == "pipeline" else writer_of(*made.given())
    job = SimpleNamespace(precision="fp32", server=SimpleNamespace(device="cpu"))
    if ctranslate2.unsupported_setting(job, writer):
        return [["--only=python-fp32"]]
    return [["--only=ctranslate2-fp32"], ["--only=python-fp32"]]


def build(seed, made, engines):
    """The run, and the original."""
    words = ["--name=m", "--warmup-runs=0", "--timed-runs=1", "--concurrency=2", *engines]
    if made.form != "folder":
        shutil.copy(generated_writers.__file__, ".")
        task = ["--task", "speech" if made.hears else "text-generation"] if made.form == "pipeline" else []
        run = build_cli(write("m.py", MODEL_FILE.format(seed=seed)), *words, *task)
        return run, judging_writers.Original(made, made.given())
    made.model.save_pretrained("saved")
    made.processor.save_pretrained("saved")
    samples = generated_writers.samples(seed)
    if made.hears:
        (data := Path("clips")).mkdir(exist_ok=True)
        for number, clip in enumerate(samples):
            (data / f"{number}.wav").write_bytes(clip)
    else:
        data = write("prompts.txt", "\n".join(samples))
    return build_cli("saved", "--dataloader", data, *words), judging_writers.Original.saved_in(made, "saved")


def lay_out_the_losers(promoted):
    """Any engine that passed could have been the fastest. Returns the name that each is served under."""
    names, config = {promoted: "m"}, Path("model_repository/m/config.pbtxt").read_text()
    for candidate in Workspace(Path("model_repository"), "m").last_build().candidates:
        if candidate.passing and candidate.name != promoted:
            names[candidate.name] = name = candidate.backend
            shutil.copytree(candidate.artifact.folder, f"model_repository/{name}/1")
            write(f"model_repository/{name}/config.pbtxt", config.replace('name: "m"', f'name: "{name}"'))
    return names


def post(url, body):
    """The pieces of the reply as one."""
    try:
        with urllib.request.urlopen(f"{url}/generate_stream", json.dumps(body).encode(), 120) as reply:
            events = [json.loads(line.removeprefix(b"data:")) for line in reply if line.startswith(b"data:")]
    except urllib.error.HTTPError as refusal:
        return {"error": refusal.read().decode()}
    if "error" in events[-1]:
        return events[-1]
    tokens = [event.get("token_ids", []) for event in events]
    return {
        "text_output": "".join(event["text_output"] for event in events),
        "token_ids": [token for piece in tokens for token in (piece if isinstance(piece, list) else [piece])],
    }


@pytest.mark.parametrize("seed", seeds(150, builds=[2]))
def test_generated_writer(seed):
    made = generated_writers.generated(seed)
    for engines in engines_to_try(seed, made):
        run, original = build(seed, made, engines)
        reasons = {name: candidate["reason"] or "passed" for name, candidate in run.candidates.items()}
        print(made.family, made.form, run.json["promoted"], reasons)
        if not run.code:
            break
    if run.code:
        assert not run.json["error"].startswith("unexpected"), run.stderr
        pytest.xfail(f"refused: {run.json['error']}")
    answers, names = judging_writers.answers(seed, original), lay_out_the_losers(run.json["promoted"])
    with serve() as server, ThreadPoolExecutor(32) as pool:
        for candidate, name in names.items():
            ask = partial(pool.map, partial(post, f"{server.http_url}/v2/models/{name}"))
            faults = judging_writers.faults(original, answers, ask, draws_natively=candidate == "python-fp32")
            assert not faults, candidate
