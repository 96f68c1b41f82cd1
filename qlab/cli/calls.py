"""`qlab alerts` and `qlab watch`."""

import json
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from qlab._base.advice import InputError
from qlab._base.checks import require_csv_name, require_new_file, require_not_an_input
from qlab.cli.labelled import Encoding

if TYPE_CHECKING:
    import pandas as pd

    from qlab.monitor import Monitor
    from qlab.monitor.outbox import Pager
    from qlab.monitor.watch import Watch
    from qlab.tables.legs import Reading

MOST_LEARNING_DAYS = 56
SHOWN = ["raised", "ended", "severity", "signal", "source", "observed", "expected", "lon", "lat", "basis"]

History = Annotated[str | None, typer.Option(help="Earlier calls to learn from, instead of the log's start.")]
Budget = Annotated[float | None, typer.Option(help="Alerts that chance alone may raise; by default 1.")]
Columns = Annotated[list[str] | None, typer.Option(metavar="ROLE=NAME", help="Name a column: time=Received.")]
Zone = Annotated[str | None, typer.Option(help="The centre's time zone, for example Europe/Madrid.")]
Where = Annotated[list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Count only such rows.")]
Without = Annotated[list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Leave out such rows.")]
Lines = Annotated[int | None, typer.Option(min=1, help="How many calls the centre can hold at once.")]
Relearning = Annotated[int, typer.Option(min=0, help="Days between relearning; 0 for never.")]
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
    relearn_days: Relearning = 7,
    false_alarms_per_week: Budget = None,
    lines: Lines = None,
    column: Columns = None,
    where: Where = None,
    without: Without = None,
    timezone: Zone = None,
    encoding: Encoding = None,
    event: Events = None,
    excluded_place: Places = None,
    show_numbers: Numbers = False,
    out: Annotated[Path | None, typer.Option(help="Also write every column to this new CSV file.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write a page with charts: FILE.html.")] = None,
    exact_positions: Annotated[
        bool, typer.Option("--exact-positions", help="Show callers' positions in full on the page.")
    ] = False,
) -> None:
    """Replay a call log, and list the alerts that qlab watch would have raised."""
    from qlab._base.storage import write_csv
    from qlab.monitor import Monitor

    if history and learn_days:
        raise ValueError("Give --history or --learn-days, not both.")
    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise ValueError(f"--report writes a web page, so name it {report.stem}.html.")
    require_new_file(out)
    require_csv_name(out)
    require_not_an_input(report, *_single_files(*files, history))
    settings = _settings(false_alarms_per_week, lines, timezone, event, excluded_place)
    monitor = Monitor(**settings, show_numbers=show_numbers)
    reading = _reading(column, timezone, encoding, where, without)
    calls = _read(files if files[1:] else files[0], reading)
    learnt = _read(history, reading) if history else _first_days(calls, learn_days)
    notes = [calls.attrs["summary"], *_fit(monitor, learnt)]
    found = monitor.replay(calls, learnt, relearn_days)
    _show_alerts(found)
    notes.append(_summary(found, monitor.false_alarms_per_week))
    doubts = dict.fromkeys(words for words in found.attrs["notes"] if not words.startswith("Learnt again"))
    typer.echo("\n".join([*doubts, notes[-1]]), err=True)
    if out:
        write_csv(out, found)
    if report:
        from qlab.plots.monitor import write_alert_page

        write_alert_page(report, monitor, found, calls, notes=notes, exact_positions=exact_positions)


@app.command()
def watch(
    file: Annotated[
        str | None,
        typer.Argument(help="A call log that grows, a folder or pattern, or - for standard input."),
    ] = None,
    state: Annotated[Path | None, typer.Option(help="The monitor's file, made at the first start.")] = None,
    history: History = None,
    once: Annotated[bool, typer.Option("--once", help="Stop at the end of the log, as for cron.")] = False,
    on_alert: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Gets each alert's JSON on standard input.")
    ] = None,
    min_severity: Annotated[
        Literal["low", "medium", "high"], typer.Option(help="The mildest alert that --on-alert gets.")
    ] = "low",
    ended: Annotated[bool, typer.Option("--ended", help="Also give a line when an alert ends.")] = False,
    test_page: Annotated[bool, typer.Option("--test-page", help="Only send --on-alert a test line.")] = False,
    status: Annotated[
        bool, typer.Option("--status", help="Only say how the watch is doing, and fail unless all is well.")
    ] = False,
    relearn_days: Relearning = 7,
    false_alarms_per_week: Budget = None,
    lines: Lines = None,
    column: Columns = None,
    where: Where = None,
    without: Without = None,
    timezone: Zone = None,
    encoding: Encoding = None,
    event: Events = None,
    excluded_place: Places = None,
    show_numbers: Numbers = False,
) -> None:
    """Follow a live call log, and print a line of JSON when an alert is raised or grows worse."""
    from qlab.monitor.outbox import Pager
    from qlab.monitor.watch import Watch, locked

    pager = None if on_alert is None else Pager(on_alert.strip())
    if test_page:
        _send_test_page(pager)
        return
    if status and state:
        _show_status(state)
        return
    if not (file and state):
        raise ValueError("Give the log and a file for the state, as in: qlab watch LOG --state FILE.")
    require_not_an_input(state, *_single_files(file, history))
    settings = _settings(false_alarms_per_week, lines, timezone, event, excluded_place)
    reading = _reading(column, timezone, encoding, where, without)
    with ExitStack() as afterwards, locked(state):
        monitor, learnt = _monitor_for(
            file, state, history, reading, settings | {"show_numbers": show_numbers}
        )
        reading.timezone = timezone or monitor.timezone
        watcher = Watch(monitor, file, state, reading, pager, min_severity, ended, relearn_days)
        afterwards.enter_context(_finishing(watcher))  # once the lock is free for the next run
        watcher.run(learnt, once)


