"""What a build promotes on a GPU, beside eager PyTorch behind Triton at batch 8, and beside its own graph in process.

The models have random weights, so nothing is downloaded. Several are built side by side to save time, and their
searches then share the GPU: name one model to give it the GPU alone. Only one thing runs while rates are measured.
"""

import argparse
import contextlib
import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import partial
from importlib import metadata, util
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import MODELS, table
from repo_builder import kinds
from repo_builder.accuracy.gate import gates_of
from repo_builder.backends import BACKENDS
from repo_builder.backends.onnx import ragged
from repo_builder.commands import leftovers
from repo_builder.domain import ServingConfig
from repo_builder.errors import RepoBuilderError
from repo_builder.lab.lab import Lab
from repo_builder.options import make_options
from repo_builder.runtime.rows import join
from repo_builder.servers.choice import choose_launcher
from repo_builder.servers.server import NO_USAGE_DATA
from repo_builder.system import machine
from repo_builder.system.processes import Guarded
from repo_builder.tuning import load
from repo_builder.workspace import Workspace

NAMES = ("encoder", "resnet", "decoder")
EAGER = ServingConfig(8, instances=1, threads=0)  # 0 threads leaves torch's default
TARGETS = {"eager": 3, "in process": 0.9}
TOKENS = 32  # that a decoder writes for each request
WINDOW = 1.5  # seconds
SECONDS_TO_MEASURE = 55  # about what each model needs after its build
TORCH_DEVICES = {"gpu": "cuda", "cpu": "cpu"}
SEARCH_SECONDS = {"gpu": 40, "cpu": 3}


def build(names, folder, arguments):
    """Build these models side by side. For each that promoted nothing, say why."""
    flags = [f"--device={arguments.device}", f"--server={arguments.server}"]
    flags.append(f"--time-budget={SEARCH_SECONDS[arguments.device]}")
    if arguments.min_cosine:
        flags.append(f"--min-cosine={arguments.min_cosine}")
    if arguments.backends:
        flags.append(f"--backends={arguments.backends}")
    if arguments.device == "cpu":
        flags += ["--small", "true"]
    deadline = time.monotonic() + arguments.seconds - SECONDS_TO_MEASURE * len(names)
    faults = {}
    with contextlib.ExitStack() as stack:
        builds = {}
        for name in names:
            (folder / name).mkdir(parents=True, exist_ok=True)
            command = [sys.executable, "-m", "repo_builder", "--model", MODELS / f"{name}.py", "--name=m", *flags]
            log = stack.enter_context((folder / name / "build.log").open("wb"))
            builds[name] = stack.enter_context(Guarded(command, output=log, cwd=folder / name, grace=3))
        for name, process in builds.items():
            try:
                code = process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                faults[name] = "its build ran out of time. Name it alone, or name fewer --backends"
                continue
            if code:
                last_lines = (folder / name / "build.log").read_text(errors="replace").splitlines()[-3:]
                faults[name] = f"its build exited with status {code}: {' '.join(last_lines)}"
    return faults


def served_rate(lab, candidate, config, requests, clients, generators):
    with lab.serving(candidate, config) as model:
        return load.measure(model, requests, clients, WINDOW, 10 * WINDOW, generators.needed_for(clients)).throughput


def local_rate(run, batches):
    """`run` answers one batch, and gives how many samples or tokens that was. Each is run at least once."""
    done = 0
    started = time.perf_counter()
    while not done or time.perf_counter() - started < WINDOW:
        done += sum(map(run, batches))
    return done / (time.perf_counter() - started)


def best_local_rate(run, batches_of, sizes):
    """A function that times `run` at the fastest of these batch sizes."""
    timers = []
    for size in sizes:
        batches = batches_of(size)
        for batch in batches * 3:  # TorchScript compiles on its first calls
            run(batch)
        timers.append(partial(local_rate, run, batches))
    return max(timers, key=lambda timer: timer())


