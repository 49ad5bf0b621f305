"""An adopted folder's own files, on whichever backend its config names: as it is, or under a tuned config."""

import copy
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import psutil

from repo_builder.domain import NATIVE_BACKEND, ORIGINAL_BACKEND, Artifact, ServingConfig
from repo_builder.domain.graph import REQUIRES_PARAMETER, Fields, Graph, Servable, TritonModel, Written, core_of
from repo_builder.interfaces import (
    MERGES_AS_WRITTEN,
    AdoptedFolder,
    Backend,
    ConversionError,
    Job,
    Limits,
    Making,
    NotApplicable,
    Packaging,
    ToServe,
)
from repo_builder.runtime.structure import DTYPES
from repo_builder.system import files, stored

_FACTS = "adopted.json"
_WAITING = 16  # instances: as many requests in flight as a callee is tuned for by default
_PYTHON_BYTES = 300 << 20  # of one instance, with a framework imported
_THREADS = {"onnxruntime": "intra_op_thread_count", "pytorch": "INTRA_OP_THREAD_COUNT"}
#: These hold a folder's history and perhaps a key, and are no part of what is served.
VERSION_CONTROL = frozenset({".git", ".hg", ".svn"})
#: A release has a manifest.json of its own, so the folder's is kept under this name.
THEIR_MANIFEST = "manifest.adopted.json"


def link_files(source: Path, target: Path, leave_out: Collection[Path] = ()) -> None:
    """All of a model's folder but its config, and what `target` has already."""
    target.mkdir(parents=True, exist_ok=True)
    for path in sorted(source.rglob("*")):
        within = path.relative_to(source)
        is_clutter = any(part in VERSION_CONTROL or part == "__pycache__" for part in within.parts)
        if is_clutter or path in leave_out or within == Path("config.pbtxt"):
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
    """`how` is "as it is", "instances" for other counts of instances and threads, or "tuned" for batching too.

    "waiting" has more instances than there are cores, since a model that calls others spends its time waiting.
    """
    adopted, how = content
    merges = any("dynamic_batching" in config for config in adopted.configs.values())
    is_fixed = _completes_itself(adopted)
    keeps_merging = merges and (is_fixed or how in ("as it is", "waiting"))
    if keeps_merging and not job.signature.batched and not job.options.unbatched:
        raise ConversionError(f"it merges requests, which is unsafe because {job.signature.batching}")
    if how == "instances" and not job.signature.batched:
        raise NotApplicable("it would be the same as the tuned one")
    if how == "tuned" and is_fixed and job.signature.batched:
        how = "instances"
    for name in adopted.configs:
        link_files(adopted.repository / name, job.folder / name)
    facts: Fields = {"name": adopted.name, "configs": adopted.configs, "how": how, "batched": job.signature.batched}
    facts["waits"] = adopted.config.get("backend") == NATIVE_BACKEND and _has_callees(adopted)
    adds_none = all(config.keys() & {"dynamic_batching", "ensemble_scheduling"} for config in adopted.configs.values())
    facts[MERGES_AS_WRITTEN] = how != "tuned" or adds_none
    if how == "as it is":
        facts["serving"] = stored.plain(_serving_as_written(adopted))
    elif how == "waiting":
        facts["serving"] = stored.plain(_serving_to_wait(adopted))
    elif how == "instances":
        facts["max_batch"] = adopted.config.get("max_batch_size") or 1
    (job.scratch / _FACTS).write_text(json.dumps(facts))


def _completes_itself(adopted: AdoptedFolder) -> bool:
    """Triton runs such code at every load. It would refuse or undo any change to the batching."""
    if adopted.config.get("backend") != NATIVE_BACKEND:
        return False
    code = (adopted.repository / adopted.name).glob("[0-9]*/**/*.py")
    theirs = [file for file in code if file.is_file() and file.name != "tensorflow_model.py"]  # ours allows changes
    return any(b"def auto_complete_config" in file.read_bytes() for file in theirs)


def _serving_as_written(adopted: AdoptedFolder) -> ServingConfig:
    instances = 1
    for config in adopted.configs.values():
        instances = max(instances, sum(group.get("count", 1) for group in config.get("instance_group", ())))
    return ServingConfig(adopted.config.get("max_batch_size", 0), instances, threads=0)


def _has_callees(adopted: AdoptedFolder) -> bool:
    return REQUIRES_PARAMETER in adopted.config.get("parameters", {})


