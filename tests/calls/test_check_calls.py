from itertools import product

import numpy as np
import pandas as pd
import pytest

from qlab.tables.calls import check_calls, read_calls, zone_of

LOCAL = pd.to_datetime(["2024-01-10 09:00", "2024-07-10 09:00"])
ZONE = "America/Chicago"


def frame(times, zone=None):
    calls = pd.DataFrame({"time": times})
    calls.attrs["timezone"] = zone
    return calls


def test_the_same_instants_give_the_same_clock():
    aware = LOCAL.tz_localize(ZONE)
    utc = aware.tz_convert("UTC")
    for calls in (
        frame(aware),
        frame(utc),
        frame(utc.astype(str)),
        frame(utc.tz_localize(None), "UTC"),
        frame(LOCAL),
    ):
        assert check_calls(calls, ZONE)["time"].tolist() == LOCAL.tolist()
    assert [zone_of(frame(aware)), zone_of(frame(LOCAL, "UTC")), zone_of(frame(LOCAL))] == [ZONE, "UTC", None]


def test_times_that_cannot_be_converted_are_refused():
    with pytest.raises(ValueError, match=r"carry a time zone.*timezone="):
        check_calls(frame(LOCAL.tz_localize("UTC")))
    with pytest.raises(ValueError, match="history was in UTC"):
        check_calls(frame(LOCAL), "UTC", stated=False)
    assert len(check_calls(frame(LOCAL), "UTC")) == len(check_calls(frame(LOCAL), ZONE, stated=False)) == 2
    two_offsets = LOCAL.tz_localize(ZONE).astype(str)
    for times in (["2024-01-10 09:00", "2024-01-10 09:00Z"], [1, 2], ["01/02/2024 09:00"], two_offsets):
        with pytest.raises(ValueError, match="must hold timestamps"):
            check_calls(frame(times), ZONE)


def test_what_is_left_out_is_counted():
    calls = pd.DataFrame({"time": [*LOCAL, None, LOCAL[0]], "lon": [1.5, 0, 2, 200], "lat": [40, 0, 41, 42]})
    with pytest.raises(ValueError, match="missing in 1 of 4"):
        check_calls(calls)
    np.testing.assert_equal(check_calls(calls, drop_untimed=True)["lat"].to_numpy(), [40, np.nan, np.nan])
    placed = check_calls(calls, positions=True, drop_untimed=True)
    assert len(placed) == 1 and placed.attrs["dropped"] == {"unusable time": 1, "unusable position": 2}
    assert calls.attrs == {} and calls["lon"][3] == 200


def test_other_things_than_calls():
    assert list(check_calls(pd.DataFrame())) == ["time", "lon", "lat"]
    with pytest.raises(TypeError, match="DataFrame"):
        check_calls([1])
    with pytest.raises(ValueError, match="no column 'lat'"):
        check_calls(frame(LOCAL).assign(lon=1))
    with pytest.raises(ValueError, match="needs positions"):
        check_calls(frame(LOCAL).assign(lon=np.nan, lat=np.nan), positions=True)


def test_lengths_are_numbers_or_timedeltas():
    calls = check_calls(frame(LOCAL).assign(duration=pd.to_timedelta([75, None], "s"), wait=["3", "-1"]))
    np.testing.assert_equal(calls[["duration", "wait"]].to_numpy(), [[75, 3], [np.nan, np.nan]])
    with pytest.raises(ValueError, match=r"'duration' must hold numbers.*long"):
        check_calls(frame(LOCAL).assign(duration=[75, "long"]))


def written(times, zone):
    """What a file of these instants gives, with the offsets of `zone` and read without `timezone`."""
    text = pd.to_datetime(times, utc=True).tz_convert(zone).astype(str)
    return read_calls(pd.DataFrame({"time": text}))


WINTER, SUMMER = ["2024-01-10 09:00", "2024-01-11 09:00"], ["2024-07-10 09:00", "2024-07-11 09:00"]


@pytest.mark.parametrize("times", [WINTER, SUMMER, WINTER + SUMMER])
@pytest.mark.parametrize("other", [ZONE, "Europe/Athens", "Asia/Kolkata"])
def test_files_with_the_offsets_of_two_zones_are_refused(times, other):
    history, later = written(times, "Europe/Madrid"), written(times, other)
    for calls in (later, frame(pd.to_datetime(times, utc=True))):
        with pytest.raises(ValueError, match=r"different clocks.*timezone="):
            check_calls(calls, zone_of(history), stated=False)
    with pytest.raises(ValueError, match="history did not"):
        check_calls(later, None, stated=False)


def test_one_centres_offsets_are_one_clock_all_year():
    for history, later in product([WINTER, SUMMER, WINTER + SUMMER], repeat=2):
        calls = written(later, ZONE)
        aware = frame(pd.to_datetime(later, utc=True).tz_convert(ZONE))
        offsets = zone_of(written(history, ZONE))
        for zone, each in [*product([offsets, ZONE], [calls, frame(calls["time"])]), (ZONE, aware)]:
            assert check_calls(each, zone, stated=False)["time"].equals(calls["time"])
        with pytest.raises(ValueError, match="timezone="):
            check_calls(aware, offsets, stated=False)


def test_offsets_are_converted_only_on_reading():
    tokyo = written(WINTER, "Asia/Tokyo")
    for convert in (lambda: check_calls(tokyo, ZONE), lambda: read_calls(tokyo, timezone=ZONE)):
        with pytest.raises(ValueError, match=r"different clocks.*both to read the calls"):
            convert()
    assert zone_of(read_calls(tokyo)) == zone_of(tokyo)


@pytest.mark.parametrize("second_name", ["time", "received"])
def test_files_of_two_zones_are_not_joined(tmp_path, second_name):
    (tmp_path / "a.csv").write_text("time\n2024-01-10T09:00:00+01:00\n")
    (tmp_path / "b.csv").write_text(f"{second_name}\n2024-01-10T11:00:00+02:00\n")
    with pytest.raises(ValueError, match="timezone="):
        read_calls(tmp_path)
    assert read_calls(tmp_path, timezone="UTC")["time"].dt.hour.tolist() == [8, 9]
