"""Numbers, against Python's own formatting."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qlab.tables.cells import decimal_mark, to_numbers


@pytest.mark.parametrize("marks", [",.", ".,", " ,", "'.", "\u00a0,"])
@settings(max_examples=20)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8))
def test_numbers_survive_any_grouping(marks, cents):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    assert to_numbers(pd.Series(cells), None).tolist() == [cent / 100 for cent in cents]


def test_odd_numbers():
    cells = {
        "0x1F": 31,
        "−2": -2,
        "(3.5)": -3.5,
        "4-": -4,
        "１２": 12,
        " 5 ": 5,
        "1,5E+3": 1500,
        "$1,200.50": 1200.5,
    }
    assert to_numbers(pd.Series(list(cells))).tolist() == list(cells.values())
    assert np.isnan(to_numbers(pd.Series(["about 5", "#DIV/0!", "1.2.3", "-", "e5", ".", None]))).all()


def test_thousands_or_decimals_are_settled_by_evidence():
    assert to_numbers(pd.Series(["1,234", "1,234,567"]), None).tolist() == [1234, 1234567]
    assert to_numbers(pd.Series(["1,234", "0,5"]), ".").tolist() == [1.234, 0.5]
    table = pd.DataFrame({"size": ["1.024", "512"], "entropy": ["6,5", "7,25"]})
    assert to_numbers(table["size"], decimal_mark(table)).tolist() == [1024, 512]
    for cells in (["1,024", "512"], ["1.024", "512"]):
        with pytest.raises(ValueError, match="decimal mark or a thousands separator"):
            to_numbers(pd.Series(cells), None)
