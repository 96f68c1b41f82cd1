"""The `qlab compare` command."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import qlab
from qlab._base.checks import require_csv_name, require_new_file
from qlab.cli.labelled import (
    READING_OPTIONS,
    Data,
    FalsePositiveRate,
    Features,
    Seed,
    given_options,
    parse_qubits,
    with_reading_options,
)

app = typer.Typer()


@app.command()
@with_reading_options(*READING_OPTIONS)
def compare(
    file: Data,
    features: Features = None,
    false_positive_rate: FalsePositiveRate = None,
    qubits: Annotated[str, Option(help='At most this many qubits, or "all" for every column.')] = "7",
    encode: Annotated[bool, Option(help="Learn angles from the columns, or take them as they are.")] = True,
    also: Annotated[list[str] | None, Option(help="Add a .qpy or .qasm file, or module:name.")] = None,
    metric: Annotated[str, Option(help="auto, accuracy or balanced_accuracy.")] = "auto",
    folds: Annotated[int, Option(min=2, help="Outer folds.")] = 5,
    repeats: Annotated[int, Option(min=1, help="How often the rows are dealt into folds.")] = 1,
    max_rows: Annotated[int, Option(min=20, help="Of a longer table, a sample is used.")] = 5000,
    seed: Seed = 0,
    out: Annotated[Path | None, Option(dir_okay=False, help="Save the table in this new CSV file.")] = None,
    **reading: Any,
) -> None:
    """Does a quantum kernel help on this table? A fair comparison with classical models, and a verdict."""
    require_new_file(out)
    require_csv_name(out)
    from qlab._base.provenance import source_phrase
    from qlab._base.storage import write_csv
    from qlab.sources import load_labelled

    table = load_labelled(file, features=features, rows=max_rows, seed=seed, **given_options(reading))
    held_out = {"X_test": table.test.X, "y_test": table.test.y} if table.test else {}
    typer.echo("\n".join(part.summary() for part in (table, table.test) if part) + "\n")
    settings: dict[str, Any] = {
        "qubits": parse_qubits(qubits),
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
    result = qlab.compare(table.X, table.y, encode=encode, seed=seed, **held_out, **settings)
    source = source_phrase(table.name, table.origin)
    typer.echo(f"{result}\nFrom {source}.\n\nVerdict: {result.verdict}")
    if out:
        about = {"metric": result.metric, "verdict": result.verdict, "source": f"{source}. {result.caption}"}
        write_csv(out, result.table.reset_index().assign(**about))
