"""Which clock a log's times are on, and how to put them on another.

A log's zone is a name ("Europe/Madrid", "UTC"), None if nothing shows it, or all that a file of local offsets
shows: "UTC-05:00 at 2024-01-18 14:00 and UTC-04:00 at 2024-04-02 09:30". An offset alone would not tell
another zone from the same one in summer, so each comes with a time at which it held.
"""

import re
from datetime import datetime, timedelta, timezone
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from qlab._base.advice import InputError


def check_timezone(name: str | None) -> ZoneInfo | None:
    try:
        return ZoneInfo(str(name)) if name else None
    except (KeyError, ValueError, OSError):
        raise ValueError(f"There is no time zone {name!r}. Give a name such as 'America/New_York'.") from None


def is_place(zone: object) -> bool:
    """Whether a zone is somewhere's own clock, unlike UTC or a bare offset."""
    return "/" in str(zone).removeprefix("Etc/")


def local_zone(times: np.ndarray, offsets: np.ndarray) -> str | None:
    """The zone of wall times that are `offsets` seconds ahead of UTC, or None if no one place has them."""
    known = ~np.isnat(times) & ~np.isnan(offsets)
    examples = []
    for offset in np.sort(pd.unique(offsets[known])):
        held = times[known & (offsets == offset)]
        time = pd.Timestamp(held[len(held) // 2], tz=timezone(timedelta(seconds=offset)))
        examples.append(f"UTC{time.isoformat()[-6:]} at {time:%Y-%m-%d %H:%M}")
    zone = " and ".join(examples)
    return zone if examples and is_one_clock(zone) else None


def is_one_clock(*zones: str | None) -> bool:
    """Whether the zones are all the same, or one place's clock fits every offset that they show."""
    examples = [time for zone in zones for time in _examples(zone)]
    names = {zone for zone in zones if not _examples(zone)}
    if not examples or len(names) > 1 or None in names:
        return len(set(zones)) == 1
    if not names and len({time.utcoffset() for time in examples}) == 1:
        return True
    return any(
        all(time.astimezone(place).utcoffset() == time.utcoffset() for time in examples)
        for place in [pd.Timestamp(0, tz=name).tzinfo for name in names] or _all_places()
    )


def on_clock(times: pd.Series, own_zone: str | None, zone: str | None, stated: bool) -> pd.Series:
    """Naive times on the clock of `zone`, or an error where that cannot be known.

    `own_zone` is the zone of naive `times`. `stated` is False where `zone` is only what a history carried.
    """
    if times.dt.tz is None:
        if own_zone == zone or times.isna().all() or _is_on_clock(own_zone, zone, stated):
            return times
        written = _examples(own_zone)
        if own_zone is None or len(written) > 1:  # which of two offsets each call had is no longer known
            raise _different_clocks(own_zone, zone)
        summer = np.ones(len(times), bool)  # for the hour that the clock repeats
        times = times.dt.tz_localize(
            written[0].tzinfo if written else own_zone, ambiguous=summer, nonexistent="shift_forward"
        )
    if zone and not _examples(zone):
        return times.dt.tz_convert(zone).dt.tz_localize(None)
    # Offsets do not say when a clock changes, so nothing can be converted to them.
    wall = times.dt.tz_localize(None)
    offsets = (wall - times.dt.tz_convert(None)).dt.total_seconds()
    if zone and is_one_clock(zone, local_zone(wall.to_numpy(), offsets.to_numpy())):
        return wall
    raise _different_clocks(str(times.dt.tz), zone)


def _is_on_clock(own_zone: str | None, zone: str | None, stated: bool) -> bool:
    """Times without a zone are on the centre's clock, as are those read with a `timezone`. UTC may not be."""
    if own_zone is None:
        return stated or is_place(zone) or bool(_examples(zone))
    if zone is None:
        return stated or not _examples(own_zone)
    return is_one_clock(own_zone, zone)


def _different_clocks(own_zone: str | None, zone: str | None) -> InputError:
    own = f"carry a time zone ({own_zone})" if own_zone else "carry no time zone"
    history = f"was in {zone}" if zone else "did not"
    return InputError(
        f"These times {own}, and the history {history}, so they may be on different clocks. "
        "Name the centre's zone, both to read the calls and to fit.",
        {"timezone": "America/New_York"},
    )


def _examples(zone: str | None) -> list[datetime]:
    found = re.findall(r"UTC(\S+) at (\S+ \S+)", zone or "")
    return [datetime.fromisoformat(time + offset) for offset, time in found]


@cache
def _all_places() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]
