"""`qlab run`, `qlab list` and `qlab init`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from qlab.runs.jobs import Job
    from qlab.runs.runner import Outcome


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
    target: Annotated[
        str, typer.Argument(help="A profile, a parameter file, or a notebook's number or path.")
    ],
    parameter: Annotated[
        list[str] | None, typer.Option("--parameter", "-p", metavar="NAME VALUE", help="Set a parameter.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The output folder; by default a new one in runs/.")
    ] = None,
    notebook: Annotated[str | None, typer.Option(help="The notebook that a parameter file is for.")] = None,
) -> None:
    """Run notebooks headlessly, leaving HTML, results.csv, figures and provenance."""
    from qlab.runs.jobs import profile_jobs, single_job

    overrides = {}
    for pair in parameter or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"-p needs a name and a value; got only {pair!r}.")
        overrides[name] = value
    if jobs := profile_jobs(target, overrides):
        outcomes = _run_profile(target, jobs, out or overrides.get("output_dir"))
    else:
        outcomes = [_run_job(single_job(target, overrides, notebook), out or "")]
    if any(outcome.failure for outcome in outcomes):
        raise typer.Exit(1)


@app.command("list")
def list_notebooks(
    notebook: Annotated[str | None, typer.Argument(help="A notebook whose parameters to show.")] = None,
) -> None:
    """Show the notebooks and their profiles, or one notebook's parameters."""
    from qlab.runs.course import course_folder, find_notebook, notebooks

    if notebook:
        for name, parameter in find_notebook(notebook, course_folder()).parameters.items():
            typer.echo(f"{name}: {parameter.annotation} = {parameter.default!r}\n    {parameter.help}")
        return
    for found in notebooks(course_folder()):
        typer.echo(f"{found.name:<22}{', '.join(found.profiles):<20}{found.title}")


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Where the copy goes.")]) -> None:
    """Make an editable copy of the notebooks and parameter files. Nothing is overwritten."""
    from qlab.runs.course import copy_course

    copied, kept = copy_course(folder.expanduser())
    if kept:
        typer.echo(f"Kept your {len(kept)} files that were there already, such as {kept[0]}.")
    typer.echo(
        f"Copied {len(copied)} files to {folder}. In that folder, run `jupyter lab` or `qlab run quick`."
    )


def _run_profile(profile: str, jobs: list["Job"], out: str | Path | None) -> list["Outcome"]:
    from qlab.runs.folders import new_folder
    from qlab.runs.pages import write_index

    folder = Path(out).expanduser() if out else new_folder(Path("runs", profile))
    outcomes = []
    for job in jobs:
        outcomes.append(_run_job(job, folder / job.notebook.name))
        index = write_index(folder, profile, outcomes)
    failed = sum(bool(outcome.failure) for outcome in outcomes)
    typer.echo(f"{len(jobs) - failed} of {len(jobs)} notebooks ran. Open {index}")
    return outcomes


def _run_job(job: "Job", out: str | Path) -> "Outcome":
    from qlab.runs import pages, runner

    outcome, name = runner.run(job, out), job.notebook.name
    page = outcome.folder / f"{name}.html"
    if outcome.failure:
        typer.echo(f"{name} failed in {outcome.failure}\nThe run so far: {page}", err=True)
    else:
        headline = pages.plain_text(outcome.record.get("headline") or "")
        typer.echo(f"{name} ({outcome.seconds:.0f} s): {headline}\n  {page}")
    return outcome
