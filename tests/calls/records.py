"""Invented calls to a queue, as Asterisk and CUCM write them: several rows a call, in order of hang-up."""

import numpy as np
import pandas as pd

CUCM_HEADER = (
    '"globalCallID_callManagerId","globalCallID_callId","dateTimeOrigination","callingPartyNumber",'
    '"dateTimeConnect","dateTimeDisconnect","origDeviceName"\n'
    "INTEGER,INTEGER,INTEGER,VARCHAR(50),INTEGER,INTEGER,VARCHAR(129)\n"
)


def queue_calls(times, seed=0):
    random, times = np.random.default_rng(seed), np.asarray(times, "datetime64[us]")
    abandoned, wait = random.random(len(times)) < 0.2, random.integers(4, 40, len(times)).astype(float)
    duration = wait + ~abandoned * random.integers(20, 400, len(times))
    number = random.integers(2 * 10**9, 10**10, len(times)).astype(str)
    columns = {
        "duration": duration,
        "wait": wait,
        "number": number,
        "trunk": "carrier",
        "abandoned": abandoned,
    }
    return pd.DataFrame({"time": times, **columns})


def _legs(call):
    """The start, answer and end of two attempts to ring an agent. Only the second may be answered."""
    half, answer, end = (
        call.time + pd.Timedelta(seconds=s) for s in (call.wait // 2, call.wait, call.duration)
    )
    return [(call.time, None, half), (half, None if call.abandoned else answer, end)]


def asterisk_line(source, context, channel, target, leg, more="", dialled="911"):
    start, answer, end = leg
    return (
        f'"","{source}","{dialled}","{context}",""""" <{source}>","{channel}","{target}","Queue","",'
        f'"{start}",{f"{chr(34)}{answer}{chr(34)}" if answer else ""},"{end}",{(end - start).seconds},0,'
        f'"{"ANSWERED" if answer else "NO ANSWER"}","DOCUMENTATION"{more}\n'
    )


def asterisk(calls, fields=18, hours_ahead=0):
    """An agent's row is written when that leg ends, and all the caller's rows when the call does."""
    rows = []
    for n, call in enumerate(calls.itertuples()):
        legs, unix = _legs(call), int(call.time.timestamp()) - 3600 * hours_ahead
        for k, leg in enumerate(legs, 1):
            local = f"Local/10{k}@from-queue-{3 * n + k:08x}"
            own, callers = (
                {
                    16: "",
                    18: f',"{unix}.{3 * n + i}",""',
                    21: f',"{unix}.{3 * n + i}","","","{unix}.{3 * n}",0',
                }[fields]
                for i in (k, 0)
            )
            trunk = f"PJSIP/carrier-{3 * n:08x}"
            rows.append(
                (leg[2], asterisk_line(call.number, "from-queue", f"{local};2", "PJSIP/101-1", leg, own))
            )
            rows.append(
                (legs[-1][2], asterisk_line(call.number, "from-trunk", trunk, f"{local};1", leg, callers))
            )
    return [line for _, line in sorted(rows, key=lambda row: row[0])]


def cucm(calls):
    """Each leg is written when it ends, so a call looks abandoned for as long as it lasts."""
    rows = []
    for n, call in enumerate(calls.itertuples(), 1):
        for leg in _legs(call):
            start, answer, end = (int(moment.timestamp()) if moment else 0 for moment in leg)
            rows.append((end, f'1,{n},{start},"{call.number}",{answer},{end},"carrier"\n'))
    return [line for _, line in sorted(rows)]
