"""`qlab compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qlab._base.checks import require_new_csv

app = typer.Typer()


@app.command()
def compare(
    file: Annotated[
        str, Argument(help='A labelled table, a folder or zip of PE files, "clamp" or "generated".')
    ],
    label: Annotated[str | None, Option(help="The label column, where it is not evident.")] = None,
    positive: Annotated[str | None, Option(help="The class to detect, against all others.")] = None,
    group: Annotated[str | None, Option(help="A column whose groups each stay within one fold.")] = None,
    time: Annotated[str | None, Option(help="A time column: train on earlier rows, test on later.")] = None,
    drop: Annotated[list[str] | None, Option(help="A column to leave out. Repeat for more.")] = None,
    keep: Annotated[list[str] | None, Option(help="A column to use although it looks like an id.")] = None,
    features: Annotated[str, Option(help="Of PE files: images, histogram or headers.")] = "images",
    qubits: Annotated[int, Option(min=1, help="At most this many qubits.")] = 7,
    encode: Annotated[bool, Option(help="Learn angles from the columns, or take them as they are.")] = True,
    metric: Annotated[str, Option(help="auto, accuracy or balanced_accuracy.")] = "auto",
    folds: Annotated[int, Option(min=2, help="Outer folds.")] = 5,
    repeats: Annotated[int, Option(min=1, help="How often the rows are dealt into folds.")] = 2,
    max_rows: Annotated[int, Option(min=20, help="Of a longer table, a sample is used.")] = 5000,
    seed: Annotated[int, Option(min=0, help="Seeds the folds and the encoding.")] = 0,
    out: Annotated[Path | None, Option(dir_okay=False, help="Save the table in this new CSV file.")] = None,
) -> None:
    """Does a quantum kernel help on this table? A fair comparison with classical models, and a verdict."""
    require_new_csv(out)
    import numpy as np

    from qlab._base.provenance import source_phrase
    from qlab._base.storage import write_csv
    from qlab.datasets import generate_table
    from qlab.sources import load_labelled

    options: dict[str, Any] = {
        "positive": positive,
        "group": group,
        "time": time,
        "drop": drop or (),
        "keep": keep or (),
    }
    if file == "generated":
        table = generate_table()
    else:
        table = load_labelled(file, label, features, max_rows, seed, **options)
    typer.echo(f"{table.summary()}\n")

    from qlab.svm import comparison  # slow to load, so a bad file is reported first

    result = comparison.compare(
        table.X,
        np.array(table.classes)[table.y],
        qubits,
        encode,
        seed,
        groups=table.groups,
        times=table.times,
        positive=table.positive if len(table.classes) == 2 else None,
        metric=metric,
        folds=folds,
        repeats=repeats,
        max_rows=max_rows,
    )
    source = source_phrase(table.name, table.origin)
    typer.echo(f"{result}\nFrom {source}.\n\nVerdict: {result.verdict}")
    if out:
        about = {"metric": result.metric, "verdict": result.verdict, "source": f"{source}; exact simulator"}
        write_csv(out, result.table.reset_index().assign(**about))
