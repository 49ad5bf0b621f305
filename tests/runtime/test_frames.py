import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repo_builder.runtime import frames
from repo_builder.runtime.frames import MARK, Form
from repo_builder.runtime.structure import StructureError
from repo_builder.sources.estimators import forms
from repo_builder.sources.estimators.learned import Learned

pytestmark = pytest.mark.unit
LOOKALIKES = ["", "True", "true", "7", "nan", "2.5", MARK, f"{MARK}7", f"{MARK}null", f'{MARK}""', f'{MARK}"a"']
CELLS = (
    st.none() | st.just(pd.NA) | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(LOOKALIKES)
)
MOMENTS = pd.to_datetime(["2024-03-31 00:30:00.000000001", None, "2024-03-31 01:30:00.0"])
COLUMNS = {
    "booleans with NaN": pd.Series([True, np.nan, False], dtype=object),
    "booleans with None": pd.Series([True, None, False]),
    "mixed objects": pd.Series(["7", 7, 7.5, True, None, np.nan, ""]),
    "str": pd.Series(["a", None, ""], dtype="str"),
    "string": pd.Series(["a", None, ""], dtype="string"),
    "nullable integers": pd.Series([1, None, 3], dtype="Int16"),
    "nullable booleans": pd.Series([True, None], dtype="boolean"),
    "nullable floats": pd.Series([0.1, None], dtype="Float32"),
    "ordered categories": pd.Series(pd.Categorical(["M", None, ""], ["S", "M", ""], ordered=True)),
    "whole categories": pd.Series(pd.Categorical([30, None, 10], [30, 20, 10])),
    "intervals": pd.Series(pd.cut([1, 5, np.nan], [0, 2, 9])),
    "moments": pd.Series(MOMENTS),
    "moments in a zone": pd.Series(MOMENTS.tz_localize("UTC").tz_convert("Europe/Oslo")),
    "durations": pd.Series(MOMENTS - MOMENTS[0]),
    "periods": pd.Series(MOMENTS.to_period("M")),
    "dates": pd.Series([datetime.date(2024, 2, 29), None]),
    "decimals": pd.Series([decimal.Decimal("1.10"), None]),
}


def form_of(series, **known):
    return forms.of_samples([series], Learned(is_used=True, **known))


@given(CELLS, st.sampled_from([None, *frames.GAPS]), st.sampled_from([None, "bool", "int", "float"]))
def test_any_cell_comes_back_as_itself(cell, gap, usual):
    form = Form("object", gap=gap, cells=usual)
    assert repr(frames.cell_of(frames.text_of(cell, form), form)) == repr(cell)


@pytest.mark.parametrize("which", COLUMNS)
def test_a_column_comes_back_as_it_was_by_what_a_client_is_told(which):
    series = COLUMNS[which]
    form = form_of(series, is_opaque=True)
    back = frames.to_series(frames.to_tensor(series, Form.from_stated(form.tensor, form.stated()), "c"), form)
    assert back.dtype == series.dtype
    assert list(map(repr, back)) == list(map(repr, series))


def test_a_client_of_plain_tensors_writes_a_gap_as_the_empty_string():
    series = COLUMNS["booleans with NaN"]
    assert frames.to_tensor(series, form_of(series), "c").tolist() == ["True", "", "False"]


def test_whole_numbers_keep_their_tensor_and_can_still_have_a_gap():
    form = form_of(pd.Series([1, 2]), is_number=True)
    tensor = frames.to_tensor(pd.Series([4, np.nan]), form, "c")
    assert tensor.dtype == np.int64
    np.testing.assert_array_equal(frames.to_series(tensor, form), [4, np.nan])


def test_a_column_that_the_model_drops_may_hold_anything():
    form = forms.of_samples([pd.Series([1])], Learned(is_used=False))
    assert frames.to_tensor(pd.Series(["a", None]), form, "id").tolist() == [0, 0]


def test_the_samples_categories_stay_off_the_server_where_an_encoder_reads_them():
    form = form_of(pd.Series(["a patient"], dtype="category"), values=["known"])
    assert "patient" not in repr(form)
    assert frames.to_series(np.array(["known", "new"], object), form).tolist() == ["known", "new"]


@pytest.mark.parametrize(
    ("built_on", "sent", "words"),
    [
        ([1, 2], [1.5], "c has values that do not fit int64"),
        ([1.5], [2**60 + 1], "c has values that do not fit float64"),
        ([1.5], ["1.5"], "c is not numbers"),
        ([True], [True, None], "c holds None"),
        ([True], [True, np.nan], "c has a gap"),
        (["a"], [["a", "b"]], "c holds a list"),
        (MOMENTS, MOMENTS.tz_localize("UTC"), r"c is datetime64\[ns, UTC\], but the model takes datetime64\[ns\]"),
    ],
)
def test_what_would_not_come_back_is_refused_by_name(built_on, sent, words):
    with pytest.raises(StructureError, match=words):
        frames.to_tensor(pd.Series(sent), form_of(pd.Series(built_on), values=[1]), "c")
