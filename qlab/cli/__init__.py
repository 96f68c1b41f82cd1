"""The `qlab` command. Each command imports its libraries when it runs, so that `--help` is quick."""

import io
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import qlab
from qlab._base.advice import INTERFACE
from qlab.cli import calls, compare, course, hardware, labelled


class PlainErrors(TyperGroup):
    """Shows what was wrong with the input as a message, without a traceback."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would write a file or a pipe in its code page
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        os.environ["MPLBACKEND"] = "Agg"  # commands only save figures, and must open no window
        # Windows' shells leave * alone, and the readers expand it: a watch must see files that come later.
        kwargs["windows_expand_args"] = sys.argv[1:2] != ["watch"]
        return super().main(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        outer = INTERFACE.set("options")
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except (ValueError, OSError, MemoryError, RuntimeError, EOFError, ImportError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from error
        finally:
            INTERFACE.reset(outer)


app = typer.Typer(
    cls=PlainErrors,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a rich traceback can show local variables, a token among them
)
for commands in (course, compare, labelled, calls):
    app.add_typer(commands.app)
app.add_typer(hardware.app, name="hardware")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"qlab {qlab.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Quantum kernels for security research."""
