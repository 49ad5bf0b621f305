"""A wrong model file or flag ends with exit code 2, the cause, and the user's line where there is one."""

import os
from pathlib import Path

import pytest
from helpers import DOUBLE, build_cli, inspect, write

from repo_builder import UsageError, build

MODEL = "import numpy as np\ndef get_model(): return lambda x: x @ np.ones((3, 2), 'f4')\n"  # lines 1 and 2


def loader(*samples):
    return f"def get_dataloader(): return [{', '.join(samples)}]\n"


def assert_refused(run, *words):
    assert run.code == 2, run.stderr
    assert [word for word in words if word not in run.json["error"]] == [], run.json["error"]
    assert run.stderr.endswith(f"build-repo: {run.json['error']}\n")
    assert "Traceback" not in run.stderr
    assert not Path("model_repository").exists()


ROW = "np.ones((1, 3), 'f4')"
FILES = {
    "syntax error": ("x = 1\ndef get_model(:\n", ["m.py:2", "SyntaxError"]),
    "missing import": ("\n\nimport no_such_package\n", ["m.py:3", "no_such_package", "Install it"]),
    "no get_model": (loader("1"), ["m.py defines no get_model()"]),
    "empty dataloader": (MODEL + loader(), ["the dataloader is empty"]),
    "rejected sample": (MODEL + loader(ROW, "np.ones((1, 5), 'f4')"), ["rejects sample 1", "m.py:2", "ValueError"]),
    "ranks disagree": (MODEL + loader(ROW, "np.ones(3, 'f4')"), ["sample 1", "x has rank 1, but rank 2"]),
    "dtypes disagree": (MODEL + loader(ROW, "np.ones((1, 3))"), ["sample 1", "x is float64, but float32"]),
    "crash": ("import os\nos.abort()\n", ["m.py:2", "SIGABRT"]),
}


@pytest.mark.parametrize("fault", FILES)
def test_a_wrong_model_file(fault):
    text, words = FILES[fault]
    assert_refused(build_cli(write("m.py", text)), *words)


def test_a_missing_file_or_a_folder():
    assert_refused(build_cli("absent.py"), "absent.py does not exist")
    assert_refused(build_cli(write("m.py", DOUBLE), "--dataloader", "."), "holds no images or audio")
    assert_refused(build_cli("."), "is a folder", "--model")


@pytest.mark.parametrize("output", ["m.py", "m.py/below", "/proc/repository", "dangling"])
def test_an_unwritable_output_is_refused_before_the_model_is_loaded(output):
    Path("dangling").symlink_to("m.py/nowhere")
    run = build_cli(write("m.py", "open('loaded', 'w')\n" + DOUBLE), "--output", output)
    assert_refused(run, "cannot write to", "--output")
    assert not Path("loaded").exists()


def test_verbose_shows_the_users_traceback():
    run = build_cli(write("m.py", "def fail(): raise KeyError('weights')\nfail()\n"), "-v")
    assert run.code == 2
    assert 'm.py", line 2, in <module>' in run.stderr


WRONG = {
    "no dataloader": (MODEL, r"defines no get_dataloader\(\)"),
    "exit": ("import sys\nsys.exit('no checkpoint')\n", "m.py:2: SystemExit: no checkpoint"),
    "get_model fails": ("def get_model():\n    open('w.pt')\n" + loader("1"), "m.py:2: FileNotFoundError"),
    "get_model returns nothing": ("def get_model(): pass\n" + loader("1"), "the model is NoneType"),
    "no such model file": ("def get_model(): return 'net.onnx'\n" + loader("1"), "net.onnx does not exist"),
    "loader fails midway": (MODEL + f"def get_dataloader():\n    yield {ROW}\n    1 / 0\n", "m.py:5: ZeroDivision"),
    "loader is one sample": (MODEL + f"def get_dataloader(): return dict(x={ROW})\n", "an iterable of samples"),
    "a neighbour's syntax": ("import broken\n", "broken.py:2: SyntaxError"),
    "an object inside a sample": (MODEL + loader(f"dict(x=[{ROW}, dict(when=object())])"), r"x\[1\]\['when'\] is a"),
    "complex input": (MODEL + loader("np.ones((1, 3), 'c8')"), "x has dtype complex64"),
    "huge integer": (MODEL + loader("2**70"), "x "),
    "an argument goes missing": (MODEL + loader(f"dict(x={ROW})", "{}"), "x is missing"),
    "a set inside the result": (
        "def get_model(): return lambda x: {'y': [x, {1}]}\n" + loader("1.5"),
        r"result\['y'\]\[1\] is a set",
    ),
    "no result": ("def get_model(): return lambda x: None\n" + loader("1.5"), "returns no tensor"),
    "the result changes form": (
        "def get_model(): return lambda x: x if x < 2 else (x, x)\n" + loader("1.5", "2.5"),
        "result for sample 1 cannot be served",
    ),
    "too few names": (
        "def get_model(): return lambda x: (x, x), {'outputs': ['y']}\n" + loader("1.5"),
        "names 1 outputs, but the model has 2",
    ),
}


@pytest.mark.parametrize("fault", WRONG)
def test_the_message_names_the_cause(fault):
    text, cause = WRONG[fault]
    write("broken.py", "\nif\n")
    with pytest.raises(UsageError, match=cause):
        inspect(text)


def test_a_model_that_hangs_is_stopped_and_its_line_is_named():
    text = "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(1000)\n"
    with pytest.raises(UsageError, match=r"no progress for 10 s.*m\.py:3.*--step-timeout"):
        build(write("m.py", text), step_timeout=10)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
