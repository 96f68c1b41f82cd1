"""Plain Poisson traffic with a known rate, written apart from the project's own generator."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2021-03-01")
CENTRE = (10.0, 50.0)


def hourly_rate(hour, per_day=400):
    return per_day / 24 * (1 + 0.6 * np.sin(2 * np.pi * (hour - 9) / 24))


def traffic(days, first_day=0, per_day=400, seed=0):
    rng = np.random.default_rng([seed, first_day])
    hours = np.sort(rng.uniform(0, 24 * days, rng.poisson(1.6 * per_day * days)))
    hours = hours[rng.random(len(hours)) < hourly_rate(hours, per_day) / (1.6 * per_day / 24)]
    return _calls(at(first_day) + pd.to_timedelta(hours, unit="h"), rng, 0.08)


def burst(start, calls, minutes=15, place=CENTRE, degrees=0.08, seed=0):
    rng = np.random.default_rng(seed)
    return _calls(
        start + pd.to_timedelta(np.sort(rng.uniform(0, minutes, calls)), unit="m"), rng, degrees, place
    )


def at(day, hour=0):
    return START + pd.Timedelta(days=day, hours=hour)


def mix(*parts):
    return pd.concat(parts).sort_values("time", kind="stable", ignore_index=True)


def raised(events):
    return events[events["event"] == "raised"].reset_index(drop=True)


def during(alerts, start, minutes=20):
    alerts = raised(alerts) if "event" in alerts else alerts
    return alerts[alerts["raised"].between(start, start + pd.Timedelta(minutes=minutes))]


def _calls(time, rng, degrees, place=CENTRE):
    lon, lat = rng.normal(place, degrees, (len(time), 2)).T
    duration = rng.lognormal(4.3, 0.7, len(time))
    return pd.DataFrame({"time": time.round("s").as_unit("us"), "lon": lon, "lat": lat, "duration": duration})
