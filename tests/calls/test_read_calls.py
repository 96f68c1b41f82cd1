import gzip
import hashlib

import numpy as np
import pandas as pd
import pytest
import shapely
from pandas.testing import assert_frame_equal

from qlab import read_calls
from qlab.tables.calls import deduplicate
from qlab.tdos.history import generate_calls, raw_year

WHEN = ["2022-01-13 10:00:05", "2022-01-14 11:30:00"]
HERE = {"lat": [28.12, 28.13], "lon": [-15.43, -15.44]}


def clean(columns=None, timezone=None, **cells):
    return read_calls(pd.DataFrame(cells), columns=columns, timezone=timezone)


def spelt(calls):
    return calls["time"].astype(str).tolist()


@pytest.fixture(scope="module")
def log():
    return generate_calls("2019-03-05", 20, 15).round({"lon": 6, "lat": 6})


SAVERS = {
    "a.csv": lambda log, path: log.to_csv(path, index=False),
    "indexed.csv.gz": lambda log, path: log.to_csv(path),
    "reversed.CSV": lambda log, path: (
        log.iloc[::-1, ::-1].rename(columns=str.upper).to_csv(path, index=False)
    ),
    "spanish.csv": lambda log, path: log.to_csv(path, sep=";", decimal=",", date_format="%d/%m/%Y %H:%M:%S"),
    "a.tsv.xz": lambda log, path: log.to_csv(path, sep="\t", date_format="%m/%d/%y %I:%M:%S %p"),
    "a.zip": lambda log, path: log.to_csv(path, compression={"method": "zip", "archive_name": "a.csv"}),
    "a.xlsx": lambda log, path: log.to_excel(path, index=False, startrow=3, startcol=1),
    "a.parquet": lambda log, path: log.set_index("time").to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_calls(tmp_path, log, name):
    SAVERS[name](log, tmp_path / name)
    calls = read_calls(tmp_path / name)
    assert_frame_equal(calls, log.astype({"time": "datetime64[us]"}))
    assert calls.attrs["sha256"] == hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()


def test_dirt_of_a_generated_year_is_counted_exactly(tmp_path):
    records = raw_year(2021, 5000)
    records.to_csv(tmp_path / "2021.csv", index=False)
    calls, dirt = read_calls(tmp_path / "2021.csv", keep_unplaced=False), records.attrs["dirt"]
    assert calls.attrs["dropped"] == {
        "duplicate": dirt["duplicates"],
        "unusable position": dirt["unusable positions"],
    }
    assert len(calls) + sum(calls.attrs["dropped"].values()) == calls.attrs["records"] == len(records)


def test_several_files_overlap_differ_and_lend_their_day_order(tmp_path, log):
    early, late = log[log["time"] < "2019-03-10"], log[log["time"] >= "2019-03-08"]
    early.to_csv(tmp_path / "1.csv", index=False, date_format="%d/%m/%Y %H:%M:%S")
    late[:-50].to_csv(tmp_path / "2.csv", index=False, date_format="%d/%m/%Y %H:%M:%S")
    late[-50:].rename(columns={"time": "Fecha", "lat": "Latitud"}).to_parquet(tmp_path / "3.parquet")
    (tmp_path / "README.txt").write_text("Three exports.")
    with pytest.raises(ValueError, match=r"1\.csv.*ambiguous"):
        read_calls(tmp_path / "1.csv")
    for source in (tmp_path, str(tmp_path / "[123].*"), sorted(tmp_path.glob("[123].*"))[::-1]):
        calls = read_calls(source)
        assert_frame_equal(calls, log.astype({"time": "datetime64[us]"}))
        assert calls.attrs["dropped"] == {"duplicate": len(early) + len(late) - len(log)}


def test_overlap_between_files_of_different_formats_is_counted_once(tmp_path, log):
    log[:200].to_csv(tmp_path / "1.csv", index=False)
    log[150:].to_parquet(tmp_path / "2.parquet")
    calls = read_calls(tmp_path)
    assert len(calls) == len(log) and calls.attrs["dropped"] == {"duplicate": 50}


def test_saved_calls_keep_their_origin_but_not_their_old_counts(tmp_path):
    calls = read_calls(raw_year(2021, 500))
    calls.to_parquet(tmp_path / "a.parquet")
    calls.to_csv(tmp_path / "a.csv")
    about = read_calls(tmp_path / "a.parquet", timezone="Atlantic/Canary").attrs
    assert calls.attrs["dropped"] and about["dropped"] == {} and about["records"] == len(calls)
    assert (about["origin"], about["timezone"]) == ("generated", "Atlantic/Canary")
    assert read_calls(tmp_path / "a.csv").attrs["origin"] == "real"


def test_day_order_is_never_guessed():
    times = ["01/02/2022 10:00:05", "03/02/2022 11:30:00"]
    with pytest.raises(ValueError, match=r"ambiguous.*2022-02-01.*2022-01-02.*date_order"):
        clean(time=times, **HERE)
    assert spelt(clean({"date_order": "dmy"}, time=times, **HERE))[1] == "2022-02-03 11:30:00"
    assert spelt(clean({"date_order": "mdy"}, time=times, **HERE))[1] == "2022-03-02 11:30:00"
    with pytest.raises(ValueError, match=r"not month first.*\"dmy\""):
        clean({"date_order": "mdy"}, time=[*times, "13/02/2022 10:00:05"])
    with pytest.raises(ValueError, match="mixes day-first"):
        clean(time=["13/02/2022 10:00:05", "02/14/2022 11:30:00"], **HERE)


@pytest.mark.parametrize(
    "spelling",
    [
        "POINT (-15.5 28.25)",
        "point(-15.5 28.25)",
        "SRID=4326;POINT Z (-15.5 28.25 10)",
        "POINT\u00a0(-15.5\u00a028.25)",
        "POINT (−15,5 28,25)",
        '{"type":"Point","coordinates":[-15.5,28.25]}',
        "28.25N, 15.50W",
        "28°15'00\"N 15°30'00\"O",
        "N 28.25 W 15.50",
    ],
)
def test_positions_that_show_their_order(spelling):
    assert clean(time=WHEN, place=[spelling] * 2)[["lon", "lat"]].to_numpy().tolist() == [[-15.5, 28.25]] * 2


@pytest.mark.parametrize("pair", ["({}, {})", "[{},{}]", "{} {}", "{};{}", "Main St ({}, {})"])
def test_bare_pairs_need_evidence_of_their_order(pair):
    canary = [pair.format(28.12, -15.43)] * 2  # the other way round, this is Lusaka
    with pytest.raises(ValueError, match=r"order of the coordinates.*lat_lon"):
        clean(time=WHEN, POSITION=canary)
    assert clean({"lat_lon": "position"}, time=WHEN, POSITION=canary)["lat"][0] == 28.12
    assert clean({"lon_lat": "POSITION"}, time=WHEN, POSITION=canary)["lat"][0] == -15.43
    assert clean(time=WHEN, LatLng=canary)["lat"][0] == 28.12
    for numbers in ((37.77, -122.41), (-122.41, 37.77)):
        assert clean(time=WHEN, POSITION=[pair.format(*numbers)] * 2)["lat"][0] == 37.77


def test_positions_in_other_shapes():
    mixed = clean(time=WHEN, Location=["(37.77, -122.41)", "POINT (-122.42 37.78)"])
    assert mixed["lat"].tolist() == [37.77, 37.78]
    binary = clean(time=WHEN, geometry=shapely.to_wkb(shapely.points(HERE["lon"], HERE["lat"])))
    assert binary["lon"].tolist() == HERE["lon"]
    angles = clean(time=WHEN, lat=["28°15'N", "28,5"], lon=["15° 30' 0\" W", "15.25-"])
    assert angles[["lon", "lat"]].to_numpy().tolist() == [[-15.5, 28.25], [-15.25, 28.5]]


def test_placeholders_are_no_positions_and_far_points_are():
    lat = ["40.2", "40.3", "40.1", "40.2", "60", "0", "-1", "1.2e-7", "0", "REDACTED", "", "91", "inf"]
    lon = ["-75.3", "-75.2", "-75.1", "-75.4", "10", "0", "-1", "1e-7", "-7.5", "REDACTED", "", "-75", "-75"]
    calls = clean(time=pd.date_range(WHEN[0], periods=len(lat), freq="min"), lat=lat, lon=lon)
    assert calls["lat"].dropna().tolist() == [40.2, 40.3, 40.1, 40.2, 60]
    assert len(calls) == len(lat) and calls.attrs["dropped"] == {}
    assert read_calls(calls, keep_unplaced=False).attrs["dropped"] == {"unusable position": 8}
    assert clean(time=WHEN, lat=[51.48, 51.49], lon=[0, -0.1])["lon"].tolist() == [0, -0.1]  # Greenwich


@pytest.mark.parametrize(
    "cells",
    [
        {},
        {"address": ["Main St"] * 2},
        {"lat": [0, 0], "lon": [0, 0]},
        {"lat": [None] * 2, "lon": [None] * 2},
    ],
)
def test_positions_are_optional(cells):
    calls = clean(time=WHEN, **cells)
    assert spelt(calls) == WHEN and calls[["lon", "lat"]].isna().all(axis=None)
    assert clean({"position": ""}, time=WHEN, x=[440291, 440292], y=[4474254] * 2)["lon"].isna().all()


def test_a_dataframe_is_read_like_a_file(log, tmp_path):
    log.to_csv(tmp_path / "log.csv", index=False)
    assert_frame_equal(read_calls(pd.read_csv(tmp_path / "log.csv")), read_calls(tmp_path / "log.csv"))


def test_swapped_and_mangled_coordinates_are_named():
    with pytest.raises(ValueError, match="swapped"):
        clean(time=WHEN, lat=[-122.3, -122.4], lon=[47.6, 47.7])
    with pytest.raises(ValueError, match="swapped"):
        clean(time=WHEN, place=["POINT (40.21 -75.31)"] * 2)
    assert clean({"lat_lon": "place"}, time=WHEN, place=["POINT (40.21 -75.31)"] * 2)["lat"][0] == 40.21
    with pytest.raises(ValueError, match="lost the decimal marks"):
        clean(time=WHEN, lat=["28.123.456", "28.123.457"], lon=["-15.432.109", "-15.432.108"])


def test_offsets_convert_and_clock_changes_lose_no_calls():
    here = {"lat": [28.1] * 4, "lon": [-15.4] * 4}
    utc = ["2021-03-28T00:30:00Z", "2021-03-28T01:30:00Z", "2021-10-31T00:30:00Z", "2021-10-31T01:30:00Z"]
    wall = ["2021-03-28 00:30:00", "2021-03-28 02:30:00", "2021-10-31 01:30:00", "2021-10-31 01:30:00"]
    aware = pd.to_datetime(utc).tz_convert("Atlantic/Canary")
    seconds = aware.as_unit("s").astype("int64")
    for times in (utc, aware, aware.astype(str), aware.tz_convert("Asia/Kolkata").astype(str), seconds):
        assert spelt(clean(timezone="Atlantic/Canary", time=times, **here)) == wall
    assert spelt(clean(time=aware, **here)) == spelt(clean(time=aware.astype(str), **here)) == wall
    for cells in ({"time": utc}, {"time": seconds}, {"time_utc": [time[:-1] for time in utc]}):
        with pytest.raises(ValueError, match=r"UTC.*timezone="):
            clean(**cells, **here)
    skipped_and_repeated = ["2021-03-28 01:30:00", "2021-10-31 01:30:00"]
    assert spelt(clean(timezone="Atlantic/Canary", time=skipped_and_repeated, **HERE)) == skipped_and_repeated
    with pytest.raises(ValueError, match="no time zone"):
        clean(timezone="Atlantic/Canarias", time=WHEN, **HERE)


def test_zone_letters_must_agree_with_the_zone():
    times = ["2022-01-13 10:00:05 EST", "2022-07-14 11:30:00 EDT"]
    for zone in (None, "America/New_York"):
        assert spelt(clean(timezone=zone, time=times, **HERE)) == [time[:-4] for time in times]
    with pytest.raises(ValueError, match="marked EDT"):
        clean(timezone="America/Chicago", time=times, **HERE)


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d %H:%M:%S,000", "%Y-%m-%d %H:%M:%S -0500 EST", "%Y-%m-%dT%H:%M:%S-05:00[America/New_York]",
     "%a %b %d %Y %H:%M:%S GMT-0500 (Eastern Standard Time)", "jueves, %d de enero del %Y a las %H:%M:%S h",
     "%d%m%Y %H:%M:%S", "%m%d%Y %H:%M:%S"],
)  # fmt: skip
def test_times_as_other_programs_write_them(spelling):
    assert spelt(clean(timezone="America/New_York", time=pd.to_datetime(WHEN).strftime(spelling))) == WHEN


