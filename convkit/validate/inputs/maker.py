"""Makes up seeded, plausible inputs that the source model accepts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from ...builder import Workspace
from ...frontend.doubles import has_doubles
from ...ir import INTEGER_LIMITS, Array, Graph, sizes
from ...ir.sizes import Atom
from ...language.specs.ops import any_has
from ...samples.reading import Sample
from ..oracle.onnx_runtime import NoAnswer, Unanswerable
from ..oracle.oracle import Oracle
from .size_search import SizeSearch
from .splits import Aim, Splits
from .values import FURTHER_STYLES, STYLES, ValueMaker

# Pairs of a batch size and another size, most telling first.
_PREFERRED_SIZES = [(1, 32), (2, 64), (1, 96), (1, 128), (1, 224), (1, 256), (1, 512), (2, 8), (1, 4), (2, 2), (1, 1)]
_PREFERRED_SIZES += [(9, 9), (32, 32)]  # a first axis that is no batch may have to be long
_LAST_RESORTS = (1024, 4096, 16000, 48000)  # as audio needs; attention that long would fill the memory
_MOST_TOTALS = 4
_MOST_AXES_APART = 16  # the search is quadratic, and a language model's cache has hundreds
_FEW_ELEMENTS = 2**11
_FEW_OPS = 200
_CHEAP_RUN = 2**20  # elements that the ops read

_FEW_RESULTS, _CHEAP_SAMPLES, _COSTLY_SAMPLES = 256, 24, 7
_SPLIT_ROWS, _MOST_SPLIT_RUNS = 512, 32  # to reach the leaves of trees, in one batch or in several
_FIRST_FURTHER_TURN = 8  # turns seed the values


class InputMaker:
    """Makes up samples: tries sizes and styles of values until the source runs and gives useful results."""

    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        """`graph` is the freshly lowered one, whose inputs are still as the source has them."""
        self.search = SizeSearch(graph, workspace.sizes.expectations)
        self.ports = dict(zip(graph.input_names, graph.inputs, strict=True))
        self._wanted = 2 if self.search.symbols or any(op.subgraphs for op in graph.ops) else 1
        self._is_tiny = _is_tiny(graph, workspace)
        shares_names = len(self.search.symbols) < len(self.search.first_of) <= _MOST_AXES_APART
        self._apart = SizeSearch(graph, workspace.sizes.expectations, by_name=False) if shares_names else None
        follows_declared = workspace.sizes.declared or workspace.sizes.follows_declared_ranks
        self._declared = list(graph.outputs) if follows_declared else []
        self._first: dict[Atom, int] = {}
        self._splits: Splits | None = None
        self._latest: tuple[object, dict[str, Array]] = None, {}
        # On large values the source's own rounding would look like a fault.
        self._has_small_floats = any(
            x.declared == "f16" or "float" in (x.declared or "") for op in graph.ops for x in op.outputs
        )
        self._reads = (
            [x.count for op in graph.all_ops() for x in op.inputs if x] if _is_small(graph, workspace) else None
        )
        self._values = ValueMaker(graph, workspace, knows_thresholds=self._reads is not None)

    def first_feeds(self) -> dict[str, Array]:
        """The inputs that `samples` will try first."""
        return self._feeds(next(self._sizes([])), STYLES[0], 0)

    def samples(self, oracle: Oracle) -> list[Sample]:
        """Samples with the source's results: two if the model has open sizes or branches, and more if it is tiny."""
        if (splits := Splits(oracle.model, self.first_feeds())).columns:
            self._splits, self._latest = splits, (None, {})
        samples = oracle.with_fallback(lambda: self._accepted(oracle))
        # A file with float32 inputs cannot be given a double right at a split. `right_at_splits` is for those.
        return samples + self._at_splits(oracle, "between" if self._splits and has_doubles(oracle.model) else "at")

    def right_at_splits(self, oracle: Oracle) -> list[Sample]:
        """Samples at the trees' splits and next to them, in all the digits of each input. Call `samples` first."""
        return self._at_splits(oracle, "at")

    def with_missing_values(self, oracle: Oracle) -> list[Sample]:
        """Samples with NaN where a tree or an imputer takes it. Call `samples` first."""
        return self._at_splits(oracle, "missing")

    def _at_splits(self, oracle: Oracle, aim: Aim) -> list[Sample]:
        if self._splits is None:
            return []
        batches = dict.fromkeys(filter(self.search.is_batch, self.search.symbols), _SPLIT_ROWS)
        values, samples, rows = self.search.near(self._first | batches), [], 0
        for turn in range(_MOST_SPLIT_RUNS):
            feeds = self._splits.aimed(self._feeds(values, "varied", turn), aim, np.random.default_rng(turn))
            with suppress(NoAnswer):
                samples.append(Sample(feeds, oracle.run(feeds)))
            rows += max(len(x) if x.ndim > 1 else 1 for x in feeds.values())
            if rows >= _SPLIT_ROWS:
                break
        return [sample for sample in samples if _finite_share(sample) == 1]

    def probes(self, oracle: Oracle) -> list[Sample]:
        """Stress inputs, at other sizes and at the values where models break. Call `samples` first."""
        trials = []
        if self._apart:
            wish = {s: size + i * (1 if size < 32 else 32) for i, (s, size) in enumerate(self._first.items())}
            values = self._apart.near(wish, tries_all=False) if self._apart.is_affordable(wish) else self._first
            if values != self.search.completed(values):
                trials.append((values, "varied"))
        if self._is_cheap(self._first) and not self._has_small_floats:
            trials += [(self._first, style) for style in self._values.probes]
        samples = [sample._replace(is_probe=True) for sample in self.with_missing_values(oracle)]
        for turn, (values, style) in enumerate(trials):
            with suppress(NoAnswer):
                samples.append(self._best(oracle, values, turn, [style])._replace(is_probe=True))
        return [sample for sample in samples if _finite_share(sample) == 1]

    def further(self, oracle: Oracle, first: Sample) -> list[Sample]:
        """More plausible samples, since a few values say little about an SQNR. Call `samples` first."""
        is_cheap = self._is_cheap(self._first)
        has_few_results = sum(x.size for x in first.expected.values()) < _FEW_RESULTS
        if not self.ports or not (is_cheap or has_few_results):
            return []
        count = _CHEAP_SAMPLES if is_cheap else _COSTLY_SAMPLES
        samples = []
        for turn in range(_FIRST_FURTHER_TURN, _FIRST_FURTHER_TURN + count):
            with suppress(NoAnswer):
                samples.append(self._best(oracle, self._first, turn, STYLES))
        return [sample for sample in samples if _finite_share(sample) == 1]

    def _is_cheap(self, values: dict[Atom, int]) -> bool:
        known = dict(values)
        return self._reads is not None and sum(sizes.evaluate(count, known, 8) for count in self._reads) <= _CHEAP_RUN

    def _accepted(self, oracle: Oracle) -> list[Sample]:
        samples: list[Sample] = []
        first_refusal = None
        for values in self._sizes(samples):
            try:
                samples.append(self._best(oracle, values, len(samples), STYLES))
                self._first = values if len(samples) == 1 else self._first
            except NoAnswer as refusal:
                first_refusal = first_refusal or refusal
                if isinstance(refusal, Unanswerable):  # each try may take long, and other sizes would not help
                    break
            if len(samples) == self._wanted:
                break
        if not samples and first_refusal:
            raise first_refusal
        if not (self._is_tiny and samples and self.ports):
            return samples
        for turn, style in enumerate(FURTHER_STYLES, 2):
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
        for wish in self._preferred_sizes(accepted) if symbols else [{}] * self._wanted:
            values = self.search.near(wish, seen[0] if seen else None)
            if seen == [values]:  # the conditions come from the rules, which may be what is wrong
                values = self.search.completed(wish)
            if values not in seen or not symbols:
                seen.append(values)
                yield values

    def _preferred_sizes(self, accepted: list[Sample]) -> Iterator[dict[Atom, int]]:
        symbols = self.search.symbols
        others = [symbol for symbol in symbols if not self.search.is_batch(symbol)]
        # Sizes that differ show swapped axes; later turns make them equal, which more models accept.
        plain = [
            dict.fromkeys(symbols, batch) | {s: size + 32 if i % 2 and turn < 2 else size for i, s in enumerate(others)}
            for turn, (batch, size) in enumerate(_PREFERRED_SIZES)
        ]
        yield from plain[:2]
        # One size may have to cover the others, as a mask covers the past and the new tokens.
        if len(others) > 2:
            for wish, total in product(plain[1::-1], others[:_MOST_TOTALS]):
                yield wish | {total: sum(wish[symbol] for symbol in others if symbol is not total)}
        yield from plain[2:]
        # A size that is declared as 0 may have to be just that.
        if not accepted:
            yield from (plain[-3] | dict.fromkeys(empty, 0) for empty in [symbols, *zip(symbols)][:4])
        long = [dict.fromkeys(symbols, 1) | dict.fromkeys(others, size) for size in _LAST_RESORTS]
        if not accepted:
            yield from filter(self.search.is_affordable, long)

    def _check_declared(self, results: dict[str, Array]) -> None:
        for tensor, (name, result) in zip(self._declared, results.items(), strict=False):
            pairs = zip(tensor.shape, result.shape, strict=False)
            if result.ndim != len(tensor.shape) or any(type(size) is int and size != n for size, n in pairs):
                raise NoAnswer(f"`{name}` has the shape {list(result.shape)}, and not the one that the model declares")

    def _feeds(self, values: dict[Atom, int], style: str, turn: int) -> dict[str, Array]:
        """Makes up inputs. A repeated call gives the very same arrays, which the oracle may have run ahead on."""
        if self._latest[0] != (values, style, turn):
            random = np.random.default_rng(turn)
            feeds = {name: self._values.array(x, values, style, turn, random) for name, x in self.ports.items()}
            feeds = self._splits.aimed(feeds, "between", random) if self._splits and style == "varied" else feeds
            self._latest = (dict(values), style, turn), feeds
        return self._latest[1]

    def _with_declared_shapes(self, oracle: Oracle, feeds: dict[str, Array]) -> dict[str, Array]:
        """A list of integers may be the shape that an output declares. Empty if no input is such a list."""
        outputs = (x.type.tensor_type.shape.dim for x in oracle.model.proto.graph.output)
        shapes = {(len(dims),): [dim.dim_value or -1 for dim in dims] for dims in outputs}
        lists = {name: x for name, x in feeds.items() if x.dtype.kind == "i" and x.itemsize >= 4 and x.shape in shapes}
        return feeds | {name: np.array(shapes[x.shape], x.dtype) for name, x in lists.items()} if lists else {}

    def _best(self, oracle: Oracle, values: dict[Atom, int], turn: int, styles: Sequence[str]) -> Sample:
        """The first style of values that gives finite and varied results, or else the one that comes nearest."""
        tried: list[tuple[float, Sample]] = []
        refusal = None
        has_integers = any(tensor.dtype in INTEGER_LIMITS for tensor in self.ports.values())
        for style in styles:
            feeds = self._feeds(values, style, turn)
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
        if not tried and (feeds := self._with_declared_shapes(oracle, self._feeds(values, styles[0], turn))):
            with suppress(NoAnswer):
                return Sample(feeds, oracle.run(feeds))
        if not tried:
            raise refusal or NoAnswer()
        return max(tried, key=lambda entry: entry[0])[1]


