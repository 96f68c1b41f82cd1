"""`qlab train` and `qlab score`, and the options with which commands read labelled data."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import qlab
from qlab._base.advice import InputError
from qlab._base.checks import require_csv_name, require_new_file
from qlab.cli.options import with_options

DEFAULT_RATE = 0.01
app = typer.Typer()

Data = Annotated[
    str, Argument(help='A labelled table, a folder or zip of files, "clamp", "generated" or "clusters".')
]
FalsePositiveRate = Annotated[
    float | None, Option(help="The share of benign rows that may be flagged, such as 0.01.")
]
Seed = Annotated[int, Option(min=0, help="Seeds the folds and the encoding.")]
Features = Annotated[str | None, Option(help="Of files or EMBER: headers, images or histogram.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the file --out if it exists.")]
# The keywords of `load_labelled`, each with its type and its help.
READING_OPTIONS: dict[str, tuple[Any, str]] = {
    "label": (str, "The label column, where it is not evident."),
    "positive": (str, "The class to detect, against all others."),
    "negative": (str, "The harmless class, such as normal. All others are to detect."),
    "unlabelled": (list[str], "A label that means no label, such as -1. Repeat for more."),
    "labels": (Path, "A separate file of labels, paired by id or by order."),
    "test": (str, "Separate labelled data to test on."),
    "test_labels": (Path, "A separate file of labels for --test."),
    "group": (str, "A column whose groups each stay on one side of a split."),
    "time": (str, "A column of times or months: train on earlier rows, test on later."),
    "drop": (list[str], "A column to leave out. Repeat for more."),
    "keep": (list[str], "A column to use although it is an id or a date."),
    "encoding": (str, "The text's encoding, if not UTF-8, UTF-16 or Windows-1252."),
    "header": (bool, "Whether the table has a header, where that is not evident."),
}
Encoding = Annotated[str | None, Option(help=READING_OPTIONS["encoding"][1])]


def with_reading_options(*names: str) -> Callable[[Any], Any]:
    """Typer shows these options in place of a command's last parameter, `**reading`, which gets them."""
    parameters = []
    for name in names:
        kind, help = READING_OPTIONS[name]
        option = Annotated[kind, Option(help=help, rich_help_panel="Reading the data")]  # type: ignore[valid-type]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option))
    return with_options(parameters)


@app.command()
@with_reading_options(*READING_OPTIONS)
def train(
    data: Data,
    out: Annotated[Path, Option(dir_okay=False, help="The file to store the model in.")],
    false_positive_rate: FalsePositiveRate = None,
    known_good: Annotated[
        str | None, Option(help="Your own benign files or rows, to set the threshold with.")
    ] = None,
    qubits: Annotated[str, Option(help='Project the columns onto this many qubits, or use "all".')] = "all",
    seed: Seed = 0,
    overwrite: Overwrite = False,
    features: Features = None,
    **reading: Any,
) -> None:
    """Train a detector and store it. By default it flags 1% of benign rows."""
    inputs = data, known_good, reading["labels"], reading["test"], reading["test_labels"]
    require_new_file(out, *inputs, overwrite=overwrite)
    from qlab._base.provenance import source_phrase
    from qlab.sources import load_labelled, without_copies
    from qlab.tables.labels import giveaway_note

    table = load_labelled(data, features=features, rows=None, seed=seed, **given_options(reading))
    table, benign = _with_class_to_detect(table), None
    if known_good:
        benign = _known_good_rows(known_good, table, reading["encoding"])
        table = without_copies(table, benign, "known-good")
    typer.echo(table.summary())
    model = qlab.make_classifier(parse_qubits(qubits), positive=table.positive, seed=seed)
    _fit(model, table, benign, false_positive_rate)

    about = {"name": table.name, "origin": table.origin, "sha256": table.sha256, "rows": len(table.y)}
    model.save(out, about | {"label": table.label, "giveaway": giveaway_note(table.X, table.y)})
    typer.echo(f"\n{model.summary()}")
    if table.test:
        typer.echo(f"\n{table.test.summary()}\n{_test_scores(model, table.test)}")
    source = source_phrase(table.name, table.origin)
    typer.echo(f"\nSaved {out}: {model.kernel_.circuit.num_qubits} qubits, simulated exactly, from {source}.")