def merged(requests, clients, size, *, pads):
    """The requests of this many clients, in the fewest batches of this size that Triton's batcher could make."""
    in_flight = list(itertools.islice(itertools.cycle(requests), max(clients, len(requests))))
    if pads:  # a ragged graph takes any lengths together, and skips the padding
        longest = max(array.shape[1] for request in requests for array in request.values())
        in_flight = [
            {name: np.pad(array, [(0, 0), (0, longest - array.shape[1])]) for name, array in request.items()}
            for request in in_flight
        ]
    by_shape = {}
    for request in in_flight:
        by_shape.setdefault(tuple(array.shape for array in request.values()), []).append(request)
    return [join(alike[start : start + size]) for alike in by_shape.values() for start in range(0, len(alike), size)]


def model_file(name):
    return importlib.import_module(f"benchmarks.models.{name}")


def network_in_process(name, result, requests):
    """The promoted graph with no server, from arrays on the host to arrays on the host."""
    import torch

    winner = result.winner
    device = result.server_info.device
    if load_graph := BACKENDS[winner.backend].in_process.load:
        answer, loaded_on = load_graph(winner.artifact, machine.cpu_count())
        if loaded_on != device:
            return None
    elif winner.name == "python-fp32":
        place = TORCH_DEVICES[device]
        model = model_file(name).get_model(small=device == "cpu").to(place)

        @torch.inference_mode()
        @torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # as in the server
        def answer(batch):
            output = model(**{key: torch.from_numpy(array).to(place) for key, array in batch.items()})
            return getattr(output, "logits", output).cpu()
    else:
        return None

    def run(batch):
        answer(batch)
        return len(next(iter(batch.values())))

    pads = winner.backend == "onnx" and ragged.is_ragged(winner.artifact)
    batches_of = partial(merged, requests, winner.trial.clients, pads=pads)
    largest = winner.trial.config.max_batch_size or 1
    return best_local_rate(run, batches_of, {min(8, largest), largest})


def decoder_in_process(name, result, requests):
    """transformers' `generate` with no server, if that is the engine that was promoted."""
    if result.winner.name != "python-fp32":
        return None
    place = TORCH_DEVICES[result.server_info.device]
    model, tokenizer = model_file(name).get_model(small=place == "cpu")
    model.to(place)
    prompts = model_file(name).get_dataloader()

    def run(batch):
        inputs = tokenizer(batch, return_tensors="pt", padding=True, padding_side="left").to(place)
        written = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        return int((written != tokenizer.eos_token_id).sum())

    def batches_of(size):
        return [list(itertools.islice(itertools.cycle(prompts), size))]

    return best_local_rate(run, batches_of, [result.winner.trial.clients])


def with_batches_of_8(result, folder):
    """A text generator's engine makes its batches, not Triton, and takes their limit from a config parameter."""
    file = folder / "eager.pbtxt"
    file.write_text('parameters { key: "max_requests" value { string_value: "8" } }')
    config = make_options({"name": "m", "config": [file]}).config
    return replace(result, options=replace(result.options, config=config))


def measure(name, folder, launcher, rounds):
    """One column of the table."""
    result = Workspace(folder / "model_repository", "m").last_build()
    with contextlib.ExitStack() as stack:
        result = replace(result, candidates=tuple(stack.enter_context(leftovers.unpacked(result, result.candidates))))
        winner = result.winner
        requests = kinds.workload(gates_of(result)[1])
        generates = result.reference.signature.generates
        if generates:
            requests = [request | {"max_tokens": np.array([TOKENS], np.int32)} for request in requests]
        generators = stack.enter_context(load.Generators(launcher.info.cpus, 120))

        def served(build, candidate, config):
            """On a server of its own, so that it stays loaded while the others have their turns."""
            lab = stack.enter_context(Lab(launcher, Path(tempfile.mkdtemp(dir=folder)), build))
            timer = partial(served_rate, lab, candidate, config, requests, winner.trial.clients, generators)
            timer()  # loads it and warms it up
            return timer

        timers = {"promoted": served(result, winner, winner.trial.config)}
        for candidate in result.candidates:
            if candidate.name != "python-fp32" or not candidate.passing:
                continue
            if generates:
                timers["eager"] = served(with_batches_of_8(result, folder), candidate, replace(EAGER, max_batch_size=0))
            else:
                timers["eager"] = served(result, candidate, EAGER)
        in_process = decoder_in_process if generates else network_in_process
        if timer := in_process(name, result, requests):
            timers["in process"] = timer
        rates = interleaved(timers, rounds)
    return cells(result, rates, "tokens/s" if generates else "samples/s")


