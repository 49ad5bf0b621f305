"""The version folder of a model that generates text, which is the same around every engine."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from repo_builder import runtime
from repo_builder.interfaces import Job, Writer
from repo_builder.system import templating

FORMAT = 1
_RUNTIME_FILES = ("__init__", "generation", "generation_model", "hub_stages", "loading", "old_stub")


def write(job: Job, writer: Writer, engine: str, dtype: str, packages: set[str], config: dict[str, Any]) -> None:
    """`config` is what the engine needs of the model's generation config."""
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
        "config": config,
        "facts": asdict(writer.facts),
    }
    (job.folder / "generation.json").write_text(json.dumps(stored | {"trust_code": job.gate.options.trust_code}))
    (job.folder / "model.py").write_text(templating.render("generation.py.j2"), encoding="utf-8")
    needed = {"numpy", "transformers", "jinja2", *packages, *(("soundfile", "soxr") if writer.extractor else ())}
    (job.folder / "requirements.txt").write_text(requirements(needed), encoding="utf-8")
    for file in job.folder.rglob("*.safetensors"):  # it is saved for its owner alone, and an image may run as another
        file.chmod(0o644)


def with_transformers(job: Job, writer: Writer) -> None:
    writer.model.save_pretrained(job.folder / "model")
    dtype = {"fp16": "float16", "bf16": "bfloat16"}.get(job.precision, "auto")
    write(job, writer, "transformers", dtype, {"torch"}, {})


def unfollowed(writer: Writer, followed: set[str]) -> str | None:
    """A setting of the model's generation config that changes greedy answers, and that an engine has no form of."""
    neutral = {"repetition_penalty": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1}
    deciding = {
        *neutral,
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens", "bad_words_ids"),
        *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "sequence_bias", "watermarking_config"),
        *("exponential_decay_length_penalty", "return_timestamps"),
    }
    config = writer.config
    return next(
        (name for name in sorted(deciding - followed) if config.get(name) and config[name] != neutral.get(name)), None
    )