def _worth(sample: Sample) -> float:
    """The share of finite results; less if they are empty or all alike, where another try costs little."""
    is_dull = all(x.size == 0 or (x.size > 1 and (x == x.flat[0]).all()) for x in sample.expected.values())
    return _finite_share(sample) * (0.9 if is_dull and _has_few_elements(sample) else 1)


def _finite_share(sample: Sample) -> float:
    return min((float(_is_finite(x).mean()) for x in sample.expected.values() if x.size), default=1.0)


def _is_finite(x: Array) -> Array:
    """A wide integer's least value is what a NaN or an overflow becomes in a cast, on x86."""
    if x.dtype.kind == "i" and x.dtype.itemsize >= 4:
        return np.asarray(x != np.iinfo(x.dtype).min)
    return np.isfinite(x) if x.dtype.kind == "f" else np.array(True)


def _has_few_elements(sample: Sample) -> bool:
    return sum(x.size for x in sample.feeds.values()) <= _FEW_ELEMENTS


def _is_small(graph: Graph, workspace: Workspace) -> bool:
    """Whether to try stress inputs. Not on a quantized model, since inputs beyond its range tell nothing."""
    return len(graph.ops) <= _FEW_OPS and not any_has("marks_grid", graph.ops, workspace.rules.ops)


def _is_tiny(graph: Graph, workspace: Workspace) -> bool:
    constants = (int(x.count) for op in graph.all_ops() for x in op.inputs if x and x.is_constant)
    return _is_small(graph, workspace) and sum(constants) <= _FEW_ELEMENTS
