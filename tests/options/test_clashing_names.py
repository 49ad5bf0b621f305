"""An option that we add takes no flag from a model file. These run a copy of the package that has one more field."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, ROOT, UNPROBED, build_cli, cli, write

FIELD = '    gain: float = option(1.0, above_zero, "X", "made up for a test")\n'
DECLARING = {
    "parameter": DOUBLE.replace("factor: float = 2.0", "gain: float = 2.0").replace("(factor)", "(gain)"),
    "update_argparser": DOUBLE + "def update_argparser(parser): parser.add_argument('--gain', dest='factor')\n",
    "kwargs": DOUBLE.replace("factor: float = 2.0", "factor=2.0, **more"),
    "nothing": DOUBLE,
}


@pytest.fixture(autouse=True)
def _with_one_more_option(monkeypatch, tmp_path):
    for folder in ("repo_builder", "templates"):
        shutil.copytree(ROOT / folder, tmp_path / "later" / folder)
    file = tmp_path / "later/repo_builder/options/__init__.py"
    file.write_text(file.read_text().replace("    objective: str =", f"{FIELD}    objective: str ="))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "later"), prepend=":")


def test_the_file_keeps_its_flag_a_note_says_so_and_the_prefix_sets_ours():
    run = build_cli(write("m.py", DECLARING["parameter"]), UNPROBED, "--gain", "3", "--build.gain", "5")
    assert run.code == 0, run.stderr
    assert (
        run.json["notes"][0] == "--gain goes to the model file, which declares it. --build.gain sets build-repo's own."
    )
    (build,) = Path().glob(".build-repo/*/m/builds/*")
    assert json.loads((build / "result.json").read_text())["options"]["gain"] == 5
    inputs, answer = (np.load(build / f"cases/sample-0.{side}.npz")["arr_0"] for side in ("inputs", "answer"))
    np.testing.assert_array_equal(answer, inputs * 3)
    assert "--gain X" in cli("--help").stdout


def test_a_plain_name_goes_to_whoever_declares_it():
    """Each build is refused once its options are settled, and its result has them."""
    script = """
    import json, sys, repo_builder

    def gains(model, *samples, **given):
        try:
            repo_builder.build(model, *samples, only="nothing", **given)
        except repo_builder.UsageError as error:
            options = error.result.options
            return [options.gain, dict(options.model_args), list(options.model_argv)]

    found = {name: [gains(f"{name}.py", gain=3), gains(f"{name}.py", model_argv=["--gain=3"])] for name in sys.argv[1:]}
    print(json.dumps({**found, "in memory": gains(abs, [1.0], gain=3)}))
    """
    for name, text in DECLARING.items():
        write(f"{name}.py", text)
    found = json.loads(subprocess.check_output([sys.executable, write("gains.py", script), *DECLARING]))
    ours, as_keyword, as_flag = [3, {}, []], [1, {"gain": 3}, []], [1, {}, ["--gain=3"]]
    assert found == {
        "parameter": [as_keyword, as_flag],
        "update_argparser": [as_keyword, as_flag],
        "kwargs": [as_keyword, ours],  # it takes any keyword, but has no such flag
        "nothing": [ours, ours],
        "in memory": ours,
    }
