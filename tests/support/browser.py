"""The system's browsers, through Playwright."""

import shutil
from contextlib import contextmanager

import pytest

PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox-esr", "firefox"),
}


@contextmanager
def launched(name, **options):
    from playwright.sync_api import sync_playwright

    if not (program := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
        pytest.skip(f"{name} is not installed")
    if name == "firefox":  # This channel drives an ordinary Firefox, by WebDriver BiDi.
        options["channel"] = "moz-firefox"
    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(executable_path=program, **options)
        try:
            yield browser
        finally:
            browser.close()
