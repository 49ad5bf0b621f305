"""Packages: built from in an empty folder, and refused when they are not sound."""

import hashlib
import io
import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, UNPROBED, build_cli, cli, scaling_graph, serve, write
from models import FEW_PROBES, ODD, assert_same, mlp, native_chain, text_model
from releases import X

import repo_builder
from repo_builder.commands import archive, package
from repo_builder.errors import UsageError
from repo_builder.options import make_options

pytestmark = pytest.mark.xdist_group("package")
GRAPH = "candidates/onnx-file-net/files/model.onnx"
VERIFY = "def get_verify_function():\n    return lambda served, expected: True\n"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """An ONNX and a Python candidate, from a project that was moved before packing and is gone since."""
    folder = tmp_path_factory.mktemp("packed")
    model = write(folder / "project/m.py", DOUBLE + VERIFY)
    flags = ["--candidate", scaling_graph(folder / "project/net.onnx", 2.002), "--rtol", "0.01", "--batch-sizes", "1,4"]
    assert build_cli(model, *flags, "--only", "onnx-file-net,python-fp32", cwd=model.parent).code == 0
    moved = model.parent.rename(folder / "moved")
    done = cli("pack", "--output-path", folder / "m.zip", "--json", cwd=moved)
    assert sorted(done.json["candidates"]) == ["onnx-file-net", "python-fp32"]
    shutil.rmtree(moved)
    return folder / "m.zip"