@pytest.mark.parametrize(
    "spelling", ["%d%b%Y:%H:%M:%S", "%a %b %d %H:%M:%S %Y", "%d-%b-%y %I.%M.%S %p", "%S%M%H%d%m%Y"]
)
def test_any_other_spelling_is_read_by_its_format(tmp_path, spelling):
    times, path = pd.to_datetime(WHEN), tmp_path / "calls.csv"
    answers = times + pd.Timedelta(seconds=4)
    pd.DataFrame({"at": times.strftime(spelling), "answer": answers.strftime(spelling)}).to_csv(path)
    with pytest.raises(ValueError, match="date_format"):
        read_calls(path)
    with pytest.raises(ValueError, match="needs its column"):
        read_calls(path, columns={"date_format": spelling})
    with pytest.raises(ValueError, match="record 1 has"):
        read_calls(path, columns={"time": "at", "date_format": "%Y %H"})
    calls = read_calls(path, columns={"time": "at", "date_format": spelling})
    assert spelt(calls) == WHEN and calls["wait"].tolist() == [4, 4]


def test_a_format_may_have_an_offset_or_be_that_of_the_date():
    columns = {"time": "time", "date_format": "%d/%b/%Y:%H:%M:%S %z"}
    times = ["13/Jan/2022:10:00:05 -0500", "14/Jan/2022:10:30:00 -0600"]
    assert spelt(clean(columns, timezone="America/New_York", time=times)) == WHEN
    columns = {"date": "day", "time": "time", "date_format": "%Y%j"}
    assert spelt(clean(columns, day=[2022013, 2022014], time=[time[11:] for time in WHEN])) == WHEN


