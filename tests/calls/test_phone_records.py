"""The same invented calls, as each phone system writes them."""

import numpy as np
import pandas as pd
import pytest
from calls.records import CUCM_HEADER, asterisk, asterisk_line, queue_calls
from pandas.testing import assert_frame_equal

from qlab import read_calls

CALLS = pd.DataFrame(
    {
        "time": pd.to_datetime(["2024-02-01 09:00:00", "2024-02-01 09:00:30", "2024-02-02 23:59:50"]),
        "duration": [130.0, 12.0, 70.0],
        "wait": [10.0, 12.0, 20.0],
        "number": ["0015550100", None, "+15550102"],
        "trunk": ["north", "south-2", "north"],
        "abandoned": [False, True, False],
    }
)


def each_call():
    for index, call in enumerate(CALLS.fillna({"number": "anonymous"}).itertuples(), 1):
        answer, end = (call.time + pd.Timedelta(seconds=length) for length in (call.wait, call.duration))
        yield index, call, None if call.abandoned else answer, end


def asterisk_row(number, channel, start, answer, end, more=""):
    talk = (end - answer).seconds if answer else 0
    return (
        f'"","{number}","911","from-trunk","""A, B"" <{number}>","PJSIP/{channel}","","Queue","911,t",'
        f'"{start}",{f"{chr(34)}{answer}{chr(34)}" if answer else ""},"{end}",{(end - start).seconds},{talk},'
        f'"{"ANSWERED" if answer else "NO ANSWER"}","DOCUMENTATION"{more}\n'
    )


def same_calls(path, **options):
    calls = read_calls(path, **options)
    assert calls[["lon", "lat"]].isna().all(axis=None)
    assert_frame_equal(calls[list(CALLS)], CALLS)
    return calls


@pytest.mark.parametrize("more", ["", ',"{id}"', ',"vip"', ',"{id}",""', ',"{id}","","","{id}",7'])
def test_asterisk_at_every_width_and_in_hang_up_order(tmp_path, more):
    rows = {
        end: asterisk_row(
            call.number, f"{call.trunk}-{n:08x}", call.time, answer, end, more.format(id=f"17.{10**n}")
        )
        for n, call, answer, end in each_call()
    }
    (tmp_path / "Master.csv").write_text("".join(rows[end] for end in sorted(rows)))
    same_calls(tmp_path / "Master.csv")
    (tmp_path / "Master.csv").write_text(rows[min(rows)])
    assert read_calls(tmp_path / "Master.csv")["abandoned"].tolist() == [True]


@pytest.mark.parametrize("more", ["", ',"1706778000.5",""'])
def test_the_ringing_attempts_of_an_asterisk_queue_are_one_answered_call(tmp_path, more):
    at = pd.date_range(CALLS["time"][0], periods=20, freq="15s")
    legs = [(at[n], None, at[n + 1]) for n in range(12)] + [(at[12], at[13], at[19])]
    (tmp_path / "Master.csv").write_text(
        "".join(asterisk_row(555, "north-0000002a", *leg, more) for leg in legs)
    )
    calls = read_calls(tmp_path / "Master.csv")
    assert calls[["time", "wait", "duration", "abandoned"]].to_numpy().tolist() == [[at[0], 195, 285, False]]


