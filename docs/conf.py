"""Sphinx's settings for a run's site. `qlab.runs.site` lays out the sources and starts the build."""

import gc
import html
import inspect
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert

import qlab

gc.disable()  # a build is short, and collecting would take a third of its time

project = "qlab"
release = qlab.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# Markdown as in Jupyter. MyST's own signs and curled quotes would change users' text.
myst_enable_extensions = ["dollarmath", "amsmath", "strikethrough"]
myst_disable_syntax = ["myst_line_comment", "myst_block_break", "myst_target", "myst_role"]
myst_dmath_double_inline = True
myst_heading_anchors = 4
smartquotes = False

default_role = "literal"
add_module_names = False
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # the docstrings give the types in words
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "qlab"
html_static_path = ["_static"]
html_css_files = ["qlab.css"]
html_js_files = ["qlab.js"]
html_math_renderer = "mathml"
html_copy_source = False
html_domain_indices = False
html_show_copyright = False
html_show_search_summary = False  # a page opened as a file may not fetch others
html_use_index = False

is_single_page = "single" in tags  # noqa: F821 (Sphinx provides `tags`)
if is_single_page:
    extensions = ["myst_parser"]
    html_css_files.append("single.css")
    html_sidebars = {"**": []}


def write_reference(app):
    """Give each public module a page, once."""
    folder = Path(app.srcdir, "reference")
    if is_single_page or folder.exists():
        return
    folder.mkdir()
    modules = [qlab]
    for module in modules:
        members = [getattr(module, name) for name in getattr(module, "__all__", ())]
        modules += filter(inspect.ismodule, members)
        name = module.__name__
        page = f"{name}\n{'=' * len(name)}\n\n.. automodule:: {name}\n"
        (folder / f"{name}.rst").write_text(page, encoding="utf-8")


def skip_foreign_members(app, what, name, member, skip, options):
    """Leave out what a class inherits from a library, such as scikit-learn's `get_params`."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    return skip or not (getattr(function, "__module__", None) or "").startswith("qlab")


def set_dashes(app, page, template, context, tree):
    """Sphinx parts a parameter from its meaning by two hyphens, which it would curl together with quotes."""
    if page.startswith("reference/"):
        context["body"] = context["body"].replace(" -- ", " – ")


def formula_writer(display):
    """Formulas become MathML, which browsers draw without a script."""

    def write(translator, formula):
        try:
            markup = convert(formula.astext(), display=display)
        except Exception:  # the converter has no common error class, and one formula must not cost the page
            markup = f"<code>{html.escape(formula.astext())}</code>"
        translator.body.append(f'<span class="formula {display}">{markup}</span>')
        raise nodes.SkipNode

    return write, None


def setup(app):
    app.add_html_math_renderer("mathml", formula_writer("inline"), formula_writer("block"))
    app.connect("builder-inited", write_reference)
    if not is_single_page:
        app.connect("autodoc-skip-member", skip_foreign_members)
        app.connect("html-page-context", set_dashes)