def test_a_date_of_digits_may_have_lost_its_first_zero():
    assert spelt(clean(date=[9012022, 20012022], time=905)) == ["2022-01-09 09:05:00", "2022-01-20 09:05:00"]


def test_lengths_are_read_or_the_column_is_questioned():
    calls = clean(time=WHEN[0], duration=["1:15.5", "3 secs", "75 seg", "1 min 15 secs"])
    assert calls["duration"].tolist() == [75.5, 3, 75, 75]
    with pytest.raises(ValueError, match=r"length of time.*'2 ticks'.*duration"):
        clean(time=WHEN, duration=["2 ticks", "3 ticks"])


@pytest.mark.parametrize(
    "clock",
    [["09:05", "13:43"], ["9:05 am", "1:43 p. m."], [905, 1343], ["090500", "134300"],
     ["1899-12-30 09:05:00", "1899-12-30 13:43:00"], pd.to_timedelta(["09:05:00", "13:43:00"]),
     [545 / 1440, 823 / 1440]],
)  # fmt: skip
@pytest.mark.parametrize(
    "date", [["13/01/2022", "14/01/2022"], [44574, 44575], pd.to_datetime(WHEN).normalize()]
)
def test_date_and_time_apart(date, clock):
    assert spelt(clean(Date=date, Time=clock, **HERE)) == ["2022-01-13 09:05:00", "2022-01-14 13:43:00"]