def _serving_to_wait(adopted: AdoptedFolder) -> ServingConfig:
    """Enough requests in flight for its callees to fill a batch, as far as the memory allows."""
    written = _serving_as_written(adopted)
    each = files.size_of(adopted.version_folder(adopted.name)) + _PYTHON_BYTES
    instances = min(_WAITING, psutil.virtual_memory().available // 2 // each)
    if instances <= written.instances:
        raise NotApplicable("it has as many instances already")
    return replace(written, instances=instances, threads=1)


def _describe(job: Job) -> Artifact:
    facts = json.loads((job.scratch / _FACTS).read_text())
    return Artifact(job.folder, job.signature.inputs, job.signature.outputs, facts)


def _served_as(model: ToServe) -> Servable:
    from repo_builder.triton import written  # it brings gRPC, which the worker must not have

    facts = model.artifact.facts
    configs = {name: _tuned(config, facts, model.serving) for name, config in facts["configs"].items()}
    servable = written.servable_of(facts["name"], configs, model.artifact.folder)
    config = Written(configs[facts["name"]], is_candidate=True, precision=model.precision)
    outermost = TritonModel(model.signature, core_of(servable).files, config)
    if isinstance(servable, Graph):
        return replace(servable, signature=model.signature, origin=outermost)
    return outermost


def _tuned(written: Fields, facts: Fields, serving: ServingConfig) -> Fields:
    config = copy.deepcopy(written)
    if facts["how"] != "as it is" and "ensemble_scheduling" not in config:
        _set_instances_and_threads(config, serving)
    if facts["how"] == "tuned":
        # A model with no batch axis can be given one only if all the steps beside it can.
        all_can_batch = all(_can_batch(other) for other in facts["configs"].values())
        if not facts["batched"]:
            config.pop("dynamic_batching", None)
        elif _can_batch(config) and _may_merge(config) and (config.get("max_batch_size") or all_can_batch):
            _set_batching(config, serving)
    if "dynamic_batching" in config and serving.queue_delay_us:
        config["dynamic_batching"]["max_queue_delay_microseconds"] = serving.queue_delay_us
    return config


def _set_instances_and_threads(config: Fields, serving: ServingConfig) -> None:
    first, *others = config.get("instance_group") or [{}]
    config["instance_group"] = [first | {"count": serving.instances}, *others]
    if key := _THREADS.get(config.get("backend", "")):
        config.setdefault("parameters", {}).setdefault(key, {"string_value": str(serving.threads)})


def _set_batching(config: Fields, serving: ServingConfig) -> None:
    if not config.get("max_batch_size"):
        _drop_the_batch_axis(config)
    config["max_batch_size"] = max(config.get("max_batch_size", 0), serving.max_batch_size)
    if "ensemble_scheduling" not in config:
        batching = config.setdefault("dynamic_batching", {})
        batching["max_queue_delay_microseconds"] = 0
        batching["preferred_batch_size"] = [serving.preferred_batch] if serving.preferred_batch else []


def _can_batch(config: Fields) -> bool:
    if "sequence_batching" in config:
        return False
    if config.get("max_batch_size"):
        return True
    return all(_starts_with_rows(tensor) for tensor in (*config.get("input", ()), *config.get("output", ())))


def _may_merge(config: Fields) -> bool:
    """On NVIDIA's backends, one bad index or string fails all the requests beside it. A conversion gets a guard."""
    if "dynamic_batching" in config or config.get("backend") not in _THREADS:
        return True
    return all(tensor["data_type"].startswith(("TYPE_FP", "TYPE_BF")) for tensor in config.get("input", ()))


def _starts_with_rows(tensor: Fields) -> bool:
    return len(tensor["dims"]) > 1 and int(tensor["dims"][0]) in (-1, 1) and "reshape" not in tensor


def _drop_the_batch_axis(config: Fields) -> None:
    for tensor in (*config.get("input", ()), *config.get("output", ())):
        del tensor["dims"][0]
    config.pop("model_warmup", None)  # its shapes have that axis


BACKEND = Backend(
    name=ORIGINAL_BACKEND,
    triton_name="python",  # what a server must be equipped for, if the folder has a requirements.txt
    takes="folder",
    served_as=_served_as,
    making=Making(write_files=_write_files, describe=_describe, listed=False),
    limits=Limits(takes_any_call=True, dtypes=DTYPES | {"object"}),
    packaging=Packaging(portable=False),
)
