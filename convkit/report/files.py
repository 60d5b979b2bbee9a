"""Writes a report as JSON, or as one HTML page that needs no other file."""

import json
from pathlib import Path

from ..options import PathLike
from .facts import Report


def write_report(report: Report, path: PathLike) -> None:
    """Writes a page if the name ends in .html, and JSON otherwise."""
    text = _page(report) if Path(path).suffix.lower() == ".html" else json.dumps(report, indent=1)
    Path(path).write_text(text, "utf-8", "backslashreplace")


def _page(report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent / "page"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and keys stay in their order
    return environment.get_template("page.html").render(report=report)
