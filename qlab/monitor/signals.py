"""What the monitor watches. At every call, each signal compares a recent count with the usual one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qlab.monitor.feed import MINUTE, Feed
from qlab.monitor.loops import MAX_NEIGHBOURS, count_earlier, surprise
from qlab.monitor.places import PlaceMap
from qlab.monitor.rhythm import Rhythm
from qlab.monitor.stencil import LAGS

KINDS = ("volume", "local", "short calls")
RECENT = LAGS  # minutes: the span of the local and short-call signals, and what "now" means to the long ones
# Spans, each with its share of the false alarms. Most go to the short ones, since a flood cannot wait.
VOLUME_MINUTES = {3: 0.25, RECENT: 0.3, 45: 0.05, 120: 0.1}
SUBSET_SHARE = 0.1  # of the false alarms, for each local signal and for short calls
LOCAL_METRES = (750, 1500)
LEAST_ECHO = 0.02
LOCAL_COMPANY = 0.5  # expected at the least: even where history saw no call, one incident may bring a few

Volumes = Mapping[int, np.ndarray]  # by span in minutes: all the calls expected in it, at each call
Measure = tuple[
    np.ndarray, np.ndarray
]  # at each call: earlier calls of the signal's kind, and how many are usual


@dataclass(frozen=True)
class Signal:
    kind: str
    minutes: int
    places: PlaceMap | None = None
    short_seconds: float = 0.0
    short_share: float = 0.0
    # One incident brings several calls, so a call has `echo` more calls before it than the rate explains.
    echo: float = LEAST_ECHO
    # Overdispersion: variance = mean × (1 + clumping + drift × mean).
    clumping: float = 0.0
    drift: float = 0.0
    dispersion: float = 1.0  # variance over mean, on average
    threshold: float = 0.0

    @property
    def name(self) -> str:
        if self.kind == "volume":
            return f"volume {self.minutes} min"
        return f"local {self.places.radius:g} m" if self.places else self.kind

    @property
    def share(self) -> float:
        return VOLUME_MINUTES[self.minutes] if self.kind == "volume" else SUBSET_SHARE

    def measure(self, feed: Feed, first: int, volumes: Volumes, in_map: np.ndarray | None = None) -> Measure:
        """For the calls from `first` on; a call that this signal cannot judge has NaN as its usual count.

        `in_map` marks calls that the map was made from. They are judged as if it lacked them.
        """
        volume, span = volumes[self.minutes], self.minutes * MINUTE
        if self.kind == "volume":
            return count_earlier(feed.time, first, span).astype(float), volume
        known = np.isfinite(feed.lon if self.places else feed.duration)
        usable, judged = (feed, slice(None)) if known.all() else (feed[known], known[first:])
        earlier = count_earlier(usable.time, int(known[:first].sum()), span)
        volume = volume[judged]
        if self.places:
            earlier, volume = np.minimum(earlier, MAX_NEIGHBOURS), np.minimum(volume, MAX_NEIGHBOURS)
            count, share = self.places.company(usable, earlier)
            if in_map is not None:
                share = np.maximum(share - in_map[judged] * (1 + count), 0)
            share /= self.places.counts.sum()
        else:
            short = usable.duration <= self.short_seconds
            rows = np.arange(len(usable) - len(earlier), len(usable))
            before: np.ndarray = np.cumsum(short) - short
            count, share = (
                before[rows] - before[rows - earlier],
                np.where(short[rows], self.short_share, np.nan),
            )
        # In a general surge every subset grows with the rest: that is for the volume signals to report.
        usual = share * np.maximum(volume, (earlier - count) / np.maximum(1 - share, 0.1))
        measured = np.full((2, len(feed) - first), np.nan)
        measured[0, judged], measured[1, judged] = count, usual
        return measured[0], measured[1]

    def mean(self, usual: np.ndarray) -> np.ndarray:
        return np.maximum(usual + self.echo, LOCAL_COMPANY) if self.places else usual + self.echo

    def counted(self, span: Feed) -> tuple[Feed, float]:
        """The calls of a span that add to the count at its last call, and the usual share of such calls."""
        if self.places:
            return self.places.near_last(span[np.isfinite(span.lon)])
        if self.kind == "volume":
            return span, 1.0
        return span[span.duration <= self.short_seconds], self.short_share


def expected_volumes(rhythm: Rhythm, time: np.ndarray, level: np.ndarray) -> Volumes:
    now = rhythm.until(time)
    return {minutes: level * (now - rhythm.until(time - minutes * MINUTE)) for minutes in VOLUME_MINUTES}


def score_all(signals: Sequence[Signal], measures: Sequence[Measure], exact: bool = False) -> np.ndarray:
    """One row a signal. Unless `exact`, scores below a signal's threshold may be given as 0."""
    scores = np.empty((len(signals), len(measures[0][0])))
    by_name = {signal.name: measure for signal, measure in zip(signals, measures, strict=True)}
    for row, signal, (count, usual) in zip(scores, signals, measures, strict=True):
        floor = 0.0 if exact else signal.threshold
        row[:] = surprise(count, signal.mean(usual), signal.clumping, signal.drift, floor)
        if signal.minutes > RECENT:
            # A long span still holds a flood that is over. It only counts while the excess goes on.
            recent_count, recent_usual = by_name[f"volume {RECENT} min"]
            row[recent_count * usual < count * recent_usual] = 0
    return scores
