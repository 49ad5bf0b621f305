"""Follow the tutorial as its reader does: save its files, run its commands, and see the output that it shows."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, wait_for, write
from pages import blocks

#: What differs from run to run: times, measurements, the winner, and the machine's addresses.
VARYING = {
    r"^ *\d+s ": "",
    r"\d{4}-\d\d-\d\d \d\d:\d\d": "DATE",
    r"(localhost|127\.0\.0\.1):\d+": "ADDRESS",
    r"\b(onnx|torchscript|python)[a-z-]*-fp32": "CANDIDATE",
    r"(?<![\d.])(\d[\d,]*\.\d+(e-\d+)?|\de-\d+)(?![\d.])": "FIGURE",
    r"─+": "─",
}


def steady_lines(text):
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return [" ".join(line.split()) for line in text.splitlines()]


def first_missing(shown, printed):
    """The first line on the page that was not printed, or not in that order."""
    remaining = iter(steady_lines(printed))
    return next((line for line in steady_lines(shown) if line != "..." and line not in remaining), None)


@pytest.mark.unit
def test_only_measurements_and_the_winner_may_differ_from_the_page():
    shown = "  1s Promoted onnx-fp32 as version 2, at 1,000.5\n...\n[1. 0.]"
    assert first_missing(shown, " 12s Promoted python-fp32 as version 2, at 7.25\nA note.\n[1. 0.]") is None
    assert first_missing(shown, "Promoted onnx-fp32 as version 2, at 1.5\n[1. 1.]") == "[1. 0.]"
    assert first_missing(shown, "Promoted onnx-fp32 as version 3, at 1.5\n[1. 0.]").startswith("Promoted")


def run(commands):
    shell = ["bash", "-e", "-c", commands]
    done = subprocess.run(shell, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1200)
    assert done.returncode == 0, f"{commands}\n{done.stdout}"
    return done.stdout


@contextlib.contextmanager
def second_terminal(command, screen):
    """Keep `serve` running, on free ports since other tests run beside this one. It ends with Ctrl-C."""
    words = [*shlex.split(command), "--grpc-port=0", "--http-port=0"]
    with screen.open("w") as file, subprocess.Popen(words, stdout=file, stderr=file) as server:
        try:
            wait_for(lambda: "Ctrl-C" in screen.read_text() or server.poll() is not None)
            assert server.poll() is None, screen.read_text()
            yield screen.read_text()
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(60)
            finally:
                server.kill()


@pytest.mark.builds
def test_the_tutorial_leads_from_an_empty_folder_to_a_rollback(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "200")  # or a winner with a long name would fold a table's row
    install, *steps = blocks(ROOT / "docs/tutorial.md")
    assert "pip install" in install.code  # tests/end_to_end/test_wheel.py tests what that installs
    address = None
    printed = ""
    with contextlib.ExitStack() as terminals:
        for step in steps:
            if step.language == "text":
                assert first_missing(step.code, printed) is None, printed
                continue
            code = step.code
            if "localhost:8001" in code:
                code = code.replace("localhost:8001", address)
            if step.language == "python":
                write(re.search(r"as `(\w+\.py)`:$", step.lead)[1], code)
            elif code.startswith("build-repo serve"):
                screen = tmp_path_factory.mktemp("terminal") / "screen.txt"
                printed = terminals.enter_context(second_terminal(code, screen))
                address = re.search(r"gRPC +(\S+)", printed)[1]
            else:
                printed = run(code)
                if "--min-agreement" in code:
                    assert "under --min-agreement" in printed
    assert "restores 1" in printed
