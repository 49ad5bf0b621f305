"""An ensemble and a BLS model, each around an unbatched MiniLM: the adopted repository, over the old one.

`python -m benchmarks.repositories FOLDER` builds only what that folder lacks, and then times both repositories.
"""

import argparse
import contextlib
import importlib
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import repo_builder
from benchmarks.bench import CLIENTS
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import EXAMPLES, once, show
from repo_builder.tuning import load
from repo_builder.workspace import Workspace

SECONDS = 3.0
TEXT = 'input { name: "text" data_type: TYPE_STRING dims: [-1] }\n'
EMBEDDING = 'output { name: "embedding" data_type: TYPE_FP32 dims: [-1, 384] }\n'
TOKENS = """
SIDE { name: "input_ids" data_type: TYPE_INT64 dims: [-1, -1] }
SIDE { name: "attention_mask" data_type: TYPE_INT64 dims: [-1, -1] }
"""
STEPS = """
ensemble_scheduling {
  step {
    model_name: "tokenizer" model_version: -1 input_map { key: "text" value: "text" }
    output_map { key: "input_ids" value: "ids" } output_map { key: "attention_mask" value: "mask" }
  }
  step {
    model_name: "encoder" model_version: -1 output_map { key: "embedding" value: "embedding" }
    input_map { key: "input_ids" value: "ids" } input_map { key: "attention_mask" value: "mask" }
  }
}
"""
CONFIGS = {
    "tokenizer": 'backend: "python"\n' + TEXT + TOKENS.replace("SIDE", "output"),
    "encoder": 'backend: "onnxruntime"\n' + TOKENS.replace("SIDE", "input") + EMBEDDING,
    "ensemble": 'platform: "ensemble"\n' + TEXT + EMBEDDING + STEPS,
    "bls": 'backend: "python"\n' + TEXT + EMBEDDING,
}
TOKENIZES = """
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
TOKENIZER.enable_padding()


def tokens(request):
    texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
    rows = TOKENIZER.encode_batch([text.decode() for text in texts])
    ids = np.array([row.ids for row in rows], np.int64)
    mask = np.array([row.attention_mask for row in rows], np.int64)
    return [pb_utils.Tensor("input_ids", ids), pb_utils.Tensor("attention_mask", mask)]
"""
CALLS = """
def encoded(request):
    call = pb_utils.InferenceRequest(model_name="encoder", inputs=tokens(request), requested_output_names=["embedding"])
    response = call.exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return response.output_tensors()
"""
MODEL = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse({}(request)) for request in requests]
"""
CODE = {"tokenizer": TOKENIZES + MODEL.format("tokens"), "bls": TOKENIZES + CALLS + MODEL.format("encoded")}


def _example(name):
    sys.path.append(str(EXAMPLES))
    return importlib.import_module(name)


def _write(old):
    """As a team writes its first repository: nothing is batched, and every count is Triton's default."""
    import torch
    from transformers import AutoTokenizer

    minilm = _example("minilm")
    for name, text in CONFIGS.items():
        (old / name / "1").mkdir(parents=True, exist_ok=True)
        (old / name / "config.pbtxt").write_text(text)
    tokenizer = AutoTokenizer.from_pretrained(minilm.CHECKPOINT)
    for name, code in CODE.items():
        (old / name / "1/model.py").write_text(code)
        tokenizer.backend_tokenizer.save(str(old / name / "1/tokenizer.json"))
    names = ["input_ids", "attention_mask"]
    sample = tokenizer(minilm.SENTENCES[:2], padding=True, return_tensors="pt")
    torch.onnx.export(
        minilm.get_model().eval(),
        tuple(sample[name] for name in names),
        old / "encoder/1/model.onnx",
        input_names=names,
        output_names=["embedding"],
        dynamic_axes={"embedding": {0: "rows"}} | {name: {0: "rows", 1: "tokens"} for name in names},
        opset_version=17,
        dynamo=False,
    )


def _adopt(folder):
    """The seconds that it takes."""
    (folder / "texts.txt").write_text("\n".join(_example("sentences").SENTENCES))
    command = [sys.executable, "-m", "repo_builder", "--model=old", "--dataloader=texts.txt", "--server=embedded"]
    for earlier in ("model_repository", ".build-repo"):
        shutil.rmtree(folder / earlier, ignore_errors=True)
    started = time.monotonic()
    with (folder / "log.txt").open("wb") as log:
        if subprocess.run(command, cwd=folder, stdout=log, stderr=log).returncode:
            sys.exit((folder / "log.txt").read_text())
    return time.monotonic() - started


def _rate(model, requests):
    return load.measure(model, requests, CLIENTS, SECONDS, 60).throughput


def _promoted(folder, name):
    winner = Workspace(folder / "model_repository", name).last_build().winner
    return f"{winner.name}; {winner.trial.config}"


def adopted(folder, arguments):
    once(folder / "written.pickle", partial(_write, folder / "old"))
    seconds = once(folder / "built.pickle", partial(_adopt, folder))
    requests = [{"text": np.array([text.encode()], object)} for text in _example("sentences").SENTENCES]
    serve = partial(repo_builder.serve, server="embedded")
    columns = {}
    with contextlib.ExitStack() as stack:
        repositories = {"old": folder / "old", "new": folder / "model_repository"}
        servers = {age: stack.enter_context(serve(path)) for age, path in repositories.items()}
        for name in ("ensemble", "bls"):
            timers = {age: partial(_rate, server.client.model(name), requests) for age, server in servers.items()}
            rates = interleaved(timers, arguments.rounds)
            columns[name] = {
                "the caller": _promoted(folder, name),
                "the network": _promoted(folder, "encoder"),
                "requests/s before": f"{geometric_mean(rates['old']):.0f}",
                "requests/s after": f"{geometric_mean(rates['new']):.0f}",
                "after over before": Ratio.of(rates["new"], rates["old"]),
                "adopting the repository": f"{seconds:.0f} s",
            }
    show(columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repositories")
    parser.add_argument("folder", type=Path, help="for both repositories. Delete its built.pickle to adopt again")
    parser.add_argument("--rounds", type=int, default=4, help="interleaved rounds (default: %(default)s)")
    given = parser.parse_args()
    adopted(given.folder.absolute(), given)
