"""The `qlab` command."""

from typing import Any

import typer
from typer.core import TyperGroup

from qlab.hardware.commands import app as hardware
from qlab.hints import as_options
from qlab.runs import commands
from qlab.svm.commands import compare
from qlab.tdos.monitor.commands import alerts


class PlainErrors(TyperGroup):
    """Shows what was wrong with the input as a message, without a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except (ValueError, OSError, MemoryError, RuntimeError) as error:
            typer.echo(f"Error: {as_options(str(error))}", err=True)
            raise typer.Exit(1) from error


app = typer.Typer(
    cls=PlainErrors,
    help="Quantum kernels for security research.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a rich traceback can show local variables, a token among them
)
app.command(cls=commands.PairedParameters)(commands.run)
app.command("list")(commands.list_notebooks)
app.command()(commands.init)
app.add_typer(hardware, name="hardware")
app.command()(compare)
app.command()(alerts)
