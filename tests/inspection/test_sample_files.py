import base64
import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from repo_builder.errors import UsageError
from repo_builder.inspection import sample_files
from repo_builder.interfaces import Input, Subject
from repo_builder.options import make_options
from repo_builder.sources import function

pytestmark = pytest.mark.unit
COLUMNS = (Input("age", "number", (-1,)), Input("fee", "number", (-1,)), Input("city", "str", (-1,)))
MATRIX = (Input("x", "float32", (-1, 2)),)
CLEAN = "age,fee,city\n31,1.5,São Paulo\n40,,007\n"
WANTED = [{"age": [31.0], "fee": [1.5], "city": ["São Paulo"]}, {"age": [40.0], "fee": [np.nan], "city": ["007"]}]


def read(name, content=None, inputs=COLUMNS, model=lambda **_: None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    subject = Subject(model, function.SOURCE, (), inputs=inputs)
    return list(sample_files.readings(Path(name), subject, make_options({"name": "m", **options}))[0].loader)


def samples(*args, **kwargs):
    return [sample for _, sample, _ in read(*args, **kwargs)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "age;fee;city\n31;1,5;São Paulo \n;;\n\n40;;007\n",
        "sep=;\nCustomers, by city;;\n\nCITY ; Age;id;fee\nSão Paulo;31;a;1,50\n007;40;b;#N/A\n",
        "\tage\tfee\tcity\t\n0\t31\t1.5\tSão Paulo\t\n1\t40.0\tNA\t007\t",
        '"age", "fee", "city"\r"31", "1,5", "São Paulo"\r"40", "", "007"\r',
    ],
)
def test_a_table_is_read_alike_however_it_was_saved(text):
    np.testing.assert_equal(samples("rows.CSV", text), WANTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\nforty,2,Oslo\n", "row 5 of rows.csv, column age: 'forty' is not a number"),
        ('age,fee,city\n31,"1,234",Oslo\n', "row 2 of rows.csv, column fee: '1,234' may have a decimal mark or"),
        (CLEAN + "1,2,Paris, Texas\n", "row 4 of rows.csv has 4 cells, and row 1 has 3"),
        ("age,city\n31,Oslo\n", "has no fee, which the model takes. It has: age, city"),
        ("age,fee,age,city\n1,2,3,a\n", "two columns named age"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("age,fee,city\n", "holds no samples"),
    ],
)
def test_a_fault_in_a_table_is_named(content, message):
    with pytest.raises(UsageError, match=message):
        read("rows.csv", content)


@pytest.mark.parametrize("text", ["1,2\n3,4\n", "Readings\na,b\n1,2\n3,4\n", "1,0;2,0\n3,0;4,0\n"])
def test_a_table_is_one_matrix_for_a_model_that_takes_one(text):
    got = np.concatenate([sample["x"] for sample in samples("rows.csv", text, MATRIX)])
    np.testing.assert_array_equal(got, np.array([[1, 2], [3, 4]], "float32"), strict=True)


def test_a_label_is_a_column():
    rows = read("rows.csv", "a,Kind,b\n1,cat,2\n3,dog,4\n", MATRIX, label="kind")
    assert [(sample["x"].tolist(), label.tolist()) for _, sample, label in rows] == [
        ([[1, 2]], ["cat"]),
        ([[3, 4]], ["dog"]),
    ]
    with pytest.raises(UsageError, match=r"--label y is not in rows.csv. Choose from: a, Kind, b"):
        read("rows.csv", inputs=MATRIX, label="y")


def test_parquet_and_json_lines_give_what_a_table_does():
    frame = pd.DataFrame({"city": ["São Paulo", "007"], "age": [31, 40], "fee": [1.5, None]}, index=[7, 3])
    frame.to_parquet("rows.parquet")
    frame.to_json("rows.jsonl", orient="records", lines=True)
    np.testing.assert_equal([samples("rows.parquet"), samples("rows.jsonl")], [WANTED, WANTED])


def test_arrays_are_split_by_row_or_as_the_model_fixes_its_batch():
    x = np.arange(10.0).reshape(5, 2)
    np.savez_compressed("a.npz", x=x, other=np.zeros(3))
    np.savez("b.npz", x)
    np.save("c.npy", np.asfortranarray(x))
    for name in ("a.npz", "b.npz", "c.npy"):
        np.testing.assert_equal(samples(name, inputs=MATRIX), [{"x": row[None]} for row in x])
    np.testing.assert_equal(samples("c.npy", inputs=(Input("x", "float32", (2, 2)),)), [{"x": x[:2]}, {"x": x[2:4]}])
    with pytest.raises(UsageError, match=r"row 0 of c.npy: it has shape \[2\], and a row of x has \[3\]"):
        read("c.npy", inputs=(Input("x", "float32", (-1, 3)),))


def test_a_pickled_array_needs_trust():
    np.save("a.npy", np.array(["a", "b"], object))
    with pytest.raises(UsageError, match="--trust-code"):
        read("a.npy", inputs=COLUMNS[2:])
    np.testing.assert_equal(samples("a.npy", inputs=COLUMNS[2:], trust_code=True), [{"city": ["a"]}, {"city": ["b"]}])


def test_perf_analyzers_input_is_read_in_each_of_its_forms():
    def packed(content):
        return {"b64": base64.b64encode(content).decode()}

    entries = [
        {"x": [1, 2], "city": ["a"]},
        [{"x": {"content": [1, 2], "shape": [2]}, "city": {"content": ["a"], "shape": [1]}}],
        {"x": packed(np.float32([1, 2]).tobytes()), "city": {"content": packed(struct.pack("<I", 1) + b"a")}},
    ]
    got = samples("data.json", json.dumps({"data": entries}), (*MATRIX, COLUMNS[2]))
    np.testing.assert_equal(got, [{"x": [[1, 2]], "city": ["a"]}] * 3)
    with pytest.raises(UsageError, match="nested too deep"):
        read("data.json", "[" * 100_000)


def test_a_function_gets_lines_as_lists_of_text_and_a_folders_files_as_bytes():
    assert samples("a.txt", "\ufeffone, two\r\n\r\n2024\r\nthree", (), lambda text: 0) == [
        {"text": [line]} for line in ("one, two", "2024", "three")
    ]
    for name in ("cat/1.JPG", "cat/2.png", "cat/._1.JPG", "dog/1.jpg", "dog/notes.txt"):
        (path := Path("images", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    rows = read("images", None, (), lambda image: 0)
    assert [(sample["image"], label.item()) for _, sample, label in rows] == [
        ([b"cat/1.JPG"], "cat"),
        ([b"dog/1.jpg"], "dog"),
        ([b"cat/2.png"], "cat"),
    ]


def test_a_large_file_is_read_only_as_far_as_needed():
    np.save("a.npy", np.zeros((1000, 2)))
    assert len(read("a.npy", Path("a.npy").read_bytes()[:400], MATRIX, max_samples=3)) == 4
    assert len(read("a.csv", b"1,2\n" * 100_000 + b"\xff", MATRIX, max_samples=3)) == 4
