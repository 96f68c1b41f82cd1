"""`qlab alerts` and `qlab watch`."""

import signal
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qlab._base.advice import InputError
from qlab._base.checks import require_new_csv
from qlab.cli.labelled import Encoding

if TYPE_CHECKING:
    import pandas as pd

    from qlab.monitor import Monitor

MOST_LEARNING_DAYS = 56
SHOWN = ["raised", "ended", "severity", "signal", "source", "observed", "expected", "lon", "lat", "basis"]

History = Annotated[str | None, typer.Option(help="Earlier calls to learn from, instead of the log's start.")]
Budget = Annotated[float | None, typer.Option(help="Alerts that chance alone may raise; by default 1.")]
Columns = Annotated[list[str] | None, typer.Option(metavar="ROLE=NAME", help="Name a column: time=Received.")]
Zone = Annotated[str | None, typer.Option(help="The centre's, such as Europe/Madrid.")]
Events = Annotated[list[str] | None, typer.Option(metavar="DAY|START/END", help="A known busy period.")]
Places = Annotated[list[str] | None, typer.Option(metavar="LON,LAT,METRES", help="A known busy place.")]
Numbers = Annotated[bool, typer.Option("--show-numbers", help="Show callers' numbers in full.")]

app = typer.Typer()


@app.command()
def alerts(
    files: Annotated[list[str], typer.Argument(help="Call exports, a folder of them, or a named data set.")],
    history: History = None,
    learn_days: Annotated[
        int | None, typer.Option(min=7, help="Days of FILES to learn from; by default half, at most 56.")
    ] = None,
    false_alarms_per_week: Budget = None,
    column: Columns = None,
    timezone: Zone = None,
    encoding: Encoding = None,
    event: Events = None,
    excluded_place: Places = None,
    show_numbers: Numbers = False,
    out: Annotated[Path | None, typer.Option(help="Also write every column to this new CSV file.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write a page with charts: FILE.html.")] = None,
) -> None:
    """List the surges in a call log: when, where, and how many calls against how many were expected."""
    from qlab._base.storage import write_csv
    from qlab.monitor import Monitor

    if history and learn_days:
        raise ValueError("Give --history or --learn-days, not both.")
    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise ValueError(f"--report writes a web page, so name it {report.stem}.html.")
    require_new_csv(out)
    monitor = Monitor(**_settings(false_alarms_per_week, timezone, event, excluded_place, show_numbers))
    reading = {"columns": _columns(column), "timezone": timezone, "encoding": encoding}
    calls = _read(files if files[1:] else files[0], reading)
    learnt = _read(history, reading) if history else _first_days(calls, learn_days)
    notes = [calls.attrs["summary"], *_fit(monitor, learnt)]
    found = monitor.scan(calls)
    hindsight = found["raised"] <= learnt["time"].iloc[-1]
    found["basis"] = hindsight.map({True: "hindsight", False: "past only"})
    if len(found):
        clock = {name: found[name].dt.strftime("%Y-%m-%d %H:%M").fillna("open") for name in SHOWN[:2]}
        typer.echo(found[SHOWN].assign(**clock).round(5).to_string(index=False, na_rep=""))
    notes.append(
        f"Alerts: {len(found)}, of which {hindsight.sum()} in hindsight (in the days learnt from). "
        f"Surges raised {found.attrs['alerts_per_week']:.2g} a week, against a budget of "
        f"{monitor.false_alarms_per_week:g}. An alert shows a surge, not its cause."
    )
    typer.echo(notes[-1], err=True)
    if out:
        write_csv(out, found)
    if report:
        from qlab.plots.monitor import write_alert_page

        write_alert_page(report, monitor, found, calls, notes=notes)


