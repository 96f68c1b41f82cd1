"""Find the notebooks and their parameter files: an editable copy, or the ones in the package."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import qlab
from qlab._base.checks import suggestion
from qlab._base.storage import atomic_path
from qlab.runs.parameters import Parameter, declared


@dataclass(frozen=True)
class Notebook:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def title(self) -> str:
        """The first heading, without its number."""
        first_line = "".join(self._cells[0]["source"]).partition("\n")[0]
        return first_line.lstrip("# ").split(" · ", 1)[-1]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        tagged = [cell for cell in self._cells if "parameters" in cell["metadata"].get("tags", ())]
        return declared("".join(tagged[0]["source"])) if tagged else {}

    @property
    def profiles(self) -> dict[str, Path]:
        files = (self.path.parent.parent / "params" / self.name).glob("*.yaml")
        return {path.stem: path for path in sorted(files)}

    @cached_property
    def _cells(self) -> list[dict[str, Any]]:
        try:
            return list(json.loads(self.path.read_bytes())["cells"])
        except (ValueError, KeyError) as error:
            raise ValueError(f"{self.path} is not a notebook: {error}") from error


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


def copy_course(destination: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks and parameter files. Returns the new files, and those left as they were."""
    course = packaged_course()
    copied, kept = [], []
    for notebook in notebooks(course):
        for source in (notebook.path, *notebook.profiles.values()):
            target = destination / source.relative_to(course)
            if target.exists() or target.is_symlink():
                kept.append(target)
                continue
            with atomic_path(target) as scratch:
                shutil.copyfile(source, scratch)
            copied.append(target)
    return copied, kept