def test_a_placeholder_is_no_time_of_day():
    calls = clean(date="2022-01-13", time=[-1, *[905] * 30])
    assert spelt(calls) == ["2022-01-13 09:05:00"] * 30 and calls.attrs["dropped"] == {"unusable time": 1}


def test_a_log_without_times_of_day_is_refused():
    days = pd.date_range("2022-01-01", periods=12)
    here = {"lat": [28.1] * 12, "lon": [-15.4] * 12}
    for cells in ({"date": days}, {"date": days.astype(str), "hour": range(12)}):
        with pytest.raises(ValueError, match="time of day"):
            clean(**cells, **here)
    with pytest.raises(ValueError, match=r"43:00\.0"):  # what Excel leaves of a time with fractions
        clean(time=["43:00.0", "44:10.5"], **HERE)


def test_rows_of_one_call_fold_into_the_earliest():
    times = pd.Timestamp(WHEN[0]) + pd.to_timedelta([2, 0, 1, 0, 0, 0, 24 * 60], "min")
    cells = {"time": times, "lat": [28.2, np.nan, 28.1, 28.3, 28.4, 28.5, 28.6], "lon": [-15.4] * 7}
    ids = [7, 7, 7, 8, None, None, 7]  # 7 is used again on the next day
    calls = clean(call_id=ids, **cells)
    assert calls["lat"].tolist() == [28.1, 28.3, 28.4, 28.5, 28.6] and calls["time"][0] == times[1]
    assert calls["id"].dropna().tolist() == ["7", "8", "7"]
    assert calls.attrs["dropped"] == {"another row of the same call": 2}
    assert len(clean({"id": ""}, call_id=ids, **cells)) == 7
    assert len(clean(incident_number=ids, **cells)) == 7  # several people may ring about one incident
    assert len(clean({"id": "incident_number"}, incident_number=ids, **cells)) == 5
    assert len(clean(call_id=ids, trunk=list("abcdefg"), **cells)) == 7  # each line counts for itself
    assert len(clean(caller_id=[5] * 7, **cells)) == 7


