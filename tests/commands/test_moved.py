"""What a build leaves is used again later: from another folder, after a failed build, by another version."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import DOUBLE, UNPROBED, build_cli, cli, write
from models import text_model

import repo_builder
from repo_builder.release import manifest
from repo_builder.system import files


@pytest.mark.builds
def test_compare_works_in_a_copy_and_leaves_the_original_and_a_failed_build_alone(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")  # nothing listens there
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    model = write("original/m.py", DOUBLE)
    assert build_cli(model, UNPROBED, cwd="original").code == 0
    write(model, DOUBLE.replace("x * np.float32(factor)", "x + np.random.rand()"))
    assert build_cli(model, cwd="original").code == 1
    shutil.copytree("original", "copy")
    root, before = Path("copy/.build-repo/model_repository/m"), files.hashes(Path("original"))
    failed = (root / "report/report.json").read_text()

    done = cli("compare", "--concurrency", "1", "--json", cwd="copy")
    assert done.code == 0, done.stderr
    assert files.hashes(Path("original")) == before
    assert len(list((root / "builds").iterdir())) == 2
    assert (root / "report/report.json").read_text() == failed


@pytest.mark.builds
def test_build_takes_a_package_and_an_option_that_is_stated_at_its_default():
    assert build_cli(write("m.py", DOUBLE), "--batch-sizes", "1,32", UNPROBED).code == 0
    assert cli("pack", "--output-path", "m.zip").code == 0
    with pytest.raises(repo_builder.UsageError, match="--trust-code"):
        repo_builder.build("m.zip", output="there", trust_code="false")
    result = repo_builder.build(
        package="m.zip", output="there", trust_code=True, batch_sizes="1,2,4,8", time_budget=0.2
    )
    assert (result.model, result.version, result.options.batch_sizes) == ("m", 1, (1, 2, 4, 8))


def test_a_manifest_keeps_the_fields_of_a_newer_version(linear):
    data = json.loads(Path(linear.json["repository"], "linear", manifest.FILE).read_text())
    data["signed_by"] = data["serving"]["priority"] = data["checks"][0]["extra"] = "kept"
    again = json.loads(manifest.encode(manifest.decode(json.dumps(data).encode()).numbered(7)))
    assert again["version"] == 7
    assert again["signed_by"] == again["serving"]["priority"] == again["checks"][0]["extra"] == "kept"


@pytest.mark.slow
def test_an_ensembles_steps_keep_their_names_when_it_is_built_again():
    model, names = text_model(), []
    for output in ("one", "two"):
        assert build_cli(model, UNPROBED, "--output", output, "--no-cache").code == 0
        names.append(sorted(path.name for path in Path(output).iterdir()))
    assert names[0] == names[1]
    assert len(names[0]) == 4
