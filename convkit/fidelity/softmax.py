"""Scores an output that ends in a softmax over many classes by its logits as well.

The exponential leaves the probabilities' SQNR to the few largest of them, so it scatters by many decibels around that
of the logits. A network must not be widened or refused just because it got the softmax that an app would apply anyway.
"""

import numpy as np

from ..ir import Array, Graph, QParams, Tensor
from ..language import OpTable
from .sqnr import Error, Signal

BEFORE_SOFTMAX = " (before its softmax)"  # the end of the figure's name
_FEWEST_CLASSES = 100


def final_logits(graph: Graph, table: OpTable) -> dict[str, Tensor]:
    """The operand of the softmax that gives an output, by the name of its figure."""
    found = {name + BEFORE_SOFTMAX: logits_of(x, table) for name, x in graph.named_outputs.items()}
    return {name: x for name, x in found.items() if x}


def logits_of(output: Tensor, table: OpTable) -> Tensor | None:
    x = output
    while (op := x.producer) and len(output.shape) < 4 and x.shape[-1:] == output.shape[-1:]:
        spec = table[op.kind]
        if "along_last_axis" in spec.traits and (grid := (spec.quantized.fixed_scale or {}).get("i8")):
            gives_probabilities = QParams("i8", *grid).range[0] == 0
            is_long = isinstance(x.shape[-1], int) and x.shape[-1] >= _FEWEST_CLASSES
            return op.first_input if gives_probabilities and is_long and op.first_input.producer else None
        is_cast = "unary" in spec.traits and spec.sets_result_type
        if not ("aliases" in spec.traits or spec.quantized.converts or is_cast):
            break
        x = op.first_input
    return None


class Logits:
    """The source's logits are the logarithms of its probabilities, but for an offset in each row that has no effect."""

    def __init__(self, of_logits: Signal, of_probabilities: Signal) -> None:
        self._signals, self._errors = (of_logits, of_probabilities), (list[Error](), list[Error]())

    def add(self, logits: Array, got: Array, want: Array, is_copy: bool) -> None:
        """`got` and `want` are the probabilities of the program and of the source."""
        if logits.size != want.size or not want.size:
            return
        logits, is_known = logits.reshape(want.shape).astype(np.float32), want >= np.finfo(want.dtype).tiny
        with np.errstate(all="ignore"):
            powers = np.exp(logits - logits.max(-1, keepdims=True))
            pairs = [
                (_centred(logits, is_known), _centred(np.log(want, dtype=np.float32), is_known)),
                (got, powers / powers.sum(-1, keepdims=True)),
            ]
        for signal, errors, (ours, theirs) in zip(self._signals, self._errors, pairs, strict=True):
            errors += filter(None, [signal.error(ours, theirs)])
            if not is_copy:
                signal.add(theirs)

    def figure(self) -> float | None:
        """The SQNR of the logits, or that of the program's softmax on its own logits if that is lower."""
        figures = [signal.sqnr(errors) for signal, errors in zip(self._signals, self._errors, strict=True) if errors]
        return min(figures, default=None)


def _centred(rows: Array, is_known: Array) -> Array:
    known = np.where(is_known, rows, 0)
    return np.where(is_known, known - known.sum(-1, keepdims=True) / is_known.sum(-1, keepdims=True), 0)
