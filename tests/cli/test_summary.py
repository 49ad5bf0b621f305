"""The terminal's summary of a build."""

import contextlib
import io
import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from repo_builder.cli import as_json, summary, terminal
from repo_builder.domain import BuildResult, Candidate, OutputError, ServerInfo, ServingConfig, StageCheck, Trial
from repo_builder.options import make_options

pytestmark = pytest.mark.unit

ODD = "[bold red]x[/] :smile: \x1b[2J\x1b]0;title\x07\x9b\u202e é"
COMMAND = ("perf_analyzer", "-m", "m", *(f"--shape=input_{n}:3,224,224" for n in range(6)), "--input-data", "it's.json")


def result():
    def timed(name, throughput, scores):
        trial = Trial(ServingConfig(8, 2, 1, 2000), 16, throughput, (0, 0), 1, 12.34, (), 9, 4.0)
        check = StageCheck("served", 1, (OutputError("s", "y", 0.02, 0, 0, 1, None),), scores=scores)
        return Candidate(name, name.split("-")[0], name[-4:], checks=(check,), trial=trial)

    candidates = (
        Candidate("tensorrt-fp32", "tensorrt", "fp32", "skipped", reason="needs an NVIDIA GPU"),
        timed("python-fp32", 1000.0, {}),
        replace(timed("onnx-static-int8", 12345.6, {"top1": 0.99}), status="promoted", fallback_ratio=0.05),
        Candidate("onnx-fp32", "onnx", "fp32").failed("served", f"{ODD} is {'far ' * 30}off. --skip-probes would"),
    )
    return BuildResult(
        "m",
        Path.cwd() / "model_repository",
        version=3,
        promoted="onnx-static-int8",
        chosen="onnx-static-int8",
        candidates=candidates,
        notes=(ODD,),
        server_info=ServerInfo("embedded", "2.51.0", 2),
        options=make_options({"name": "m", "min_top1": 0.98}),
        perf_analyzer=COMMAND,
        report=Path.cwd() / "out" / "report.html",
    )


@pytest.fixture
def printed(monkeypatch):
    def show(result, encoding="utf-8", **environment):
        for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"COLUMNS": "80", "TERM": "xterm", **environment}.items():
            monkeypatch.setenv(name, value)
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)) as pipe:
            summary.show(result, terminal.console())
        return pipe.buffer.getvalue().decode(encoding)

    return show


def test_a_pipe_gets_plain_text_with_every_fact(printed):
    text = printed(result())
    assert re.search(r"─\n+onnx-static-int8 +promoted +0\.02 +12,345\.6 +12\.3 +12\.35x\npython-fp32 ", text)
    assert "top-1 agreement 0.99 (--min-top1 0.98), 5% of its nodes stay in fp32" in " ".join(text.split())
    assert "Checked by Triton 2.51.0 (embedded) on 2 CPU cores.\n" in text
    assert "Report: out/report.html\n" in text
    assert "[bold red]x[/] :smile:" in text
    assert not re.search("[\x1b\x07\x9b\u202e]", text)
    (long,) = [line for line in text.splitlines() if len(line) > 80]
    assert re.match("NVIDIA's native backends did not.*--server container or --server local", long)


def test_a_terminal_gets_80_columns_and_colour_unless_it_says_no(printed):
    coloured, plain = (printed(result(), FORCE_COLOR="1", **more) for more in ({}, {"NO_COLOR": "1"}))
    colour = r"\x1b\[(\d+;)*3\d"
    assert re.search(colour, coloured)
    assert not re.search(colour, plain)
    bare = re.sub(r"\x1b\[[\d;]*m", "", coloured)
    assert "\x1b" not in bare
    assert max(map(len, bare.splitlines())) <= 80
    assert "--skip-probes" in bare


def test_an_ascii_terminal_gets_escapes_and_no_crash(printed):
    assert "\\xe9" in printed(result(), "ascii")


def test_a_shell_reads_the_wrapped_command_as_it_was(printed):
    lines = re.search(r"^  perf_analyzer.*?[^\\]\n", printed(result()), re.MULTILINE | re.DOTALL)[0]
    assert lines.count("\n") > 1
    assert tuple(subprocess.check_output(f"printf '%s\\n' {lines}", shell=True, text=True).splitlines()) == COMMAND


def test_an_unchanged_build_on_a_container(printed):
    server = ServerInfo("container", "2.72.0", 8, "gpu", "triton:26.08", gpu="NVIDIA L4", gpus=1)
    unchanged = replace(result(), unchanged=True, server_info=server)
    text = " ".join(printed(unchanged).split())
    assert "Unchanged: onnx-static-int8 stays in model_repository/m as version 3." in text
    assert "Triton 2.72.0 (container, triton:26.08) on 1 x NVIDIA L4 and 8 CPU cores" in text
    assert "native backends" not in text
    data = json.loads(json.dumps(as_json.of_build(unchanged)))
    assert (data["unchanged"], data["server_caveat"], data["perf_analyzer"][:18]) == (True, None, "perf_analyzer -m m")
    assert [(c["scores"], c["fallback_ratio"]) for c in data["candidates"]][2] == ({"top1": 0.99}, 0.05)
