"""Run our code in a fork of a process that has made its imports, which are a third of a small build's work.

All that a command then starts is new: its worker, its Triton and their imports.
"""

import contextlib
import importlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from repo_builder.accuracy.gate import gates_of
from repo_builder.cli.main import main
from repo_builder.conversion import making, plan
from repo_builder.domain import BuildResult, ServerInfo
from repo_builder.inspection.loading import loading
from repo_builder.inspection.services import chain
from repo_builder.interfaces import Job
from repo_builder.options import make_options
from repo_builder.report import drawing, plots
from repo_builder.runtime.loading import lasting_objects
from repo_builder.system import templating
from repo_builder.system.cache import Cache

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


def _warm_up():
    for module in ("api", "cli.summary", "cli.terminal", "commands.check", "backends.onnx", "backends.python"):
        importlib.import_module(f"repo_builder.{module}")
    for template in templating._environment().list_templates(["j2"]):
        templating._environment().get_template(template)
    series = plots.Series("a", plots.Style("red"), ((1, 1),))
    drawing.svg(plots.Plot("k", "", "", plots.Axis("x"), plots.Axis("y"), (series,)), None)


if "multiprocessing.forkserver" in sys.orig_argv[-1]:
    with lasting_objects():
        _warm_up()


def start_server():
    """It changes the environment for a moment, so call it before any test has started a thread."""
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent)):  # it preloads without our sys.path
        forkserver.ensure_running()


def _move_to(cwd, environment):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again
    multiprocessing.set_start_method(None, force=True)


@contextlib.contextmanager
def _pool_of_one():
    """It stands in for a build's worker, but ends with no exit handlers. So it gets a TMPDIR that we remove."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "TMPDIR": folder}
        with ProcessPoolExecutor(1, _CONTEXT, _move_to, (Path.cwd(), environment)) as pool:
            yield pool


def _command(words, cwd, environment, outputs):
    _move_to(cwd, environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.exit(main(words))


def command(words, cwd, timeout):
    """The exit code, standard output and standard error of `build-repo` with these words."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_command, args=(words, cwd, dict(os.environ), outputs))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"build-repo took over {timeout} s"
        finally:
            process.kill()
        return process.exitcode, *(path.read_text() for path in outputs)


def _inspection(path, options, folder):
    return chain.inspect_all(loading.load(path, options), options, folder).reference


def _conversion(path, options, folder):
    loaded = loading.load(path, options)
    inspected, server, done = chain.inspect_all(loaded, options, folder), ServerInfo("embedded", "", 1), []
    gate, _ = gates_of(
        BuildResult("m", folder, options=options, reference=inspected.reference, chain=inspected.chain, folder=folder)
    )
    job = Job(inspected.network, None, gate, options, server, folder / "candidates", folder)
    for number in range(plan.rounds() if options.only else 2):
        attempts = [a for a in plan.plan_round(number, done, gate.reference, options, server) if a.candidate.passing]
        done += making.convert(job, attempts, Cache(folder / "cache", None))
    return gate, {candidate.name: candidate for candidate in done}


def _converted_in(cwd, *arguments):
    os.chdir(cwd)
    return _conversion(*arguments)


@contextlib.contextmanager
def converter():
    """Inspects, converts and checks models with no server. They share a process, and so their framework's import."""
    with _pool_of_one() as pool:

        def convert(path, **options):
            settings = make_options({"name": "m", "backends": "onnx", **options})
            return pool.submit(
                _converted_in, Path.cwd(), path, settings, Path(tempfile.mkdtemp(dir=Path.cwd()))
            ).result()

        yield convert


def inspection(path, options, folder):
    """What a build's worker would learn from this model file."""
    with _pool_of_one() as pool:
        return pool.submit(_inspection, path, options, folder).result()
