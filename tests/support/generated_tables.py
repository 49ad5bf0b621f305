"""Seeded columns of every type that pandas has, and rows to judge a served estimator on."""

import numpy as np
import pandas as pd

CITIES = ["Oslo", "oslo", "São Paulo", "007", " Lima", "İzmir", "a,b", "Quito"]
WORDS = [
    *("good", "bad", "the", "not", "and", "very", "a", "I", "Refund", "price", "QUIZ", "e-mail", "don't", "3rd", "42"),
    *(
        "x_y",
        "C++",
        "#sale",
        "Größe",
        "été",
        "naïve",
        "καλός",
        "ΟΔΟΣ",
        "σοφός",
        "İyi",
        "I\u015f\u0131k",
        "привет",
        "日本語",
    ),
    *("ǅungla", "ﬁne", "हिन्दी", "m²", "한국"),
]
GLUES = [" ", " ", " ", ", ", ". ", "  ", "\t", "-", "'", "\N{NO-BREAK SPACE}", "\N{COMBINING ACUTE ACCENT} ", "! "]


def _some(rng, values, rows):
    """The later ones are rare."""
    weights = 0.7 ** np.arange(len(values))
    chosen = np.empty(rows, object)
    chosen[:] = [values[n] for n in rng.choice(len(values), rows, p=weights / weights.sum())]
    return pd.Series(chosen, dtype=object)


def _with_gaps(rng, values):
    return np.where(rng.random(len(values)) < 0.2, np.nan, values)


def texts(rng, rows, glues=GLUES):
    return [
        "".join(str(rng.choice(WORDS)) + str(rng.choice(glues)) for _ in range(rng.integers(1, 9))) for _ in range(rows)
    ]


NUMBERS = {
    "float": lambda rng, rows: rng.normal(3, 2, rows),
    "float32": lambda rng, rows: rng.normal(0, 1, rows).astype("float32"),
    "cents": lambda rng, rows: rng.integers(1, 40, rows) / 10,
    "far from zero": lambda rng, rows: 1.7e9 + rng.normal(0, 50, rows),
    "mostly zero": lambda rng, rows: rng.normal(size=rows) * (rng.random(rows) < 0.6),
    "int": lambda rng, rows: rng.integers(0, 90, rows),
    "int16": lambda rng, rows: rng.integers(-5, 30, rows).astype("int16"),
    "bool": lambda rng, rows: rng.random(rows) < 0.4,
    "float with gaps": lambda rng, rows: _with_gaps(rng, rng.normal(size=rows)),
    "nullable int": lambda rng, rows: pd.array(_with_gaps(rng, rng.integers(0, 9, rows)), "Int64"),
    "nullable bool": lambda rng, rows: pd.array(_some(rng, [True, False, None], rows), "boolean"),
}
TYPED = {
    "category": lambda rng, rows: pd.Categorical(_some(rng, CITIES, rows), CITIES),
    "category with gaps": lambda rng, rows: pd.Categorical(_some(rng, ["b", None, "a", "c"], rows), ["c", "a", "b"]),
    "int category": lambda rng, rows: pd.Categorical(_some(rng, [30, 10, 40, 20], rows), [10, 20, 30, 40]),
    "ordered category": lambda rng, rows: pd.Categorical(_some(rng, ["S", "M", "L"], rows), ["S", "M", "L"], True),
    "intervals": lambda rng, rows: pd.cut(rng.random(rows), [0, 0.2, 0.7, 1]),
}
LABELS = {
    "str": lambda rng, rows: _some(rng, CITIES, rows).astype("str"),
    "str with gaps": lambda rng, rows: _some(rng, ["plus", np.nan, "basic", "NA"], rows).astype("str"),
    "objects with None": lambda rng, rows: _some(rng, ["x", None, "y", "None"], rows),
    "every kind of gap": lambda rng, rows: _some(rng, ["x", None, "", np.nan, "nan"], rows),
    "bool with NaN": lambda rng, rows: _some(rng, [True, False, np.nan], rows),
    "bool with None": lambda rng, rows: _some(rng, [False, True, None], rows),
    "int objects": lambda rng, rows: _some(rng, [3, 1, 12, None], rows),
    "codes": lambda rng, rows: rng.integers(0, 6, rows),
    "long codes": lambda rng, rows: 2**60 + rng.integers(0, 4, rows),
    "codes with gaps": lambda rng, rows: _with_gaps(rng, rng.integers(1, 4, rows) / 2),
    "flag": lambda rng, rows: rng.random(rows) < 0.5,
}
OTHERS = {
    "text": texts,
    "mixed objects": lambda rng, rows: _some(rng, ["7", 7, "low", 2.5, True, None], rows),
    "date": lambda rng, rows: pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9000, rows), "h"),
    "zoned date": lambda rng, rows: pd.to_datetime(
        _with_gaps(rng, rng.integers(0, 9000, rows)), unit="h", utc=True
    ).tz_convert("Europe/Oslo"),
}
KINDS = NUMBERS | TYPED | LABELS | OTHERS
#: What a user could not keep in such a file, and so would not give in one.
NOT_IN_CSV = {"intervals", "mixed objects", "date", "zoned date"}
NOT_IN_PARQUET = {"intervals", "mixed objects"}


def frame(rng, kinds, rows):
    """`kinds` are by column."""
    return pd.DataFrame({name: KINDS[kind](rng, rows) for name, kind in kinds.items()})


def signal(rng, table):
    """A number for each row, which depends on every column."""
    total = rng.normal(0, 0.3, len(table))
    for _, series in table.items():
        if series.dtype.kind == "f" and series.nunique() > 12:
            total += np.where(series.isna() | (series == 0), 1.5, (series - series.mean()) / series.std())
        else:
            codes = pd.factorize(np.array([repr(cell)[:14] for cell in series]))[0]
            total += rng.normal(size=codes.max() + 1)[codes]
    return (total - total.mean()) / total.std()


def respelt(rng, text):
    change = [str.upper, str.title, str.swapcase, lambda own: own.replace(" ", ""), lambda own: f"«{own}»\n\0{own}"]
    return change[rng.integers(len(change))](text)


def disturbed(rng, table, kinds):
    """Copies of the table, each with one column as production may send it. The model may refuse some."""
    for name, kind in kinds.items():
        series, changed = table[name], []
        if kind == "text":
            changed = [[respelt(rng, text) for text in series], [""] * len(series)]
        elif series.dtype.name == "category":
            stranger = 77 if kind == "int category" else "Atlantis"
            changed = [series.where(np.arange(len(series)) % 2 == 0)]
            if kind != "intervals":
                changed.append(pd.Categorical(series.astype(object).where(series.index % 2 == 0, stranger)))
        elif series.dtype == object or series.dtype == "str":
            changed = [pd.Series([cell] * len(series), dtype=object) for cell in (None, np.nan, "", "Atlantis", "OSLO")]
            changed = changed[: 2 if kind.startswith(("bool", "int")) else None]
        elif isinstance(series.dtype, np.dtype) and series.dtype.kind == "f":
            changed = [series * factor for factor in (np.nan, 0, -1, 3)] + [series * 0 + tiny for tiny in (1e-40, -999)]
        elif isinstance(series.dtype, np.dtype) and series.dtype.kind == "i":
            changed = [
                series + 11,
                -series,
                *([series.where(series.index % 2 == 0)] if kind in ("int", "codes") else []),
            ]
        for values in changed:
            yield table.assign(**{name: values})
