"""A monitor's file: JSON with a checksum, and beside it the key that numbers are hashed with."""

import hashlib
import json
import secrets
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qlab._base.storage import content_hash, read_json, write_text
from qlab.monitor.baseline import Rhythm, level_state
from qlab.monitor.episodes import QUIET, Alert, Episodes
from qlab.monitor.feed import HOUR, Feed, to_times
from qlab.monitor.model import MOST_FALSE_SHARE, Model
from qlab.monitor.signals import CLASSES, KINDS, Caller, Signal, ThinFeed
from qlab.monitor.stream import Stream
from qlab.monitor.windows import ORIGIN_CELL

FORMAT, VERSION = "qlab monitor", 3
THIN_SCORE = 12  # the threshold of a thin feed in formats 1 and 2
_to_json = partial(json.dumps, default=lambda array: array.tolist())


def new_key() -> str:
    """Sixteen characters, as SipHash takes."""
    return secrets.token_urlsafe(12)


def save(path: str | Path, settings: dict[str, Any], model: Model, stream: Stream, key: str) -> None:
    hashes = stream.recent.number.any() or any(isinstance(each, Caller) for each in model.signals)
    if hashes and _stored_key(path) != key:
        write_text(f"{path}.key", key, private=True)
    signals = [asdict(signal) | {"kind": signal.kind} for signal in model.signals]
    episodes = vars(stream.episodes) | {"alerts": [vars(alert.masked()) for alert in stream.episodes.alerts]}
    feeds = {"recent": stream.recent.known(), "behind": stream.behind.known()}
    plain = {"events": to_times(model.events).astype(str), "excluded_places": model.excluded_places}
    state = {
        "settings": settings | plain,
        "model": asdict(model) | {"signals": signals, "last_calls": model.last_calls.known()},
        "stream": vars(stream) | feeds | {"episodes": episodes},
        "key_check": content_hash(key) if hashes else None,
    }
    # Not `write_json`, whose indented text takes several times as long: a watch saves before each alert.
    stored = {"format": FORMAT, "format_version": VERSION, "sha256": _checksum(state), **state}
    write_text(path, _to_json(stored), private=True)


def load(path: str | Path) -> tuple[dict[str, Any], Model, Stream, str]:
    """The settings, the model, the live feed and the key, from a file of any format."""
    state = read_json(path, FORMAT, VERSION)
    version = state.pop("format_version")
    if state.pop("sha256", None) != _checksum(state):
        raise ValueError(f"{path} was changed or damaged after it was saved. Fit the monitor again.")
    for upgrade in (_from_format_1, _from_format_2)[version - 1 :]:
        upgrade(state)
    model, stream, key = _arrays(state["model"]), _arrays(state["stream"]), _stored_key(path)
    signals = [_signal(each) for each in model["signals"]]
    if state["key_check"] not in (None, content_hash(key)):
        warnings.warn(
            f"{path}.key is missing, or is another monitor's. Until you put it back or fit again, "
            "a number must exceed the busiest regular caller to raise an alert.",
            stacklevel=3,
        )
        signals = [each.without_regulars() if isinstance(each, Caller) else each for each in signals]
    model["signals"] = tuple(signals)
    model["rhythm"] = Rhythm(**_arrays(model["rhythm"]))
    model["last_calls"] = Feed.of(**model["last_calls"])
    stream.update(recent=Feed.of(**stream["recent"]), behind=Feed.of(**stream["behind"]))
    alerts = [Alert(**each) for each in stream["episodes"].pop("alerts")]
    stream["episodes"] = Episodes(alerts, **stream["episodes"])
    settings = state["settings"]
    settings |= {name: tuple(value) for name, value in settings.items() if isinstance(value, list)}
    return settings, Model(**model), Stream(**stream), key


def _checksum(state: dict[str, Any]) -> str:
    """The same for arrays as for the lists that they are read back as."""
    return hashlib.sha256(_to_json([state], sort_keys=True).encode()).hexdigest()


def _stored_key(path: str | Path) -> str:
    """The key beside a saved monitor, or else a new one."""
    file = Path(f"{path}.key")
    text = file.read_text(errors="replace").strip() if file.is_file() else ""
    return text if len(text.encode()) == 16 else new_key()


