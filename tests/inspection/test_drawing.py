"""Which rows of a long file become the samples."""

import itertools
import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import inspect, write
from sample_reading import frame_of, model_with_samples, read, seen

from repo_builder.accuracy import lossy
from repo_builder.inspection.loading.sample_files import drawing
from repo_builder.inspection.loading.sample_files.drawing import Quota, draw
from repo_builder.interfaces import Input
from repo_builder.options import make_options

pytestmark = pytest.mark.unit
NUMBER = (Input("n", "int64", (-1,)),)


def saved(count, kinds):
    """The same rows in each format that has labels."""
    frame = pd.DataFrame({"n": range(count), "kind": kinds})
    frame.to_csv("a.csv", index=False)
    Path("a.tsv").write_text("Our rows\n\n" + frame.to_csv(sep="\t", lineterminator="\r\n\r\n"))
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_json("a.json", orient="records")
    frame.to_parquet("a.parquet", row_group_size=7)
    np.savez_compressed("a.npz", n=np.arange(count), kind=np.array(kinds))
    return "a.csv", "a.tsv", "a.jsonl", "a.json", "a.parquet", "a.npz"


@pytest.mark.parametrize("total", [1, 19, 20, 21, 39, 40, 41, 81, 1000, 1281, 2559])
def test_no_stretch_of_a_file_is_passed_over(total):
    drawn, counted = draw(range(total), Quota(20))
    assert (len(drawn), counted, drawn) == (min(20, total), total, sorted(set(drawn)))
    longest_gap = max(after - before - 1 for before, after in itertools.pairwise([-1, *drawn, total]))
    assert longest_gap < 4 * total / 20


def test_the_choice_is_the_same_however_the_rows_were_saved():
    wanted, _ = draw(range(1000), Quota(20))
    np.save("a.npy", np.arange(1000))
    Path("a.txt").write_text("\n\n".join(map(str, range(1000))))
    for name in (*saved(1000, ["cat"] * 1000), "a.npy", "a.txt"):
        assert seen(name, None, NUMBER, max_samples=20) == wanted, name
    matrix = np.arange(6000).reshape(1000, 2, 3)
    np.save("b.npy", np.asfortranarray(matrix.astype(">i8")))
    assert seen("b.npy", None, (Input("x"),), max_samples=20) == matrix[wanted].tolist()


@pytest.mark.parametrize("rows", [1, 2])
def test_every_label_is_drawn_however_rare(rows):
    kinds = ["cat"] * 601 + ["yak"] + ["dog"] * 397 + ["emu"]
    choices = []
    for name in saved(1000, kinds):
        drawn = read(name, None, NUMBER, rows=rows, max_samples=6, label="kind")
        numbers = [number for _, sample, _ in drawn for number in sample["n"].tolist()]
        labels = [label for _, _, own in drawn for label in own.tolist()]
        assert (set(labels), labels) == (set(kinds), [kinds[number] for number in numbers]), name
        choices.append(numbers)
    assert choices == [sorted(choices[0])] * len(choices)
    assert len(choices[0]) == 6 * rows


def test_labels_that_are_no_classes_change_nothing():
    assert draw(range(1000), Quota(20), label_of=float) == draw(range(1000), Quota(20))


def test_a_folder_gives_each_class_and_any_of_its_files():
    for kind, count in {"cat": 60, "dog": 1, "emu": 30}.items():
        Path("photos", kind).mkdir(parents=True)
        for number in range(count):
            Path("photos", kind, f"{number:02}.png").write_text(f"{kind} {number}")
    Path("photos/emu").rename("elsewhere")
    Path("photos/emu").symlink_to(Path("elsewhere").absolute())
    Path("photos/cat/loop").symlink_to(Path("photos").absolute())
    drawn = read("photos", None, (), lambda image: 0, max_samples=8)
    assert [label.item() for _, _, label in drawn][:3] == ["cat", "dog", "emu"]
    assert len(drawn) == 8
    assert max(int(sample["image"][0].split()[1]) for _, sample, _ in drawn) > 30