@pytest.mark.parametrize("name", ["call_id", "incident_id", "Call Number"])
@pytest.mark.parametrize("no_id", ["2.00984E+11", "N/A", "0", "UNSET", "X-99999", "-1", "+34 928 000 000"])
def test_a_placeholder_is_no_id(name, no_id):
    calls = clean(time=[WHEN[0]] * 3, **{name: [no_id] * 3})
    assert len(calls) == 3 and ("id" not in calls or calls["id"].isna().all())


@pytest.mark.parametrize("step", ["0s", "20s"])
@pytest.mark.parametrize(
    "cells", [{}, {"call_id": 12345}, {"event_id": "E17"}, {"call_number": 928_000_001}, {"id": 928_000_001}]
)
def test_a_flood_from_one_place_is_no_duplicate(step, cells):
    times = pd.Timestamp(WHEN[0]) + pd.Timedelta(step) * np.arange(12)
    calls = clean(time=times, lat=28.1, lon=-15.4, **cells)
    assert len(calls) == 12 and calls.attrs["dropped"] == {}
    assert deduplicate(calls).attrs["dropped"] == ({"duplicate": 11} if step == "0s" else {})


def test_call_number_is_an_id_only_where_it_rises_with_time():
    times = pd.date_range(WHEN[0], periods=20, freq="min").repeat(2)
    serial = np.repeat(200_983_500 + np.arange(20), 2)
    assert len(clean(time=times, call_number=serial, unit=["E1", "M2"] * 20)) == 20
    callers = clean(time=times, call_number=np.random.default_rng(0).permutation(serial))
    assert len(callers) == 40 and callers.attrs["columns"]["number"] == "call_number"
    with pytest.raises(ValueError, match=r"'call_number' may number the calls or.*\"number\""):
        clean(time=times, call_number=np.minimum(serial, serial[-5]))


def test_ids_that_come_round_again_do_not_fold():
    times = pd.date_range(WHEN[0], periods=60, freq="D").append(pd.DatetimeIndex(["2022-01-13 11:00"]))
    assert len(clean(time=times, call_id=[*range(1, 5)] * 15 + [1])) == 61


def test_overlap_keeps_the_equal_rows_of_a_flood(tmp_path):
    minutes = np.r_[0:30, [30] * 40, 31:60]
    log = pd.DataFrame({"time": pd.Timestamp(WHEN[0]) + pd.to_timedelta(minutes, "min")})
    log[:45].to_csv(tmp_path / "1.csv", index=False)
    log[20:].to_csv(tmp_path / "2.csv", index=False)
    assert read_calls(tmp_path)["time"].tolist() == log["time"].tolist()


def test_logs_of_two_centres_do_not_overlap(tmp_path):
    random = np.random.default_rng(0)
    for name in "ab":
        minutes = pd.to_timedelta(np.sort(random.integers(1440, size=200)), "min")
        pd.DataFrame({"time": pd.Timestamp(WHEN[0]) + minutes}).to_csv(tmp_path / f"{name}.csv", index=False)
    assert len(read_calls(tmp_path)) == 400


