"""See the requests that a Python model makes. A second copy of it is watched, so the original stays the judge."""

import base64
import contextlib
import json
import logging
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from repo_builder import folders, runtime
from repo_builder.commands.adoption import talking
from repo_builder.commands.adoption.originals import Originals
from repo_builder.domain import NATIVE_BACKEND
from repo_builder.errors import RepoBuilderError, brief
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.system import files
from repo_builder.triton import fields, versions
from repo_builder.triton.fields import Fields
from repo_builder.triton.talks import Talk, hold

log = logging.getLogger(__name__)
_RUNTIME = Path(runtime.__file__).parent
_WATCHER = "build_repo_watcher"
_RECORDER: Fields = {
    "backend": NATIVE_BACKEND,
    "input": [{"name": "call", "data_type": "TYPE_STRING", "dims": [1]}],
    "output": [{"name": "calls", "data_type": "TYPE_STRING", "dims": [1]}],
    "instance_group": [{"kind": "KIND_CPU", "count": 1}],
}
_COLLECT = {"call": np.array([b""], object)}


def calls_of(originals: Originals, name: str, planned: Sequence[Talk]) -> Iterator[list[tuple[str, Arrays]]]:
    """For each talk, each callee's name with a request that it gets. It ends early if the model cannot be watched."""
    if originals.configs[name].get("backend") != NATIVE_BACKEND:
        return
    stem = f"build-repo-{uuid.uuid4().hex[:8]}"
    recorder, watched = (originals.repository / f"{stem}-{role}" for role in ("recorder", "watched"))
    _write_recorder(recorder)
    _write_watched(originals, name, watched, recorder.name)
    try:
        with _loaded(originals, recorder.name), _loaded(originals, watched.name):
            client = talking.client_of(originals)
            for talk in planned:
                hold(client, watched.name, talk)
                (listing,) = client.model(recorder.name)(_COLLECT)["calls"]
                yield [(call["callee"], _as_request(call["inputs"])) for call in json.loads(listing)]
    except RepoBuilderError as error:
        log.warning("The requests that %s makes could not all be recorded: %s", name, brief(str(error), 200))


@contextlib.contextmanager
def _loaded(originals: Originals, name: str) -> Iterator[None]:
    client = originals.server.client
    client.load(name)
    try:
        yield
    finally:
        client.unload(name)


def _write_recorder(folder: Path) -> None:
    (folder / "1").mkdir(parents=True)
    shutil.copyfile(_RUNTIME / "recorder_model.py", folder / "1" / "model.py")
    folders.save_config(folder, fields.message(_RECORDER))


def _write_watched(originals: Originals, name: str, folder: Path, recorder: str) -> None:
    config = originals.configs[name]
    files.link_tree(originals.repository / name, folder)
    module = Path(config.get("default_model_filename") or "model.py").stem
    for number in versions.in_folder(folder):
        watcher = folder / str(number) / f"{_WATCHER}.py"
        shutil.copyfile(_RUNTIME / "watched_model.py", watcher)
        watcher.with_suffix(".json").write_text(json.dumps({"name": name, "module": module, "recorder": recorder}))
    # One instance is enough, and neither a warm-up nor a cached answer shows what a sample leads to.
    kept = {key: value for key, value in config.items() if key not in ("model_warmup", "response_cache")}
    kept["instance_group"] = [group | {"count": 1} for group in config.get("instance_group", ())[:1]]
    kept |= {"name": folder.name, "default_model_filename": f"{_WATCHER}.py"}
    folders.save_config(folder, fields.message(kept))


def _as_request(inputs: Fields) -> Arrays:
    return {name: _as_array(tensor) for name, tensor in inputs.items()}


def _as_array(tensor: Fields) -> Array:
    pieces = [base64.b64decode(piece) for piece in tensor["pieces"]]
    if tensor["dtype"] == "object":
        return np.array(pieces, object).reshape(tensor["shape"])
    return np.frombuffer(pieces[0], tensor["dtype"]).reshape(tensor["shape"]).copy()
