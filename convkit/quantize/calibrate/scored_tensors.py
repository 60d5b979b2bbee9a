"""Finds the tensors whose SQNR stands for the outputs."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from ...fidelity import Signal
from ...fidelity.softmax import logits_of
from ...ir import Op, Tensor
from ..network import Network
from .observer import MinMaxObserver

NewSignal: TypeAlias = Callable[[str, bool], Signal]  # from an output's name, and whether it holds probabilities
_APART = 8  # parts of an output whose ranges differ by this factor cannot share a scale


def signals_for(network: Network, signal: NewSignal) -> dict[Tensor, Signal]:
    """Makes an empty `Signal` for each float output, and for each tensor that a decision is made from."""
    inner = {x: signal("", x in network.probabilities) for tensors in inner_figures(network).values() for x in tensors}
    outputs = {name: x for name, x in network.graph.named_outputs.items() if x in network.signal}
    logits = {name: x for name, output in outputs.items() if (x := scored_logits(network, output))}
    inner |= {x: signal("", False) for x in logits.values()}
    return inner | {x: signal(name, False) for name, x in outputs.items() if name not in logits}


def scored_logits(network: Network, output: Tensor) -> Tensor | None:
    """The logits that stand for an output of probabilities, if its softmax has 16 bits and so adds no noise."""
    logits = logits_of(output, network.table)
    readers = network.readers[logits] if logits else ()
    return logits if any(network.holds(op, network.form(op).wide_when) for op in readers) else None


def inner_figures(network: Network) -> dict[str, list[Tensor]]:
    """The figures that the outputs alone cannot give. Each is that of the worst of its tensors."""
    figures, chosen = dict[str, list[Tensor]](), network.computed_from(network.choices)
    for name, output in network.graph.named_outputs.items():
        if output in chosen or output not in network.signal:
            for op in _decisions(network, output):  # a label has no SQNR, but what it is decided from has
                scores = [x for x in network.activations(op) if x in network.signal]
                figures.setdefault(f"{name} (before {op.origin.node})", []).extend(scores)
        if output in chosen and output in network.signal:
            figures[f"{name} (given the same choices)"] = [output]
    return figures


def _decisions(network: Network, output: Tensor) -> Iterator[Op]:
    """The ops that turn floats into the other values that `output` depends on."""
    needed: set[Tensor | None] = {output}
    for op in reversed(network.ops):
        if not needed.isdisjoint(op.outputs) and not network.reads_sizes(op):
            needed.update(op.inputs, *(part.outputs for part in op.subgraphs))
            decides = not op.subgraphs and all(x in network.choices or x not in network.signal for x in op.outputs)
            if decides and not network.signal.isdisjoint(op.inputs):
                yield op


def output_joining_ops(network: Network, observer: MinMaxObserver) -> set[Op]:
    """The ops that only put an output together from parts that cannot share a scale, such as boxes and scores."""
    found = set[Op]()
    for output in (x for x in network.graph.outputs if x.dtype == "f32" and not x.is_constant):
        parts, ops = _parts(network, output)
        spans = [high - low for low, high in map(observer.min_max, parts)]
        found.update(ops if max(spans) > _APART * min(spans) else ())
    return found


def _parts(network: Network, output: Tensor) -> tuple[list[Tensor], list[Op]]:
    """The tensors that an output is merely put together from, and the ops that do it."""
    op = output.producer
    if op is None or not network.has(op, "moves_data") or len(op.outputs) > 1:
        return [output], []
    inner = [_parts(network, x) if len(network.readers[x]) == 1 else ([x], []) for x in network.activations(op)]
    parts = list(dict.fromkeys(part for found, _ in inner for part in found))
    return (parts, [op, *(x for _, ops in inner for x in ops)]) if len(parts) > 1 else ([output], [])
