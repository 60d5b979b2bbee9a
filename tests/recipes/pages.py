"""Reads the code of a recipe in the docs, and runs its commands."""

import re
import shlex
from pathlib import Path

from convkit.cli import main


def page(name):
    return (Path(__file__).parents[2] / "docs/recipes" / f"{name}.md").read_text("utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def run_commands(name):
    commands = "".join(blocks(name, "sh")).replace("\\\n", "").splitlines()
    assert commands
    for command in commands:
        assert main(shlex.split(command, comments=True)[1:]) == 0, command
