"""A monitor on disk: one JSON file that holds what was learnt and where the feed stands."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from qlab._base.storage import content_hash, read_json, write_json
from qlab.monitor.episodes import Alert
from qlab.monitor.feed import Feed
from qlab.monitor.level import Tally
from qlab.monitor.model import Model
from qlab.monitor.places import PlaceMap
from qlab.monitor.rhythm import Rhythm
from qlab.monitor.signals import Signal
from qlab.monitor.stream import Stream

KIND, VERSION = "qlab monitor", 1


def write_state(path: str | Path, settings: dict[str, Any], model: Model, stream: Stream) -> None:
    state = {
        "settings": settings,
        "model": asdict(model, dict_factory=_plain),
        "stream": asdict(stream, dict_factory=_plain),
    }
    write_json(path, KIND, VERSION, {"sha256": content_hash(state), **state})


def read_state(path: str | Path) -> tuple[dict[str, Any], Model, Stream]:
    state = read_json(path, KIND, VERSION)
    del state["format_version"]
    if state.pop("sha256", None) != content_hash(state):
        raise ValueError(f"{path} was changed or damaged after it was saved. Fit the monitor again.")
    model, stream = state["model"], state["stream"]
    model.update(
        rhythm=Rhythm(np.array(model["rhythm"]["rates"]), model["rhythm"]["timezone"]),
        last_week=np.array(model["last_week"]),
        last_calls=Feed.of(**model["last_calls"]),
        signals=tuple(
            Signal(**{**signal, "places": _places(signal["places"])}) for signal in model["signals"]
        ),
        surge_days=np.array(model["surge_days"], np.int64),
    )
    stream.update(
        recent=Feed.of(**stream["recent"]),
        tally=Tally.of(**stream["tally"]),
        alerts=[Alert(**alert) for alert in stream["alerts"]],
    )
    return state["settings"], Model(**model), Stream(**stream)


def _plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields}


def _places(stored: dict[str, Any] | None) -> PlaceMap | None:
    if stored is None:
        return None
    return PlaceMap(stored.pop("radius"), **{name: np.array(values) for name, values in stored.items()})
