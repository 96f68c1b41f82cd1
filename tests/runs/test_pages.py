"""A run's pages in a real browser."""

import shutil

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from qlab.cli import app

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PROSE = r"""# A question?

Inline $|\langle\psi(x)|\psi(y)\rangle|^2 < 1$, a [neighbour](02_b.ipynb) or [a page](../docs/results.md).

$$k(x, y) = \exp\left(-\gamma \sum_i (x_i - y_i)^2\right) + a + b + c + d + e + f + g + h + i + j + k$$

| Map | Angle |
|---|---|
| `zz` | $(\pi - x_i)(\pi - x_j)$ |
"""
CODE = """import pandas as pd, qlab; from qlab.runs import Report, say, text  # too long for a phone's screen
report = Report("toy", globals())
report.data("toy", "generated", "abc")
say(text("From $5 to $6"))
report.table("wide", pd.DataFrame([range(1000, 1040)]), "Wide")
report.figure("line", pd.Series([1, 2]).plot().figure, alt="A rising line")
qlab.feature_map("zz", 3).draw(fold=-1)"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    course = tmp_path_factory.mktemp("course")
    (course / "notebooks").mkdir()
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    for name, code in (("01_a", CODE), ("02_b", "1")):
        (course / "params" / name).mkdir(parents=True)
        (course / "params" / name / "quick.yaml").touch()
        parameters = new_code_cell('output_dir: str = ""', metadata={"tags": ["parameters"]})
        cells = [new_markdown_cell(PROSE), parameters, new_code_cell(code)]
        nbformat.write(new_notebook(cells=cells, metadata=metadata), course / "notebooks" / f"{name}.ipynb")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(course)
        assert CliRunner().invoke(app, ["run", "quick", "--out", "out"]).exit_code == 0
    return course / "out/index.html"


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")
@pytest.mark.parametrize("width", [800, 420])
def test_a_page_works_offline_on_a_narrow_screen(index, width):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))  # a blocked load is logged
        page.goto(index.as_uri())
        page.get_by_role("link", name="01_a").click()

        assert [formula.bounding_box()["height"] > 10 for formula in page.locator("math").all()] == [True] * 3
        prose = " ".join(page.locator(".prose").all_inner_texts())
        assert "\\" not in prose
        assert "From $5 to $6" in prose
        assert "a page (docs/results.md)" in prose
        assert page.get_by_alt_text("A rising line").evaluate("image => image.naturalWidth") > 0

        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for wide in ("pre:has-text('too long')", "pre:has-text('┤ H ├')", "table.dataframe"):
            assert page.locator(wide).evaluate("box => { box.scrollLeft = 50; return box.scrollLeft }") == 50

        links = page.locator("a").evaluate_all("links => links.map(link => link.getAttribute('href'))")
        assert {"tables/wide.csv", "tables/wide.tex", "figures/line.pdf"} <= set(links)
        assert all((index.parent / "01_a" / link).exists() for link in links if not link.startswith("#"))
        for step in ("a[rel=next]", "a[rel=prev]", "a:text('Index')"):
            page.locator(step).first.click()
        assert page.url == index.as_uri()
        assert [url for url in requests if not url.startswith(("file:", "data:"))] + complaints == []
