"""Write a generation engine's files, and run it in this process, with no build and no server."""

import importlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from repo_builder.options import make_options
from repo_builder.runtime import generation_fields
from repo_builder.runtime.generation import EngineSetup, Request


def job_on(device, precision="fp32", gpu_memory_mb=None, **options):
    """The parts of a `Job` that the engines read."""
    folder, scratch = (Path(tempfile.mkdtemp(dir=Path.cwd())) for _ in range(2))
    server = SimpleNamespace(device=device, cpus=1, gpu_memory_mb=gpu_memory_mb)
    options = make_options({"name": "m", **options})
    return SimpleNamespace(folder=folder, scratch=scratch, precision=precision, options=options, server=server)


def started(job, generator, gpu=None):
    stored = json.loads((job.folder / "generation.json").read_text())
    module = importlib.import_module(f"repo_builder.runtime.generation_{stored['engine']}")
    return module.Engine(EngineSetup(job.folder, stored, generator.facts, generator.tokenizer, {}, gpu))


def reply(engine, generator, prompt="Once upon a time", **fields):
    """The tokens that it writes."""
    replies = SimpleNamespace(send=lambda *_: None, is_cancelled=lambda: False)
    options = generation_fields.read({"max_tokens": 6, **fields})
    request = Request(prompt, options, generator.facts, generator.tokenizer, replies)
    request.prepare(None)
    engine.run([request])
    return request.tokens
