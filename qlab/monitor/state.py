"""A monitor on disk: one JSON file that holds what was learnt and where the feed stands."""

import secrets
import warnings
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from qlab._base.storage import atomic_path, content_hash, read_json, write_json
from qlab.monitor.baseline import Rhythm, level_state
from qlab.monitor.feed import HASHED, HOUR, QUIET, Feed
from qlab.monitor.model import MOST_CHANCE, Model
from qlab.monitor.signals import KINDS, ORIGIN_CELL, Signal
from qlab.monitor.stream import Alert, Stream

KIND, VERSION = "qlab monitor", 2


def write_state(
    path: Path, settings: dict[str, Any], model: Model, stream: Stream, key: str, notes: dict[str, Any]
) -> None:
    """With the key beside its hashes, trying every number would undo them. So it has a file of its own."""
    hashes = stream.recent.number.any() or any(each.kind in HASHED for each in model.signals)
    if hashes and _stored_key(path) != key:
        with atomic_path(_key_path(path)) as scratch:
            scratch.touch(0o600)
            scratch.write_text(key)
    stream = replace(stream, alerts=[alert.masked() for alert in stream.alerts])
    state = _plain({"settings": settings, "model": model, "stream": stream})
    state |= {"key_check": content_hash(key) if hashes else None, "notes": notes}
    write_json(path, KIND, VERSION, {"sha256": content_hash(state), **state})


def read_state(path: Path) -> tuple[dict[str, Any], Model, Stream, str, dict[str, Any]]:
    state = read_json(path, KIND, VERSION)
    version = state.pop("format_version")
    if state.pop("sha256", None) != content_hash(state):
        raise ValueError(f"{path} was changed or damaged after it was saved. Fit the monitor again.")
    if version == 1:
        _upgrade(state)
    key = _stored_key(path) if state["key_check"] else None
    model, stream = _arrays(state["model"]), _arrays(state["stream"])
    signals = [Signal(**_arrays(signal)) for signal in model["signals"]]
    if state["key_check"] and content_hash(key) != state["key_check"]:
        warnings.warn(
            f"{_key_path(path)} is missing, or is another monitor's. Regular callers cannot be recognised, "
            "so a number must now outdo the busiest of them to raise an alert. Put the file back, or fit "
            "again.",
            stacklevel=3,
        )
        signals = [each.without_regulars() if each.kind in HASHED else each for each in signals]
    rhythm, last_calls = Rhythm(**_arrays(model["rhythm"])), Feed.of(**model["last_calls"])
    model.update(rhythm=rhythm, signals=tuple(signals), last_calls=last_calls)
    stream.update(recent=Feed.of(**stream["recent"]), alerts=[Alert(**alert) for alert in stream["alerts"]])
    key = key or secrets.token_urlsafe(12)
    return state["settings"], Model(**model), Stream(**stream), key, state["notes"]


def _key_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.key")


def _stored_key(path: Path) -> str | None:
    text = _key_path(path).read_text(errors="replace").strip() if _key_path(path).is_file() else ""
    return text if len(text.encode()) == 16 else None


def _plain(value: Any) -> Any:
    if isinstance(value, Feed):
        value = value.known()
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _arrays(stored: dict[str, Any]) -> dict[str, Any]:
    lists = {name for name, value in stored.items() if isinstance(value, list)} - {"signals", "alerts"}
    return stored | {name: np.array(stored[name], None if stored[name] else np.int64) for name in lists}


def _upgrade(state: dict[str, Any]) -> None:
    """Format 1 had fixed thresholds, a week of hourly counts for a level, and only three kinds of signal."""
    settings, model, stream = state["settings"], state["model"], state["stream"]
    state.update(key_check=None, notes={})
    if len(settings["watch"]) == 3:
        settings["watch"] = list(KINDS)
    for signal in model["signals"]:
        height = signal.pop("threshold") + np.log(MOST_CHANCE * settings["false_alarms_per_week"])
        signal.update(height=height, limit=signal.pop("short_seconds"))
        signal.update(keys=[1], shares=[signal.pop("short_share") or 1])
        if places := signal.pop("places"):
            cells, counts = np.array(places["cells"]), np.array(places["counts"])
            signal.update(limit=places["radius"], origin=places["origin"], stencil=places["stencil"])
            signal.update(keys=cells + ORIGIN_CELL, shares=counts / counts.sum())
    signals = [Signal(**_arrays(each)) for each in model["signals"]]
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
        alert["total_expected"] = alert["level"] * rhythm.during(since, ended)
        stream["last_fired"] = {each.kind: ended for each in fired}


def _level(week: np.ndarray, time: list[int]) -> np.ndarray:
    """The state at the first of these times, from the median day of a week's observed and expected calls."""
    observed, expected = week.reshape(7, 24, 2).sum(axis=1).T
    return level_state(min(time, default=0), float(np.median(observed / expected)), 0.04**2)
