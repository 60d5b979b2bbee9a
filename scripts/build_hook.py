"""Compiles the sources for an editable install, as pip does for any other.

Where Python may not write bytecode, as in many containers, every run would otherwise spend 70 ms compiling them.
"""

import compileall
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileSources(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":
            compileall.compile_dir(Path(self.root, "convkit"), quiet=2)
