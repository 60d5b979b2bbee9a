"""Vela's estimates for the image models, and TFLite Micro's arena and results, also in tiles."""

import re
import subprocess
import sys
from pathlib import Path

import fetch
import numpy as np
from measuring import pinned_shapes, print_heading, print_row, scratch

CLASSIFIERS = ["efficientnet_b0", "mobilenetv2", "mobilenetv3", "resnet18"]
# Millions of cycles and KiB of SRAM on ethos-u55-128, for the better of onnx2tf's and litert-quantizer's int8 files.
PEERS = {
    "efficientnet_b0": (25.76, 2354),
    "mobilenetv2": (7.63, 1474),
    "mobilenetv3": (10.34, 983),
    "resnet18": (22.36, 1038),
    "yolov8n": (21.87, 2301),
}
_IN_MICRO = """
import sys
import numpy as np
from tflite_micro.python.tflite_micro import runtime
micro = runtime.Interpreter.from_file(sys.argv[1], arena_size=int(sys.argv[2]))
micro.print_allocations()
if sys.argv[3:]:
    micro.set_input(np.load(sys.argv[3]), 0)
    micro.invoke()
    np.save(sys.argv[3], micro.get_output(0))
"""


def add_arguments(parser):
    parser.add_argument("--tool", choices=["vela", "micro", "tiling"], help="only this one")
    parser.add_argument("--mode", choices=["float", "int8", "int16x8"], help="only this form of each model")


def converted(model, file, mode, **options):
    """One sample is enough, since neither cycles nor memory depend on the ranges."""
    import convkit

    shapes = {name: list(map(int, shape.split(","))) for name, shape in pinned_shapes(model).items()}
    options |= {} if mode == "float" else {"quantize": mode, "min_sqnr": None, "io_type": mode.removesuffix("x8")}
    return convkit.convert(model, file, shapes=shapes, data=model.with_suffix(".npz"), **options)


def in_micro(file, arena, *array):
    """The bytes of the arena that Micro uses. Its report goes to the process's own error stream."""
    run = subprocess.run([sys.executable, "-c", _IN_MICRO, file, str(arena), *array], capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return int(re.search(r"allocation total (\d+)", run.stderr)[1])


def vela_row(model, file, mode):
    vela = converted(model, file, mode, target="ethos-u55", io_layout="nhwc", compile=True).placement.vela
    cycles, sram = PEERS[model.stem] if mode == "int8" else (np.nan, np.nan)
    return vela.cpu_ops, (vela.cycles / 1e6, cycles), (vela.sram / 1024, sram)


def micro_row(model, file, mode):
    import convkit

    conversion = converted(model, file, mode, target="micro")
    (port,), arena, array = conversion.inputs, conversion.placement.arena, file.with_suffix(".npy")
    x = np.load(model.with_suffix(".npz"))[port.name]
    x = x if mode == "float" else np.clip(np.rint(x / port.scale) + port.zero_point, -128, 127).astype(np.int8)
    np.save(array, x)
    planned = in_micro(file, arena, array)
    (want,) = convkit.run_program(file, {port.name: x})[0].values()
    error = np.abs(np.load(array) - want.astype(np.float64)).max()
    file.write_bytes(file.read_bytes().replace(b"OfflineMemoryAllocation", b"OfflineMemoryAllocatio_"))
    return f"{error:.2g}", planned, in_micro(file, 2 * arena), arena


def tiling_row(model, file, mode):
    """The untiled arena, and then the figures at 800 kB and at the least size."""
    import convkit

    def arena_and_result(conversion):
        (port,), array = conversion.inputs, file.with_suffix(".npy")
        x = np.load(model.with_suffix(".npz"))[port.name]
        np.save(array, np.clip(np.rint(x / port.scale) + port.zero_point, -128, 127).astype(np.int8))
        return in_micro(file, conversion.placement.arena, array), np.load(array)

    untiled, want = arena_and_result(converted(model, file, mode, target="micro", validate=False))
    try:
        converted(model, file, mode, target="micro", validate=False, max_arena=1)
    except convkit.UnsupportedError as refusal:
        least = int(re.search(r"--max-arena (\d+)", str(refusal))[1])
    cells = []
    for budget in (800_000, least):
        if budget < least:
            cells += ["refused", ""]
            continue
        conversion = converted(model, file, mode, target="micro", max_arena=budget)
        (used, got), tiling = arena_and_result(conversion), conversion.tiling
        if not np.array_equal(got, want):
            sys.exit(f"{model.stem} gives other results in an arena of {budget} bytes")
        cells += [used, f"{tiling.multiplications / tiling.untiled_multiplications - 1:.1%}"]
    return untiled, *cells[:2], least, *cells[2:]


def run(options):
    tables = {
        "vela": (vela_row, PEERS, ["int8", "int16x8"], ["CPU ops", "M cycles / peer", "SRAM KiB / peer"]),
        "micro": (
            micro_row,
            [*CLASSIFIERS, "wakeword_embedding"],
            ["float", "int8"],
            ["Largest difference", "Arena", "With Micro's planner", "kArenaSize"],
        ),
        "tiling": (
            tiling_row,
            CLASSIFIERS,
            ["int8"],
            ["Untiled", "Used at 800k", "More multiplications", "Least size", "Used there", "More multiplications"],
        ),
    }
    for tool in [options.tool] if options.tool else tables:
        row, names, modes, columns = tables[tool]
        print_heading(tool.title(), ["Model", "Form", *columns])
        for model in (model for model in fetch.models(options) if model.stem in names):
            for mode in (mode for mode in modes if options.mode in (None, mode)):
                with scratch() as folder:
                    print_row(model.stem, mode, *row(model, Path(folder, "model.tflite"), mode))
