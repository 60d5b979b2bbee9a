"""What the command line shows: progress, and the summary of a run."""

import re
import sys
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..conversion import Conversion
from ..frontend.graphs import Port
from ..ir import Dim, Size
from ..passes.legalize import Requirement

if TYPE_CHECKING:
    from ..npu.summary import Usage

_QUIET_SECONDS = 1.0
_WIDENED_SHOWN, _FIGURES_SHOWN, _FAMILY = 20, 12, 4
RANDOM_OUTPUT = "depends on random numbers, so it is expected to differ from the source"


def printable(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows the current stage on a terminal, once a run has lasted long enough to need it."""
    stages, done = [""], threading.Event()

    def show() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        from rich.console import Console

        with Console(stderr=True).status(stages[-1]) as status:
            while not done.wait(0.1):
                status.update(stages[-1])

    thread = threading.Thread(target=show, daemon=True)
    if sys.stderr.isatty():
        thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        if thread.is_alive():
            thread.join()


def summary(conversion: Conversion) -> str:
    validation = conversion.validation
    size = f"{conversion.size / 1e6:.1f} MB" if conversion.size >= 1e5 else f"{conversion.size / 1e3:.1f} kB"
    ops = (
        f"{conversion.source_ops} in, {conversion.ops.total()} out, {counted(conversion.transposes, 'transpose')} left"
    )
    others = "".join(f", {file.name}" for file in conversion.files[1:])
    lines = [f"wrote {conversion.path} ({size}){others}", f"  ops     {ops}"]
    if placed := conversion.placement:
        on_device = f"{counted(placed.device_ops, 'op')} in {counted(placed.partitions, 'partition')}"
        lines.append(f"  device  {on_device}, and {counted(len(placed.cpu_ops), 'op')} on the CPU")
        lines += [f"  CPU     {line}" for line in placed.reasons()]
        if (total := placed.device_ops + len(placed.cpu_ops)) != conversion.ops.total():
            counts = f"{counted(total, 'op')} in all, not {conversion.ops.total()}"
            lines.append(f"  placed  {counts}, since they are counted in the device's own ops and axis order")
        if placed.arena:
            lines.append(f"  arena   {placed.arena} bytes, of which at most {placed.live_peak} are live at once")
        lines += _usage_lines(placed.usage) if placed.usage else []
        if vela := placed.vela:
            costs = f"{vela.cycles:,} cycles and {vela.sram / 1024:.0f} KiB of SRAM on {vela.accelerator}"
            lines.append(f"  Vela    {costs}, with {counted(vela.cpu_ops, 'op')} on the CPU")
    lines += _tiling_lines(conversion)
    lines += _signature_lines(conversion)
    if not conversion.signatures:
        lines += [f"  input   {text}" for text in _ports(conversion.inputs)]
        lines += _output_lines(conversion)
    lines += fidelity_lines(conversion.sqnr, conversion.decisions, conversion.kl_divergence)
    lines += [f"  runtime {_runtime(conversion.runtime)}"] if conversion.runtime else []
    lines += [f"  widened {layer}" for layer in conversion.widened[:_WIDENED_SHOWN]]
    if (more := len(conversion.widened) - _WIDENED_SHOWN) > 0:
        lines.append(f"  widened {more} more, which --report lists")
    lines += [f"  note    {note}" for note in conversion.notes]
    stage = " before quantization" if conversion.layer_sqnr else ""
    lines.append(f"validated on {counted(validation.samples, 'sample')}{stage}" if validation else "not validated")
    return printable("\n".join(lines))


def fidelity_lines(sqnr: Mapping[str, float], decisions: Mapping[str, object], kl: float | None = None) -> list[str]:
    """Formats the SQNRs and the decisions. Of very many SQNRs, it shows the first and the lowest."""
    hidden = (
        sorted(list(sqnr)[1:], key=sqnr.__getitem__)[_FIGURES_SHOWN - 1 :] if len(sqnr) > _FIGURES_SHOWN + 1 else []
    )
    lines = [f"  SQNR    {name}: {decibels:.1f} dB" for name, decibels in sqnr.items() if name not in hidden]
    lines += [f"  SQNR    {len(hidden)} more: at least {sqnr[hidden[0]]:.1f} dB"] if hidden else []
    lines += [] if kl is None else [f"  KL      {kl:.3g} nats from the source's next token"]
    return lines + [f"  agree   {name}: {shared}" for name, shared in decisions.items()]


def _runtime(needed: Requirement) -> str:
    litert = f" or LiteRT {needed.release.litert}" if needed.release.litert else ""
    reasons = f", for {', '.join(needed.reasons)}" if needed.reasons else ""
    return f"{needed.release}{litert}, or later{reasons}"


def _signature_lines(conversion: Conversion) -> list[str]:
    """A line for each signature. The caches of a decoder, which its signatures pass on, are listed once."""
    lines, decode = list[str](), conversion.signatures.get("decode")
    written = {port for _, outputs in conversion.signatures.values() for port in outputs}
    caches = dict.fromkeys(port for port in (decode.inputs if decode else ()) if port in written)
    for key, (inputs, outputs) in conversion.signatures.items():
        takes, gives = (", ".join(_ports([x for x in side if x not in caches])) for side in (inputs, outputs))
        lines.append(f"  {key}({takes})" + (f" -> {gives}" if gives else ""))
    updated = decode.outputs if decode else ()  # the others are an encoder's keys and values, which it only reads
    lines += [f"  cache   {text}" for text in _ports([x for x in caches if x in updated])]
    return lines + [f"  encoder {text}" for text in _ports([x for x in caches if x not in updated])]


def _output_lines(conversion: Conversion) -> Iterator[str]:
    validation = None if conversion.sqnr or conversion.decisions else conversion.validation
    worst, random = (validation.worst, validation.random) if validation else ({}, set())
    for text, ports in _grouped(conversion.outputs, apart=random):
        found = [worst[port.name] for port in ports if port.name in worst]
        if ports[0].name in random:
            text += f", {RANDOM_OUTPUT}"
        elif found and not any(x.problem for x in found):
            error, largest = max(x.error for x in found), max(x.scale for x in found)
            text += f", worst error {error:.2g} in values up to {largest:.3g}"
        yield f"  output  {text}"


def _ports(ports: Sequence[Port]) -> list[str]:
    return [text for text, _ in _grouped(ports)]


def _grouped(ports: Sequence[Port], apart: Container[str] = ()) -> Iterator[tuple[str, list[Port]]]:
    """Many ports that differ only in a number, as a decoder's layers do, are given once.

    Those that are named in `apart` are grouped only with each other.
    """
    keys = [(_port(port._replace(name=re.sub(r"\d+", "*", port.name))), port.name in apart) for port in ports]
    families: dict[tuple[str, bool], list[Port]] = {}
    for key, port in zip(keys, ports, strict=True):
        families.setdefault(key, []).append(port)
    for key, port in zip(keys, ports, strict=True):
        if len(family := families[key]) < _FAMILY:
            yield _port(port), [port]
        elif port is family[0]:
            yield f"{len(family)} x {key[0]}", family


def _usage_lines(usage: "Usage") -> Iterator[str]:
    for name, used, capacity, traffic in usage.memories:
        size = f"{used} of {capacity}" if capacity else used
        yield f"  memory  {name}: {size} bytes, with {traffic} bytes of traffic"
    if usage.dma_commands:
        yield f"  DMA     {counted(usage.dma_commands, 'command')} for {usage.dma_bytes} bytes"
    if usage.cycles is not None:
        share = f", {usage.dma_cycles:,} of them for DMA" if usage.dma_cycles else ""
        lacking = f"; the target has no estimate for {', '.join(usage.without_cycles)}" if usage.without_cycles else ""
        yield f"  cycles  about {usage.cycles:,}{share}{lacking}"


def _tiling_lines(conversion: Conversion) -> list[str]:
    if not (tiling := conversion.tiling):
        return []
    if not tiling.chains:
        return [f"  tiles   none, since the {tiling.memory} takes {tiling.arena} bytes without them"]
    more = (tiling.multiplications - tiling.untiled_multiplications) / max(tiling.untiled_multiplications, 1)
    cost = f"{abs(more):.1%} {'fewer' if more < 0 else 'more'} multiplications"
    lines = [f"  tiles   take the {tiling.memory} from {tiling.untiled_arena} to {tiling.arena} bytes, with {cost}"]
    for nodes, ops, shape, grid in tiling.chains:
        ends = " to ".join(dict.fromkeys(nodes[:1] + nodes[-1:])) or "the boundary"
        tiles = " by ".join(str(count) for count in grid if count > 1)
        axes = " and ".join(f"axis {axis}" for axis, count in enumerate(grid) if count > 1)
        lines.append(f"  chain   {ends}: {counted(ops, 'op')} in {tiles} tiles, along {axes} of {list(shape)}")
    return lines


def _port(port: Port) -> str:
    sizes = (str(size) if len(str(size)) <= 24 or _is_symbol(size) else "?" for size in port.shape or ())
    parameters = "" if port.scale is None else f", scale {port.scale:.9g}, zero point {port.zero_point}"
    return f"{port.name}: {port.dtype}[{', '.join(sizes)}]{parameters}".replace("\n", "\\n")


def _is_symbol(size: Dim) -> bool:
    """Such a size is given in full, since `--dim` takes its name."""
    return isinstance(size, Size) and size.atom is not None and size.atom.kind == "symbol"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
