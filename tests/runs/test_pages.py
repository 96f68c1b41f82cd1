"""A run's pages in a real browser."""

import shutil
import subprocess

import nbformat
import pandas as pd
import pytest
from browser import offline_page
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from typer.testing import CliRunner

from qlab.cli import app
from qlab.runs.course import Notebook
from qlab.runs.pages import Outcome
from qlab.runs.site import write_single_page
from qlab.runs.tables import to_latex

PROSE = r"""# A toy

**Does it work?** Inline $|\langle\psi(x)|\psi(y)\rangle|^2 < 1$, a [neighbour](02_b.ipynb),
[a page](../docs/results.md#on-malware) or
[a file](../params/01_a/quick.yaml), but no link in `kernels[0](X)`.

$$k(x, y) = \exp\left(-\gamma \sum_i (x_i - y_i)^2\right) + a + b + c + d + e + f + g + h + i + j + k$$

| Map | Angle |
|---|---|
| `zz` | $(\pi - x_i)(\pi - x_j)$ |
"""
PARAMETERS = 'rows: int = 1\n\n# Less often changed\nseldom: int = 2\noutput_dir: str = ""'
WORDS = [
    "From $5 to $6",
    '% of it -- "all" ...',
    "(a)=",
    "{sub}`x` [a](b.md) <img src=x>",
    "+++",
    "- a",
    "    ---",
]
PRINTED = "```\n[a](b.md) <b>\n````{include} ../README.md\n````"
CODE = f"""import pandas as pd; from qlab.runs import Report, say, text  # too long for a phone's screen
report = Report("01_a", globals())
report.data("toy", "generated", "abc")
for words in {WORDS}:
    say(text(words))
print({PRINTED!r})
report.table("wide", pd.DataFrame([range(1000, 1022)]), "Wide")
report.figure("line", pd.Series([1, 2]).plot().figure, alt="A rising line")
report.headline("The quantum zebra wins.")"""


@pytest.fixture(scope="module")
def out(tmp_path_factory, small_manual):
    course = tmp_path_factory.mktemp("course")
    (course / "notebooks").mkdir()
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    for name, prose, code in (("01_a", PROSE, CODE), ("02_b", "No heading", "1")):
        (course / "params" / name).mkdir(parents=True)
        (course / "params" / name / "quick.yaml").touch()
        parameters = new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})
        cells = [new_markdown_cell(prose), parameters, new_code_cell(code)]
        nbformat.write(new_notebook(cells=cells, metadata=metadata), course / "notebooks" / f"{name}.ipynb")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(course)
        patch.setattr("qlab.runs.site.packaged_course", lambda: small_manual)
        assert CliRunner().invoke(app, ["run", "quick", "--out", "out"]).exit_code == 0
    return course / "out"


@pytest.fixture(scope="module")
def page():
    with offline_page() as page:
        yield page


def visit(page, file, width=1280):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(file.as_uri())
    return page.locator("article")


def test_the_front_page_quotes_the_readme_and_folds_a_generated_headline_away(page, out):
    article = visit(page, out / "index.html")
    shown = article.inner_text()
    assert "Trees won" in shown and "Does it work?" in shown
    assert "No device" not in shown and "zebra" not in shown
    article.get_by_text("This run, on generated data").click()
    assert "The quantum zebra wins." in article.inner_text()
    article.get_by_role("link", name="Trees won").click()
    page.wait_for_url("**/docs/results.html#on-malware")


def test_search_finds_a_notebooks_output(page, out):
    visit(page, out / "docs/results.html")
    page.get_by_placeholder("Search").fill("zebra")
    page.keyboard.press("Enter")
    page.locator("ul.search a[href^='01_a/01_a.html']").click()
    page.wait_for_url("**/01_a/01_a.html*")


def test_formulas_are_drawn_and_users_text_stays_text(page, out):
    article = visit(page, out / "01_a/01_a.html")
    assert [formula.bounding_box()["height"] > 10 for formula in page.locator("math").all()] == [True] * 3
    assert {words.strip() for words in WORDS} <= set(article.locator("p").all_inner_texts())
    assert article.locator(".highlight-text").inner_text().strip() == PRINTED
    assert "a file (params/01_a/quick.yaml), but no link in kernels[0](X)" in article.inner_text()
    assert "seldom" not in article.inner_text() and "rows: int" in article.inner_text()
    article.get_by_text("less often changed").click()
    assert "seldom" in article.inner_text()


def test_links_lead_to_neighbours_the_manual_and_the_downloads_beside_each_result(page, out):
    article = visit(page, out / "01_a/01_a.html")
    beside = article.locator(".downloads").evaluate_all("rows => rows.map(row => row.innerText.split('\\n'))")
    assert beside[:2] == [["wide.csv", "wide.tex"], ["line.png", "line.pdf"]]
    for name, target in (("neighbour", "02_b.html"), ("a page", "on-malware"), ("run's tables", "files")):
        visit(page, out / "01_a/01_a.html").get_by_role("link", name=name).click()
        page.wait_for_url(f"**/*{target}")


@pytest.mark.parametrize("width", [1280, 420])
def test_a_page_fits_its_screen_and_a_figure_enlarges(page, out, width):
    article = visit(page, out / "01_a/01_a.html", width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    scrolls = article.locator(".output").evaluate("box => { box.scrollLeft = 50; return box.scrollLeft }")
    assert scrolls == (50 if width == 420 else 0)
    figure = article.get_by_alt_text("A rising line")
    figure.click()
    assert page.locator("dialog img").bounding_box()["width"] > 1.5 * figure.bounding_box()["width"]
    page.keyboard.press("Escape")
    page.locator("dialog").wait_for(state="detached")


def test_the_page_of_a_single_notebook_is_one_file(page, out, tmp_path):
    path = out / "01_a/01_a.ipynb"
    write_single_page(Outcome(Notebook(path), nbformat.read(path, 4), tmp_path, None, {}))
    assert [file.name for file in tmp_path.iterdir()] == ["01_a.html"]
    article = visit(page, tmp_path / "01_a.html")
    assert "a page (docs/results.md)" in article.inner_text()
    article.get_by_alt_text("A rising line").click()
    assert page.locator("dialog img").bounding_box()["width"] == 1280


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_a_wide_latex_table_stays_within_an_a4_page(packages, tmp_path):
    frame = pd.DataFrame(0.5, range(3), [f"share of class_{n} & more" for n in range(10)])
    frame["note"] = "[1] a long remark of 100% " * 3
    table = to_latex(frame, "Wide", "wide")
    document = rf"\documentclass[a4paper]{{article}}\usepackage{{{packages}}}\begin{{document}}{table}"
    (tmp_path / "paper.tex").write_text(document + r"\end{document}")
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, text=True)
    assert "Overfull" not in log
