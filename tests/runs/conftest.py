import shutil

import pytest

from qlab.runs.course import packaged_course


@pytest.fixture(scope="session")
def small_manual(tmp_path_factory):
    """The site's own files with a manual of one page and no reference, which builds in a second."""
    course = tmp_path_factory.mktemp("manual")
    docs = course / "docs"
    (docs / "figures").mkdir(parents=True)
    shutil.copytree(packaged_course() / "docs/_static", docs / "_static")
    shutil.copy(packaged_course() / "docs/index.md", docs)
    settings = (packaged_course() / "docs/conf.py").read_text("utf-8")
    (docs / "conf.py").write_text(f"{settings}\ndef write_reference(app): pass", "utf-8")
    (docs / "results.md").write_text("# Results\n\n## On malware\n\nTrees win.")
    (course / "CHANGELOG.md").write_text("# Changelog")
    findings = "## What we found\n\n[Trees won](docs/results.md#on-malware).\n\n## Limits\n\nNo device."
    (course / "README.md").write_text(f"# qlab\n\n{findings}")
    return course
