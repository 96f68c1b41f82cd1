"""`qlab alerts`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qlab._base.checks import require_new_csv

if TYPE_CHECKING:
    import pandas as pd

MOST_LEARNING_DAYS = 56
SHOWN = ["raised", "ended", "signal", "observed", "expected", "lon", "lat", "basis"]


app = typer.Typer()


@app.command()
def alerts(
    files: Annotated[list[str], typer.Argument(help="Call exports, a folder of them, or a named data set.")],
    history: Annotated[
        str | None, typer.Option(help="Earlier calls to learn from, instead of the start of FILES.")
    ] = None,
    learn_days: Annotated[
        int | None, typer.Option(min=7, help="Days of FILES to learn from; by default half, at most 56.")
    ] = None,
    false_alarms_per_week: Annotated[float, typer.Option(help="Alerts that chance alone may raise.")] = 1.0,
    column: Annotated[
        list[str] | None, typer.Option(metavar="ROLE=NAME", help="Name a column, as in time=Received.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="The centre's, such as Europe/Madrid.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Also write the alerts, with every column, to this new CSV file.")
    ] = None,
) -> None:
    """List the surges in a call log: when, where, and how many calls against how many were expected."""
    from qlab._base.storage import write_csv
    from qlab.monitor.monitor import Monitor

    if history and learn_days:
        raise ValueError("Give --history or --learn-days, not both.")
    require_new_csv(out)
    monitor = Monitor(false_alarms_per_week, timezone=timezone)
    columns = _columns(column or [])
    calls = _read(files if files[1:] else files[0], columns, timezone)
    learnt = _read(history, columns, timezone) if history else _first_days(calls, learn_days)
    monitor.fit(learnt)
    start, end = learnt["time"].iloc[[0, -1]]
    _note(
        f"Learnt from {len(learnt):,} calls, {start:%Y-%m-%d} to {end:%Y-%m-%d}, with "
        f"{len(monitor.surge_days)} surge days set aside. Watching: {', '.join(monitor.signals.index)}."
    )
    found = monitor.scan(calls)
    hindsight = found["raised"] <= end
    found["basis"] = hindsight.map({True: "hindsight", False: "past only"})
    if out:
        write_csv(out, found)
    if len(found):
        clock = {
            name: found[name].dt.strftime("%Y-%m-%d %H:%M").fillna("open") for name in ("raised", "ended")
        }
        typer.echo(found[SHOWN].assign(**clock).round(4).to_string(index=False))
    _note(
        f"Alerts: {len(found)}, of which {hindsight.sum()} in hindsight (in the days learnt from). "
        f"Chance alone raises about {false_alarms_per_week:g} a week. An alert shows a surge, not its cause."
    )


def _columns(pairs: list[str]) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"--column takes ROLE=NAME, as in time=Received; got {bad[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs)


def _read(source: str | list[str], columns: dict[str, str], timezone: str | None) -> "pd.DataFrame":
    from qlab.datasets import load_calls

    # A flood may well come from telephones that give no position.
    calls = load_calls(source, columns, timezone, keep_unplaced=True)
    dropped = ", ".join(f"{count:,} ({reason})" for reason, count in calls.attrs["dropped"].items())
    _note(f"Read {len(calls):,} calls from {calls.attrs['name']}. Rows dropped: {dropped or 'none'}.")
    if unplaced := calls["lon"].isna().sum():
        _note(f"Calls without a usable position, which count towards volume only: {unplaced:,}.")
    return calls


def _first_days(calls: "pd.DataFrame", days: int | None) -> "pd.DataFrame":
    """Days are counted where they hold a real share of calls, so a mistyped date is not one."""
    from qlab.monitor.model import LEAST_DAYS

    day = calls["time"].dt.normalize()
    counts = day.value_counts().sort_index()
    busy = counts.index[counts >= counts.median() / 4]
    # One day more than the least, since the first may be partial.
    days = days or min(max(len(busy) // 2, LEAST_DAYS + 1), MOST_LEARNING_DAYS)
    return calls[day.between(busy[0], busy[:days][-1])]


def _note(words: str) -> None:
    typer.echo(words, err=True)
