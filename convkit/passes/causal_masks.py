"""Replaces a decoder's own attention masks by the rules' causal mask, which attention can be rewritten around.

Each exporter spells its masks in another way. But they depend only on the position and the number of tokens, so they
are computed here for every position, and recognised by their values.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..builder import Workspace
from ..builder.editor import GraphEditor
from ..errors import ExecutionError
from ..execute import prepared
from ..ir import Array, Graph, Tensor
from .dataflow import Dataflow
from .legalize import decompose_all

_ROWS_AT_ONCE = 128


class _Band(NamedTuple):
    """A mask that shows each query its own key and those before it, up to `window` in all."""

    seen: Array
    hidden: Array | None  # None if it has one value throughout
    window: int

    @classmethod
    def of(cls, last_rows: Array) -> "_Band":
        """Guessed from the mask of the last queries in a full cache."""
        seen, others = last_rows.flat[-1], last_rows[last_rows != last_rows.flat[-1]]
        row = last_rows.reshape(-1, last_rows.shape[-1])[-1]
        window = 0 if row[0] == seen else np.count_nonzero(row == seen)
        return cls(np.asarray(seen), np.asarray(others[0]) if others.size else None, int(window))

    def describes(self, mask: Array, start: int, length: int) -> bool:
        if mask.shape[-1] != start + length:
            return False
        if self.hidden is None:
            return bool((mask == self.seen).all())
        own, keys = np.arange(start, start + length)[:, None], np.arange(start + length)
        is_seen = (keys <= own) & (keys > own - (self.window or len(keys)))
        return mask.size == is_seen.size and bool((mask == np.where(is_seen, self.seen, self.hidden)).all())


def recognise_causal_masks(graph: Graph, workspace: Workspace) -> None:
    """The graph's first two inputs are the tokens and their positions."""
    flow, (tokens, positions, *others) = Dataflow(graph, workspace.rules.ops), graph.inputs
    reads = [op for op in graph.ops if flow.has(op, "reads_cache") and op.first_input.producer]
    if not reads:
        return
    filled, context = (x.shape[reads[0].options["axis"]] for x in (reads[0].outputs[0], reads[0].first_input))
    from_data = flow.computed_from([tokens, *others]) | {tokens, *others}
    read = (x for op in graph.ops if op.outputs[0] in from_data for x in op.inputs if x and x not in from_data)
    masks = [x for x in dict.fromkeys(read) if x.shape and x.shape[-1] == filled]
    part, _ = Graph([tokens, positions], masks, graph.ops).copy()
    part.prune()
    decompose_all(part, workspace)
    try:
        bands = dict(_bands(part, masks, int(context)))
    except ExecutionError:  # validation will tell why
        return
    editor = GraphEditor(graph, workspace)
    for op in editor.visit():
        editor.keep(op)
        for mask in (x for x in op.outputs if x in bands):
            seen, hidden, window = bands[mask]
            values = (None if x is None else workspace.constant(x) for x in (seen, hidden))
            new = editor.builder.call("causal_mask", filled, tokens.shape[1], window, *values, list(mask.shape))
            editor.redirect(mask, new)
    editor.commit()
    graph.prune()


def _bands(part: Graph, masks: list[Tensor], context: int) -> Iterator[tuple[Tensor, _Band]]:
    """`part` computes the masks from the tokens and their positions."""
    run, fixed = prepared(part, None), part.inputs[1].shape[0]
    length = fixed if isinstance(fixed, int) else min(_ROWS_AT_ONCE, context)

    def at(start: int, length: int) -> list[Array]:
        return run([np.zeros((1, length), np.int32), np.arange(start, start + length, dtype=np.int32)])

    bands = dict(enumerate(map(_Band.of, at(context - length, length))))
    trials = [(min(start, context - length), length) for start in range(0, context, length)]
    for trial in [*trials, (0, 1), (context // 2, 1), (context - 1, 1)]:
        arrays = at(*trial) if bands else []
        bands = {i: band for i, band in bands.items() if band.describes(arrays[i], *trial)}
    return ((masks[i], band) for i, band in bands.items())
