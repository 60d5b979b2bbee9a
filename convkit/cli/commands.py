"""Each command: takes the parsed arguments, calls the Python interface, and prints."""

import argparse
import sys
from pathlib import Path

import numpy as np

from ..api import convert, list_program, run_program
from ..errors import ConvkitError, UsageError
from ..formats.atomic import staged
from ..formats.samples import write_arrays
from ..language import load_rules
from .terminal import printable, progress, summary


def run(arguments: argparse.Namespace) -> int:
    if arguments.rules and arguments.rules[-1].lower().endswith(".onnx") and Path(arguments.rules[-1]).is_file():
        raise UsageError(f"the model comes last, after any rule packs; to name the output, say -o {arguments.model}")
    with progress() as show_stage:
        conversion = convert(
            arguments.model,
            arguments.output,
            rules=arguments.rules,
            target=arguments.target,
            shapes=dict(arguments.shape or ()),
            dims=dict(arguments.dim or ()),
            io_layout=arguments.io_layout,
            quantize=arguments.quantize,
            min_sqnr=arguments.min_sqnr,
            io_type=arguments.io_type,
            data=arguments.data,
            mean=arguments.mean,
            std=arguments.std,
            inputs=arguments.inputs or (),
            outputs=arguments.outputs or (),
            state=dict(arguments.state or ()),
            fallback=not arguments.no_fallback,
            validate=not arguments.no_validate,
            progress=show_stage,
        )
    print(summary(conversion))
    return 0


def execute(arguments: argparse.Namespace) -> int:
    if arguments.list:
        print(printable(list_program(arguments.program)))
        return 0
    if arguments.data is None:
        raise UsageError("exec needs samples to run on: pass --data, or --list to print a command sequence")
    results = run_program(arguments.program, arguments.data, rules=arguments.rules, reset_every=arguments.reset_every)
    first, *others = results
    if any(result[name].shape != first[name].shape for result in others for name in first):
        raise ConvkitError("the samples give results of different shapes, which cannot be stacked; run them one by one")
    arrays = {name: np.stack([result[name] for result in results]) for name in first} if others else first
    if arguments.output:
        with staged(Path(arguments.output)) as file:
            write_arrays(file, arrays)
    for name, array in arrays.items():
        extent = f", from {array.min():.6g} to {array.max():.6g}" if array.size else ""
        print(printable(f"{name}: {array.dtype}{list(array.shape)}{extent}"))
    return 0


def check(arguments: argparse.Namespace) -> int:
    from ..examples import check_rules

    findings, examples = check_rules(load_rules(arguments.rules), arguments.op or ())
    for finding in findings:
        print(printable(finding), file=sys.stderr)
    print(f"{examples} examples run, {len(findings)} problems")
    return 1 if findings else 0
