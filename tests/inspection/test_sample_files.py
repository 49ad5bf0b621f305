import base64
import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sample_reading import COLUMNS, frame_of, read, samples, seen

from repo_builder.errors import UsageError
from repo_builder.inspection.loading.model_file import check_source, load_model
from repo_builder.interfaces import Input
from repo_builder.options import make_options

pytestmark = pytest.mark.unit
ID, BIG = 1234567890123456789, 2**64 - 1
TEXT = (Input("text", "str", (-1,)),)
MATRIX = (Input("x", "float32", (-1, 2)),)
CLEAN = "age,fee,city\n31,1.5,São Paulo\n40,,007\n"
WANTED = [{"age": [31.0], "fee": [1.5], "city": ["São Paulo"]}, {"age": [40.0], "fee": [np.nan], "city": ["007"]}]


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


def texts(name, content, **options):
    """Alike for a model that states its input and for a function, which does not."""
    stated = seen(name, content, TEXT, **options)
    assert seen(name, content, (), lambda text: 0, **options) == stated
    return stated


@pytest.mark.parametrize(
    "cells",
    [
        ['"Good film', "Dull plot", 'A 12" disc', "Fine"],
        ['"Good film', "Dull plot", 'A disc of 12"', "Fine"],
        ['"Good film', 'A disc of 12"'],
        ["Fine", '"Never closed', "Dull plot"],
        ['"Great" is the word', '"Quite so"'],
        [*["Fine"] * 300, '"Good film', "Dull plot", '"Fine'],
    ],
)
@pytest.mark.parametrize("row", ["{n}{mark}{text}", "{text}{mark}{n}"])
def test_a_stray_quote_is_text_between_tabs_and_an_error_between_commas(cells, row):
    def table(mark):
        rows = [("n", "text"), *enumerate(cells)]
        return "".join(row.format(n=n, mark=mark, text=text) + "\n" for n, text in rows)

    assert texts("rows.tsv", table("\t"), max_samples=400) == cells
    first = 2 + next(number for number, text in enumerate(cells) if '"' in text)
    with pytest.raises(UsageError, match=f"row {first} of rows.csv has a stray quote"):
        read("rows.csv", table(","), TEXT)


@pytest.mark.parametrize("mark", ",;\t")
def test_cells_that_are_quoted_on_purpose_are_whole(mark):
    cells = ["Dear Sir,\nI write", "Hello\nworld, again", 'A 12" disc', '"Quite so"', "a\tb;c", "def f():\n\treturn 1"]
    for columns in (["n", "text"], ["text", "n"], ["text"]):
        frame = pd.DataFrame({"n": range(len(cells)), "text": cells})[columns]
        assert texts("rows.csv", frame.to_csv(sep=mark, index=False)) == cells


def test_one_bare_quote_between_tabs_makes_every_quote_text():
    cells = ['"Quite so"', '"Good film', 'A disc of 12"', 'A 7" disc']
    assert texts("rows.tsv", "\n".join(["text", *cells])) == cells


def test_a_stray_quote_among_quoted_cells_is_an_error_between_tabs_too():
    with pytest.raises(UsageError, match=r"row 3 of rows.tsv has a stray quote"):
        read("rows.tsv", 'n\ttext\n1\t"A 12"" disc"\n2\t"Good film\n3\tFine\n', TEXT)


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("word,n\nfilm,5\nplot,1\ntext,3\ndisc,2\n", ["film", "plot", "text", "disc"]),
        ("film,5\ntext,3\n", ["film", "text"]),
        ("word\nfilm\nText\nplot\n", ["film", "Text", "plot"]),
        ("text\nfilm\ntext\n", ["film", "text"]),
        ("It was a good film.\nThe plot is dull.\n", ["It was a good film.", "The plot is dull."]),
        ("1,Good film\n2,Dull plot\n", ["Good film", "Dull plot"]),
        ("Good film,\nDull plot,1\nFine.,0\n", ["Good film", "Dull plot", "Fine."]),
        ("kommentar\nGuter Film\nZu lang\n", ["Guter Film", "Zu lang"]),
        ("Review\nGood film\n", ["Good film"]),
        (",review\n0,Good film\n1,Dull plot\n", ["Good film", "Dull plot"]),
        ("0\nGood film\nDull plot\n", ["Good film", "Dull plot"]),
        ("Exported by,Ann\ntext,n\nfilm,5\n", ["film"]),
        ("All our reviews\n\ntext\nfilm\n", ["film"]),
        ("# Exported today\n# By us\ntext\nfilm\n", ["film"]),
        ("text,n\nfilm,5\ntext,n\nplot,1\n", ["film", "plot"]),
    ],
)
def test_a_header_is_told_from_a_sample(content, wanted):
    assert texts("rows.csv", content) == wanted


@pytest.mark.parametrize(
    "content",
    ["film\nplot\ndisc\n", "Good film\nDull plot\n", "Great\nIt was good.\n", "Our reviews of last year\ntext\nfilm\n"],
)
def test_a_first_row_that_could_be_either_is_named(content):
    with pytest.raises(UsageError, match=r"row 1 of rows.csv may be a header or a sample.*as in: text"):
        read("rows.csv", content, TEXT)