def test_drawn_parquet_rows_keep_their_pandas_types():
    numbers = np.arange(1000)
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(np.where(numbers < 500, "cat", "dog"), ["dog", "yak", "cat"], ordered=True),
            "day": pd.date_range("2024-01-01", periods=1000, tz="Europe/Oslo"),
            "n": pd.array(numbers, "Int32"),
        }
    )
    frame.to_parquet("a.parquet", row_group_size=64)
    wanted, _ = draw(range(1000), Quota(20))
    got = frame_of("a.parquet", max_samples=20)
    pd.testing.assert_frame_equal(got, frame.iloc[wanted].set_axis([f"row {n + 1} of a.parquet" for n in wanted]))


def test_neighbours_stay_together_in_a_fixed_batch_and_for_a_model_with_state():
    np.save("a.npy", np.arange(1000))
    batches = np.reshape(seen("a.npy", None, (Input("n", "int64", (4,)),), max_samples=10), (10, 4))
    steps = np.reshape(seen("a.npy", None, NUMBER, max_samples=32, state=["h=h"]), (4, 8))
    for runs in (batches, steps):
        assert (np.diff(runs) == 1).all()
        assert runs[-1, 0] >= 700


@pytest.mark.parametrize(("streams", "length", "kept"), [(100, 5, 5), (2, 500, 10)])
def test_streams_are_drawn_whole_or_from_their_start(streams, length, kept):
    data = [[{"n": [1000 * stream + step]} for step in range(length)] for stream in range(streams)]
    drawn = np.reshape(seen("a.json", json.dumps({"data": data}), NUMBER, max_samples=20), (-1, kept))
    assert (drawn % 1000 == np.arange(kept)).all()
    assert drawn[-1, 0] // 1000 >= streams // 2


def test_rows_that_are_whole_batches_come_from_the_whole_file_too():
    np.save("a.npy", np.arange(1000).repeat(8).reshape(1000, 4, 2))
    loaded_model = model_with_samples("a.npy", None, (Input("x", "int64", (4, 2)),), max_samples=10)
    firsts = [sample["x"][0, 0] for _, sample, _ in loaded_model.samples.loader]
    assert (len(firsts), firsts[-1] > 700) == (10, True)
    assert loaded_model.notes[0].startswith("10 of the 1,000 rows of a.npy are used")


def test_rows_too_large_to_hold_are_fewer_and_still_from_the_whole_file(monkeypatch):
    monkeypatch.setattr(drawing, "MAX_BYTES", 80)
    np.save("a.npy", np.arange(1000))
    drawn = seen("a.npy", None, NUMBER)
    assert (len(drawn), drawn[-1] > 700) == (10, True)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.npy"])
def test_a_long_file_is_not_held_in_memory(name):
    row = np.arange(1000, 1050)
    np.save("a.npy", np.tile(row, (20_000, 1)))
    Path("a.csv").write_text((",".join(map(str, row)) + "\n") * 20_000)
    Path("a.jsonl").write_text(f"{row.tolist()}\n" * 20_000)
    tracemalloc.start()
    try:
        assert len(read(name, None, (Input("x", "int64", (-1, 50)),), max_samples=4)) == 4
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < Path(name).stat().st_size / 2


def test_the_samples_that_fit_int8_are_not_only_the_first_classes():
    tuning = lossy.tuning_samples(SimpleNamespace(samples=range(200)))
    assert {number // 50 for number in tuning[:16]} == {0, 1, 2, 3}


def test_the_reference_has_every_class_of_a_sorted_file_and_says_what_it_left_out():
    lines = [f"{kind} number {number}" for kind in ("cat", "dog") for number in range(500)]
    rows = write("rows.csv", "\n".join(["text", *lines]))
    reference, store = inspect("def get_model(): return lambda text: text", dataloader=rows, max_samples=10)
    kinds = [store.inputs(case)["text"][0][:3] for case in reference.samples]
    assert 4 <= kinds.count(b"cat") <= 6
    assert len(kinds) == 10
    assert [note for note in reference.notes if "samples" in note] == [
        "10 of the 1,000 rows of rows.csv are used, drawn from all over it; --max-samples raises that, up to 2 GiB."
    ]


def test_a_sorted_dataframe_gives_rows_of_every_class():
    frame = pd.DataFrame({"kind": sorted("abcd" * 500)})
    drawn = drawing.from_frame(frame, make_options({"name": "m", "max_samples": 20}))
    assert (len(drawn), "".join(drawn["kind"][:20].unique())) == (21, "abcd")
