"""`qlab run`, `qlab list` and `qlab init`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

app = typer.Typer()


class PairedParameters(TyperCommand):
    """Reads papermill's `-p NAME VALUE` as `-p NAME=VALUE`, since Typer cannot repeat an option of two."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined = list(args)
        for at, word in enumerate(joined):
            if word in ("-p", "--parameter") and at + 2 < len(joined) and "=" not in joined[at + 1]:
                joined[at + 1 : at + 3] = ["=".join(joined[at + 1 : at + 3])]
        return super().parse_args(ctx, joined)


@app.command(cls=PairedParameters)
def run(
    target: Annotated[str, Argument(help="A profile, a parameter file, or a notebook's number or path.")],
    parameter: Annotated[
        list[str] | None, Option("--parameter", "-p", metavar="NAME VALUE", help="Set a parameter.")
    ] = None,
    out: Annotated[Path | None, Option(help="The output folder; by default a new one in runs/.")] = None,
    notebook: Annotated[str | None, Option(help="The notebook that a parameter file is for.")] = None,
    encoding: Annotated[str | None, Option(help="A parameter file's, if it is unusual.")] = None,
) -> None:
    """Run notebooks headlessly, leaving pages, results.csv, figures and provenance."""
    from qlab.runs.course import profile_jobs, single_job

    overrides = {}
    for pair in parameter or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"-p needs a name and a value; got only {pair!r}.")
        overrides[name] = value
    members = profile_jobs(target, overrides)
    jobs = members or [single_job(target, overrides, notebook, encoding)]
    folder = out or jobs[0].parameters.get("output_dir", "")

    from qlab.runs.folders import new_folder
    from qlab.runs.runner import Runner  # slow to load, so a mistake is reported first

    runner = Runner()
    if members:
        folder = Path(folder).expanduser() if folder else new_folder(Path("runs", target))
        runner.run_profile(jobs, folder)
    else:
        runner.run_single(jobs[0], folder)
    succeeded = sum(not outcome.failure for outcome in runner.outcomes)
    if members:
        typer.echo(f"{succeeded} of {len(jobs)} notebooks ran. Open {folder / 'index.html'}")
    if succeeded < len(jobs):
        raise typer.Exit(1)


@app.command("list")
def list_notebooks(
    notebook: Annotated[str | None, Argument(help="A notebook whose parameters to show.")] = None,
) -> None:
    """Show the notebooks and their profiles, or one notebook's parameters."""
    from qlab.runs.course import course_folder, find_notebook, notebooks

    if notebook:
        for name, parameter in find_notebook(notebook, course_folder()).parameters.items():
            typer.echo(f"{name}: {parameter.annotation} = {parameter.default!r}\n    {parameter.help}")
        return
    for found in notebooks(course_folder()):
        typer.echo(f"{found.name:<24}{', '.join(found.profiles):<20}{found.title}")


@app.command()
def init(
    folder: Annotated[Path, Argument(help="Where the copy goes.")],
    answers: Annotated[bool, Option(help="Include the exercises' answers. The checks always stay.")] = True,
) -> None:
    """Make an editable copy of the notebooks, parameter files and docs. Nothing is overwritten."""
    from qlab.runs.course import copy_course, notebooks

    folder = folder.expanduser()
    if not answers and any(notebook.has_answers for notebook in notebooks(folder)):
        raise FileExistsError(f"{folder} already holds notebooks with answers. Choose another folder.")
    copied, kept = copy_course(folder, answers)
    if kept:
        typer.echo(f"Kept your {len(kept)} files that were there already, such as {kept[0]}.")
    typer.echo(
        f"Copied {len(copied)} files to {folder}. In that folder, run `jupyter lab` or `qlab run quick`."
    )
