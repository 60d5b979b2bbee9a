"""Makes up seeded, plausible inputs that the source model accepts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from ..formats.samples import Sample
from ..graph import INTEGER_LIMITS, NUMPY_TYPES, Array, Dim, Graph, Op, Tensor, sizes
from ..graph.sizes import Atom
from ..language.table import any_has
from ..passes import Builder, Workspace, field_of
from .normalization import Normalization
from .onnx_runtime import NoAnswer, Unanswerable
from .oracle import Oracle
from .size_search import SizeSearch

# Pairs of a batch size and another size, most telling first.
_WISHES = [(1, 32), (2, 64), (1, 96), (1, 128), (1, 224), (1, 256), (1, 512), (2, 8), (1, 4), (2, 2), (1, 1)]
_WISHES += [(9, 9), (32, 32)]  # a first axis that is no batch may have to be long
_LAST_RESORTS = (1024, 4096, 16000, 48000)  # as audio needs; attention that long would fill the memory
_MOST_TOTALS = 4
_FEW_ELEMENTS = 2**11
_FEW_OPS = 200
_LARGEST_THRESHOLD = 1e9  # beyond this it tests for overflow
_CHEAP_RUN = 2**20  # elements that the ops read
_STYLES = ("varied", "positive", "small", "large", "ones", "zeros")
_FURTHER_STYLES = ("varied", "positive", "faint")  # for a tiny model, whose few values reach few of its cases
_PROBES = ("saturating", "pixels", "thresholds", "steps")


@dataclass
class _Uses:
    """What the graph does with an input before it is anything but an integer."""

    limits: list[Dim] = field(default_factory=list)
    compared_with: list[Any] = field(default_factory=list)
    is_mask: bool = False


class InputMaker:
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        """`graph` is the freshly lowered one, whose inputs are still as the source has them."""
        self.search = SizeSearch(graph, workspace.expectations)
        self.ports = dict(zip(graph.input_names, graph.inputs, strict=True))
        self._wanted = 2 if self.search.symbols or any(op.subgraphs for op in graph.ops) else 1
        self._is_tiny = _is_tiny(graph, workspace)
        self._apart = SizeSearch(graph, workspace.expectations, by_name=False) if self.search.has_namesakes else None
        self._declared = list(graph.outputs) if workspace.declared_sizes else []
        self._first: dict[Atom, int] = {}
        self._reads = (
            [x.count for op in graph.all_ops() for x in op.inputs if x] if _is_small(graph, workspace) else None
        )
        telling = [x for x in graph.inputs if x.dtype in INTEGER_LIMITS or x.count == 1 or self._reads is not None]
        readers: dict[Tensor | None, list[Op]] = {}
        for op in graph.ops if telling else ():
            for tensor in op.inputs:
                readers.setdefault(tensor, []).append(op)
        self._uses = {tensor: _uses_of(tensor, readers, Builder(workspace)) for tensor in telling}
        self._normalizations = {
            x: Normalization(graph, x, workspace.rules.ops) for x in graph.inputs if x.dtype[0] == "f"
        }

    def samples(self, oracle: Oracle) -> list[Sample]:
        """Samples with the source's results: two if the model has open sizes or branches, and more if it is tiny."""
        try:
            return self._accepted(oracle)
        except NoAnswer as error:
            if oracle.is_stepwise or isinstance(error, Unanswerable):
                raise
        oracle.is_stepwise = True  # ONNX Runtime may have a kernel that turns down these attributes
        return self._accepted(oracle)

    def probes(self, oracle: Oracle) -> list[Sample]:
        """After `samples`, some that are less plausible: at other sizes, and at the values where models break."""
        trials = []
        if self._apart:
            wish = {s: size + i * (1 if size < 32 else 32) for i, (s, size) in enumerate(self._first.items())}
            values = self._apart.near(wish) if self._apart.is_affordable(wish) else self._first
            trials += [(values, "varied")] * (values != self.search.completed(values))
        if self._normalizations and self._is_cheap(self._first):
            trials += [(self._first, style) for style in _PROBES + ("noise",) * any(self._normalizations.values())]
        samples = []
        for turn, (values, style) in enumerate(trials):
            with suppress(NoAnswer):
                samples.append(self._best(oracle, values, turn, [style])._replace(is_probe=True))
        return [sample for sample in samples if _finite_share(sample) == 1]

    def _is_cheap(self, values: dict[Atom, int]) -> bool:
        known = dict(values)
        return self._reads is not None and sum(sizes.evaluate(count, known, 8) for count in self._reads) <= _CHEAP_RUN

    def _accepted(self, oracle: Oracle) -> list[Sample]:
        samples: list[Sample] = []
        first_refusal = None
        for values in self._sizes(samples):
            try:
                samples.append(self._best(oracle, values, len(samples), _STYLES))
                self._first = values if len(samples) == 1 else self._first
            except NoAnswer as refusal:
                first_refusal = first_refusal or refusal
                if isinstance(refusal, Unanswerable):  # each try may take long, and other sizes would not help
                    break
            if len(samples) == self._wanted:
                break
        if not samples and first_refusal:
            raise first_refusal
        for turn, style in enumerate(_FURTHER_STYLES if self._is_tiny and samples and self.ports else (), 2):
            with suppress(NoAnswer):
                if (cheap := self._cheap_sizes(self._first, 2**turn)) is not None:
                    samples += [x for x in [self._best(oracle, cheap, turn, [style])] if _worth(x) == 1]
        return samples

    def _cheap_sizes(self, accepted: dict[Atom, int], size: int) -> dict[Atom, int] | None:
        """The accepted sizes if they give few elements, or else small ones, at which the edges matter most."""
        small = {s: 1 if self.search.is_batch(s) else size + i % 2 for i, s in enumerate(self.search.symbols)}
        for values in (accepted, self.search.near(small)):
            if sum(sizes.evaluate(x.count, dict(values)) for x in self.ports.values()) <= _FEW_ELEMENTS:
                return values
        return None

    def _sizes(self, accepted: list[Sample]) -> Iterator[dict[Atom, int]]:
        seen: list[dict[Atom, int]] = []
        symbols = self.search.symbols
        for wish in self._wishes(accepted) if symbols else [{}] * self._wanted:
            values = self.search.near(wish, seen[0] if seen else None)
            if seen == [values]:  # the conditions come from the rules, which may be what is wrong
                values = self.search.completed(wish)
            if values not in seen or not symbols:
                seen.append(values)
                yield values

    def _wishes(self, accepted: list[Sample]) -> Iterator[dict[Atom, int]]:
        symbols = self.search.symbols
        others = [symbol for symbol in symbols if not self.search.is_batch(symbol)]
        # Sizes that differ show swapped axes; later turns make them equal, which more models accept.
        plain = [
            dict.fromkeys(symbols, batch) | {s: size + 32 * (i % 2) * (turn < 2) for i, s in enumerate(others)}
            for turn, (batch, size) in enumerate(_WISHES)
        ]
        yield from plain[:2]
        # One size may have to cover the others, as a mask covers the past and the new tokens.
        for wish, total in product(plain[1::-1], others[:_MOST_TOTALS] if len(others) > 2 else ()):
            yield wish | {total: sum(wish[symbol] for symbol in others if symbol is not total)}
        yield from plain[2:]
        # A size that is declared as 0 may have to be just that.
        yield from () if accepted else (plain[-3] | dict.fromkeys(empty, 0) for empty in [symbols, *zip(symbols)][:4])
        long = [dict.fromkeys(symbols, 1) | dict.fromkeys(others, size) for size in _LAST_RESORTS]
        yield from filter(self.search.is_affordable, () if accepted else long)

    def _check_declared(self, results: dict[str, Array]) -> None:
        for tensor, (name, result) in zip(self._declared, results.items(), strict=False):
            if any(type(size) is int and size != n for size, n in zip(tensor.shape, result.shape, strict=False)):
                raise NoAnswer(f"`{name}` has the shape {list(result.shape)}, and not the one that the model declares")

    def _best(self, oracle: Oracle, values: dict[Atom, int], turn: int, styles: Sequence[str]) -> Sample:
        """The first style of values that gives finite and lively results, or else the one that comes nearest."""
        tried: list[tuple[float, Sample]] = []
        refusal = None
        has_integers = any(tensor.dtype in INTEGER_LIMITS for tensor in self.ports.values())
        for style in styles:
            random = np.random.default_rng(turn)
            feeds = {name: self._array(x, values, style, turn, random) for name, x in self.ports.items()}
            try:
                self._check_declared(results := oracle.run(feeds))
            except NoAnswer as error:
                refusal = refusal or error
                if style == "positive" and (not has_integers or isinstance(error, Unanswerable)):
                    break
                continue
            tried.append((_worth(sample := Sample(feeds, results)), sample))
            if tried[-1][0] == 1 or style == "large":
                break
        if not tried:
            raise refusal or NoAnswer()
        return max(tried, key=lambda entry: entry[0])[1]

    def _array(self, tensor: Tensor, values: dict[Atom, int], style: str, turn: int, random: Any) -> Array:
        shape = tuple(sizes.evaluate(size, dict(values)) for size in tensor.shape)
        dtype, uses = NUMPY_TYPES[tensor.dtype], self._uses.get(tensor, _Uses())
        if style in (*_PROBES, "noise") and dtype.kind == "f":
            return np.asarray(self._probe(tensor, shape, style, random), dtype)
        style = style if style in (*_STYLES, *_FURTHER_STYLES) else "varied"
        if style in ("ones", "zeros"):
            return np.full(shape, style == "ones", dtype)
        if tensor.count == 1 and style == "varied" and (uses.compared_with or dtype.kind == "b"):
            first = (uses.compared_with or [1])[0]
            choices = list(dict.fromkeys([*uses.compared_with, first + 1, first - 1])) if dtype.kind != "b" else [1, 0]
            return np.asarray(np.full(shape, choices[turn % len(choices)]).astype(dtype))
        if dtype.kind == "f":
            if style in ("varied", "faint"):
                noise = np.asarray(random.standard_normal(shape, np.float32) * (0.02 if style == "faint" else 1))
                with np.errstate(over="ignore"):
                    return np.asarray(self._expected(tensor, noise), dtype)
            low, width = (1.1, 2.0) if style == "large" else (0.05, 0.9)
            return np.asarray(low + width * random.random(shape, np.float32), dtype)
        if dtype.kind == "b" or (uses.is_mask and shape and not uses.limits and dtype.itemsize > 2):
            mask = np.asarray(random.random(shape) < 0.75, dtype)
            mask[(..., slice(1))[: 1 + bool(shape)]] = 1  # a row with nothing in it is not plausible
            return mask
        limit = min((sizes.evaluate(limit, dict(values), 2) for limit in uses.limits), default=None)
        if style == "varied" and limit:
            return np.asarray(random.integers(0, min(limit, INTEGER_LIMITS[tensor.dtype][1]), shape), dtype)
        if style == "varied" and dtype.itemsize == 1:
            return np.asarray(random.integers(*INTEGER_LIMITS[tensor.dtype], shape, endpoint=True), dtype)
        signs = random.choice([1, 1, -1], shape) if style == "varied" and dtype.kind == "i" and shape else 1
        low, high = {"small": (0, 2), "large": (1, 3)}.get(style, (1, 10))
        return np.asarray(random.integers(low, high, shape) * signs, dtype)

    def _expected(self, tensor: Tensor, normalized: Array) -> Array:
        normalization = self._normalizations[tensor]
        return normalization.undone(normalized) if normalization else normalized

    def _probe(self, tensor: Tensor, shape: tuple[int, ...], style: str, random: Any) -> Any:
        noise = np.asarray(random.standard_normal(shape, np.float32))
        if style == "pixels":
            return random.integers(0, 256, shape)
        if style == "thresholds":
            thresholds = [x for x in self._uses[tensor].compared_with if abs(x) < _LARGEST_THRESHOLD]
            return random.choice([*thresholds * 2, -1, 0, 0.5, 1, 2, 3], shape)
        if style == "steps":  # runs of equal values, as in a mask
            return (np.arange(noise.size) * 5 // max(noise.size, 1) % 2).reshape(shape)
        return self._expected(tensor, 30 * noise) if style == "saturating" else noise


def _worth(sample: Sample) -> float:
    """The share of finite results; less if they are empty or all alike, where another try costs little."""
    is_dull = all(x.size == 0 or (x.size > 1 and (x == x.flat[0]).all()) for x in sample.expected.values())
    return _finite_share(sample) * (0.9 if is_dull and _has_few_elements(sample) else 1)


def _finite_share(sample: Sample) -> float:
    results = (x for x in sample.expected.values() if x.dtype.kind == "f" and x.size)
    return min((float(np.isfinite(x).mean()) for x in results), default=1.0)


def _has_few_elements(sample: Sample) -> bool:
    return sum(x.size for x in sample.feeds.values()) <= _FEW_ELEMENTS


def _is_small(graph: Graph, workspace: Workspace) -> bool:
    """A quantized model never is: off its range, inputs tell nothing about it."""
    return len(graph.ops) <= _FEW_OPS and not any_has("marks_grid", graph.ops, workspace.rules.ops)


def _is_tiny(graph: Graph, workspace: Workspace) -> bool:
    constants = (int(x.count) for op in graph.all_ops() for x in op.inputs if x and x.is_constant)
    return _is_small(graph, workspace) and sum(constants) <= _FEW_ELEMENTS


def _uses_of(start: Tensor, readers: dict[Tensor | None, list[Op]], builder: Builder) -> _Uses:
    uses, seen, pending = _Uses(), {start}, [start]
    while pending:
        tensor = pending.pop()
        for op in readers.get(tensor, ()):
            spec = builder.workspace.rules.ops[op.kind]
            if "index_limit" in spec.entry and op.inputs[list(spec.operands).index("indices")] is tensor:
                uses.limits.append(field_of(builder, op, "index_limit"))
            elif "compares" in spec.traits:
                uses.compared_with += [x.data.item() for x in op.inputs if x and x.is_constant and x.count == 1]
            elif "value" not in spec.entry and not op.subgraphs:
                for output in (output for output in op.outputs if output not in seen):
                    seen.add(output)
                    if output.dtype == "bool" or (output.dtype in INTEGER_LIMITS) != (start.dtype in INTEGER_LIMITS):
                        uses.is_mask = True
                    else:
                        pending.append(output)
    return uses
