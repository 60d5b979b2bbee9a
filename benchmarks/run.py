"""Measures convkit and prints Markdown tables. With no command, runs them all. See docs/benchmarks.md."""

import argparse
import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

from environments import ROOT, environment

# Each is a module here with a docstring, `run(options)` and, if it has options of its own, `add_arguments(parser)`.
COMMANDS = ["fetch", "race", "quantization", "auto", "pixels", "language", "speech"]
COMMANDS += ["executor", "scaling", "large", "forest", "vendors", "corners"]


def main():
    if not all(map(importlib.util.find_spec, ["convkit", "ai_edge_litert"])):
        python = environment("convkit", ["--editable", f"{ROOT}[dev]"]) / "python"
        sys.exit(subprocess.call([python, *sys.argv]))
    modules = {name: importlib.import_module(name) for name in COMMANDS}
    listing = "\n".join(f"  {name:14}{module.__doc__.splitlines()[0]}" for name, module in modules.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"commands:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commands", nargs="*", metavar="COMMAND")
    parser.add_argument("--models", type=Path, metavar="DIR", help="use these NAME.onnx, .npz and .json, not the zoo")
    parser.add_argument("--only", action="append", metavar="GLOB", help="take only these models")
    parser.add_argument("--skip", action="append", default=[], metavar="GLOB", help="leave these models out")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="report the best of N runs (default: 3)")
    for name, module in modules.items():
        if hasattr(module, "add_arguments"):
            module.add_arguments(parser.add_argument_group(name))
    options = parser.parse_intermixed_args()
    if unknown := set(options.commands) - set(COMMANDS):
        parser.error(f"there is no command `{unknown.pop()}`")
    print(importlib.import_module("measuring").machine())
    for name in options.commands or COMMANDS:
        modules[name].run(options)


if __name__ == "__main__":
    main()