def test_cucm_keeps_utc_unless_told_the_zone(tmp_path):
    lines = [
        '"cdrRecordType","globalCallID_callManagerId","globalCallID_callId","dateTimeOrigination","origIpAddr",'
        '"callingPartyNumber","dateTimeConnect","dateTimeDisconnect","duration","origDeviceName"',
        "INTEGER,INTEGER,INTEGER,INTEGER,INTEGER,VARCHAR(50),INTEGER,INTEGER,INTEGER,VARCHAR(129)",
    ]
    for node, call, answer, end in each_call():
        start, connect, stop = (
            int(moment.timestamp()) if moment else 0 for moment in (call.time, answer, end)
        )
        talk = stop - connect if answer else 0
        lines.append(f'1,{node},77,{start},-113962,"{call.number}",{connect},{stop},{talk},"{call.trunk}"')
    (tmp_path / "cdr.csv").write_text("\n".join(lines))
    assert same_calls(tmp_path / "cdr.csv").attrs["timezone"] == "UTC"
    local = read_calls(tmp_path / "cdr.csv", timezone="Europe/Madrid")
    assert_frame_equal(local[list(CALLS)], CALLS.assign(time=CALLS["time"] + pd.Timedelta(hours=1)))
    (tmp_path / "cdr.csv").write_text("\n".join([*lines[:2], lines[3]]))
    assert read_calls(tmp_path / "cdr.csv")[["wait", "abandoned"]].to_numpy().tolist() == [[12, True]]
    flood = [lines[3].replace(",77,", f",{n},") for n in range(9)]
    (tmp_path / "cdr.csv").write_text("\n".join([*lines[:3], *flood]))
    assert read_calls(tmp_path / "cdr.csv")["wait"].tolist() == [10] + [12] * 9


def test_ecats_dates_are_month_first(tmp_path):
    lines = ["Seizure Date,Seizure Time,Call Type,ANI,Trunk,Answer Secs,Talk Secs,Duration Secs,Abandoned"]
    for _, call, answer, _ in each_call():
        gave_up = "No" if answer else "Yes"
        lengths = f"{call.wait:g},{call.duration - call.wait:g},{call.duration:g}"
        lines.append(f"{call.time:%m/%d/%Y,%H:%M:%S},911,{call.number},{call.trunk},{lengths},{gave_up}")
    (tmp_path / "ecats.csv").write_text("\n".join(lines))
    same_calls(tmp_path / "ecats.csv")


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S", "%H:%M:%S"])
def test_answer_and_hang_up_times_give_the_lengths(spelling):
    rows = [
        (call.time, answer and answer.strftime(spelling), end.strftime(spelling), call.number, call.trunk)
        for _, call, answer, end in each_call()
    ]
    same_calls(pd.DataFrame(rows, columns=["Start", "Answer Time", "Hangup Time", "Caller ID", "Tower"]))


