"""The options with which the commands read their data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _option(help: str) -> Any:
    return Option(help=help, rich_help_panel="Reading the data")


Data = Annotated[
    str, Argument(help='A labelled table, a folder or zip of files, "clamp", "generated" or "clusters".')
]
Label = Annotated[str | None, _option("The label column, where it is not evident.")]
Positive = Annotated[str | None, _option("The class to detect, against all others.")]
Negative = Annotated[str | None, _option("The harmless class, such as normal. All others are to detect.")]
Unlabelled = Annotated[list[str] | None, _option("A label that means no label, such as -1. Repeat for more.")]
Labels = Annotated[Path | None, _option("A separate file of labels, paired by id or by order.")]
Test = Annotated[str | None, _option("Separate labelled data to test on.")]
TestLabels = Annotated[Path | None, _option("A separate file of labels for --test.")]
Group = Annotated[str | None, _option("A column whose groups each stay on one side of a split.")]
Time = Annotated[str | None, _option("A column of times or months: train on earlier rows, test on later.")]
Drop = Annotated[list[str] | None, _option("A column to leave out. Repeat for more.")]
Keep = Annotated[list[str] | None, _option("A column to use although it is named like an id.")]
Encoding = Annotated[str | None, _option("The text's encoding, if not UTF-8, UTF-16 or Windows-1252.")]
Header = Annotated[bool | None, _option("Whether the table has a header, where that is not evident.")]
Features = Annotated[str | None, _option("Of executables or pictures: headers, images or histogram.")]
FalsePositiveRate = Annotated[
    float | None, Option(help="The share of benign rows that may be flagged, such as 0.01.")
]

_READING = "label positive negative unlabelled labels test test_labels group time drop keep encoding header"


def reading(options: Mapping[str, Any]) -> dict[str, Any]:
    """Of a command's `locals()`, the keywords for `load_labelled` that the user gave."""
    return {name: options[name] for name in _READING.split() if options.get(name) is not None}