def cells(result, rates, unit):
    trial = result.winner.trial
    column = {"promoted": f"{result.promoted}; {trial.config_in_words}; {trial.clients} clients"}
    for timed, values in rates.items():
        column[f"{timed}, {unit}"] = f"{geometric_mean(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"
    for baseline, target in TARGETS.items():
        row = f"promoted over {baseline} (target {target})"
        column[row] = "not measured: it cannot run here"
        if baseline in rates:
            column[row] = Ratio.of(rates["promoted"], rates[baseline])
    column["build"] = f"{result.seconds:.0f} s"
    for note in result.notes:
        if note.startswith("fp16 "):
            column["the build's advice"] = note
    return column


def heading(server, names, arguments):
    hardware = f"{machine.cpu_name()}, {server.cpus} cores"
    if server.device == "gpu":
        hardware = f"{server.gpus} x {server.gpu} ({server.gpu_memory_mb} MiB); {hardware}"
    gate = f"--min-cosine {arguments.min_cosine}" if arguments.min_cosine else "the default gate"
    lines = [f"{hardware}; the {server.kind} Triton {server.version}; torch {metadata.version('torch')}; {gate}."]
    if server.device == "cpu":
        lines.append("A rehearsal on the CPU, with small models: these figures say nothing about a GPU.")
    if len(names) > 1:
        lines.append("The models are built side by side, so their searches share the machine.")
    lines += [f"Skipped: {reason}." for reason in server.missing_backends.values()]
    return "\n".join(lines)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu rehearses with small models")
    parser.add_argument("--server", default="auto", help="as for a build")
    parser.add_argument("--backends", help="as for a build")
    parser.add_argument("--min-cosine", type=float, help="as for a build (default: full precision only)")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=7200, help="give up on builds that leave no time to measure")
    parser.add_argument("--folder", type=Path, default=Path(".build-repo/bench-gpu"), help="where to build")
    parser.add_argument("--append-to", type=Path, default=Path(os.devnull), help="a file that also gets each table")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(NAMES):
        parser.error(f"there is no {min(unknown)}")
    if arguments.rounds < 3:
        parser.error("an interval needs 3 rounds or more")
    return arguments


def main():
    arguments = parse_arguments()
    names = list(dict.fromkeys(arguments.models or NAMES))
    folder = arguments.folder.absolute()
    os.environ.update(machine.BRIEF_SPINNING | NO_USAGE_DATA | os.environ)  # for what runs here, as in the server

    def say(text):
        with arguments.append_to.open("a", encoding="utf-8") as file:
            print(text, file=file)
        print(text, flush=True)

    if not util.find_spec("transformers"):
        say(f"Skipped {', '.join(names)}: they need transformers.")
        return 3
    try:
        launcher = choose_launcher(make_options({"name": "m", "device": arguments.device, "server": arguments.server}))
    except RepoBuilderError as error:
        say(str(error))
        return 3
    say(heading(launcher.info, names, arguments))
    faults = build(names, folder, arguments)
    for name in names:
        if name not in faults:
            try:
                say(table({name: measure(name, folder / name, launcher, arguments.rounds)}))
            except Exception as error:  # the others are still worth their time
                traceback.print_exc()
                faults[name] = f"{type(error).__name__}: {error}"
        if name in faults:
            say(f"\n{name} was not measured: {faults[name]}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