@contextmanager
def _finishing(watcher: "Watch") -> Iterator[None]:
    """Let Ctrl-C and SIGTERM stop the watch in good order. Then wait for the pager, and fail on any fault."""
    handlers = {each: signal.signal(each, watcher.stop) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        problems = watcher.finish()
        for each, handler in handlers.items():
            signal.signal(each, handler)
    if problems:
        raise RuntimeError(" ".join(problems))


def _monitor_for(
    file: str, state: Path, history: str | None, reading: "Reading", settings: dict[str, Any]
) -> tuple["Monitor", "pd.DataFrame | None"]:
    """The stored monitor, or else a new one and the calls that it has learnt from."""
    from qlab.monitor import Monitor

    if state.exists():
        monitor = Monitor.load(state)
        if not monitor.timezone:  # the zone then only says how to read the log
            settings.pop("timezone", None)
        if reading.timezone and monitor.model_.rhythm.timezone == "UTC" != reading.timezone:
            typer.echo(f"{state} was learnt in UTC. For alerts in local time, start a new state.", err=True)
        return monitor.set_params(**settings), None
    if file == "-" and not history:
        raise InputError("A new monitor needs a week or more of calls to learn from.", {"history": "FILE"})
    learnt = _read(history, reading) if history else _first_days(_read(file, reading), None)
    _fit(monitor := Monitor(**settings), learnt)
    return monitor, learnt


def _send_test_page(pager: "Pager | None") -> None:
    from qlab.monitor.watch import own_line

    if not pager:
        raise InputError("A test page needs the command to test.", {"on_alert": "COMMAND"})
    pager(json.dumps(own_line("test", "test page", "This is a test of qlab watch. Nothing is wrong.")) + "\n")
    typer.echo("The command took the test page.", err=True)


def _show_status(state: Path) -> None:
    from qlab.monitor.watch import read_status

    typer.echo(json.dumps(status := read_status(state)))
    if not status["healthy"]:
        raise typer.Exit(1)


def _single_files(*logs: str | None) -> list[str]:
    """Not folders, since a page or a state may lie among a folder's logs."""
    return [log for log in logs if log and Path(log).expanduser().is_file()]


def _settings(
    budget: float | None,
    lines: int | None,
    zone: str | None,
    events: list[str] | None,
    places: list[str] | None,
) -> dict[str, Any]:
    """The monitor's keywords for the options that were given."""
    settings = {
        "false_alarms_per_week": budget,
        "lines": lines,
        "timezone": zone,
        "events": [tuple(each.split("/")) if each.count("/") == 1 else each for each in events or []],
        "excluded_places": [each.split(",") for each in places or []],
    }
    return {name: value for name, value in settings.items() if value not in (None, [], "")}


def _reading(
    columns: list[str] | None,
    zone: str | None,
    encoding: str | None,
    where: list[str] | None,
    without: list[str] | None,
) -> "Reading":
    from qlab.tables.legs import Reading

    roles = _grouped(columns, "--column takes ROLE=NAME, for example time=Received")
    kept = _grouped(where, "--where takes COLUMN=VALUE, for example direction=incoming")
    dropped = _grouped(without, "--without takes COLUMN=VALUE, for example type=drill")
    return Reading({role: names[-1] for role, names in roles.items()}, zone, encoding, kept, dropped)


def _grouped(pairs: list[str] | None, usage: str) -> dict[str, list[str]]:
    """The values that a repeated option gave for each name."""
    values: dict[str, list[str]] = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"{usage}; got {pair!r}.")
        values.setdefault(name, []).append(value)
    return values


def _read(source: str | list[str], reading: "Reading") -> "pd.DataFrame":
    from qlab.datasets import load_calls
    from qlab.tables.calls import describe_calls

    calls = load_calls(source, **vars(reading))
    calls.attrs["summary"] = describe_calls(calls, calls.attrs["name"])
    if calls.attrs.get("timezone") == "UTC" and not reading.timezone:
        calls.attrs["summary"] += (
            " Give --timezone: in UTC, the monitor is less sensitive after a clock change."
        )
    typer.echo(calls.attrs["summary"], err=True)
    return calls


def _show_alerts(found: "pd.DataFrame") -> None:
    if len(found):
        clock = {name: found[name].dt.strftime("%Y-%m-%d %H:%M").fillna("open") for name in SHOWN[:2]}
        typer.echo(found[SHOWN].assign(**clock).round(5).to_string(index=False, na_rep=""))


def _summary(found: "pd.DataFrame", budget: float) -> str:
    hindsight, weeks = (found["basis"] == "hindsight").sum(), found.attrs["weeks"]
    words = f"Alerts: {len(found)}, of which {hindsight} in hindsight (in the days learnt from)."
    if weeks:
        words += (
            f" In the {weeks:.1f} weeks after those days there were {found.attrs['alerts_per_week']:.2g} a "
            f"week, where chance alone may raise {budget:g}."
        )
    return f"{words} An alert shows that traffic was unusual, not why."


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
