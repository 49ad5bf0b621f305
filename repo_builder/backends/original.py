"""An adopted folder's own files, on whichever backend its config names: as it is, or under a tuned config."""

import copy
import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from repo_builder.domain import ORIGINAL_BACKEND, Artifact, ServingConfig
from repo_builder.interfaces import (
    AdoptedFolder,
    Backend,
    ConversionError,
    Job,
    Limits,
    Making,
    NotApplicable,
    Packaging,
)
from repo_builder.options.values import default_name
from repo_builder.runtime.structure import DTYPES
from repo_builder.system import files, stored
from repo_builder.system.cache import key_of

_FACTS = "adopted.json"
_THREADS = {"onnxruntime": "intra_op_thread_count", "pytorch": "INTRA_OP_THREAD_COUNT"}
#: These hold a folder's history and perhaps a key, and are no part of what is served.
VERSION_CONTROL = frozenset({".git", ".hg", ".svn"})
#: A release has a manifest.json of its own, so the folder's is kept under this name.
THEIR_MANIFEST = "manifest.adopted.json"
Fields = dict[str, Any]


def link_files(source: Path, target: Path, leave_out: Collection[Path] = ()) -> None:
    """All of a model's folder but its config, and what `target` has already."""
    target.mkdir(parents=True, exist_ok=True)
    for path in sorted(source.rglob("*")):
        within = path.relative_to(source)
        if path in leave_out or within == Path("config.pbtxt") or {*within.parts} & {*VERSION_CONTROL, "__pycache__"}:
            continue
        if within == Path("manifest.json"):
            within = Path(THEIR_MANIFEST)
        if path.is_dir() and not any(path.iterdir()):  # Git, object stores and uploads lose an empty folder
            (target / within).mkdir(parents=True, exist_ok=True)
            (target / within / ".keep").touch()
        elif path.is_file() and not (target / within).exists():
            (target / within).parent.mkdir(parents=True, exist_ok=True)
            files.link(path, target / within)


def _write_files(job: Job, content: tuple[AdoptedFolder, str]) -> None:
    hosted, how = content
    merges = any("dynamic_batching" in config for config in hosted.configs.values())
    if how == "as it is" and merges and not job.signature.batched and not job.gate.options.unbatched:
        raise ConversionError(f"it merges requests, which is unsafe because {job.signature.batching}")
    if how == "instances" and not job.signature.batched:
        raise NotApplicable("it would be the same as the tuned one")
    for name in hosted.configs:
        link_files(hosted.repository / name, job.folder / name)
    facts: Fields = {"name": hosted.name, "configs": hosted.configs, "how": how, "batched": job.signature.batched}
    most = hosted.config.get("max_batch_size", 0)
    if how == "as it is":
        facts["serving"] = stored.plain(_as_written(hosted))
    elif how == "instances":
        facts["max_batch"] = most or 1
    (job.scratch / _FACTS).write_text(json.dumps(facts))


def _as_written(hosted: AdoptedFolder) -> ServingConfig:
    groups = [sum(g.get("count", 1) for g in c.get("instance_group", ())) for c in hosted.configs.values()]
    return ServingConfig(hosted.config.get("max_batch_size", 0), max(1, *groups), threads=0)


def _describe(job: Job) -> Artifact:
    facts = json.loads((job.scratch / _FACTS).read_text())
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts)


def _lay_out(artifact: Artifact, serving: ServingConfig, folder: Path, salt: str) -> None:
    from repo_builder.triton import config as text
    from repo_builder.triton import fields

    facts = artifact.facts
    configs = {name: _tuned(config, facts, serving) for name, config in facts["configs"].items()}
    content = key_of(files.hashes(artifact.folder), configs, salt)[:8]
    names = {name: f"{folder.name}.{content}.{default_name(Path(f'{name}.step'))}" for name in configs}
    for name, config in configs.items():
        home = folder if name == facts["name"] else folder.with_name(names[name])
        for step in config.get("ensemble_scheduling", {}).get("step", ()):
            step["model_name"] = names[step["model_name"]]
        shutil.rmtree(home, ignore_errors=True)
        files.link_tree(artifact.folder / name, home)
        (home / "config.pbtxt").write_text(text.unparse(fields.message(config | {"name": home.name})), encoding="ascii")


def _tuned(written: Fields, facts: Fields, serving: ServingConfig) -> Fields:
    config, is_ensemble = copy.deepcopy(written), "ensemble_scheduling" in written
    if facts["how"] != "as it is" and not is_ensemble:
        group, *others = config.get("instance_group") or [{}]
        config["instance_group"] = [group | {"count": serving.instances}, *others]
        if key := _THREADS.get(config.get("backend", "")):
            config.setdefault("parameters", {}).setdefault(key, {"string_value": str(serving.threads)})
    if facts["how"] == "tuned" and not facts["batched"]:
        config.pop("dynamic_batching", None)
    elif (
        facts["how"] == "tuned"
        and _can_batch(config)
        and (config.get("max_batch_size") or all(map(_can_batch, facts["configs"].values())))
    ):
        if not config.get("max_batch_size"):
            _drop_the_batch_axis(config)
        config["max_batch_size"] = max(config.get("max_batch_size", 0), serving.max_batch_size)
        if not is_ensemble:
            batching = config.setdefault("dynamic_batching", {})
            batching.update(
                max_queue_delay_microseconds=0, preferred_batch_size=[*filter(None, [serving.preferred_batch])]
            )
    if "dynamic_batching" in config and serving.queue_delay_us:
        config["dynamic_batching"]["max_queue_delay_microseconds"] = serving.queue_delay_us
    return config


def _can_batch(config: Fields) -> bool:
    tensors = [*config.get("input", ()), *config.get("output", ())]
    has_rows = all(len(t["dims"]) > 1 and int(t["dims"][0]) in (-1, 1) and "reshape" not in t for t in tensors)
    return "sequence_batching" not in config and bool(config.get("max_batch_size") or has_rows)


def _drop_the_batch_axis(config: Fields) -> None:
    for tensor in (*config.get("input", ()), *config.get("output", ())):
        del tensor["dims"][0]
    config.pop("model_warmup", None)  # its shapes have that axis


BACKEND = Backend(
    name=ORIGINAL_BACKEND,
    triton_name="python",  # what a server must be equipped for, if the folder has a requirements.txt
    takes="folder",
    lay_out=_lay_out,
    making=Making(write_files=_write_files, describe=_describe, listed=False),
    limits=Limits(takes_any_call=True, dtypes=DTYPES | {"object"}),
    packaging=Packaging(portable=False),
)
