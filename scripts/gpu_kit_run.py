"""Run the GPU tests or the GPU benchmark on a machine with no network, from the kit that `make gpu-kit` wrote.

It installs into a temporary folder and changes nothing else. It ends by its deadline, and writes results as it goes.
"""

import argparse
import contextlib
import itertools
import os
import shlex
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
import venv
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".gpu-kit"
TESTS = "tests/end_to_end/test_gpu.py"
#: The modules that the kit does not carry, and that nothing runs without.
EXPECTED = [
    *("PIL", "cloudpickle", "filelock", "fsspec", "jinja2", "matplotlib", "ml_dtypes", "numpy", "onnx", "onnx_ir"),
    *("onnxruntime", "onnxscript", "packaging", "pip", "psutil", "rich", "torch", "urllib3"),
]
EXPECTED_FOR_TESTS = ["hypothesis", "pytest"]
_CORES_PER_TEST = 4
_GRACE = 8  # seconds between Ctrl-C and the kill
_MOST_LOG_BYTES = 100_000  # of each of a failed build's logs
_MOST_ARCHIVE_BYTES = 12 << 20
_UNPACK = (
    "import sys; from backports.zstd import tarfile; tarfile.open(sys.argv[1]).extractall(sys.argv[2], filter='data')"
)


class Stop(Exception):
    """Nothing more can run, for the reason given."""


@dataclass(frozen=True)
class Ended:
    code: int | None  # None if the deadline ended it
    output: str
    seconds: float