def altered(packed, content=(), index=lambda _: None, *, rehash=True, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(packed) as source:
        entries = {**{name: source.read(name) for name in source.namelist()}, **dict(content)}
    listing = json.loads(entries.pop("package.json"))
    if rehash:
        listing["files"] = {name: hashlib.sha256(data).hexdigest() for name, data in entries.items()}
    index(listing)
    with zipfile.ZipFile("altered.zip", "w", compression) as target:
        for name, data in {**entries, "package.json": json.dumps(listing)}.items():
            target.writestr(name, data)
    return Path("altered.zip").absolute()


def unpack(path, **options):
    shutil.rmtree("a", ignore_errors=True)
    Path("a/build").mkdir(parents=True)
    return package.unpack(path, Path("a/build").absolute(), make_options({"name": "m", **options}))


def statuses(result):
    return {candidate.name: candidate.status for candidate in result.candidates}


def candidate_in(listing):
    return next(candidate for candidate in listing["result"]["candidates"] if candidate["name"] == "onnx-file-net")


def test_a_package_builds_in_an_empty_folder_under_its_own_gate(packed):
    assert str(packed.parent).encode() not in zipfile.ZipFile(packed).read("package.json")
    built = cli("--package", packed, "--time-budget=0.2", "--json")
    assert (built.code, built.json["model"], built.json["version"]) == (0, "m", 1), built.stderr
    assert built.candidates["onnx-file-net"]["status"] in ("passed", "promoted")
    assert "--trust-code" in built.candidates["python-fp32"]["reason"]
    assert built.candidates["torchscript-fp32"]["reason"] == "is not in the package"
    assert "verify function" in " ".join(built.json["notes"])
    assert not list(Path().rglob("*.pkl"))
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        np.testing.assert_allclose(served(X), X * 2.002, rtol=1e-6)
    assert "onnx-file-net" in cli("pack", "--output-path", "again.zip", "--json").json["candidates"]


def test_the_target_checks_again_and_runs_code_only_when_trusted(packed):
    wrong = altered(packed, {GRAPH: scaling_graph("x.onnx", 3, names=("x", "output__0")).read_bytes()})
    built = cli("--package", wrong, "--trust-code", "--name", "n", "--time-budget=0.2", "--json")
    assert (built.json["promoted"], built.candidates["onnx-file-net"]["stage"]) == ("python-fp32", "served")
    assert Path("model_repository/n/1/model.pkl").exists()


def test_options_come_from_the_package_only_where_they_describe_the_model(packed):
    hostile = altered(packed, index=lambda i: i["result"]["options"].update(image="evil", trust_code=True, force=True))
    options = unpack(hostile, max_l2=1).options
    assert (options.rtol, options.batch_sizes, options.max_l2) == (0.01, (1, 4), 1)
    assert (options.image, options.trust_code, options.force) == (None, False, False)
    assert statuses(unpack(packed, trust_code=True, backends="python"))["onnx-file-net"] == "skipped"
    assert "zero" not in {case.kind for case in unpack(packed, skip_probes="zero").reference.cases}
    for options, cause in [
        ({"batch_sizes": 4096}, "Lower --batch-sizes"),
        ({"dataloader": "d.py"}, "--dataloader needs the model file"),
        ({"max_text_bytes": 1 << 20}, "--max-text-bytes needs the model file"),
    ]:
        with pytest.raises(UsageError, match=cause):
            unpack(packed, **options)


@pytest.mark.parametrize(
    "file", [GRAPH.replace("model.onnx", name) for name in ("model.py", "libtriton_onnxruntime.so")]
)
def test_code_beside_a_graph_needs_trust_too(packed, file):
    with pytest.raises(UsageError, match="onnx-file-net runs code"):
        unpack(altered(packed, {file: b"code"}))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the embedded server cannot carry strings")
def test_an_ensemble_is_packed_built_elsewhere_and_deployed():
    model = text_model("project")
    want = native_chain(model)(ODD)
    assert build_cli(model, UNPROBED, cwd="project").code == 0
    assert "--trust-code" in cli("pack", "--output-path", "../m.zip", cwd="project").stdout
    shutil.rmtree("project")
    refused = cli("--package", "m.zip")
    assert (refused.code, "--trust-code" in refused.stderr) == (2, True)
    built = cli("--package", "m.zip", "--trust-code", "--name", "n", "--time-budget=0.2")
    assert built.code == 0, built.stderr
    Path("empty").mkdir()
    with serve("empty") as server:
        deployed = cli("deploy", "--url", server.http_url)
        assert deployed.code == 0, deployed.stderr
        assert_same(repo_builder.connect(server.grpc_url, "n")(ODD), want)


@pytest.mark.slow
def test_a_lower_precision_that_a_metric_passed_is_deployed_and_needs_another_gate_in_a_package():
    metric = "def get_metric():\n    return lambda ys, labels: 1.0\n"
    model = write("m.py", mlp().read_text() + metric)
    built = build_cli(model, "--precisions", "int8", "--max-metric-drop", "0.1", *FEW_PROBES)
    assert built.candidates[built.json["promoted"]]["precision"] == "int8"
    Path("empty").mkdir()
    with serve("empty") as server:
        deployed = cli("deploy", "--url", server.grpc_url)
    assert deployed.code == 0, deployed.stderr

    cli("pack", "--output-path", "m.zip")
    assert statuses(unpack(Path("m.zip")))[built.json["promoted"]] == "skipped"
    assert statuses(unpack(Path("m.zip"), min_cosine=0.9))[built.json["promoted"]] == "passed"
    # The full-precision graph was made only to start from, and goes along for that.
    again = cli("--package", "m.zip", "--output", "target", "--precisions", "fp32", "--time-budget=0.2", "--json")
    assert again.candidates[again.json["promoted"]]["precision"] == "fp32", again.stderr


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def arrays(save, value):
    save(buffer := io.BytesIO(), value, names=np.array('["x"]'))
    return buffer.getvalue()


def case_file(packed):
    return next(name for name in zipfile.ZipFile(packed).namelist() if name.endswith(".inputs.npz"))


def written(data):
    Path("bad.zip").write_bytes(data)
    return Path("bad.zip").absolute()


UNSOUND = {
    "truncated": (lambda p: written(p.read_bytes()[:-200]), "truncated"),
    "empty": (lambda _: written(b""), "truncated"),
    "a pickle": (lambda _: written(pickle.dumps(Trap())), "something else"),
    "absent": (lambda _: Path("absent.zip"), "not a file"),
    "flipped bit": (lambda p: written(p.read_bytes().replace(b"factor", b"fActor", 1)), "damaged"),
    "wrong hash": (lambda p: altered(p, {GRAPH: b"other"}, rehash=False), "does not match its hash"),
    "unlisted": (lambda p: altered(p, {"cases/more": b""}, rehash=False), "not in its index"),
    "missing": (lambda p: altered(p, index=lambda i: i["files"].update({"cases/gone": ""})), "is missing"),
    "parent": (lambda p: altered(p, {"cases/../../escaped": b""}), "leaves its folder"),
    "absolute": (lambda p: altered(p, {str(Path("escaped").absolute()): b""}), "leaves its folder"),
    "file as folder": (lambda p: altered(p, {f"{GRAPH}/model.onnx": b""}), "one name"),
    "artifact": (lambda p: altered(p, index=lambda i: candidate_in(i)["artifact"].update(folder="..")), "leaves its"),
    "name": (lambda p: altered(p, index=lambda i: candidate_in(i).update(name="../../escaped")), "leaves its"),
    "case": (lambda p: altered(p, index=lambda i: i["result"]["reference"]["cases"][0].update(id="../x")), "leaves"),
    "newer": (lambda p: altered(p, index=lambda i: i.update(format_version=99)), "newer build-repo"),
    "no results": (lambda p: altered(p, index=lambda i: i.update(result=[])), "results cannot be read"),
    "bomb": (lambda p: altered(p, {"cases/z": bytes(80 << 20)}, compression=zipfile.ZIP_DEFLATED), "over the limit"),
    "inner bomb": (
        lambda p: altered(p, {case_file(p): arrays(np.savez_compressed, np.zeros(10**6))}),
        "over the limit",
    ),
    "pickled case": (
        lambda p: altered(p, {case_file(p): arrays(np.savez, np.array([Trap()]))}),
        "cases cannot be read",
    ),
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_an_unsound_package_is_refused(packed, fault):
    make, cause = UNSOUND[fault]
    with pytest.raises(UsageError, match=cause):
        unpack(make(packed))
    assert not [*Path().rglob("escaped"), *Path().rglob("unpickled")]


def test_the_size_limit_is_stated_and_a_zipped_copy_is_fine(packed, monkeypatch):
    assert statuses(unpack(altered(packed, compression=zipfile.ZIP_DEFLATED)))["onnx-file-net"] == "passed"
    monkeypatch.setattr(archive, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match="over the limit of 64 GiB"):
        unpack(packed)


def test_a_refusal_is_one_line_and_promotes_nothing(packed):
    done = cli("--package", written(packed.read_bytes()[:1000]))
    assert (done.code, done.stderr.count("\n"), Path("model_repository").exists()) == (2, 1, False)
