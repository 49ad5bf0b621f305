"""The version folder of a model that generates text, which is the same around every engine."""

import json
import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

from repo_builder import runtime
from repo_builder.backends import generation_batches, generation_exactness
from repo_builder.backends.requirements import requirements
from repo_builder.interfaces import Job, TextGenerator
from repo_builder.system import templating

FORMAT = 2
#: Beside these, every runtime file whose name starts with "generation" is copied.
_RUNTIME_FILES = ("__init__", "hub_pairs", "hub_stages", "hub_texts", "loading", "numpy2_fix", "request_limits")
_16_BIT_TYPES = {"fp16": "float16", "bf16": "bfloat16"}


def dtype_of(job: Job, generator: TextGenerator) -> str:
    """The type that an engine computes in. Full precision is the checkpoint's own type, even if that has 16 bits."""
    if job.precision in _16_BIT_TYPES:
        return _16_BIT_TYPES[job.precision]
    if generation_exactness.is_16_bit(generator):
        return generator.dtype
    return "float32"


def unsupported_setting(job: Job, generator: TextGenerator, followed: Collection[str]) -> str | None:
    """What keeps an engine other than transformers from this job, if it follows these generation settings."""
    if generation_exactness.must_round_natively(generator, job.precision, job.server.device):
        return f"the rounding of {generator.dtype}"
    return generation_exactness.unsupported_setting(generator, followed)


def pins(generator: TextGenerator, engine_package: str) -> str:
    """The text of requirements.txt, with this machine's versions."""
    modules = {"numpy", "transformers", "jinja2", "llguidance", engine_package}
    if generator.extractor:
        modules |= {"soundfile", "soxr"}
    return requirements(modules)


def save_tokenizer(job: Job, generator: TextGenerator) -> None:
    generator.tokenizer.save_pretrained(job.folder / "tokenizer")
    if generator.extractor:
        generator.extractor.save_pretrained(job.folder / "tokenizer")


def write(job: Job, generator: TextGenerator, engine: str, packages: str, **engine_settings: object) -> None:
    """Write the code, `packages` as requirements.txt, and generation.json with the fields that this engine reads."""
    glue = job.folder / "triton_glue"
    glue.mkdir()
    sources = Path(runtime.__file__).parent
    for file in (*sources.glob("generation*.py"), *(sources / f"{name}.py" for name in _RUNTIME_FILES)):
        shutil.copyfile(file, glue / file.name)
    stored = {
        "format_version": FORMAT,
        "engine": engine,
        "config": generator.config,
        "facts": asdict(generator.facts),
        "limits": job.options.request_limits,
        "trust_code": job.options.trust_code,
        **engine_settings,
    }
    (job.folder / "generation.json").write_text(json.dumps(stored))
    (job.folder / "model.py").write_text(templating.render("generation.py.j2"), encoding="utf-8")
    (job.folder / "requirements.txt").write_text(packages, encoding="utf-8")


def with_transformers(job: Job, generator: TextGenerator, engine: str = "transformers", **settings: object) -> None:
    """Write the version folder of a candidate that transformers itself serves."""
    import transformers

    # The settings go in generation.json. transformers refuses to save some that it generates under.
    with mock.patch.object(generator.model, "generation_config", transformers.GenerationConfig()):
        generator.model.save_pretrained(job.folder / "model")
    for file in job.folder.rglob("*.safetensors"):  # it is saved for its owner alone, and an image may run as another
        file.chmod(0o644)
    save_tokenizer(job, generator)
    # A trainer often leaves the cache turned off. In other architectures than these, it can change an answer.
    if not unsupported_setting(job, generator, generator.config.keys()):
        generator = replace(generator, config={**generator.config, "use_cache": True})
    write(
        job,
        generator,
        engine,
        pins(generator, "torch"),
        dtype=_16_BIT_TYPES.get(job.precision, "auto"),  # "auto" is the type that it was saved in
        tf32=job.precision == "tf32",
        batches=generation_batches.safe_batches(generator, job.precision, job.server.device),
        attention=generator.model.config._attn_implementation,  # it is not saved, and only some kinds apply a soft cap
        **settings,
    )
