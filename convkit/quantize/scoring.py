"""Finds the tensors whose SQNR stands for the outputs."""

from collections.abc import Iterator
from typing import NamedTuple

from ..graph import Op, Tensor
from .calibration import Extremes
from .network import Network

_APART = 8  # parts of an output whose ranges differ by this factor cannot share a scale


class Scoring(NamedTuple):
    figures: dict[str, list[Tensor]]  # each is that of the worst of its tensors
    assembly: set[Op]  # the ops that only put together parts that are scored apart

    @property
    def tensors(self) -> set[Tensor]:
        return {tensor for tensors in self.figures.values() for tensor in tensors}


def scoring(network: Network, extremes: Extremes) -> Scoring:
    figures, assembly = dict[str, list[Tensor]](), set[Op]()
    chosen = network.computed_from(network.choices)
    for name, output in zip(network.graph.output_names, network.graph.outputs, strict=True):
        if output.dtype != "f32" or output in chosen:  # a label has no SQNR, but what it is decided from has
            for op in _decisions(network, output):
                figures.setdefault(f"{name} (before {op.origin.node})", []).extend(network.activations(op))
        if output.dtype == "f32" and not output.is_constant:
            parts, ops = _parts(network, output)
            spans = [high - low for low, high in map(extremes.span, parts)]
            if max(spans) > _APART * min(spans):
                figures |= {f"{name} (part {i} of {len(parts)})": [part] for i, part in enumerate(parts, 1)}
                assembly.update(ops)
            else:
                figures[f"{name} (given the same choices)" if output in chosen else name] = [output]
    return Scoring(figures, assembly)


def _parts(network: Network, output: Tensor) -> tuple[list[Tensor], list[Op]]:
    """The tensors that an output is merely put together from, and the ops that do it."""
    op = output.producer
    if op is None or not network.has(op, "moves_data") or len(op.outputs) > 1:
        return [output], []
    inner = [_parts(network, x) if len(network.readers[x]) == 1 else ([x], []) for x in network.activations(op)]
    parts = list(dict.fromkeys(part for found, _ in inner for part in found))
    return (parts, [op, *(x for _, ops in inner for x in ops)]) if len(parts) > 1 else ([output], [])


def _decisions(network: Network, output: Tensor) -> Iterator[Op]:
    """The ops that turn floats into the other values that `output` depends on."""
    needed: set[Tensor | None] = {output}
    for op in reversed(network.graph.ops):
        if not needed.isdisjoint(op.outputs) and not network.reads_sizes(op):
            needed.update(op.inputs)
            if network.data.intersection(network.activations(op)) and any(x.dtype != "f32" for x in op.outputs):
                yield op
