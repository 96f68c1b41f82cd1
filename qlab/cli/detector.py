"""`qlab train` and `qlab score`."""

import typer

app = typer.Typer()