def test_an_answer_may_be_a_spreadsheets_serial_number():
    answer = CALLS["time"] + pd.to_timedelta(CALLS["wait"].mask(CALLS["abandoned"]), "s")
    serial = (answer - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    same_calls(CALLS.drop(columns=["wait", "abandoned"]).assign(answer=serial))


def test_numbers_lose_their_punctuation_and_words_are_no_numbers():
    cells = ["(555) 010-0100", '"Bob 2" <5550100100>', "Unknown", "0000000000", "5.55E+09", "-1", None]
    numbers = read_calls(pd.DataFrame({"time": CALLS["time"][0], "ANI": cells}))["number"]
    assert numbers.fillna("").tolist() == ["5550100100"] * 2 + [""] * 5
    assert read_calls(CALLS.assign(number=[5550100.0, np.nan, 7]))["number"][0] == "5550100"


def test_outcomes_that_say_nothing_are_a_question():
    rows = pd.DataFrame({"time": CALLS["time"], "outcome": ["AGENT", "HANG", "PHANTOM"]})
    assert read_calls(rows)["abandoned"].tolist() == [False, True, False]
    assert "abandoned" not in read_calls(rows.assign(outcome="Q7"))
    with pytest.raises(ValueError, match="'Q7', which do not say"):
        read_calls(rows.assign(outcome="Q7"), columns={"abandoned": "outcome"})


def test_the_banks_records(public_data):
    path = public_data / "bank_calls_1999-02.txt.gz"
    columns = {"time": "vru_entry", "trunk": "vru+line", "number": "customer_id", "wait": "q_time"}
    calls, raw = read_calls(path, columns=columns), pd.read_csv(path, sep="\t")
    expected = pd.to_datetime(
        raw["date"].astype(str) + raw["vru_entry"].str.zfill(8), format="%y%m%d%H:%M:%S"
    )
    assert calls["time"].tolist() == sorted(expected)
    assert calls["abandoned"].sum() == (raw["outcome"] == "HANG").sum()
    assert calls["number"].isna().sum() == (raw["customer_id"] == 0).sum()
    assert len(read_calls(path, columns={"time": "vru_entry"})) == len(raw)


@pytest.mark.parametrize(
    "cells",
    [{"answered": ["yes", "no", "Yes"]}, {"Answered": [1, 0, 1]}, {"answer_time": [10, None, 20]},
     {"answer_time": ["00:00:10", None, "00:00:20"]}],
)  # fmt: skip
def test_an_answer_may_be_a_flag_or_a_length(cells):
    calls = read_calls(CALLS[["time", "duration"]].assign(**cells))
    assert_frame_equal(calls.iloc[:, 3:], CALLS[list(calls)[3:]])
    assert "abandoned" in calls and ("wait" in calls) == ("answer_time" in cells)


QUEUE = queue_calls(pd.date_range("2024-07-04 15:00", periods=12, freq="50s"))
LEG = tuple(pd.to_datetime(["2024-07-04 15:30:00", "2024-07-04 15:30:05", "2024-07-04 15:31:00"]))


def read_lines(tmp_path, lines, **options):
    (tmp_path / "Master.csv").write_bytes("".join(lines).encode(errors="surrogateescape"))
    return read_calls(tmp_path / "Master.csv", **options)


def test_asterisks_ids_show_whether_its_times_are_utc(tmp_path):
    def hours(lines, **options):
        calls = read_lines(tmp_path, lines, **options)
        return set(calls["time"].dt.hour), calls.attrs["timezone"]

    chicago = {"timezone": "America/Chicago"}
    assert hours(asterisk(QUEUE)) == ({15}, "UTC")
    assert hours(asterisk(QUEUE), **chicago) == ({10}, "America/Chicago")
    assert hours(asterisk(QUEUE, hours_ahead=-5)) == hours(asterisk(QUEUE, 16)) == ({15}, None)
    assert hours(asterisk(QUEUE, hours_ahead=-5), **chicago)[0] == {15}
    assert hours(asterisk(QUEUE, 16), columns={"clock": "utc"}, **chicago)[0] == {10}
    assert hours(asterisk(QUEUE), columns={"clock": "local"}, **chicago)[0] == {15}
    winter = QUEUE.assign(time=QUEUE["time"] - pd.Timedelta(days=180))
    assert hours(asterisk(winter) + asterisk(QUEUE, hours_ahead=1), timezone="Europe/London")[0] == {15}


def test_a_cucm_call_across_a_clock_change_keeps_its_length(tmp_path):
    start = int(pd.Timestamp("2024-11-03 06:59:58").timestamp())
    row = f"1,1,{start},5550100,{start + 5},{start + 60},carrier\n"
    (call,) = read_lines(tmp_path, [CUCM_HEADER, row], timezone="America/Chicago").itertuples()
    assert (str(call.time), call.wait, call.duration) == ("2024-11-03 01:59:58", 5, 60)


def test_a_cancelled_call_was_not_answered(tmp_path):
    lines = [line.replace("NO ANSWER", "CANCEL") for line in asterisk(QUEUE)]
    assert read_lines(tmp_path, lines)["abandoned"].tolist() == QUEUE["abandoned"].tolist()


@pytest.mark.parametrize(
    ("channel", "trunk"), [("DAHDI/i1/2025550142-1", "i1"), ("SIP/2025550142-0000002a", "...0142")]
)
def test_a_callers_number_never_becomes_a_trunk(tmp_path, channel, trunk):
    calls = read_lines(tmp_path, [asterisk_line("2025550142", "from-trunk", channel, "", LEG)])
    assert calls["trunk"].tolist() == [trunk] and "555" not in calls.drop(columns="number").to_csv()
    other = CALLS.assign(number="+12025550142", trunk=["gw/2025550142", "310410123456", "north"])
    assert read_calls(other)["trunk"].tolist() == ["gw/...0142", "310410123456", "north"]


def test_mixed_directions_are_a_question_that_a_filter_answers(tmp_path):
    outgoing = asterisk_line(
        "2025550100", "from-internal", "PJSIP/104-000000ff", "", LEG, dialled="2025550177"
    )
    faked = asterisk_line("104", "from-trunk", "PJSIP/carrier-000000fe", "", LEG)
    lines = [*asterisk(QUEUE, 16), outgoing, faked]
    with pytest.raises(ValueError, match="mixes directions") as error:
        read_lines(tmp_path, lines)
    incoming, all_calls = (read_lines(tmp_path, lines, **advice) for advice in error.value.advice)
    assert (len(incoming), len(all_calls)) == (13, 14) and incoming.attrs["dropped"]["filtered out"] == 1
    assert len(read_lines(tmp_path, lines, without={"dcontext": "from-int*"})) == 13
    with pytest.raises(ValueError, match=r'"Call Type": "Inbound"'):
        read_calls(CALLS.assign(**{"Call Type": ["Inbound", "Outbound", "Inbound"]}))


def test_rows_are_filtered_by_any_column():
    rows = CALLS.assign(Type=["Fire", " DRILL", None], line=[1.0, 2.0, 1.0])
    for options, kept in [
        ({"without": {"type": "drill"}}, 2),
        ({"where": {"type": ["fire", "drill"], "line": 1}}, 1),
        ({"where": {"type": "f*|"}}, 2),
    ]:
        assert len(read_calls(rows, **options)) == kept
    with pytest.raises(ValueError, match=r"No row.*3 \(filtered out\)"):
        read_calls(rows, where={"type": "fier"})


BLOCK = np.random.default_rng(0).bytes(4096).decode("utf-8", "surrogateescape")
TORN = ['"","20255', '"","2025550199","911","in","""ESTACI\udcc3"" <2', "\0\0\0\0"]


@pytest.mark.parametrize("lost", [3, 9, 30, 60, 120, 170])
def test_a_first_row_that_lost_its_start_is_no_header(tmp_path, lost):
    lines = asterisk(QUEUE)
    assert_frame_equal(read_lines(tmp_path, [lines[0][lost:], *lines])[list(QUEUE)], QUEUE)


@pytest.mark.parametrize("junk", [*TORN, pytest.param(BLOCK, id="binary")])
def test_a_damaged_row_costs_only_itself(tmp_path, junk):
    lines = asterisk(QUEUE)
    calls = read_lines(tmp_path, ["\0" * 500, *lines[:9], junk, "\n", *lines[9:20], junk, "\n", *lines[20:]])
    assert_frame_equal(calls[list(QUEUE)], QUEUE)


def test_a_dump_of_freepbxs_database_has_its_own_order(tmp_path):
    lines = [
        f'"{call.time}","<{call.number}>","{call.number}","911","from-trunk","SIP/carrier-{n:08x}","","Queue","",'
        f'{call.duration:g},0,"{"BUSY" if call.abandoned else "ANSWERED"}",3,,"17.{n}",,,,"","",,,,"0",\n'
        for n, call in enumerate(QUEUE.itertuples())
    ]
    assert_frame_equal(
        read_lines(tmp_path, lines)[list(QUEUE.drop(columns="wait"))], QUEUE.drop(columns="wait")
    )


def test_a_queues_records_may_have_lost_their_quotes(tmp_path):
    lines = [line.replace('"', "") for line in asterisk(QUEUE)]
    assert_frame_equal(read_lines(tmp_path, lines)[list(QUEUE)], QUEUE)
