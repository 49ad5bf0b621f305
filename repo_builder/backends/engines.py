"""The version folder of a model that generates text, which is the same around every engine."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

from repo_builder import runtime
from repo_builder.backends import generation_batches, generation_exactness
from repo_builder.interfaces import Job, TextGenerator
from repo_builder.system import templating

FORMAT = 2
_RUNTIME_FILES = (
    *("generation", "generation_facts", "generation_fields", "generation_model"),
    *("__init__", "hub_stages", "loading", "numpy2_fix"),
)


def write(job: Job, writer: TextGenerator, engine: str, dtype: str, packages: set[str], **further: Any) -> None:
    """`further` is what only this engine reads of generation.json."""
    from repo_builder.backends.python import requirements

    for part in filter(None, (writer.tokenizer, writer.extractor)):
        part.save_pretrained(job.folder / "tokenizer")
    (job.folder / "triton_glue").mkdir()
    for name in (*_RUNTIME_FILES, f"generation_{engine}"):
        shutil.copyfile(Path(runtime.__file__).with_name(f"{name}.py"), job.folder / "triton_glue" / f"{name}.py")
    stored = {
        "format_version": FORMAT,
        "engine": engine,
        "dtype": dtype,
        "config": writer.config,
        "facts": asdict(writer.facts),
        "trust_code": job.gate.options.trust_code,
    }
    (job.folder / "generation.json").write_text(json.dumps(stored | further))
    (job.folder / "model.py").write_text(templating.render("generation.py.j2"), encoding="utf-8")
    needed = {"numpy", "transformers", "jinja2", *packages, *(("soundfile", "soxr") if writer.extractor else ())}
    (job.folder / "requirements.txt").write_text(requirements(needed), encoding="utf-8")
    for file in job.folder.rglob("*.safetensors"):  # it is saved for its owner alone, and an image may run as another
        file.chmod(0o644)


def with_transformers(job: Job, writer: TextGenerator) -> None:
    import transformers

    # The settings go in generation.json. transformers refuses to save some that it generates under.
    with mock.patch.object(writer.model, "generation_config", transformers.GenerationConfig()):
        writer.model.save_pretrained(job.folder / "model")
    # A trainer often leaves the cache turned off. In other architectures than these, it can change an answer.
    if not generation_exactness.unsupported(writer, writer.config.keys(), job.precision):
        writer = replace(writer, config={**writer.config, "use_cache": True})
    batches = generation_batches.safe_batches(writer, job.precision)
    dtype = {"fp16": "float16", "bf16": "bfloat16"}.get(job.precision, "auto")
    attention = writer.model.config._attn_implementation  # it is not saved, and only some kinds apply a soft cap
    write(job, writer, "transformers", dtype, {"torch"}, batches=batches, attention=attention)