@app.command()
@with_reading_options("encoding", "header")
def score(
    model: Annotated[Path, Argument(help="A file that `qlab train` or `model.save` wrote.")],
    data: Annotated[str, Argument(help="A table, with or without labels, or a folder or zip of files.")],
    reasons: Annotated[int, Option(min=0, help="Name this many columns that raised a flagged score.")] = 0,
    out: Annotated[Path | None, Option(dir_okay=False, help="Write the scores to this CSV file.")] = None,
    overwrite: Overwrite = False,
    **reading: Any,
) -> None:
    """Write a score for each row or file, in order, as CSV in UTF-8 to --out or to standard output."""
    require_new_file(out, model, data, overwrite=overwrite)
    require_csv_name(out)
    from qlab._base.progress import progress
    from qlab._base.storage import atomic_path, without_formulas
    from qlab.sources import score_batches
    from qlab.tables.labelled import unreadable_note

    detector, counts, unreadable = qlab.load(model), Counter[str](), Counter[str]()
    if not hasattr(detector, "detect"):
        raise ValueError(
            f"{model} holds a QSVM on angles. Score it in Python, or store a make_classifier model."
        )
    batches = score_batches(detector, data, reasons, **reading)
    with atomic_path(out) if out else nullcontext(sys.stdout) as target, _recorded_warnings() as warned:
        for number, rows in enumerate(progress(batches, "Scoring batches")):
            safe = without_formulas(rows)
            safe.to_csv(target, mode="a", header=number == 0, index=False, lineterminator="\n")
            counts["scored"] += rows["score"].count()
            counts.update(rows[["flagged", "unfamiliar"]].sum().to_dict(), skipped=rows["score"].isna().sum())
            unreadable.update(rows.attrs.get("unreadable", {}))
    tally = ", ".join(f"{count:,.0f} {what}" for what, count in counts.items())
    giveaway = detector.origin_.get("giveaway")
    notes = [f"{tally}.", unreadable_note(unreadable), *(str(each.message) for each in warned)]
    typer.echo("\n".join(filter(None, dict.fromkeys([*notes, detector.summary(), giveaway]))), err=True)


def parse_qubits(text: str) -> Any:
    return int(text) if text.isdecimal() else text


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _with_class_to_detect(table: Any) -> Any:
    """Two classes must tell which to detect. Many are set against a harmless one, or else only named."""
    from qlab.tables.cells import listing
    from qlab.tables.labels import harmless_class, require_positive

    if len(table.classes) == 2:
        require_positive(table.y, table.positive)
    elif table.classes == (-1, 0, 1):
        problem = "The labels are -1, 0 and 1, and -1 may be a class or may mean that a row has no label."
        raise InputError(problem, {"unlabelled": -1}, {"positive": "CLASS"})
    elif (harmless := harmless_class(table.classes)) is not None:
        others = listing(label for label in table.classes if label != harmless)
        typer.echo(f"The classes {others} are set together against {str(harmless)!r}.")
        return table.relabel(negative=harmless)
    return table


def _known_good_rows(source: str, table: Any, encoding: str | None) -> Any:
    import pandas as pd

    from qlab.sources import load_batches
    from qlab.tables.labelled import unreadable_note
    from qlab.tables.typed import types_of

    listed, parts = zip(*load_batches(source, types_of(table.X), encoding=encoding), strict=True)
    unreadable = sum((Counter(part.attrs.pop("unreadable", {})) for part in parts), Counter[str]())
    rows = pd.concat(parts)
    usable = f"{source}: {len(rows):,} usable of {sum(map(len, listed)):,}."
    typer.echo(f"{usable} {unreadable_note(unreadable)}".strip())
    return rows


def _fit(model: Any, table: Any, known_good: Any, rate: float | None) -> None:
    """Fit for the rate that was asked for, or else for the default or the lowest that the rows allow."""
    from qlab.tables.labels import benign_classes

    if rate is None and known_good is None and not benign_classes(table.y, table.positive):
        model.fit(table.X, table.y, table.groups, table.times)  # families, of which none is benign
        return
    try:
        _fit_for_rate(model, table, known_good, DEFAULT_RATE if rate is None else rate)
    except InputError as error:
        lowest = error.advice[0].get("false_positive_rate") if error.advice else None
        if rate is not None or lowest is None:
            raise
        typer.echo(f"{error.problem} The lowest rate that they allow is used instead.")
        _fit_for_rate(model, table, known_good, lowest)


def _fit_for_rate(model: Any, table: Any, known_good: Any, rate: float) -> None:
    from qlab.svm.detection import require_benign_rows

    if known_good is None:
        model.set_params(false_positive_rate=rate).fit(table.X, table.y, table.groups, table.times)
    else:
        require_benign_rows(len(known_good), rate)  # before the training, which may be long
        model.set_params(cross_validate=True).fit(table.X, table.y, table.groups, table.times)
        model.calibrate(known_good, rate)


def _recorded_warnings() -> Any:
    """To print as plain notes. A model that flags nothing warns with its summary, which is printed anyway."""
    return warnings.catch_warnings(record=True, action="always", category=UserWarning)


def _test_scores(model: Any, test: Any) -> str:
    from qlab._base.metrics import wilson

    with _recorded_warnings() as warned:
        found = model.detect(test.X)
    for message in {str(each.message) for each in warned} - {model.summary()}:
        typer.echo(message, err=True)
    benign = test.y.isin(model.classes_[model.benign_])
    if model.benign_.any():
        flagged = found["flagged"]
        shares = {
            "Detected": flagged[~benign],
            "False positives": flagged[benign],
            "Right": flagged != benign,
        }
    else:
        shares = {"Right": found["predicted"] == test.y}
    shares["Unfamiliar"] = found["unfamiliar"]
    line = "{}: {:.1%} ({:,} of {:,}; 95% interval {:.1%} to {:.1%})"
    counts = {name: (int(rows.sum()), len(rows)) for name, rows in shares.items() if len(rows)}
    return "\n".join(line.format(name, k / n, k, n, *wilson(k, n)) for name, (k, n) in counts.items())
