import argparse
import os
import shutil
from pathlib import Path

from benchmarks import (
    building,
    chat,
    embeddings,
    estimators,
    front,
    generation,
    guards,
    native,
    projects,
    repositories,
    serving,
    splitting,
)
from repo_builder.system import files, machine
from repo_builder.system.cache import key_of

PARTS = {
    "split": splitting.models,
    "cold": building.cold,
    "serving": serving.models,
    "lengths": serving.lengths,
    "memory": building.memory,
    "project": projects.rebuild,
    "generation": generation.models,
    "ensemble": serving.ensemble,
    "trees": estimators.trees,
    "native": native.winners,
    "samples": building.samples,
    "guards": guards.models,
    "repositories": repositories.adopted,
    "chat": chat.loads,
    "embeddings": embeddings.by_text,
    "api": front.overhead,
}


def _absolute(text):
    return Path(text).absolute()


parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)} (default: all)")
parser.add_argument("--models", default=",".join(serving.MODELS), help="for `serving` (default: %(default)s)")
parser.add_argument("--retrained", default=",".join(building.RETRAINED), help="for `cold` (default: %(default)s)")
parser.add_argument("--rounds", type=int, default=4, help="interleaved rounds (default: %(default)s)")
parser.add_argument("--afresh", action="store_true", help="do not go on from an earlier run of the same code")
parser.add_argument("--triton-dir", type=os.path.abspath, help="for `native` and `guards`: one with NVIDIA's backends")
parser.add_argument("--builds", type=_absolute, help="for `chat` and `embeddings`: keep their builds here, or use them")
parser.add_argument("--llama-server", type=os.path.abspath, help="for `chat`: llama.cpp's server, compiled here")
parser.add_argument("--gguf-dir", type=os.path.abspath, help="for --llama-server: has f32.gguf and q8_0.gguf")
parser.add_argument("--infinity", type=os.path.abspath, help="for `embeddings`: the program infinity_emb")
parser.add_argument("--answers", type=_absolute, help="for `api`: a repository of examples/answers that is built")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - PARTS.keys() or set(arguments.models.split(",")) - serving.MODELS.keys():
    parser.error(f"there is no {min(unknown)}")
if arguments.rounds < 3:
    parser.error("an interval needs 3 rounds or more")

print(f"{machine.cpu_name()}, {machine.cpu_count()} cores", flush=True)
root = Path(__file__).parents[1]
code = [files.sha256(path) for path in sorted((root / "repo_builder").rglob("*.py"))]
folder = root / ".build-repo/bench" / key_of(code, machine.cpu_name(), arguments.rounds)[:12]
for old in folder.parent.glob("*"):
    if arguments.afresh or old != folder:
        shutil.rmtree(old)
folder.mkdir(parents=True, exist_ok=True)
os.chdir(folder)
for part in arguments.parts or PARTS:
    PARTS[part](folder / part, arguments)
