"""The notebooks and their parameter files, and which of them a user means to run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import qlab
from qlab._base.checks import suggestion
from qlab._base.storage import atomic_path
from qlab.runs.parameters import Parameter, checked, declared, read_parameter_file


@dataclass(frozen=True)
class Notebook:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def heading(self) -> str:
        return self.introduction.partition("\n")[0].lstrip("# ")

    @property
    def title(self) -> str:
        """The heading without its number."""
        return self.heading.split(" · ", 1)[-1]

    @property
    def introduction(self) -> str:
        return "".join(self._cells[0]["source"])

    @property
    def has_answers(self) -> bool:
        return bool(self._tagged("answer"))

    @property
    def code(self) -> list[str]:
        """The source of each code cell that is not empty."""
        sources = ("".join(cell["source"]).strip() for cell in self._cells if cell["cell_type"] == "code")
        return [source for source in sources if source]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return next((declared("".join(cell["source"])) for cell in self._tagged("parameters")), {})

    @property
    def runs_alone(self) -> bool:
        """A notebook that measures time has a cell tagged `alone`."""
        return bool(self._tagged("alone"))

    @property
    def profiles(self) -> dict[str, Path]:
        files = (self.path.parent.parent / "params" / self.name).glob("*.yaml")
        return {path.stem: path for path in sorted(files)}

    def _tagged(self, tag: str) -> list[dict[str, Any]]:
        return [cell for cell in self._cells if _has_tag(cell, tag)]

    @cached_property
    def _cells(self) -> list[dict[str, Any]]:
        try:
            return list(json.loads(self.path.read_bytes())["cells"])
        except (ValueError, KeyError) as error:
            raise ValueError(f"{self.path} is not a notebook: {error}") from error


@dataclass(frozen=True)
class NotebookJob:
    notebook: Notebook
    parameters: dict[str, Any]  # already checked


def packaged_course() -> Path:
    package = Path(qlab.__file__).parent
    return package / "course" if (package / "course").is_dir() else package.parent


def course_folder(*candidates: Path) -> Path:
    """The first of `candidates` and the current folder that holds a copy of the course, else qlab's own."""
    for folder in (*candidates, Path()):
        if any(notebook.profiles for notebook in notebooks(folder)):
            return folder
    return packaged_course()


def notebooks(course: Path) -> list[Notebook]:
    return [Notebook(path) for path in sorted((course / "notebooks").glob("*.ipynb"))]


def find_notebook(name: str, course: Path) -> Notebook:
    """By path, name or number."""
    if name.endswith(".ipynb") and Path(name).is_file():
        return Notebook(Path(name).absolute())
    known = {notebook.name: notebook for notebook in notebooks(course)}
    for full_name, notebook in known.items():
        if Path(name).stem.zfill(2) in (full_name, full_name.partition("_")[0]):
            return notebook
    if Path(name).is_file():
        raise ValueError(
            f"{name} is no notebook or parameter file. Data goes in a parameter, as in "
            "`qlab run 09 -p dataset FILE` or `qlab run 08 -p calls FILE`."
        )
    profiles = {profile for notebook in known.values() for profile in notebook.profiles}
    raise ValueError(
        f"There is no profile, notebook or file {name!r}. {suggestion(name, [*sorted(profiles), *known])}"
    )


def copy_course(destination: Path, answers: bool = True) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks, parameter files and docs. Returns the new files, and those left as they were."""
    course = packaged_course()
    copied, kept = [], []
    for pattern in ("notebooks/*.ipynb", "params/*/*.yaml", "docs/*.md", "docs/figures/*"):
        for source in sorted(course.glob(pattern)):
            target = destination / source.relative_to(course)
            if target.exists() or target.is_symlink():
                kept.append(target)
                continue
            content = source.read_bytes()
            if source.suffix == ".ipynb" and not answers:
                content = _without_answers(content)
            with atomic_path(target) as scratch:
                scratch.write_bytes(content)
            copied.append(target)
    return copied, kept


def _without_answers(content: bytes) -> bytes:
    notebook = json.loads(content)
    notebook["cells"] = [cell for cell in notebook["cells"] if not _has_tag(cell, "answer")]
    return json.dumps(notebook, indent=1, ensure_ascii=False).encode()


def _has_tag(cell: Mapping[str, Any], tag: str) -> bool:
    return tag in cell["metadata"].get("tags", ())


def profile_jobs(profile: str, overrides: Mapping[str, str]) -> list[NotebookJob]:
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


def single_job(
    target: str, overrides: Mapping[str, str], notebook: str | None = None, encoding: str | None = None
) -> NotebookJob:
    """`target` is a parameter file, or a notebook to run on its defaults."""
    path = Path(target).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        return _job(find_notebook(target, course_folder()), overrides)
    if not path.is_file():
        path = packaged_course() / path
    if not path.is_file():
        raise FileNotFoundError(f"There is no parameter file {target}. `qlab list` shows the profiles.")
    values = read_parameter_file(path, encoding) | dict(overrides)
    course = course_folder(path.absolute().parent.parent.parent)
    return _job(find_notebook(notebook, course) if notebook else _owner(path, values, course), values)


def _job(notebook: Notebook, values: Mapping[str, Any]) -> NotebookJob:
    if "output_dir" not in notebook.parameters:
        raise ValueError(f'{notebook.name} needs a cell tagged `parameters` with `output_dir: str = ""`.')
    return NotebookJob(notebook, checked(values, notebook.parameters, notebook.name))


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
