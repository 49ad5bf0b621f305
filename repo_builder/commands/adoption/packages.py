"""The package of an adopted model: its original folder, those that it calls, and its samples.

The target adopts them again, so every file and version number is kept, and the originals are still the judge.
"""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

from repo_builder.accuracy.cases import CaseStore, read_arrays, write_arrays
from repo_builder.commands import archive, package
from repo_builder.commands.adoption import layout
from repo_builder.commands.adoption.samples import Requests
from repo_builder.commands.adoption.survey import Survey
from repo_builder.commands.archive import Archive, refusal
from repo_builder.domain import BuildResult
from repo_builder.errors import RepoBuilderError, UsageError, describe
from repo_builder.options import BuildOptions, make_options
from repo_builder.system import files, stored
from repo_builder.triton import config, fields
from repo_builder.workspace import Workspace

FORMAT = 4
_HOME = "adopted"  # within a build's folder
_FACTS = "adopted.json"
#: The platforms and backends whose files are only data to the server.
_DATA = {"ensemble", "onnxruntime", "onnxruntime_onnx", "pytorch", "pytorch_libtorch", "tensorrt", "tensorrt_plan"}
_CODE = ("*.py", "*.so", "*.so.*", "*.pt2", "triton_python_backend_stub", "configs/*.pbtxt")


def samples_of(result: BuildResult) -> Requests:
    assert result.reference and result.folder  # noqa: PT018
    store = CaseStore.of(result.folder)
    return Requests(tuple(map(store.inputs, result.reference.samples)), result.reference.made_up)


def keep_for_packing(name: str, build: Path, requests: Requests | None, survey: Survey) -> None:
    home = build / _HOME
    for model in survey.calls.with_callees([name]):
        files.link_tree(survey.originals.copies[model].untouched, home / "repository" / model)
    if requests and not requests.made_up:
        (home / "samples").mkdir()
        for number, request in enumerate(requests.items):
            write_arrays(home / "samples" / f"{number}.npz", request)
    given = survey.samples.options
    stated = {key: getattr(given, key) for key in package.CARRIED_OPTIONS if key in given.stated}
    stated.pop("max_metric_drop", None)  # it needs the user's function
    (home / _FACTS).write_text(json.dumps({"folder": name, "options": stored.plain(stated)}), encoding="utf-8")


def saved_samples(workspace: Workspace) -> Requests | None:
    """Those that a model was last adopted with."""
    try:
        folder = workspace.last_build(good=True).folder
    except RepoBuilderError:
        return None
    assert folder
    return _read_samples(folder / _HOME)


def _read_samples(home: Path) -> Requests | None:
    found = sorted(home.glob("samples/*.npz"), key=lambda file: (len(file.name), file.name))
    return Requests(tuple(map(read_arrays, found))) if found else None


def is_of_an_adoption(result: BuildResult) -> bool:
    return bool(result.folder and (result.folder / _HOME / _FACTS).is_file())


def needs_trust(result: BuildResult) -> bool:
    assert result.folder
    return not all(map(_is_only_data, (result.folder / _HOME / "repository").iterdir()))


def write(result: BuildResult, path: Path) -> None:
    """A ZIP entry of ours has no mode and is no folder, so the index lists the programs and the empty folders."""
    assert result.folder
    home = result.folder / _HOME
    content = {file.relative_to(home).as_posix(): file for file in files.files_in(home) if file != home / _FACTS}
    facts = json.loads((home / _FACTS).read_text("utf-8"))
    facts["programs"] = [name for name, file in content.items() if file.stat().st_mode & 0o100]
    facts["empty"] = [
        folder.relative_to(home).as_posix()
        for folder in sorted(home.rglob("*"))
        if folder.is_dir() and not any(folder.iterdir())
    ]
    archive.write(path, {"format_version": FORMAT, "model": result.model, "adopted": facts}, content)


def holds_an_adoption(path: Path) -> bool:
    with archive.opened(path) as opened:
        return "adopted" in opened.index


def unpack(path: Path, home: Path, given: BuildOptions) -> tuple[Path, Requests | None, BuildOptions]:
    """The model's folder within its repository, its samples, and its options under ours."""
    package.refuse_flags_that_need_the_model(given)
    with archive.opened(path) as opened:
        opened.extract(opened.names, home)
        try:
            folder, packed = _restore(opened, home)
            package.refuse_bombs(home / "samples")
            requests = _read_samples(home)
        except (KeyError, TypeError, ValueError, OSError, AttributeError, zipfile.BadZipFile) as error:
            raise refusal(path, f"its adopted model cannot be read ({describe(error, 120)})") from None
    for name in layout.models_in(folder.parent):
        if not (given.trust_code or _is_only_data(folder.with_name(name))):
            raise UsageError(f"{name} in {path} has code of its own. To run that, pass --trust-code.")
    taken = {key: getattr(packed, key) for key in packed.stated - given.stated}
    return folder, requests, replace(given, **taken, stated=given.stated | packed.stated)


def _restore(opened: Archive, home: Path) -> tuple[Path, BuildOptions]:
    facts = opened.index["adopted"]
    if not all(map(archive.stays_inside, (*facts["programs"], *facts["empty"], facts["folder"]))):
        raise ValueError("a path leaves its folder")
    for name in facts["empty"]:
        (home / name).mkdir(parents=True, exist_ok=True)
    for name in facts["programs"]:
        (home / name).chmod(0o755)
    if facts["folder"] not in layout.models_in(home / "repository"):
        raise ValueError("its folder is missing")
    carried = {key: value for key, value in facts["options"].items() if key in package.CARRIED_OPTIONS}
    return home / "repository" / facts["folder"], make_options(carried, {"name": "packed"})


def _is_only_data(folder: Path) -> bool:
    if any(any(folder.rglob(pattern)) for pattern in _CODE):
        return False
    if not (folder / config.FILE).is_file():
        return {file.name for file in folder.glob("*/model.*")} == {"model.onnx"}
    try:
        stated = fields.from_text((folder / config.FILE).read_bytes(), folder / config.FILE)
    except UsageError:
        return False
    kinds = {stated.get(key) for key in ("backend", "platform")} - {None}
    names_code = stated.keys() & {"runtime", "model_operations", "model_repository_agents"}
    return bool(kinds) and kinds <= _DATA and not names_code
