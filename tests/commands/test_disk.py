"""What a build leaves on the disk, and `clean`."""

from pathlib import Path

import numpy as np
import pytest
from helpers import DOUBLE, UNPROBED, build_cli, cli, write

from repo_builder.system import deltas, files

WIDE = """
import torch

def get_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 3000), torch.nn.Linear(3000, 3000), torch.nn.Linear(3000, 2))

def get_dataloader():
    return list(torch.linspace(0, 1, 96).reshape(3, 2, 2, 8))
"""
BOTH = [Path("model_repository"), Path(".build-repo")]


@pytest.mark.slow
def test_a_build_leaves_under_three_times_its_weights_and_all_that_later_commands_need():
    words = write("m.py", WIDE), UNPROBED, "--only=onnx-legacy-fp32,torchscript-trace-fp32,python-fp32"
    run = build_cli(*words, "--timed-runs=1")
    assert run.code == 0, run.stderr
    assert files.size_on_disk(BOTH) < 3 * 4 * 3000 * 3000
    assert sorted(cli("pack", "--output-path=m.zip", "--json").json["candidates"]) == sorted(run.candidates)
    compared = cli("compare", "--concurrency=1", "--interval=0.2", "--json")
    assert {point["candidate"] for point in compared.json["points"]} == run.candidates.keys(), compared.stderr
    again = build_cli(*words, "--timed-runs=2", "--no-promote")
    assert all("from the cache" in Path(candidate["log"]).read_text() for candidate in again.candidates.values())
    assert {candidate["status"] for candidate in again.candidates.values()} == {"passed"}


@pytest.mark.unit
def test_a_packed_file_takes_little_room_and_needs_nothing_outside_its_folder():
    shared, more = (np.random.default_rng(seed).bytes(2 << 20) for seed in (0, 1))
    contents = {"first": b"head" + shared, "a/second": more + shared, "b/third": shared + b"between" + more}
    for name, content in contents.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    third = deltas.pack(Path("b/third"), deltas.pack(Path("a/second"), Path("first")))
    assert (third / "2").stat().st_size < 20_000
    Path("first").unlink()
    deltas.unpack_tree(Path("b"), Path("whole"))
    assert [path.read_bytes() for path in Path("whole").iterdir()] == [contents["b/third"]]


def test_clean_says_what_it_frees_and_touches_no_release():
    model = write("m.py", DOUBLE)
    for factor in (2, 3):
        assert build_cli(model, UNPROBED, "--factor", factor).code == 0
    home = Path(".build-repo/model_repository")
    write(home / "m/builds/stopped/cases/big", "x" * 1000)
    write(home / "m/replaced/theirs/model.py", "hand-written")
    kept = [Path("model_repository"), home / "m/releases", home / "m/replaced"]
    hashes, size = list(map(files.hashes, kept)), files.size_on_disk(BOTH)

    planned = cli("clean", "--dry-run", "--json").json
    assert files.size_on_disk(BOTH) == size
    assert (
        cli("clean", "--json").json["freed_bytes"] == planned["freed_bytes"] == size - files.size_on_disk(BOTH) > 1000
    )
    assert cli("pack", "--output-path=m.zip").code == 0
    assert "the last build of m" in cli("clean", "--builds").stdout
    assert (list(map(files.hashes, kept)), list(home.glob("m/builds/*"))) == (hashes, [])
    assert "no build of m is recorded" in cli("pack", "--output-path=m.zip").stderr
    assert (cli("rollback").code, cli("clean", "--name=other").code, cli("clean", "elsewhere").code) == (0, 2, 2)