def test_a_further_column_with_no_header_is_not_taken_for_an_optional_input():
    inputs = (*TEXT, Input("text_pair", "str", (-1,), required=False))
    assert [list(sample) for sample in samples("rows.csv", "1,Good film\n2,Dull plot\n", inputs)] == [["text"]] * 2
    assert seen("rows.csv", None, inputs) == ["Good film", "Dull plot"]


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("0,1\n0.5,1.5\n", [[0.5, 1.5]]),
        (",0,1\n0,5,6\n", [[5, 6]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("1,\n2,3\n", [[1, np.nan], [2, 3]]),
        ("Unnamed: 0,a,b\n0,5,6\n", [[5, 6]]),
        ("1;2;;\n3;4;;\n", [[1, 2], [3, 4]]),
    ],
)
def test_the_first_row_of_a_matrix_is_kept_unless_it_counts_the_columns(content, wanted):
    np.testing.assert_equal(seen("rows.csv", content, MATRIX), wanted)


def test_a_short_row_does_not_make_lines_of_text_of_a_table():
    with pytest.raises(UsageError, match=r"row 2 of rows.csv has 2 cells, and row 1 has 3"):
        read("rows.csv", "1,2,3\n4,5\n7,8,9\n", (), lambda x: 0)


def test_a_label_by_position_is_no_name_of_a_header():
    rows = read("rows.csv", "5,6,0\n7,8,2\n", MATRIX, label="2")
    assert [(sample["x"].tolist(), label.item()) for _, sample, label in rows] == [([[5, 6]], 0), ([[7, 8]], 2)]


@pytest.mark.parametrize(("dtype", "numbers"), [("int64", [ID, -ID, 7]), ("uint64", [BIG, ID, 7])])
def test_long_whole_numbers_keep_every_digit(dtype, numbers):
    files = {
        "a.csv": "id\n" + "".join(f"{number}\n" for number in numbers),
        "b.csv": "id\n" + "".join(f"{number}.0\n" for number in numbers),
        "a.jsonl": "".join(f'{{"id": {number}}}\n' for number in numbers),
        "a.json": json.dumps([{"id": number} for number in numbers]),
    }
    stated = (Input("id", dtype, (-1,)),)
    for name, content in files.items():
        assert seen(name, content, stated) == numbers
        assert seen(name, content, (), lambda id: 0) == numbers
    assert seen("b.jsonl", "".join(f'"{number}"\n' for number in numbers), stated) == numbers
    for name, content in {"c.jsonl": f"{numbers}", "c.csv": f"{numbers}"[1:-1]}.items():
        assert seen(name, content, (Input("x", dtype, (-1, 3)),)) == [numbers]
        assert seen(name, content, (), lambda x: 0) == [numbers]


@pytest.mark.parametrize(
    ("name", "content", "dtype", "message"),
    [
        ("a.csv", f"id\n{BIG}\n", "int64", f"cannot hold {BIG}"),
        ("a.csv", "id\n-1\n", "uint64", "cannot hold -1"),
        ("a.csv", "id\n1.23457E+18\n", "int64", "without its last digits"),
        ("a.jsonl", f"[{ID}, null]", "int64", "cannot hold a gap"),
        ("a.csv", f"id\n{ID}\nNA\n", None, f"cannot hold all the digits of {ID}"),
        ("a.jsonl", f"[{ID}, null]", None, f"cannot hold all the digits of {ID}"),
        ("a.jsonl", f"[{BIG}, -1]", None, "no type of 64 bits"),
    ],
)
def test_a_number_that_would_be_rounded_is_named(name, content, dtype, message):
    with pytest.raises(UsageError, match=message):
        read(name, content, (Input("id", dtype),))


def test_long_numbers_stay_whole_in_labels_and_in_a_dataframe_with_gaps():
    import pyarrow.parquet

    table = pyarrow.table({"x": [1, 2, 3], "id": [ID, None, 7], "big": pyarrow.array([BIG, 1, None], "uint64")})
    pyarrow.parquet.write_table(table, "rows.parquet")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    Path("rows.csv").write_text(f"x,id,big\n1,{ID},{BIG}\n2,,1\n3,7,\n")
    for name in ("rows.csv", "rows.jsonl", "rows.parquet"):
        frame = frame_of(name)
        assert (frame["id"].tolist(), frame["big"].tolist()) == ([ID, pd.NA, 7], [BIG, 1, pd.NA])
        for column in ("id", "big"):
            _, _, labels = read(name, None, (Input("x", "float32", (3,)),), label=column)[0]
            assert labels.tolist()[0] == table[column][0].as_py()


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("a;b\n1.234;2,5\n", [1234, 2.5]),
        ("a;b\n1.234;2.5\n", [1.234, 2.5]),
        ("a;b\n1,234;2,500\n", [1.234, 2.5]),
        ("a;b\n1.234;2.500,25\n", [1234, 2500.25]),
        ("a,b\n1.234,2.500\n", [1.234, 2.5]),
        ('a,b\n"1,234","2,500.25"\n', [1234, 2500.25]),
        ("a;b\n1 234,5;1'000\n", [1234.5, 1000]),
    ],
)
def test_a_table_shows_its_decimal_mark(content, wanted):
    assert seen("rows.csv", content, (Input("x", "float64", (-1, 2)),)) == [wanted]