def test_the_arrival_is_told_from_a_calls_other_moments():
    later = ["2022-01-13 10:30:05", "2022-01-14 12:00:00"]
    for first, second in [
        ("call_time", "timestamp"),
        ("datetime", "callback_time"),
        ("dispatched", "closed"),
        ("dispatched", "enroute"),
        ("time", "created_at"),
        ("time_local", "time_utc"),
    ]:
        assert spelt(clean(**{second: later, first: WHEN}, **HERE)) == WHEN
    with pytest.raises(ValueError, match=r'ambiguous.*"time": "timestamp"'):
        clean(timestamp=WHEN, created_at=later, **HERE)
    with pytest.raises(ValueError, match="time of day"):
        clean(date=["2022-01-13", "2022-01-14"], hold_time=["00:01:15", "00:00:20"], **HERE)
    noons = pd.date_range("2022-01-01 12:00", periods=20)
    assert clean(time=noons, lat=[28.1] * 20, lon=[-15.4] * 20)["time"].tolist() == noons.tolist()


@pytest.mark.parametrize(
    ("name", "cells"),
    [("Duration", ["75", "3600"]), ("Duración (min)", ["1,25", "60"]), ("dur_ms", [75_000, 3_600_000]),
     ("CallDur", ["1:15", "1:00:00"]), ("talk_time", ["1m 15s", "1h"]), ("duration", ["75 s", "60 min"]),
     ("duration", pd.to_timedelta([75, 3600], "s")), ("duration", ["0 days 00:01:15", "0 days 01:00:00"])],
)  # fmt: skip
def test_lengths_become_seconds(name, cells):
    assert clean(time=WHEN, **HERE, **{name: cells})["duration"].tolist() == [75, 3600]


def test_ambiguous_columns_are_listed_and_can_be_chosen():
    cells = {"time_a": WHEN, "time_b": WHEN[::-1], **HERE}
    with pytest.raises(ValueError, match=r"ambiguous.*'time_a', 'time_b'"):
        clean(**cells)
    assert clean({"time": "TIME B"}, **cells)["lat"].tolist() == HERE["lat"][::-1]
    with pytest.raises(ValueError, match="Did you mean 'time'"):
        clean({"tiem": "time_a"}, **cells)
    with pytest.raises(ValueError, match="no column 'time_c'"):
        clean({"time": "time_c"}, **cells)
    odd = clean(
        {"time": "a", "lat": "b", "lon": "c", "wait": "d"}, a=WHEN, b=HERE["lat"], c=HERE["lon"], d=[1, 2]
    )
    assert odd.iloc[1].tolist() == [pd.Timestamp(WHEN[1]), -15.44, 28.13, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "empty"),
        ("a.csv", b"time,lat,lon\n", "no rows"),
        ("a.csv", b"address,lat,lon\nMain St,28.1,-15.4\n", "date and time"),
        ("a.csv.gz", gzip.compress(b"time,lat,lon\n" * 99)[:-12], "cut short"),
        ("a.xlsx", b"time,lat,lon\n", "damaged"),
        ("a.parquet", b"time,lat,lon\n", "damaged"),
        ("a.json", b"{}", "CSV"),
    ],
    ids=range(7),
)
def test_unusable_files_name_themselves_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_calls(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="nothing"):
        read_calls(tmp_path / "nothing.csv")


def test_an_id_that_many_calls_share_is_none_however_far_apart_they_are():
    bursts = pd.date_range(WHEN[0], periods=4, freq="D").repeat(4) + pd.to_timedelta([0, 1, 2, 3] * 4, "min")
    assert len(clean(time=bursts, call_id="TEMP1")) == 16
    redials = pd.date_range(WHEN[0], periods=16, freq="min")
    assert len(clean(time=redials, call_id=1, ani=np.repeat([5550100, 5550101], 8))) == 16


def test_equally_likely_columns_are_a_question_for_other_roles_too():
    with pytest.raises(ValueError, match=r"number is ambiguous.*'ANI', 'caller_id'"):
        clean(time=WHEN, ANI=[5550100, 5550101], caller_id=[1, 2])
    with pytest.raises(ValueError, match="wait is ambiguous"):
        clean(time=WHEN, queue_time=[1, 2], ring_time=[3, 4])
    assert clean(time=WHEN, caller=["Ann", "Bo"], phone=[5550100, 5550101])["number"][0] == "5550100"


