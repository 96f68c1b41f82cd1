"""Numbers and times, against Python's own formatting."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qlab.tables.cells import decimal_mark, to_numbers
from qlab.tables.times import read_stamps

FORMATS = [
    "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f", "%Y/%m/%d %H:%M:%S", "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p", "%m/%d/%Y, %I:%M:%S\u202f%p", "%d-%b-%Y %H:%M:%S", "%d%b%Y:%H:%M:%S",
    "%B %d, %Y at %I:%M:%S%p", "%a, %d %b %Y %H:%M:%S", "%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M%S",
    "%H:%M:%S %d/%m/%Y", " %Y-%m-%d  %H:%M:%S,%f ", "%d-%b-%y %I.%M.%S.%f %p", "%Y-%m-%d\u00a0%H:%M:%S",
    "%d.%m.%Y %H.%M.%S", "%Y%m%d%H%M%S",
]  # fmt: skip
MOMENTS = st.datetimes(datetime.datetime(1995, 1, 1), datetime.datetime(2060, 1, 1))


def moments(cells, order=None):
    stamps = read_stamps(pd.Series(cells, name="when"), order)
    return (stamps.day + stamps.clock).tolist()


@pytest.mark.parametrize("spelling", FORMATS)
@given(st.lists(MOMENTS, max_size=8))
def test_times_survive_any_spelling(spelling, times):
    times = [*times, datetime.datetime(2022, 1, 21, 12, 0, 1), datetime.datetime(2022, 1, 22)]
    times = [time if "%f" in spelling else time.replace(microsecond=0) for time in times]
    assert moments([time.strftime(spelling) for time in times]) == times


@pytest.mark.parametrize(
    "cell",
    ["21 de enero de 2022 13:43", "vie, 21 ene. 2022 1:43 p. m.", "1/21/22 13:43", "Jan 21st, 2022 1:43pm",
     "44582.571528", "44582,571528", "1642772580", "1642772580000", "202201211343", 202201211343,
     "2022-01-21 13h43", "2022年1月21日 13:43", "２０２２-01-21 13:43"],
)  # fmt: skip
def test_other_spellings_of_one_moment(cell):
    assert moments([cell]) == [datetime.datetime(2022, 1, 21, 13, 43)]


def test_impossible_and_placeholder_times_are_missing():
    bad = [
        "2022-02-30 10:00",
        "2022-01-21 25:00",
        "2022-01-21 10:61",
        "1900-01-01 00:00",
        "2022-01-21",
        "x",
        None,
    ]
    assert moments(["2022-01-21 24:00", *bad]) == [datetime.datetime(2022, 1, 22), *[None] * len(bad)]


def test_two_digit_years():
    assert moments(["21/01/22 10:00", "22/01/22 10:00"])[0] == datetime.datetime(2022, 1, 21, 10)
    assert moments(["22/01/21 10:00", "22/01/22 10:00"])[0] == datetime.datetime(2022, 1, 21, 10)
    with pytest.raises(ValueError, match="ambiguous"):
        moments(["21/01/22 10:00"])


def test_dates_half_converted_by_a_spreadsheet_are_refused():
    with pytest.raises(ValueError, match="swapped day and month"):
        moments(["2022-11-03 10:00:00", "2022-12-03 10:00:00", "13/03/2022 10:00", "14/03/2022 10:00"])
    assert moments(["2022-03-12 10:00:00", "13/03/2022 10:00"])[0] == datetime.datetime(2022, 3, 12, 10)


@pytest.mark.parametrize("marks", [",.", ".,", " ,", "'.", "\u00a0,"])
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
