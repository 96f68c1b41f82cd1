"""Everything that the monitor learns from history."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from qlab._base.checks import require_memory
from qlab.monitor.calibration import surge_days, thresholds
from qlab.monitor.feed import DAY, MINUTE, Feed
from qlab.monitor.level import HOURS, Tally, levels, runs
from qlab.monitor.places import PlaceMap
from qlab.monitor.rhythm import SLOTS_A_DAY, Rhythm
from qlab.monitor.signals import (
    LOCAL_METRES,
    RECENT,
    VOLUME_MINUTES,
    Measure,
    Signal,
    Volumes,
    expected_volumes,
    score_all,
)
from qlab.monitor.stencil import stencil
from qlab.monitor.survey import Survey, around, neutral_week, survey

LEAST_DAYS = 7
LEAST_CALLS = 200
BYTES_A_CALL = 250  # at the peak of fitting
FOLDS = 6
SHORT_SHARE = 0.1  # the shortest tenth of the history's calls define "short"
LONGEST = max(VOLUME_MINUTES) * MINUTE


@dataclass(frozen=True)
class Model:
    rhythm: Rhythm
    last_week: np.ndarray  # observed and expected calls in the last hours of the history
    last_calls: Feed  # so that the first spans of a feed that follows on are full
    signals: tuple[Signal, ...]  # shortest span first
    days: float  # of history, without its gaps
    surge_days: np.ndarray


def learn(history: Feed, per_week: float, kernel: str, kinds: Collection[str], timezone: str | None) -> Model:
    _require(len(history), np.ptp(history.time) / DAY if len(history) else 0)
    if not np.ptp(history.time % DAY):
        raise ValueError(
            "All these calls have the same time of day. The monitor needs times, not only dates."
        )
    require_memory(BYTES_A_CALL * len(history), f"Learning from {len(history):,} calls")
    found = survey(history.time, timezone)
    days = found.covered.sum() / SLOTS_A_DAY
    _require(found.counts[found.covered].sum(), days)
    rhythm, tally = found.rhythm(), Tally.of().plus(history.time)
    volumes = _unseen_volumes(history.time, found, levels(history.time, tally, rhythm, neutral_week(rhythm)))

    calm = found.calm.ravel()[found.cell]
    # Spans that reach into a gap or a surge would pass for overdispersion.
    settled = (around(~found.calm, 9) == 0)[found.cell] & (history.time > history.time[0] + LONGEST)
    signals = _choose_signals(history[calm], kernel, kinds)
    measures = [signal.measure(history, 0, volumes, calm) for signal in signals]
    surge = surge_days(*_score(signals, measures, settled, found), found.covered)
    signals, best = _score(signals, measures, settled & ~surge[found.cell // SLOTS_A_DAY], found)
    limits = thresholds(signals, best[:, ~surge], found.covered[~surge], per_week)
    return Model(
        rhythm,
        np.r_[neutral_week(rhythm), tally.against(rhythm)][-HOURS:].copy(),
        history.after(history.time[-1] - LONGEST),
        tuple(replace(signal, threshold=float(each)) for signal, each in zip(signals, limits, strict=True)),
        float(days),
        found.days[surge],
    )


def _require(calls: int, days: float) -> None:
    # A week's log starts a little after midnight and ends a little before it.
    if days < LEAST_DAYS - 0.25 or calls < LEAST_CALLS:
        raise ValueError(
            f"Too little history: the monitor needs at least {LEAST_DAYS} days and {LEAST_CALLS} calls, and "
            f"this has {days:.1f} days and {calls:,} calls, gaps in the feed apart. A month is better."
        )


def _unseen_volumes(time: np.ndarray, found: Survey, level: np.ndarray) -> Volumes:
    """Expected calls from rhythms that did not see the day in question, since no future day will be seen."""
    fold_of_day = np.arange(len(found.days)) % FOLDS
    fold_of_call = fold_of_day[found.cell // SLOTS_A_DAY]
    volumes = {minutes: np.empty(len(time)) for minutes in VOLUME_MINUTES}
    for fold in range(FOLDS):
        rows = np.flatnonzero(fold_of_call == fold)
        for minutes, part in expected_volumes(
            found.rhythm(fold_of_day != fold), time[rows], level[rows]
        ).items():
            volumes[minutes][rows] = part
    return volumes


def _choose_signals(calm: Feed, kernel: str, kinds: Collection[str]) -> list[Signal]:
    """The wanted signals that the history has the columns for."""
    signals = []
    placed, durations = calm[np.isfinite(calm.lon)], calm.duration[np.isfinite(calm.duration)]
    if "local" in kinds and len(placed) >= LEAST_CALLS:
        table = stencil(kernel)
        signals += [Signal("local", RECENT, PlaceMap.fit(placed, radius, table)) for radius in LOCAL_METRES]
    if "short calls" in kinds and len(durations) >= LEAST_CALLS:
        seconds = float(np.quantile(durations, SHORT_SHARE, method="lower"))
        if (share := float(np.mean(durations <= seconds))) < 0.5:
            signals.append(Signal("short calls", RECENT, short_seconds=seconds, short_share=share))
    if "volume" in kinds:
        signals += [Signal("volume", minutes) for minutes in VOLUME_MINUTES]
    if not signals:
        raise ValueError(f"The history has too few positions or durations for the signals {list(kinds)}.")
    return sorted(signals, key=lambda signal: signal.minutes)


def _score(
    signals: list[Signal], measures: list[Measure], settled: np.ndarray, found: Survey
) -> tuple[list[Signal], np.ndarray]:
    """The signals with their dispersion, and their highest scores by (signal, day, half hour)."""
    signals = [_with_dispersion(*pair, settled) for pair in zip(signals, measures, strict=True)]
    firsts, _ = runs(found.cell)
    best = np.zeros((len(signals), found.counts.size))
    best[:, found.cell[firsts]] = np.maximum.reduceat(
        score_all(signals, measures, exact=True), firsts, axis=1
    )
    return signals, best.reshape(-1, *found.counts.shape)


def _with_dispersion(signal: Signal, measure: Measure, settled: np.ndarray) -> Signal:
    """Echo and overdispersion by the method of moments."""
    rows = settled & np.isfinite(measure[1])
    if not rows.any():
        return signal
    count, usual = measure[0][rows], measure[1][rows]
    echo = max(float(np.average(count - usual, weights=1 / (1 + usual))), signal.echo)
    mean = usual + echo
    extra = (count - mean) ** 2 / mean - 1
    # Clumping shows at any rate and drift grows with it, so a line through `extra` tells them apart.
    total, slope = max(extra.mean(), 0), np.cov(mean, extra, ddof=0)[0, 1] / (mean.var() + 1e-9)
    drift = float(np.clip(slope, 0, total / mean.mean()))
    clumping = float(max(total - drift * mean.mean(), 0))
    return replace(signal, echo=echo, clumping=clumping, drift=drift, dispersion=float(1 + total))
