"""Keep the user's samples out of what is published."""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from repo_builder.domain import ORIGINAL_BACKEND, StageCheck
from repo_builder.release.history import Release
from repo_builder.release.interface import CONFIG
from repo_builder.release.manifest import Manifest
from repo_builder.system import files
from repo_builder.triton import config

_SAMPLE_FILE = re.compile(r"warmup/(v\d+\.)?(input|largest)_\d+")


def is_sample(record: Manifest, path: str) -> bool:
    """Releases used to be warmed up on their first sample. An adopted folder's own warm-up is the user's choice."""
    return not record.holds_no_samples and record.backend != ORIGINAL_BACKEND and bool(_SAMPLE_FILE.fullmatch(path))


def discreet(record: Manifest) -> Manifest:
    """Without the words that may quote a sample: its title, which can be a file's name or an id, and its values."""
    signature = record.signature
    if not signature.batched:
        signature = replace(signature, batching="its requests cannot be merged; the build's report says why")
    return replace(
        record, checks=tuple(map(_discreet_check, record.checks)), signature=signature, holds_no_samples=True
    )


def _discreet_check(check: StageCheck) -> StageCheck:
    worst = max(check.errors, key=lambda error: error.max_rel, default=None)
    return replace(check, worst_sample=worst.case if worst else None, nan_note=None, note=None)


def without_samples(release: Release, folder: Path) -> Release:
    """A release that was stored with a sample gets a copy in `folder` that has no warm-up, under the same id."""
    if release.manifest.holds_no_samples:
        return release
    return without_warmup(release, folder, partial(is_sample, release.manifest))


def without_warmup(release: Release, folder: Path, is_left_out: Callable[[str], bool]) -> Release:
    """A copy without these warm-up files, and without the warm-ups that read them."""
    record = release.manifest
    hashes = {}
    shutil.rmtree(folder, ignore_errors=True)
    for model, paths in {record.model: record.files, **record.steps}.items():
        for path in paths:
            if not is_left_out(path):
                (folder / model / path).parent.mkdir(parents=True, exist_ok=True)
                files.link(release.models / model / path, folder / model / path)
        if any(map(is_left_out, paths)):
            _drop_warmups(folder / model, is_left_out)
        hashes[model] = files.hashes(folder / model)
    record = replace(record, files=hashes.pop(record.model), steps=hashes)
    return replace(release, manifest=discreet(record), models=folder)


def _drop_warmups(model: Path, is_left_out: Callable[[str], bool]) -> None:
    parsed = config.read(model)
    for warmup in list(parsed.model_warmup):
        names = [tensor.input_data_file for tensor in warmup.inputs.values() if tensor.input_data_file]
        if any(is_left_out(f"warmup/{name}") for name in names):
            parsed.model_warmup.remove(warmup)
    (model / CONFIG).unlink()  # a link to the release's own
    (model / CONFIG).write_text(config.unparse(parsed), encoding="ascii")