@app.command()
def watch(
    file: Annotated[str, typer.Argument(help="A call log that grows, or - for standard input.")],
    state: Annotated[Path, typer.Option(help="The monitor's file. It is made at the first start.")],
    history: History = None,
    once: Annotated[bool, typer.Option("--once", help="Stop at the end of the log, as for cron.")] = False,
    on_alert: Annotated[
        str, typer.Option(metavar="COMMAND", help="Gets each alert's JSON on standard input.")
    ] = "",
    relearn_days: Annotated[int, typer.Option(min=0, help="Days between relearning; 0 for never.")] = 7,
    false_alarms_per_week: Budget = None,
    column: Columns = None,
    timezone: Zone = None,
    encoding: Encoding = None,
    event: Events = None,
    excluded_place: Places = None,
    show_numbers: Numbers = False,
) -> None:
    """Follow a live call log, and print each new alert once, as a line of JSON."""
    from qlab.monitor import Monitor
    from qlab.monitor.watch import Watch, locked

    settings = _settings(false_alarms_per_week, timezone, event, excluded_place, show_numbers)
    reading: dict[str, Any] = {"columns": _columns(column), "timezone": timezone, "encoding": encoding}
    with locked(state):
        if state.exists():
            monitor, learnt = Monitor.load(state), None
            if not monitor.timezone:  # the zone then only says how to read the log
                settings.pop("timezone", None)
            monitor.set_params(**settings)
        elif file == "-" and not history:
            raise InputError(
                "A new monitor needs a week or more of calls to learn from.", {"history": "FILE"}
            )
        else:
            learnt = _read(history, reading) if history else _first_days(_read(file, reading), None)
            _fit(monitor := Monitor(**settings), learnt)
        watcher = Watch(monitor, file, state, **reading, on_alert=on_alert.strip(), relearn_days=relearn_days)
        signals = (signal.SIGINT, signal.SIGTERM)
        handlers = [signal.signal(each, watcher.stop) for each in signals]
        try:
            watcher.run(learnt, once)
        finally:
            list(map(signal.signal, signals, handlers))


def _settings(
    budget: float | None, zone: str | None, events: list[str] | None, places: list[str] | None, numbers: bool
) -> dict[str, Any]:
    """The monitor's keywords for the options that were given."""
    circles = [each.split(",") for each in places or []]
    periods = [tuple(each.split("/")) if each.count("/") == 1 else each for each in events or []]
    given = {"timezone": zone, "events": periods, "excluded_places": circles}
    budgets = {} if budget is None else {"false_alarms_per_week": budget}
    return budgets | {name: value for name, value in given.items() if value} | {"show_numbers": numbers}


def _columns(pairs: list[str] | None) -> dict[str, str]:
    from qlab.tables.call_columns import check_columns

    if bad := [pair for pair in pairs or [] if "=" not in pair]:
        raise ValueError(f"--column takes ROLE=NAME, as in time=Received; got {bad[0]!r}.")
    return check_columns(dict(pair.split("=", 1) for pair in pairs or []))


def _read(source: str | list[str], reading: dict[str, Any]) -> "pd.DataFrame":
    from qlab.datasets import load_calls

    calls = load_calls(source, **reading)
    about = calls.attrs
    dropped = ", ".join(f"{count:,} ({reason})" for reason, count in about["dropped"].items())
    words = f"Read {len(calls):,} calls from {about['name']}. Rows dropped: {dropped or 'none'}."
    if about["origin"] == "generated":
        words += " The calls are generated."
    if about.get("timezone"):
        words += f" Times are in {about['timezone']}."
    if unplaced := calls["lon"].isna().sum():
        words += f" Calls without a usable position, which count for all but the local signals: {unplaced:,}."
    typer.echo(about.setdefault("summary", words), err=True)
    return calls


def _fit(monitor: "Monitor", calls: "pd.DataFrame") -> list[str]:
    """Fit, and say what was learnt."""
    with warnings.catch_warnings(record=True) as doubts:
        monitor.fit(calls)
    start, end = calls["time"].iloc[[0, -1]]
    notes = [
        f"Learnt from {len(calls):,} calls, {start:%Y-%m-%d} to {end:%Y-%m-%d}, with "
        f"{len(monitor.surge_days)} surge days set aside. Watching: {', '.join(monitor.signals.index)}.",
        *(str(doubt.message) for doubt in doubts),
    ]
    typer.echo("\n".join(notes), err=True)
    return notes


def _first_days(calls: "pd.DataFrame", days: int | None) -> "pd.DataFrame":
    """The calls of the first days. A day with very few calls, such as a mistyped date, does not count."""
    from qlab.monitor.model import LEAST_DAYS

    day = calls["time"].dt.normalize()
    counts = day.value_counts().sort_index()
    busy = counts.index[counts >= counts.median() / 4]
    # One day more than the least, since the first may be partial.
    days = days or min(max(len(busy) // 2, LEAST_DAYS + 1), MOST_LEARNING_DAYS)
    return calls[day.between(busy[0], busy[:days][-1])]
