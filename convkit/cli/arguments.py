"""The commands and their options."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..options import IO_LAYOUTS, IO_TYPES, QUANTIZATION_MODES
from . import authoring, benchmarks, commands

Add = Callable[..., object]  # adds an argument to a command


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, _, shape = text.rpartition("=")
    shape = shape.strip("[]() ")
    parts = [part.strip() for part in re.split("[,x]" if re.fullmatch(r"\d+(x\d+)+", shape) else ",", shape) if part]
    if not name or not all(part.isdecimal() or re.fullmatch(r"[^\W\d][\w.]*", part) for part in parts):
        raise argparse.ArgumentTypeError(f"`{text}` should look like image=1,3,224,224 or image=batch,3,224,224")
    return name, [int(part) if part.isdecimal() else part for part in parts]


def _dim(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"`{text}` should look like batch=1, or length=32,128")
    return name, list(map(int, sizes.split(",")))


def _divergence(text: str) -> float | None:
    if not re.fullmatch(r"off|\d*\.?\d+(e-?\d+)?", text := text.lower().strip()):
        raise argparse.ArgumentTypeError(f"`{text}` should be a number like 0.1, or off")
    return None if text == "off" else float(text)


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


def _report(text: str) -> Path:
    if Path(text).suffix.lower() not in (".json", ".html"):
        raise argparse.ArgumentTypeError(f"`{text}` should end in .json or .html")
    return Path(text)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="convkit", description="Converts ONNX models to TFLite, and validates them.")
    group = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, function: Callable[[argparse.Namespace], int], purpose: str) -> Add:
        own = group.add_parser(name, help=purpose, description=purpose)
        own.set_defaults(command=function)
        if function not in (authoring.init, benchmarks.bench):
            own.add_argument(
                "rules", nargs="*", metavar="RULES", help="rule packs to load, in order (default: the built-in rules)"
            )
        return own.add_argument

    add = command("run", commands.run, "convert, validate and write a model")
    _conversion_options(add)
    add("-o", "--output", metavar="OUT", help="the file to write, or its folder (default: MODEL.tflite)")
    add("--report", type=_report, action="append", metavar="FILE", help="also write a .json or an .html report")
    add("--no-validate", action="store_true", help="write the file without comparing it with the source")

    add = command("exec", commands.execute, "run a converted file on convkit's numpy executor")
    _program_argument(add)
    _signature_option(add)
    add("--data", metavar="IN.npz", help="the inputs to run on: one sample or several")
    _pixel_options(add)
    add("--list", action="store_true", help="print a command sequence instead of running it")
    add("--reset-every", type=_count, metavar="N", help="zero the state after every N samples")
    add("-o", "--output", metavar="OUT.npz", help="where to save the results")

    add = command("verify", commands.verify, "compare any .tflite or a command sequence with its source")
    _source_options(add)
    _program_argument(add)
    _signature_option(add)
    add("--runtime", choices=["numpy", "litert"], default="numpy", help="what runs the program (default: numpy)")

    add = command("bench", benchmarks.bench, "time .tflite files in LiteRT, side by side")
    add("programs", nargs="+", metavar="PROGRAM", help="the .tflite files to time")
    _signature_option(add)
    add("--threads", type=_count, default=1, metavar="N", help="the number of XNNPACK threads (default: 1)")
    add("--seconds", type=float, default=2.0, metavar="S", help="how long each file runs (default: 2)")
    add("--shape", type=_shape, action="append", metavar="INPUT=1,128", help="the shape to use for a dynamic input")
    add("--data", metavar="PATH", help="run on the first of these samples instead of random inputs")

    add = command("init", authoring.init, "start a rule pack")
    add("folder", metavar="DIR", help="the folder for the new pack")

    add = command("check", authoring.check, "lint rule packs and run their examples")
    add("--op", action="append", metavar="NAME", help="check only this converter or rewrite")
    add("--fuzz", type=_count, metavar="N", help="also test each rule on up to N random nodes")
    add("--seed", type=int, default=0, help="the random seed for --fuzz (default: 0)")

    add = command("explain", authoring.explain, "show which rule converted each node, and which ops it became")
    _conversion_options(add)
    add("--node", action="append", metavar="NAME", help="show only the nodes with this name or op type, in full")

    add = command("ops", authoring.ops, "list the ops that the rules convert and can emit")
    add("--target", metavar="NAME", help="list only this target's ops")
    add("--op", action="append", metavar="NAME", help="show one ONNX op, TFLite op or macro in full")

    chosen = group.choices.get(argv[0]) if argv else None
    return chosen.parse_intermixed_args(argv[1:]) if chosen else parser.parse_args(argv)


def _program_argument(add: Add) -> None:
    add("program", metavar="PROGRAM", help="a .tflite file, or a command sequence (.npu.json)")


def _signature_option(add: Add) -> None:
    add("--signature", metavar="KEY", help="the signature to run, if the file has several")


def _pixel_options(add: Add) -> None:
    add("--mean", type=_numbers, default=(), metavar="R,G,B", help="subtract this from pixels scaled to 0..1")
    add("--std", type=_numbers, default=(), metavar="R,G,B", help="divide the pixels by this, after --mean")
    add("--bgr", action="store_true", help="the model expects BGR images; give --mean and --std in that order")


def _source_options(add: Add) -> None:
    add("model", metavar="MODEL.onnx", help="the source model")
    add("--shape", type=_shape, action="append", metavar="INPUT=1,3,224,224", help="fix an input's shape")
    add(
        "--dim",
        type=_dim,
        action="append",
        metavar="NAME=1",
        help="fix a named dimension; with `run`, NAME=32,128 writes one signature for each size",
    )
    samples = "samples for calibration and validation: .npz, .npy, a folder of those or of images, or a text file"
    add("--data", metavar="PATH", help=samples)
    add("--pixels", action="store_true", help="the file takes uint8 RGB images, channels-last, and normalises them")
    _pixel_options(add)
    add("--softmax", action="store_true", help="the file turns the model's logits into probabilities")
    add("--softmax-on", type=_names, action="extend", metavar="C,D", help="like --softmax, for these outputs only")
    least = "the lowest SQNR allowed in a quantized model's outputs (default: 12, or 20 for --quantize auto)"
    add("--min-sqnr", type=_decibels, default=argparse.SUPPRESS, metavar="DB|off", help=least)
    add("--tokenizer", metavar="DIR", help="the folder with tokenizer.json (default: the model's)")
    most = "the highest KL divergence allowed for a quantized decoder (default: 0.25, or 0.05 for --quantize auto)"
    add("--max-kl", type=_divergence, default=argparse.SUPPRESS, metavar="KL|off", help=most)


def _conversion_options(add: Add) -> None:
    _source_options(add)
    add("--target", default="tflite", metavar="NAME", help="the runtime or device to convert for (default: tflite)")
    add("--oldest-runtime", metavar="VERSION", help="the oldest runtime that must run the file: 2.14, litert-1.4")
    add("--io-layout", choices=IO_LAYOUTS, help="nhwc makes images channels-last (default: onnx, unless --pixels)")
    add("--labels", metavar="FILE", help="the names of the classes, for the file's metadata")
    add("--trust-data", action="store_true", help="calibrate on samples that seem all alike or on the wrong scale")
    add("--quantize", choices=QUANTIZATION_MODES, help="auto is the fastest on a CPU; int8 and int16x8 are all-integer")
    add("--io-type", choices=IO_TYPES, help="the inputs' and outputs' type; float is float32, even for float16 models")
    add("--inputs", type=_names, action="extend", metavar="A,B", help="cut the model: use these tensors as inputs")
    add("--outputs", type=_names, action="extend", metavar="C,D", help="cut the model: use these tensors as outputs")
    add("--state", type=_pair, action="append", metavar="IN=OUT", help="keep output OUT as the next run's input IN")
    add("--context", type=_count, metavar="N", help="give a decoder a KV cache of N positions, updated in place")
    add("--no-fallback", action="store_true", help="fail if any op would fall back from the device to the CPU")
    add("--max-arena", metavar="BYTES", help="tile layers so that the tensor arena fits this size: 800k, 512KiB")
    add("--fixed-nms", action="store_true", help="pad NonMaxSuppression to a fixed size, and add its count")
    add("--int32", action="store_true", help="make int64 inputs and outputs int32, for a device that lacks int64")
    add("--float32", action="store_true", help="compute float64 as float32, even where that changes results")
    add("--compile", action="store_true", help="for Ethos-U: run Vela too, and write MODEL_vela.tflite")
    add("--vela", default="", metavar="OPTIONS", help="like --compile, and pass these options to Vela")
    add("--c-source", action="store_true", help="for micro: write MODEL.h too, with the resolver and arena size")
