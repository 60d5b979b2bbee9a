"""One browser and one set of reports, which all tests of the report share."""

import json
import os
from functools import cache
from pathlib import Path

import jsonschema
import pytest
from report import examples
from report.browser import PROGRAM, Browser

from convkit.cli import main

SCHEMA = json.loads((Path(__file__).parents[2] / "schemas" / "report.schema.json").read_bytes())
_OPS_CHECKED = 200  # against the schema, which is slow


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if PROGRAM is None or os.name != "posix":
        pytest.skip("the page's tests need Chromium on Linux or macOS")
    started = Browser(tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture(scope="session")
def reported(tmp_path_factory):
    """Gives the JSON report and the page's file for the name of a function in `examples`."""

    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        reports = ["--report", folder / "r.json", "--report", folder / "r.html"]
        assert main([*map(str, ["run", *getattr(examples, name)(folder), *reports])]) == 0
        report = json.loads((folder / "r.json").read_bytes())
        first = {key: report[key][:_OPS_CHECKED] for key in ("ops", "nodes")}
        jsonschema.Draft202012Validator(SCHEMA).validate(report | first)
        return report, folder / "r.html"

    return run


@pytest.fixture
def opened(browser, reported):
    """Opens an example's page, and gives its JSON report."""

    def open_page(name, fragment="", **window):
        report, page = reported(name)
        browser.open(page, fragment, **window)
        return report

    return open_page
