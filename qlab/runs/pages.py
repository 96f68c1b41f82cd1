"""A run as HTML: each notebook, and the index of a profile."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Template
from markupsafe import Markup
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import markdown2html_mistune
from nbformat import NotebookNode

from qlab._base.provenance import source_phrase
from qlab._base.storage import write_text

if TYPE_CHECKING:
    from qlab.runs.runner import Outcome

INDEX = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>qlab: {{ profile }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
section { border-top: 1px solid #ccc; padding: .6rem 0 } h2 { font-size: 1.1rem; margin: 0 }
p { margin: .3rem 0 } small { color: #555 } pre { color: #b00020; white-space: pre-wrap }
</style>
<h1>qlab: the {{ profile }} profile</h1>
{% for outcome in outcomes %}{% set notebook = outcome.job.notebook %}{% set link = notebook.name|urlencode %}
<section>
<h2><a href="{{ link }}/{{ link }}.html">{{ notebook.name }}</a>: {{ notebook.title }}</h2>
{% if outcome.failure %}<pre>Failed in {{ outcome.failure }}</pre>
{% else %}{{ markdown(outcome.record.headline or "")|safe }}
<small>{% for data in outcome.record.data %}{{ source(data.name, data.origin) }} · {% endfor %}
{{ outcome.seconds|round|int }} s · <a href="{{ link }}/results.csv">results.csv</a> ·
<a href="{{ link }}/provenance.json">provenance</a></small>{% endif %}
</section>{% endfor %}
</html>
"""


def notebook_page(notebook: NotebookNode, title: str) -> str:
    return str(_exporter().from_notebook_node(notebook, {"metadata": {"name": title}})[0])


def write_index(folder: Path, profile: str, outcomes: Sequence["Outcome"]) -> Path:
    template = Template(INDEX, autoescape=True)
    page = template.render(
        profile=profile, outcomes=outcomes, markdown=markdown2html_mistune, source=source_phrase
    )
    write_text(folder / "index.html", page)
    return folder / "index.html"


def plain_text(markdown: str) -> str:
    return Markup(markdown2html_mistune(markdown)).striptags()


@cache
def _exporter() -> HTMLExporter:
    return HTMLExporter()
