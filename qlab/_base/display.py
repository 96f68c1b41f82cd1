"""Show a result as the last value of a notebook's cell."""

from collections.abc import Iterable
from html import escape
from typing import Any


def as_html(table: Any, sentences: Iterable[str]) -> str:
    """A DataFrame with sentences below it. Users' text stays text, also where it holds a dollar sign."""
    paragraphs = "".join(f"<p>{escape(sentence)}</p>" for sentence in sentences)
    cells = table.to_html(border=0, na_rep="", float_format="{:.3f}".format, max_rows=60)
    return f'<div class="tex2jax_ignore mathjax_ignore">{cells}{paragraphs}</div>'
