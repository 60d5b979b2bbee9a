"""Finds values for a model's symbolic sizes that the model is likely to accept."""

from collections.abc import Iterable, Mapping
from itertools import chain

from ..graph import Graph, Size, Undecided, sizes
from ..graph.sizes import Atom

_ROUND_SIZES = [32, 64, 128, 256, 224, 512, 96, 160, 320, 384, 640, 1024, 2048, 4096, 16000]
_LARGEST_TRIED = 3000
_MOST_ELEMENTS = 2**24  # in one input


class SizeSearch:
    def __init__(self, graph: Graph, expectations: Iterable[Size]) -> None:
        self.inputs = graph.inputs
        self.symbols = sizes.symbols_in(size for tensor in graph.inputs for size in tensor.shape)
        inner = {s: None for op in graph.ops for x in op.outputs for s in x.shape if type(s) is Size}
        for op in (op for op in graph.ops if any(x.dtype[0] == "f" for x in op.outputs)):
            # A size that becomes a real number is often divided by.
            if len(op.inputs) == 1 and op.inputs[0] and op.inputs[0].sizes is not None:
                inner |= {s: None for s in op.inputs[0].sizes.flat if type(s) is Size}
        # A condition holds if its size is positive. Those that also depend on data cannot be judged here.
        self._conditions: dict[Atom, list[Size]] = {symbol: [] for symbol in self.symbols}
        for condition in chain(expectations, inner) if self.symbols else ():
            mentioned = sizes.symbols_in([condition])
            for symbol in mentioned if all(symbol in self._conditions for symbol in mentioned) else ():
                self._conditions[symbol].append(condition)

    def is_batch(self, symbol: Atom) -> bool:
        return any(len(x.shape) > 1 and x.shape[0] == sizes.from_atom(symbol) for x in self.inputs)

    def near(self, wish: Mapping[Atom, int], avoiding: Mapping[Atom, int] | None = None) -> dict[Atom, int]:
        """Changes one size at a time, as long as that makes more conditions hold."""
        values = dict(wish)
        for symbol in self.symbols * 2:
            best = self._failures(symbol, values)
            unwanted = (avoiding or {}).get(symbol)
            nearby = range(values[symbol] + 1, values[symbol] + 33)
            candidates = chain(values.copy().values(), nearby, _ROUND_SIZES, range(1, _LARGEST_TRIED))
            for candidate in sorted(dict.fromkeys(candidates), key=lambda x: x == unwanted) if best else ():
                trial = values | {symbol: candidate}
                if (failures := self._failures(symbol, trial, best)) < best and self.is_affordable(trial):
                    values, best = trial, failures
                    if not best:
                        break
        return values

    def smallest(self) -> dict[Atom, int]:
        return self.near(dict.fromkeys(self.symbols, 1))

    def is_affordable(self, values: dict[Atom, int]) -> bool:
        return all(sizes.evaluate(tensor.count, dict(values)) <= _MOST_ELEMENTS for tensor in self.inputs)

    def _failures(self, symbol: Atom, values: dict[Atom, int], enough: int = -1) -> int:
        known, failures = dict(values), 0
        for condition in self._conditions[symbol]:
            try:
                failures += sizes.evaluate(condition, known) <= 0
            except Undecided:
                continue
            if failures == enough:
                break
        return failures
