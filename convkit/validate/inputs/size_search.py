"""Finds values for a model's symbolic sizes that the model is likely to accept."""

from collections.abc import Iterable, Mapping
from itertools import chain

from ...ir import Graph, Size, Undecided, sizes
from ...ir.sizes import Atom

_ROUND_SIZES = [32, 64, 128, 256, 224, 512, 96, 160, 320, 384, 640, 1024, 2048, 4096, 16000]
_LARGEST_TRIED = 3000
_NEARBY = 33  # how far a short scan of sizes goes
_MOST_ELEMENTS = 2**24  # in one input


class SizeSearch:
    def __init__(self, graph: Graph, expectations: Iterable[Size], by_name: bool = True) -> None:
        """With `by_name`, axes that share a name get one size, and the first of them stands for all."""
        self.inputs = graph.inputs
        firsts: dict[object, Atom] = {}
        every = sizes.symbols_in(size for tensor in graph.inputs for size in tensor.shape)
        self.first_of = {symbol: firsts.setdefault(symbol.name if by_name else symbol, symbol) for symbol in every}
        self.symbols = list(firsts.values())
        self._conditions: dict[Atom, list[Size]] = {symbol: [] for symbol in self.symbols}
        if not self.symbols:
            return
        inner = {s: None for op in graph.ops for x in op.outputs for s in x.shape if type(s) is Size}
        for op in (op for op in graph.ops if any(x.dtype[0] == "f" for x in op.outputs)):
            # A size that becomes a real number is often divided by.
            if len(op.inputs) == 1 and op.inputs[0] and op.inputs[0].sizes is not None:
                inner |= {s: None for s in op.inputs[0].sizes.flat if type(s) is Size}
        # A condition holds if its size is positive. Those that also depend on data cannot be judged here.
        for condition in chain(expectations, inner):
            mentioned = sizes.symbols_in([condition])
            if all(symbol in self.first_of for symbol in mentioned):
                for first in {self.first_of[symbol] for symbol in mentioned}:
                    self._conditions[first].append(condition)

    def completed(self, values: Mapping[Atom, int]) -> dict[Atom, int]:
        return {symbol: values[first] for symbol, first in self.first_of.items()}

    def is_batch(self, symbol: Atom) -> bool:
        batches = [x.shape[0] for x in self.inputs if len(x.shape) > 1]
        return all(sizes.from_atom(other) in batches for other, first in self.first_of.items() if first is symbol)

    def near(
        self, wish: Mapping[Atom, int], avoiding: Mapping[Atom, int] | None = None, tries_all: bool = True
    ) -> dict[Atom, int]:
        """Sizes near `wish` that meet the most conditions, found by changing one at a time."""
        values = dict(wish)
        for symbol in self.symbols * 2:
            if not (best := self._failures(symbol, values)):
                continue
            unwanted = (avoiding or {}).get(symbol)
            nearby = range(values[symbol] + 1, values[symbol] + _NEARBY)
            from_one = range(1, _LARGEST_TRIED if tries_all else _NEARBY)
            candidates = chain(values.copy().values(), nearby, _ROUND_SIZES, from_one)
            for candidate in sorted(dict.fromkeys(candidates), key=lambda x: x == unwanted):
                trial = values | {symbol: candidate}
                if (failures := self._failures(symbol, trial, best)) < best and self.is_affordable(trial):
                    values, best = trial, failures
                    if not best:
                        break
        return self.completed(values)

    def smallest(self) -> dict[Atom, int]:
        return self.near(dict.fromkeys(self.symbols, 1))

    def with_elements(self, count: int) -> dict[Atom, int]:
        """Sizes that give the largest input about that many elements, beside its fixed axes and a batch of 1."""
        long = [symbol for symbol in self.symbols if not self.is_batch(symbol)] or self.symbols
        axes = max(sum(self.first_of[s] in long for s in sizes.symbols_in(x.shape)) for x in self.inputs)
        return self.completed(dict.fromkeys(self.symbols, 1) | dict.fromkeys(long, int(count ** (1 / axes))))

    def is_affordable(self, values: dict[Atom, int]) -> bool:
        return all(sizes.evaluate(tensor.count, self.completed(values)) <= _MOST_ELEMENTS for tensor in self.inputs)

    def _failures(self, symbol: Atom, values: dict[Atom, int], enough: int = -1) -> int:
        known, failures = self.completed(values), 0
        for condition in self._conditions[symbol]:
            try:
                failures += sizes.evaluate(condition, known) <= 0
            except Undecided:
                continue
            if failures == enough:
                break
        return failures
