"""Dates and times, against Python's own formatting."""

import datetime

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qlab.tables.times import holds_dates, read_parts, read_times

FORMATS = [
    "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f", "%Y/%m/%d %H:%M:%S", "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p", "%m/%d/%Y, %I:%M:%S\u202f%p", "%d-%b-%Y %H:%M:%S", "%d.%m.%Y %H:%M:%S.%f",
    "%B %d, %Y at %I:%M:%S%p", "%a, %d %b %Y %H:%M:%S", "%Y%m%dT%H%M%S", "%Y%m%d%H%M%S",
    " %Y-%m-%d  %H:%M:%S ", "%Y-%m-%d\u00a0%H:%M:%S",
]  # fmt: skip
MOMENTS = st.datetimes(datetime.datetime(1995, 1, 1), datetime.datetime(2060, 1, 1))


def moments(cells, order=None):
    parts = read_parts(pd.Series(cells, name="when"), order)
    return (parts.day + parts.clock).tolist()


@pytest.mark.parametrize("spelling", FORMATS)
@settings(max_examples=4)
@given(st.lists(MOMENTS, max_size=30))
def test_times_survive_any_spelling(spelling, times):
    times = [*times, datetime.datetime(2022, 1, 21, 12, 0, 1), datetime.datetime(2022, 1, 22)]
    times = [time if "%f" in spelling else time.replace(microsecond=0) for time in times]
    assert moments([time.strftime(spelling) for time in times]) == times


@pytest.mark.parametrize(
    "cell",
    ["21 de enero de 2022 13:43", "21 ene. 2022 1:43 p. m.", "1/21/22 13:43", "Jan 21st, 2022 1:43pm",
     "44582.571528", "44582,571528", "1642772580", "1642772580000", 20220121134300,
     "２０２２-01-21 13:43"],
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
    stray = moments(["30/01/22 10:00", "31/02/22 10:00"])  # both would be days if the year came first
    assert stray == [datetime.datetime(2022, 1, 30, 10), None]
    year_first = ["22/01/21 10:00", "22/01/22 10:00"]
    assert moments(year_first, "ymd")[0] == datetime.datetime(2022, 1, 21, 10)
    for cells in (year_first, ["21/01/22 10:00"]):
        with pytest.raises(ValueError, match=r"ambiguous.*ymd"):
            moments(cells)


def test_dates_half_converted_by_a_spreadsheet_are_refused():
    with pytest.raises(ValueError, match="swapped day and month"):
        moments(["2022-11-03 10:00:00", "2022-12-03 10:00:00", "13/03/2022 10:00", "14/03/2022 10:00"])


@pytest.mark.parametrize(
    "cell", ["2018-03", "Mar 2018", "03/2018", "marzo de 2018", "2018-03-01", "20180301"]
)
def test_a_month_is_its_first_day(cell):
    assert read_times(pd.Series([cell])).tolist() == [datetime.datetime(2018, 3, 1)]


def test_times_of_a_table_are_in_utc():
    assert read_times(pd.Series(["2022-01-21 13:43+01:00"])).tolist() == [
        datetime.datetime(2022, 1, 21, 12, 43)
    ]


def test_numbers_and_words_are_not_dates():
    assert holds_dates(pd.Series(["01/02/2022", "n/a"])) and holds_dates(pd.Series(["2018-03"]))
    for cells in (["44582", "44583"], [20220101], ["1.2.3", "10.0.0.1"], ["may", "tcp"], [None]):
        assert not holds_dates(pd.Series(cells))