def _arrays(stored: dict[str, Any]) -> dict[str, Any]:
    """With its lists of numbers as arrays."""
    not_arrays = {"signals", "excluded_places", "jump"}
    lists = {name for name, value in stored.items() if isinstance(value, list)} - not_arrays
    return stored | {name: np.array(stored[name], None if stored[name] else np.int64) for name in lists}


def _signal(stored: dict[str, Any]) -> Signal:
    fields = _arrays(stored)
    return CLASSES[fields.pop("kind")](**fields)


def _from_format_2(state: dict[str, Any]) -> None:
    """Format 2 had no events, no signals of lines or waits, and a fixed rule for a thin feed."""
    settings, model, stream = state["settings"], state["model"], state["stream"]
    if len(settings["watch"]) == 8:
        settings["watch"] = list(KINDS)
    location = THIN_SCORE + np.log(MOST_FALSE_SHARE * settings["false_alarms_per_week"])
    thin = {"kind": ThinFeed.kind, "keys": [1], "shares": [1.0], "tail_location": location}
    model["signals"] += [thin | {"minutes": minutes} for minutes in ThinFeed.spans]
    model["signals"].sort(key=lambda signal: signal["minutes"])

    clock = max([stream.pop("now", 0), *stream["recent"].get("time", [])])
    latest = {alert["kind"]: alert for alert in stream["alerts"]}
    for alert in stream["alerts"]:
        is_open = alert is latest[alert["kind"]] and alert["open_until"] >= clock
        alert.update(told=Alert(**alert).severity, closed=not is_open)
    stream["episodes"] = {"alerts": stream.pop("alerts"), "last_fired": stream.pop("last_fired", {})}
    stream["episodes"]["budgeted"] = stream.pop("surges", 0)
    checkpoint = stream.get("checkpoint", {})
    stream.update(
        learnt_at=checkpoint.pop("learnt at", 0), archived=checkpoint.pop("calls kept", 0), behind={}
    )


def _from_format_1(state: dict[str, Any]) -> None:
    """Format 1 had fixed thresholds, a week of hourly counts for a level, and only three kinds of signal."""
    settings, model, stream = state["settings"], state["model"], state["stream"]
    state["key_check"] = None
    if len(settings["watch"]) == 3:
        settings["watch"] = list(KINDS)
    for signal in model["signals"]:
        tail_location = signal.pop("threshold") + np.log(MOST_FALSE_SHARE * settings["false_alarms_per_week"])
        signal.update(tail_location=tail_location, limit=signal.pop("short_seconds"))
        signal.update(keys=[1], shares=[signal.pop("short_share") or 1])
        if places := signal.pop("places"):
            cells, counts = np.array(places["cells"]), np.array(places["counts"])
            signal.update(limit=places["radius"], origin=places["origin"], stencil=places["stencil"])
            signal.update(keys=cells + ORIGIN_CELL, shares=counts / counts.sum())
    signals = [_signal(each) for each in model["signals"]]
    rhythm = Rhythm(**_arrays(model["rhythm"]))

    tally, week = _arrays(stream.pop("tally")), np.array(model.pop("last_week"))
    live = np.c_[tally["counts"], rhythm.between(tally["starts"], tally["starts"] + HOUR)]
    model["last_level"] = _level(week, model["last_calls"]["time"])
    stream["level"] = _level(np.r_[week, live][-len(week) :], stream["recent"]["time"])
    model["weeks"], stream["before_jump"] = model.pop("days") / 7, stream.pop("against_leap")
    stream["started"] = max(stream["recent"]["time"], default=0)
    for alert in stream["alerts"]:
        signal, ended, bits = signals[alert["signal"]], alert.pop("last_fired"), alert.pop("fired")
        since, fired = alert["raised"] - signal.span, [s for bit, s in enumerate(signals) if bits >> bit & 1]
        alert.update(kind="surge", signal=signal.name, signals=[each.name for each in fired], since=since)
        alert.update(ended=ended, open_until=ended + QUIET)
        alert["total_expected"] = alert["level"] * rhythm.between(since, ended)
        stream["last_fired"] = {each.kind: ended for each in fired}


def _level(week: np.ndarray, time: list[int]) -> np.ndarray:
    """The Kalman filter's first state, from the median day of a week's observed and expected calls."""
    observed, expected = week.reshape(7, 24, 2).sum(axis=1).T
    return level_state(min(time, default=0), float(np.median(observed / expected)), 0.04**2)
