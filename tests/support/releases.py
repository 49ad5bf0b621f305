"""Hand-made releases, promoted by the real code without the seconds that a build takes, and a steady load."""

import contextlib
import json
import signal
import tempfile
import threading
import urllib.error
import urllib.request
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from helpers import Run, scaling_graph, wait_for, write
from programs import free_ports, listens

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.cli.main import main
from repo_builder.domain import (
    Artifact,
    BuildResult,
    Candidate,
    Case,
    Reference,
    ServerInfo,
    ServingConfig,
    Signature,
    TensorSpec,
    Trial,
)
from repo_builder.errors import RepoBuilderError
from repo_builder.folders import servable_of, stamp_release
from repo_builder.folders import write as write_folder
from repo_builder.options import make_options
from repo_builder.release import promote
from repo_builder.servers.embedded import Embedded
from repo_builder.servers.server import Ports
from repo_builder.triton.client import Client
from repo_builder.workspace import Workspace

X = np.array([[1, 2, 3]], dtype=np.float32)
SERVING = ServingConfig(4)
EMBEDDED = ServerInfo("embedded", "2.51.0", 2)
ENSEMBLE = """
name: "{name}" platform: "ensemble" max_batch_size: 4
input {{ name: "x" data_type: TYPE_FP32 dims: 3 }}
output {{ name: "y" data_type: TYPE_FP32 dims: 3 }}
ensemble_scheduling {{
  step {{ model_name: "{0}" model_version: -1
    input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "t" }} }}
  step {{ model_name: "{1}" model_version: -1
    input_map {{ key: "x" value: "t" }} output_map {{ key: "y" value: "y" }} }}
}}
"""
# Right under any name but its own, so only the check after the swap can catch it.
TWO_FACED = """
import numpy as np, triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.factor = np.float32(-1 if args["model_name"] == "m" else FACTOR)

    def execute(self, requests):
        inputs = [np.from_dlpack(pb.get_input_tensor_by_name(request, "x")) for request in requests]
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", x * self.factor)]) for x in inputs]
"""


def workspace(name="m"):
    return Workspace(Path("model_repository").absolute(), name)


def _write_artifact(folder, kind, factor, output):
    folder.mkdir(parents=True)
    if kind == "torchscript":
        import torch

        layer = torch.nn.Linear(3, 3, bias=False)
        layer.weight.data = torch.eye(3) * factor
        torch.jit.trace(layer, torch.ones(1, 3)).save(str(folder / "model.pt"))
    elif kind == "python":
        write(folder / "model.py", TWO_FACED.replace("FACTOR", str(factor)))
    elif kind == "failing":
        write(folder / "model.py", "class TritonPythonModel:\n    def execute(self, requests): 1 / 0\n")
    elif kind == "onnx with data":
        (folder / "model.onnx").mkdir()
        (folder / "empty").touch()
        graph = onnx.load(path := scaling_graph(folder / "model.onnx" / "model.onnx", factor))
        graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2_000_000, np.float32), "ballast"))
        onnx.save(graph, path, save_as_external_data=True, location="weights.data")
    elif factor is None:
        (folder / "model.onnx").write_bytes(b"not a graph")
    else:
        scaling_graph(folder / "model.onnx", factor, names=("x", output))


def release(
    factor,
    *,
    kind="onnx",
    native=None,
    steps=None,
    name="m",
    output="y",
    server=EMBEDDED,
    precision="fp32",
    adopted=None,
    **options,
):
    """Promote y = x * factor, with the saved answers x * native. A factor of None makes a file that cannot load.

    With `steps`, two factors, it is an ensemble of those. With `adopted`, further files by their paths, it keeps its
    version number.
    """
    inputs, outputs = ((TensorSpec(tensor, "float32", (-1, 3)),) for tensor in ("x", output))
    backend = "python" if kind == "failing" else kind.split()[0]
    signature = Signature(inputs, outputs, {}, 4, "by construction")
    trial = Trial(SERVING, 8, 100.0, (90.0, 110.0), 1.0, 2.0, (100.0,), 100, 1.0)
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        scratch = Path(temporary).absolute()

        def model(folder, factor):
            _write_artifact(scratch / "files" / folder, kind, factor, output)
            artifact = Artifact(scratch / "files" / folder, inputs, outputs, device=server.device)
            candidate = Candidate(f"{backend}-{precision}", backend, precision, artifact=artifact, trial=trial)
            write_folder(servable_of(candidate, signature, SERVING, [{"x": X}]), scratch / folder)
            return candidate

        names = [f"{name}.{int(f or 0):08x}.{role}" for f, role in zip(steps or (), ("pre", "model"), strict=False)]
        if steps:
            *_, winner = map(model, names, steps)
            write(scratch / name / "1" / "ensemble.txt", "An ensemble needs a version folder.")
            write(scratch / name / "config.pbtxt", ENSEMBLE.format(*names, name=name))
        else:
            winner = model(name, factor)
        for path, text in (adopted or {}).items():
            write(scratch / name / path, text)
        stamp_release(scratch / name)

        store, cases = CaseStore(scratch), [Case(f"sample-{n}", "sample", f"sample {n}", 1, ((1, 3),)) for n in (1, 2)]
        for number, case in enumerate(cases, 1):
            store.save(case, {"x": X * number}, {output: X * number * np.float32(native or factor or 1)})
        reference = Reference("onnx", signature, tuple(cases), {output: 1.0}, "float32", 4)
        settings = make_options({"name": name, **options})
        result = BuildResult(name, settings.output, server_info=server, options=settings, reference=reference)
        gate = Gate.of(reference, store, settings)
        result = replace(result, kept_versions=(1,) if adopted else ())
        return promote.promote(scratch / name, [scratch / s for s in names], winner, result, gate, workspace(name))


def run(capfd, *words):
    """A command with --json, in this process."""

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    capfd.readouterr()
    try:
        code = main([*map(str, words), "--json"])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return Run(code, *capfd.readouterr())


@contextlib.contextmanager
def triton_in_mode(repository, *arguments):
    """A Triton with just these arguments, as somebody else would start it. Gives its gRPC and HTTP addresses."""
    if isinstance(repository, Path):
        repository.mkdir(exist_ok=True)
    ports, log = Ports("127.0.0.1", *free_ports(2)), Path("triton.log")
    with log.open("wb") as file, Embedded().launch(repository, ports, list(arguments), file) as process:
        wait_for(lambda: (listens(ports.grpc) and listens(ports.http)) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield f"127.0.0.1:{ports.grpc}", f"http://127.0.0.1:{ports.http}"


def factor_served(client, name="m"):
    [answer] = client.model(name)({"x": X}).values()
    return float(answer[0, 0])


def status(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


@contextlib.contextmanager
def steady_load(url, name="m", pause=0.015):
    """Counts the outcomes of requests from three clients: the factor that an answer has, or an error's text."""
    outcomes, done = [], threading.Event()

    def ask():
        with contextlib.closing(Client(url)) as client:
            for _ in range(200_000):
                try:
                    y = client.infer(name, "", {"x": X}).as_numpy("y")
                    outcomes.append(float(y[0, 0]) if np.array_equal(y, X * y[0, 0]) else json.dumps(y.tolist()))
                except RepoBuilderError as error:
                    outcomes.append(str(error))
                if done.wait(pause):
                    return

    threads, counts = [threading.Thread(target=ask) for _ in range(3)], Counter()
    for thread in threads:
        thread.start()
    try:
        yield counts
    finally:
        done.set()
        for thread in threads:
            thread.join()
        counts.update(outcomes)
