"""Each way of serving a model is still laid out as a release laid it out, with the same names and bytes.

A release's id hashes its folder, so any other byte would make an unchanged model a new release.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from pydantic import TypeAdapter

from repo_builder import folders
from repo_builder.domain import Candidate, Chain, ServingConfig, Signature
from repo_builder.domain.graph import Written, core_of, models_in
from repo_builder.folders.placement import NextRelease
from repo_builder.system import files
from repo_builder.triton import config
from repo_builder.triton.overlay import Overlay

pytestmark = pytest.mark.unit
ARCHIVE = Path(__file__).with_name("984b261") / "layouts.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    LAYOUTS = sorted(Path(name).parent.name for name in archive.getnames() if name.endswith("/given.json"))

# What a mended fault has changed since: the model's name without its hash, a pattern for the old text, and the new.
NO_COLUMNS = [("m", r"\Z", 'parameters { key: "build_repo.one_per_row" value { string_value: "[]" } }\n')]
MENDED = {
    "adopted-as-it-is": NO_COLUMNS,
    "adopted-ensemble": NO_COLUMNS,
    "adopted-tuned": NO_COLUMNS,
    "fil-one-score": [("m.trees", r"(?<=dims: \[ 1 \]\n)", "    reshape { shape: [ 1 ] }\n")],
    "fil-three-scores": [("m.trees", 'string_value: "true"', 'string_value: "false"')],
    "generation-vllm": [
        ("m.part1", "return_num_output_tokens", "return_logprobs"),
        ("m.part1", r'"num_output_tokens"(\s+data_type: )TYPE_UINT32', r'"logprobs"\1TYPE_STRING'),
    ],
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    return folder


def array_of(stored):
    if stored["dtype"] == "object":
        return np.array([text.encode() for text in stored["values"]], object)
    return np.array(stored["values"], stored["dtype"])


def lay_out_again(home, repository, monkeypatch, overlay=None):
    """From what that release's writer was given."""
    monkeypatch.chdir(home)
    given = json.loads(Path("given.json").read_text())
    kinds = {"candidate": Candidate, "signature": Signature, "serving": ServingConfig, "chain": Chain | None}
    candidate, whole, serving, chain = (TypeAdapter(kind).validate_python(given[key]) for key, kind in kinds.items())
    requests = {
        role: [{name: array_of(stored) for name, stored in request.items()} for request in listed]
        for role, listed in given["warmups"].items()
    }
    servable = folders.servable_of(candidate, chain.reference.signature if chain else whole, serving, requests["model"])
    if chain:
        servable = folders.within_stages(servable, chain, whole, serving.stages, requests)
    written = folders.write(servable, repository / "m", Overlay(overlay or given["overlay"]))
    NextRelease().finish(repository / "m", is_original=isinstance(core_of(servable).config, Written))
    return written


def contents(repository):
    return {path.relative_to(repository).as_posix(): path.read_bytes() for path in files.files_in(repository)}


def without_hashes(by_path):
    def plain(text):
        return re.sub(r'\.[0-9a-f]{8}(?=\.)|parameters \{ key: "build_repo.release".*\n', "", text)

    return {plain(path): plain(content.decode("latin-1")) for path, content in by_path.items()}


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout not in MENDED])
def test_a_layout_is_written_to_the_byte(unpacked, tmp_path, monkeypatch, layout):
    written = lay_out_again(unpacked / layout, tmp_path / "again", monkeypatch)
    assert contents(tmp_path / "again") == contents(unpacked / layout / "repository")
    assert written == [*folders.steps_of(written[-1]), tmp_path / "again/m"]


@pytest.mark.parametrize("layout", MENDED)
def test_a_layout_that_had_a_fault_differs_only_by_its_mend(unpacked, tmp_path, monkeypatch, layout):
    lay_out_again(unpacked / layout, tmp_path / "again", monkeypatch)
    then, now = contents(unpacked / layout / "repository"), contents(tmp_path / "again")
    expected = without_hashes(then)
    for model, old, new in MENDED[layout]:
        path = f"{model}/config.pbtxt"
        expected[path] = re.sub(old, new, expected[path])
    assert without_hashes(now) == expected
    renamed = without_hashes(dict.fromkeys(now.keys() - then.keys(), b""))
    assert {path.partition("/")[0] for path in renamed} == {model for model, *_ in MENDED[layout]} - {"m"}


def test_the_config_that_the_embedded_server_reads_has_the_users_fields_too(unpacked, tmp_path, monkeypatch):
    overlay = {"dynamic_batching": {"preserve_ordering": True}}
    package, _ = lay_out_again(unpacked / "aoti", tmp_path / "again", monkeypatch, overlay)
    configs = [config.parse(file.read_text()) for file in package.rglob("*.pbtxt")]
    assert [parsed.dynamic_batching.preserve_ordering for parsed in configs] == [True, True]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_opens_whole_and_is_copied_under_another_name(unpacked, tmp_path, layout):
    release = unpacked / layout / "repository"
    before = contents(release)
    servable = folders.read(release / "m")
    on_backends = {path for path in release.iterdir() if not config.read(path).ensemble_scheduling.step}
    assert {model.files for model in models_in(servable)} == on_backends

    copies = folders.write(servable, tmp_path / "copy")
    assert contents(release) == before
    assert copies == [*folders.steps_of(tmp_path / "copy"), tmp_path / "copy"]
    for source, copy in zip([*folders.steps_of(release / "m"), release / "m"], copies, strict=True):
        assert without_names(config.read(copy)) == without_names(config.read(source))
        assert {config.parse(file.read_text()).name for file in copy.rglob("*.pbtxt")} == {copy.name}
        assert files.hashes(copy / "1") == files.hashes(source / "1")


def without_names(parsed):
    parsed.name = ""
    for step in parsed.ensemble_scheduling.step:
        step.model_name = ""
    parsed.parameters.pop(config.PARTS_PARAMETER, None)
    return parsed