def test_one_incident_rung_in_from_several_places_is_several_calls():
    cells = {"incident_id": ["E1", "E1", "E1", "E2"], "lat": [28.1, 28.1, 28.2, 28.3], "lon": -15.4}
    assert clean(time=[WHEN[0]] * 4, **cells)["lat"].tolist() == [28.1, 28.2, 28.3]


@pytest.mark.parametrize("ids", [["911"] * 3, ["sip:600111222@example.org"] * 2 + ["a1"]])
def test_an_id_that_never_changes_or_is_an_address_folds_nothing(ids):
    assert len(clean(time=pd.date_range(WHEN[0], periods=3, freq="min"), call_id=ids)) == 3


@pytest.mark.parametrize(
    "ids", [[8, 9, 10, 10], [10, 8, 9, 10], ["A8", "A9", "A10", "A10"], ["A9", "A10", "A9", "B"]]
)
def test_one_repeat_among_ids_that_count_up_is_found(ids):
    assert len(clean(time=[WHEN[0]] * 4, call_id=ids)) == 3


def test_the_calls_can_be_edited(tmp_path, log):
    log.to_csv(tmp_path / "log.csv", index=False)
    calls = read_calls(tmp_path / "log.csv")
    calls.loc[0] = calls.loc[1]
    assert calls.duplicated()[1]


def test_the_cells_check_the_choice_of_time():
    times = pd.Series(pd.date_range(WHEN[0], periods=60, freq="197min"))
    once = pd.Series(pd.date_range("2022-06-01 07:00", periods=60, freq="100ms"))
    nightly = times.dt.ceil("D") + pd.Timedelta("2h 5min")
    apart = {"EVENTDT": times.dt.normalize(), "EVENTTM": times.dt.time.astype(str)}
    for cells, doubt in [
        ({"received": times.mask(times.index % 5 < 2), "dispatched": times}, "no time in 40%"),
        ({"InDbDate": once, **apart}, "database"),
        ({"timestamp": nightly, "dispatched": times}, "database"),
    ]:
        with pytest.raises(ValueError, match=doubt) as error:
            clean(**cells)
        assert clean(**error.value.advice[0], **cells)["time"].tolist() == times.tolist()
    with pytest.raises(ValueError, match="database"):
        clean(timestamp=once, date=apart["EVENTDT"])
    assert len(clean(received=once, dispatched=once + pd.Timedelta("1min"))) == 60  # a flood


def test_no_system_of_map_coordinates_is_offered_as_the_answer():
    cells = {"time": WHEN, "X": [-11681000.0] * 2, "Y": [4807000.0] * 2}
    with pytest.raises(ValueError, match=r"for example.*EPSG:CODE"):
        clean(**cells)
    assert clean({"crs": "EPSG:3857"}, **cells)[["lon", "lat"]].round().iloc[0].tolist() == [-105, 40]


def test_files_that_were_cut_within_a_floods_minute_do_not_overlap(tmp_path):
    log = pd.DataFrame({"time": pd.Timestamp(WHEN[0]) + pd.to_timedelta(np.r_[0:9, [9] * 40, 10:20], "min")})
    log[:25].to_csv(tmp_path / "1.csv", index=False)
    log[25:].to_csv(tmp_path / "2.csv", index=False)
    (tmp_path / "3.csv").touch()
    assert len(read_calls(tmp_path)) == len(log)


@pytest.mark.parametrize(
    ("name", "content"),
    [("b.csv.gz", gzip.compress(b"")), ("b.csv", "".encode("utf-16")), ("b.csv", b"\0\0\n"), ("b.xlsx", b"")],
    ids=["compressed", "UTF-16", "NULs", "workbook"],
)
def test_an_empty_day_is_passed_over_in_any_form(tmp_path, name, content):
    (tmp_path / "a.csv").write_text("time\n2024-03-01 10:00:00\n")
    (tmp_path / name).write_bytes(content)
    assert len(read_calls(tmp_path)) == 1


def test_a_pattern_may_name_files_of_any_ending(tmp_path):
    for day in (1, 2):
        (tmp_path / f"calls{day}.log").write_text(f"time\n2024-03-0{day} 10:00:00\n")
    assert len(read_calls(tmp_path / "*.log")) == 2
