"""The order of all passes: for float and quantized models, with or without a device."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from ..compilation import Compilation, Purpose
from ..language.specs.stages import FINISH, NARROW, RESTRUCTURE, TUNE
from . import steps


class Pass(NamedTuple):
    run: Callable[[Compilation], None]
    when: Callable[[Compilation], object] = lambda compilation: True
    per_graph: bool = False  # a run of such passes takes the main graph, and then each branch and loop body


def _has_device(compilation: Compilation) -> bool:
    return compilation.options.target.is_device


def _tile(compilation: Compilation) -> None:
    from .tiling import tile

    tile(compilation, lambda trial: compile(trial, _PLANNING))


# Tiling tries its plans on these, so that it goes by the very arena that the files will have.
_PLANNING = (
    Pass(steps.repair_final_edges, when=lambda c: _has_device(c) and c.purpose is not Purpose.FLOAT_REFERENCE),
    Pass(steps.use_device_arithmetic, when=lambda c: c.options.target.quantize.arithmetic),
    Pass(steps.place, when=lambda c: _has_device(c) and c.purpose is Purpose.RESULT),
    Pass(steps.finalize_for_tflite, when=lambda c: c.writes_tflite),
    Pass(steps.plan_micro_arena, when=lambda c: c.writes_tflite and c.options.target.plans_memory),
)
SCHEDULE = (
    Pass(steps.make_ports_float32, when=lambda c: c.options.float32_ports),
    Pass(steps.make_channels_last, when=lambda c: c.options.channels_last),
    Pass(steps.treat_bytes_as_floats, when=lambda c: any(x.dtype == "u8" for x in c.graph.inputs)),
    Pass(steps.prepare_optimisation),
    Pass(steps.update_cache_in_place, when=lambda c: c.options.context),
    Pass(steps.simplify, per_graph=True),
    Pass(steps.attend_in_blocks, when=lambda c: c.options.context and not c.is_subgraph, per_graph=True),
    Pass(steps.fit_to_device, when=lambda c: _has_device(c) and not c.is_subgraph, per_graph=True),
    Pass(steps.legalize_for_runtime, when=lambda c: not _has_device(c) or c.is_subgraph, per_graph=True),
    Pass(steps.late_rewrites(FINISH, with_integers=True), per_graph=True),
    Pass(steps.late_rewrites(RESTRUCTURE), per_graph=True),
    Pass(steps.late_rewrites(NARROW), per_graph=True),
    Pass(steps.late_rewrites(TUNE), per_graph=True),
    Pass(steps.legalize_for_oldest_runtime, per_graph=True),
    Pass(steps.fit_subgraphs_and_edges, when=_has_device),
    Pass(steps.quantize, when=lambda c: c.quantization),
    Pass(steps.restore_byte_inputs, when=lambda c: c.byte_inputs),
    Pass(_tile, when=lambda c: c.options.limits_memory and c.purpose is Purpose.RESULT and c.backends),
    *_PLANNING,
    Pass(steps.write_files),
)
_QUANTIZATION = [each.run for each in SCHEDULE].index(steps.quantize)
BEFORE_QUANTIZATION, AFTER_QUANTIZATION = SCHEDULE[:_QUANTIZATION], SCHEDULE[_QUANTIZATION + 1 :]


def compile(compilation: Compilation, passes: Sequence[Pass] = SCHEDULE) -> None:
    """Takes a lowered graph to its files."""
    for per_graph, run in groupby(passes, key=lambda each: each.per_graph):
        group = list(run)
        parts = steps.each_graph(compilation) if per_graph else [compilation]
        for part in parts:
            for each in group:
                if each.when(part):
                    each.run(part)
