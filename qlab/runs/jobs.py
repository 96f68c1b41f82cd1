"""From what a user typed to notebooks with checked parameters, before any kernel starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qlab._base.checks import suggestion
from qlab.runs.course import Notebook, course_folder, find_notebook, notebooks, packaged_course
from qlab.runs.parameters import checked, read_parameter_file


@dataclass(frozen=True)
class Job:
    notebook: Notebook
    parameters: dict[str, Any]


def profile_jobs(profile: str, overrides: Mapping[str, str]) -> list[Job]:
    """A job for each notebook that has this profile. An override goes to those that declare it."""
    members = [notebook for notebook in notebooks(course_folder()) if profile in notebook.profiles]
    known = {name: None for notebook in members for name in notebook.parameters}
    for name in overrides:
        if members and name not in known:
            raise ValueError(
                f"No notebook of {profile!r} has a parameter {name!r}. {suggestion(name, known)}"
            )
    return [
        _job(
            notebook,
            read_parameter_file(notebook.profiles[profile])
            | {name: value for name, value in overrides.items() if name in notebook.parameters},
        )
        for notebook in members
    ]


def single_job(target: str, overrides: Mapping[str, str], notebook: str | None = None) -> Job:
    """`target` is a parameter file, or a notebook to run on its defaults."""
    path = Path(target).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        return _job(find_notebook(target, course_folder()), overrides)
    if not path.is_file():
        path = packaged_course() / path
    if not path.is_file():
        raise FileNotFoundError(f"There is no parameter file {target}. `qlab list` shows the profiles.")
    values = read_parameter_file(path) | dict(overrides)
    course = course_folder(path.absolute().parent.parent.parent)
    return _job(find_notebook(notebook, course) if notebook else _owner(path, values, course), values)


def _job(notebook: Notebook, values: Mapping[str, Any]) -> Job:
    if "output_dir" not in notebook.parameters:
        raise ValueError(f'{notebook.name} needs a cell tagged `parameters` with `output_dir: str = ""`.')
    return Job(notebook, checked(values, notebook.parameters, notebook.name))


def _owner(path: Path, values: Mapping[str, Any], course: Path) -> Notebook:
    """The notebook that the file's folder names, or else the one that knows most of its parameters."""
    candidates = notebooks(course)
    for notebook in candidates:
        if notebook.name == path.absolute().parent.name:
            return notebook
    known = [len(values.keys() & notebook.parameters.keys()) for notebook in candidates]
    best = [notebook for notebook, count in zip(candidates, known, strict=True) if count == max(known)]
    if len(best) > 1:
        names = ", ".join(notebook.name for notebook in best)
        raise ValueError(f"{path.name} could be for {names}. Say which with --notebook.")
    return best[0]