class Results:
    """NAME.md has a line for each step, NAME.log their whole output, and NAME-logs.zip the logs of failed builds."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.summary = folder / f"{name}.md"
        self.log = folder / f"{name}.log"
        self.archive = folder / f"{name}-logs.zip"
        self._lock = threading.Lock()
        for file in (self.summary, self.log, self.archive):
            file.unlink(missing_ok=True)

    def say(self, line: str) -> None:
        with self._lock, self.summary.open("a", encoding="utf-8") as summary:
            print(line, flush=True)
            print(line, file=summary)

    def keep_output(self, title: str, ended: Ended) -> None:
        with self._lock, self.log.open("a", encoding="utf-8") as log:
            print(f"==== {title} ({ended.seconds:.0f} s)\n{ended.output}", file=log)

    def keep_logs(self, folder: Path) -> None:
        logs = [file for pattern in ("*.log", "log.txt", "config.pbtxt", "report.md") for file in folder.rglob(pattern)]
        with self._lock, zipfile.ZipFile(self.archive, "a", zipfile.ZIP_DEFLATED) as archive:
            for file in logs:
                if file.is_file() and self.archive.stat().st_size < _MOST_ARCHIVE_BYTES:
                    archive.writestr(str(file.relative_to(folder.parent)), file.read_bytes()[-_MOST_LOG_BYTES:])


class Runner:
    """Runs commands in a virtual environment that has the kit's wheels in front of the machine's packages."""

    def __init__(self, work: Path, deadline: float, device: str) -> None:
        self.work = work
        self.deadline = deadline
        self.python = work / "venv/bin/python"
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self.env.update(
            PATH=os.pathsep.join([str(self.python.parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
            BUILD_REPO_CACHE=str(work / "cache"),
            BUILD_REPO_TEST_DEVICE=device,
            MPLCONFIGDIR=str(work / "matplotlib"),
            HF_HUB_OFFLINE="1",
            PIP_NO_INDEX="1",  # or each build would spend 10 s trying to fetch perf_analyzer
            ORT_DISABLE_TELEMETRY="1",
            PYTHONUNBUFFERED="1",
        )
        if not _torch_can_have_bytecode():  # every process of every build would compile it anew
            self.env["PYTHONPYCACHEPREFIX"] = str(work / "bytecode")

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, command: Sequence[object], *, echo: bool = False) -> Ended:
        """With `echo`, its standard output goes to ours."""
        started = time.monotonic()
        with tempfile.TemporaryFile(dir=self.work) as output:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=ROOT,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=None if echo else output,
                stderr=output,
                start_new_session=True,
            )
            try:
                code = self._wait(process)
            finally:
                _end(process)
            output.seek(0)
            return Ended(code, output.read().decode(errors="replace"), time.monotonic() - started)

    def _wait(self, process: subprocess.Popen[bytes]) -> int | None:
        """In short steps, since Ctrl-C brings the deadline forward from another thread."""
        while self.seconds_left > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(0.5)
        return None

    def must(self, what: str, command: Sequence[object]) -> Ended:
        ended = self.run(command)
        if ended.code is None:
            raise Stop(f"{what} ran out of time.")
        if ended.code:
            raise Stop(f"{what} failed:\n{ended.output[-3000:]}")
        return ended


def _torch_can_have_bytecode() -> bool:
    source = util.find_spec("torch").origin
    return Path(util.cache_from_source(source)).exists() or os.access(Path(source).parent, os.W_OK)


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ctrl-C first, so that it says where it was. Then end all that is left of its session."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_GRACE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def check_machine(job: str) -> None:
    if not (KIT / "python-version").is_file():
        raise Stop(f"{KIT} is missing. Run `make gpu-kit` where there is a network, and copy it here.")
    wanted = (KIT / "python-version").read_text()
    if wanted != f"{sys.version_info.major}.{sys.version_info.minor}":
        raise Stop(f"the kit is for Python {wanted}, and {sys.executable} is another. Set PYTHON to one with torch.")
    modules = EXPECTED + EXPECTED_FOR_TESTS if job == "test" else EXPECTED
    if missing := [module for module in modules if not util.find_spec(module)]:
        raise Stop(f"{sys.executable} cannot import {', '.join(missing)}. Add them to CARRIED in scripts/gpu_kit.py.")


def install(runner: Runner) -> None:
    """The wheels, the server, and this checkout in place: building a wheel of it would need a network."""
    import tomllib  # here, so that an older Python gets as far as being told that it is too old

    home = runner.python.parents[1]
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    runner.must("Installing the wheels", [*pip, "--target", packages, *(KIT / "wheels").glob("*.whl")])
    machines_own = [folder for folder in sys.path if folder in (*site.getsitepackages(), site.getusersitepackages())]
    lines = [str(ROOT), *(f"import site; site.addsitedir({folder!r})" for folder in machines_own)]
    (packages / "gpu-kit.pth").write_text("\n".join(lines))

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    record = packages / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    command = home / "bin/build-repo"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(str(runner.python))} -m repo_builder "$@"\n')
    command.chmod(0o755)
    runner.must("Unpacking Triton", [runner.python, "-c", _UNPACK, KIT / "triton.tar.zst", runner.work / "cache"])


def examine(runner: Runner, results: Results, device: str) -> None:
    """Before any build: whether the server has its libpython, its client imports, and torch can use the GPU."""
    ended = runner.run([runner.python, "-m", "repo_builder", "doctor", "--server=embedded", f"--device={device}"])
    results.say(f"```\n{ended.output.strip()}\n```\n")
    if ended.code is None:
        raise Stop("`build-repo doctor` ran out of time.")
    if ended.code:
        raise Stop(f"the embedded Triton cannot serve on the {device.upper()} here. The lines above say why.")


def run_tests(runner: Runner, results: Results, words: Sequence[str]) -> bool:
    """Each test in a process of its own, so that its result is written when it ends. True if none failed."""
    pytest = [runner.python, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider"]
    listing = runner.must("Listing the tests", [*pytest, TESTS, "--collect-only", "-q", "-k", " or ".join(words)])
    tests = [line for line in listing.output.splitlines() if line.startswith(f"{TESTS}::")]

    def run_one(test: str) -> bool:
        name = test.partition("::")[2]
        if runner.seconds_left <= 0:
            results.say(f"- OUT OF TIME, not started: {name}")
            return False
        folder = runner.work / name
        report = runner.work / f"{name}.xml"
        command = [*pytest, test, "-rA", "--tb=short", f"--basetemp={folder}", f"--junit-xml={report}"]
        ended = runner.run([*command, "-o", "tmp_path_retention_policy=all"])
        results.keep_output(name, ended)
        if ended.code != 0:
            results.keep_logs(folder)
        results.say(f"- {_verdict(ended, report)}: {name} ({ended.seconds:.0f} s)")
        return ended.code == 0

    passed = []
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // _CORES_PER_TEST)) as pool:
        try:
            for needs_to_be_alone, group in itertools.groupby(tests, key=lambda test: "memory" in test):
                run_each = map if needs_to_be_alone else pool.map  # others would change what is free on the GPU
                passed += run_each(run_one, group)
        except KeyboardInterrupt:
            runner.deadline = 0
            raise
    return all(passed)


def _verdict(ended: Ended, report: Path) -> str:
    if ended.code is None:
        return "OUT OF TIME"
    if ended.code:
        return "FAILED"
    skipped = ElementTree.parse(report).find(".//skipped")
    if skipped is not None:
        return f"skipped, since it {skipped.get('message')}"
    return "passed"


def run_benchmark(runner: Runner, results: Results, words: Sequence[str], device: str) -> bool:
    """The benchmark adds each table to the summary itself."""
    folder = runner.work / "bench"
    command = [runner.python, "-m", "benchmarks.gpu", f"--device={device}", f"--folder={folder}"]
    command += [f"--seconds={runner.seconds_left:.0f}", f"--append-to={results.summary}", *words]
    ended = runner.run(command, echo=True)
    results.keep_output("benchmark", ended)
    results.keep_logs(folder)
    if ended.code is None:
        results.say("\nOUT OF TIME: a model with no table above was not measured.")
    elif ended.code:
        results.say(f"\nFAILED:\n```\n{ended.output[-2000:]}\n```")
    return ended.code == 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="bash .gpu-kit/run",
        description=__doc__,
        epilog="Further words choose tests by a part of their names, or go to `python -m benchmarks.gpu`.",
        allow_abbrev=False,
    )
    parser.add_argument("job", choices=["test", "bench"])
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu is for a rehearsal")
    parser.add_argument("--out", type=Path, default=KIT / "results", help="for the results (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=510, help="stop after this long (default: %(default)s)")
    arguments, words = parser.parse_known_args()
    deadline = time.monotonic() + arguments.seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = Results(arguments.out.absolute(), arguments.job)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out}: {error.strerror}. Choose another --out.")
    results.say(f"# {arguments.job}, on the {arguments.device.upper()}\n")
    try:
        check_machine(arguments.job)
        with tempfile.TemporaryDirectory(prefix="gpu-kit-", ignore_cleanup_errors=True) as work:
            runner = Runner(Path(work), deadline, arguments.device)
            install(runner)
            examine(runner, results, arguments.device)
            if arguments.job == "test":
                is_whole = run_tests(runner, results, words)
            else:
                is_whole = run_benchmark(runner, results, words, arguments.device)
    except Stop as reason:
        results.say(f"STOPPED: {reason}")
        return 3
    except KeyboardInterrupt:
        results.say("INTERRUPTED")
        return 130
    print(f"\nThe results are in {results.summary.parent}.")
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
