import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import building, estimators, native, serving, splitting
from repo_builder.system import machine

PARTS = {
    "serving": serving.models,
    "ensemble": serving.ensemble,
    "trees": estimators.trees,
    "split": splitting.models,
    "native": native.winners,
    "memory": building.memory,
    "samples": building.samples,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)} (default: all)")
parser.add_argument(
    "--models", default=",".join(serving.MODELS), help="for `serving` and `native` (default: %(default)s)"
)
parser.add_argument("--rounds", type=int, default=8, help="interleaved rounds (default: %(default)s)")
parser.add_argument("--triton-dir", type=os.path.abspath, help="for `native`: a Triton with NVIDIA's backends")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - PARTS.keys() or set(arguments.models.split(",")) - serving.MODELS.keys():
    parser.error(f"there is no {min(unknown)}")
if arguments.rounds < 3:
    parser.error("an interval needs 3 rounds or more")

print(f"{machine.cpu_name()}, {machine.cpu_count()} cores", flush=True)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for part in arguments.parts or PARTS:
        PARTS[part](Path(folder, part), arguments)
