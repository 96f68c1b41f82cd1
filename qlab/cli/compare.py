"""`qlab compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from qlab._base.checks import require_new_csv
from qlab.cli import options

app = typer.Typer()


@app.command()
def compare(
    file: options.Data,
    label: options.Label = None,
    positive: options.Positive = None,
    negative: options.Negative = None,
    unlabelled: options.Unlabelled = None,
    labels: options.Labels = None,
    test: options.Test = None,
    test_labels: options.TestLabels = None,
    group: options.Group = None,
    time: options.Time = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    encoding: options.Encoding = None,
    header: options.Header = None,
    features: options.Features = "images",
    false_positive_rate: options.FalsePositiveRate = 0.01,
    qubits: Annotated[str, Option(help='At most this many qubits, or "all" to leave no column out.')] = "7",
    encode: Annotated[bool, Option(help="Learn angles from the columns, or take them as they are.")] = True,
    also: Annotated[
        list[str] | None,
        Option(help="Your own model: a .qpy or .qasm file, or module:name. Repeat for more."),
    ] = None,
    metric: Annotated[str, Option(help="auto, accuracy or balanced_accuracy.")] = "auto",
    folds: Annotated[int, Option(min=2, help="Outer folds.")] = 5,
    repeats: Annotated[int, Option(min=1, help="How often the rows are dealt into folds.")] = 2,
    max_rows: Annotated[int, Option(min=20, help="Of a longer table, a sample is used.")] = 5000,
    seed: Annotated[int, Option(min=0, help="Seeds the folds and the encoding.")] = 0,
    out: Annotated[Path | None, Option(dir_okay=False, help="Save the table in this new CSV file.")] = None,
) -> None:
    """Does a quantum kernel help on this table? A fair comparison with classical models, and a verdict."""
    reading = options.reading(locals())
    require_new_csv(out)
    from qlab._base.provenance import source_phrase
    from qlab._base.storage import write_csv
    from qlab.sources import load_labelled

    table = load_labelled(file, features=features, rows=max_rows, seed=seed, **reading)
    held_out = {"X_test": table.test.X, "y_test": table.test.y} if table.test else {}
    typer.echo("\n".join(part.summary() for part in (table, table.test) if part) + "\n")

    from qlab.svm import comparison  # slow to load, so a bad file is reported first

    settings: dict[str, Any] = {
        "qubits": int(qubits) if qubits.isdecimal() else qubits.lower(),
        "groups": table.groups,
        "times": table.times,
        "positive": table.positive,
        "false_positive_rate": false_positive_rate,
        "also": also or (),
        "metric": metric,
        "folds": folds,
        "repeats": repeats,
        "max_rows": max_rows,
    }
    result = comparison.compare(table.X, table.y, encode=encode, seed=seed, **held_out, **settings)
    source = source_phrase(table.name, table.origin)
    typer.echo(f"{result}\nFrom {source}.\n\nVerdict: {result.verdict}")
    if out:
        about = {"metric": result.metric, "verdict": result.verdict, "source": f"{source}. {result.caption}"}
        write_csv(out, result.table.reset_index().assign(**about))
