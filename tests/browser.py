"""A real browser without a network, for the tests of a run's pages."""

import shutil
from contextlib import contextmanager

import pytest

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def offline_page():
    """A page that must load nothing but files, and meet no error."""
    if not BROWSER:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(offline=True)
        complaints = []
        page.on("requestfailed", lambda request: complaints.append(request.url))
        page.on("pageerror", lambda error: complaints.append(error.message))
        yield page
    assert complaints == []
