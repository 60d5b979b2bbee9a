"""The commands and their options."""

import argparse
import re
from collections.abc import Sequence

from ..api import IO_TYPES, QUANTIZATION_MODES
from . import commands


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, _, shape = text.rpartition("=")
    shape = shape.strip("[]() ")
    parts = [part.strip() for part in re.split("[,x]" if re.fullmatch(r"\d+(x\d+)+", shape) else ",", shape) if part]
    if not name or not all(part.isdecimal() or part.isidentifier() for part in parts):
        raise argparse.ArgumentTypeError(f"`{text}` should look like image=1,3,224,224 or image=batch,3,224,224")
    return name, [int(part) if part.isdecimal() else part for part in parts]


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"`{text}` should look like batch=1")
    return name, int(size)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.strip("[]() ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"`{text}` should look like 0.5 or 0.485,0.456,0.406") from None


def _decibels(text: str) -> float | None:
    if not re.fullmatch(r"off|-?\d+(\.\d*)?", text := text.lower().removesuffix("db").strip()):
        raise argparse.ArgumentTypeError(f"`{text}` should be a number of decibels, or off")
    return None if text == "off" else float(text)


def _pair(text: str) -> tuple[str, str]:
    name, _, update = text.partition("=")
    if not name or not update:
        raise argparse.ArgumentTypeError(f"`{text}` should name an input and an output, like h=h_next")
    return name, update


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"`{text}` should be a whole number from 1 up")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="convkit", description="Converts ONNX models to TFLite, and validates them.")
    group = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    packs = {"nargs": "*", "metavar": "RULES", "help": "rule packs, layered in order (default: the packaged rules)"}

    run = group.add_parser("run", help="convert, validate and write a model")
    run.set_defaults(command=commands.run)
    run.add_argument("rules", **packs)  # type: ignore[arg-type]
    run.add_argument("model", metavar="MODEL.onnx")
    run.add_argument("-o", "--output", metavar="OUT", help="the file to write (default: MODEL.tflite)")
    run.add_argument("--target", default="tflite", metavar="NAME", help="a target declared in the rules")
    run.add_argument("--shape", type=_shape, action="append", metavar="INPUT=1,3,224,224", help="pin an input's shape")
    run.add_argument("--dim", type=_dim, action="append", metavar="NAME=1", help="pin a named size")
    run.add_argument("--io-layout", choices=["onnx", "nhwc"], default="onnx", help="nhwc makes images channels-last")
    run.add_argument(
        "--data",
        metavar="PATH",
        help="samples to validate and calibrate on: .npz, .npy, or a folder of those or images",
    )
    run.add_argument("--mean", type=_numbers, default=(), metavar="R,G,B", help="taken from images' 0..1 pixels")
    run.add_argument("--std", type=_numbers, default=(), metavar="R,G,B", help="what they are then divided by")
    run.add_argument("--quantize", choices=QUANTIZATION_MODES, help="int8 and int16x8 are all-integer, and need --data")
    run.add_argument(
        "--min-sqnr", type=_decibels, default=12.0, metavar="DB|off", help="widen the fewest layers that keep this (12)"
    )
    run.add_argument("--io-type", choices=IO_TYPES, help="the type at a quantized model's boundary")
    run.add_argument("--inputs", type=_names, action="extend", metavar="A,B", help="start from these tensors")
    run.add_argument("--outputs", type=_names, action="extend", metavar="C,D", help="end at these tensors")
    run.add_argument("--state", type=_pair, action="append", metavar="IN=OUT", help="feed an output back to an input")
    run.add_argument("--no-fallback", action="store_true", help="refuse a model that the device cannot run whole")
    run.add_argument("--no-validate", action="store_true", help="write the file without comparing it with the source")

    execute = group.add_parser("exec", help="run a converted file on numpy")
    execute.set_defaults(command=commands.execute)
    execute.add_argument("rules", **packs)  # type: ignore[arg-type]
    execute.add_argument("program", metavar="PROGRAM")
    execute.add_argument("--data", metavar="IN.npz", help="one sample or several")
    execute.add_argument("--list", action="store_true", help="print a command sequence, and run nothing")
    execute.add_argument("--reset-every", type=_count, metavar="N", help="zero the state after every N samples")
    execute.add_argument("-o", "--output", metavar="OUT.npz", help="where to save the results")

    check = group.add_parser("check", help="lint rule packs and run their examples")
    check.set_defaults(command=commands.check)
    check.add_argument("rules", **packs)  # type: ignore[arg-type]
    check.add_argument("--op", action="append", metavar="NAME", help="only this converter or rewrite")

    chosen = group.choices.get(argv[0]) if argv else None
    return chosen.parse_intermixed_args(argv[1:]) if chosen else parser.parse_args(argv)