@pytest.mark.parametrize("content", ["a;b\n1.234;2.500\n", "a;version\n1.234;1.5\n7;beta\n8;rc\n", "a\n1,234\n"])
def test_a_mark_that_could_be_either_is_named(content):
    with pytest.raises(UsageError, match=r"row 2 of rows.csv, column a: .* write it as 1.2340 or as 1234"):
        read("rows.csv", content, (Input("a", "float64", (-1,)),))


@pytest.mark.parametrize(
    "cells", [["NA", "NA", "US"], ["null", "None", "nan"], ["007", "42"], ["true", "false"], ["1e5", "2.50", "one"]]
)
def test_text_stays_text_whatever_it_looks_like(cells):
    assert texts("rows.csv", "text\n" + "\n".join(cells)) == cells


@pytest.mark.parametrize(
    "cells",
    [["NA", "NA", "US"], ["None", "NA"], ["01234", "90210"], ["true", "true", "maybe"], ["1.2.3", "01.02.2024"]],
)
def test_a_column_of_unknown_type_is_text_if_numbers_would_change_it(cells):
    table = "region,kind\n" + "".join(f"{cell},{cell}\n" for cell in cells)
    rows = read("rows.csv", table, (), lambda region: 0, label="kind")
    assert [(*sample["region"], label.item()) for _, sample, label in rows] == [(cell, cell) for cell in cells]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "holds a chat, which only a model that generates"),
        ('{"text": {"en": "Hi"}}', '{"en": "Hi"} is not text'),
        ('{"text": [{"en": "Hi"}]}', "is not text"),
        ('{"text": [["a"], ["b", "c"]]}', "is not text"),
        ('{"text": "a", "text": "b"}', "has the key 'text' twice"),
        ('{"text": "half \\ud83d"}', "surrogates not allowed"),
        ("[" * 31 + "]" * 31, "nested too deep: the limit is 30 levels"),
        ("[" * 100_000, "nested too deep: the limit is 30 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_json_that_is_no_tensor_is_named_and_never_printed_as_python_would(line, message):
    for inputs in (TEXT, ()):
        for name, content in {"a.jsonl": line, "a.json": f"[{line}]"}.items():
            with pytest.raises(UsageError, match=message):
                read(name, content, inputs, lambda text: 0)


def test_json_is_read_up_to_its_stated_depth_and_in_its_own_spelling():
    (sample,) = samples("a.jsonl", "[" * 30 + "1.5" + "]" * 30, (), lambda x: 0)
    assert (sample["x"].shape, sample["x"].item()) == ((1,) * 31, 1.5)
    assert seen("a.jsonl", '"a"\ntrue\n7\n', TEXT) == ["a", "true", "7"]


@pytest.mark.parametrize("orient", ["records", "split", "table"])
def test_json_as_pandas_writes_it(orient):
    frame = pd.DataFrame({"city": ["São Paulo", "007"], "fee": [1.5, None], "age": [31, 40]})
    np.testing.assert_equal(samples("rows.json", frame.to_json(orient=orient)), WANTED)


def test_an_optional_input_that_the_first_line_lacks_is_not_passed_over():
    inputs = (*TEXT, Input("text_pair", "str", (-1,), required=False))
    with pytest.raises(UsageError, match=r"line 1 of a.jsonl, column text_pair: it is missing"):
        read("a.jsonl", '{"text": "a"}\n{"text": "b", "text_pair": "c"}', inputs)


@pytest.mark.parametrize("line", ["1,5", "1 234"])
def test_a_line_of_several_numbers_is_not_taken_for_one(line):
    with pytest.raises(UsageError, match=f'line 1 of a.txt: "{line}" is not a number'):
        read("a.txt", line, (Input("x", "float32", (-1,)),))


def test_utf_16_with_no_mark_is_not_read_as_text():
    with pytest.raises(UsageError, match="not UTF-8"):
        read("a.txt", "one\ntwo".encode("utf-16-le"), TEXT)


@pytest.mark.parametrize("name", ["rows.dat", "rows", "rows.csv.gz"])
def test_only_a_python_file_is_run(name):
    Path(name).write_text("open('ran', 'w')")
    Path("plain_model.py").write_text("def get_model(): return lambda x: x")
    options = make_options({"name": "m", "dataloader": name})
    with pytest.raises(UsageError, match=rf"cannot tell from its suffix how to read {name}.*\.csv"):
        check_source(Path("plain_model.py"), options)
    assert not load_model(Path("plain_model.py").absolute(), options).samples.has_loader
    assert not Path("ran").exists()
