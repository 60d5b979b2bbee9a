"""Refuses a model that needs its float64, by running it beside its float32 twin on values with many digits."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from ..errors import UnsupportedError
from ..formats.onnx_doubles import double_constants, with_float32
from ..formats.onnx_graphs import cut, reads
from ..formats.onnx_reader import Model
from ..formats.samples import Sample
from ..graph import INTEGER_LIMITS, NUMPY_TYPES, Array, Graph, Tensor, sizes
from ..language import OpTable
from ..language.table import any_has
from ..passes import Lowered
from .compare import END_TO_END, compare
from .onnx_runtime import NoAnswer
from .oracle import Oracle, described
from .size_search import SizeSearch

_TIMESTAMP = 1_700_000_000  # seconds since 1970
_READING, _LONG_SIGNAL = 60, 2**17  # as an exponent, 60 still fits float32
_WHOLE_IN_FLOAT32 = 2**24
_CLOSE_CALLS = 1e-3  # the share of values that may round the other way, as between any two runtimes
_DRAWS, _MOST_INPUTS, _MOST_CONSTANTS = 4, 8, 4
_SMALL_SIZES, _LARGE_SIZES = 500, 1500

Trial = tuple[str, Mapping[str, Array]]  # a description, and the inputs


def check_doubles(model: Model, lowered: Lowered, samples: list[Sample], table: OpTable) -> None:
    if not any_has("random", lowered.graph.all_ops(), table):  # or else the two would differ by their draws
        _compare(model, (("on the samples", sample.feeds) for sample in samples), is_strict=True)
        _compare(model, _with_many_digits(model, lowered.graph, samples[0].feeds, table))
    _check_sizes(model, lowered)


def _compare(model: Model, trials: Iterator[Trial], is_strict: bool = False) -> None:
    """Unless `is_strict`, a result beyond the range of float32 is taken to show that the inputs are implausible."""
    wide, narrow = Oracle(model), Oracle(with_float32(model))
    for case, feeds in trials:
        with suppress(NoAnswer):
            wanted, got = wide.run(feeds), narrow.run(feeds)
            for name, want in ((name, x) for name, x in wanted.items() if isinstance(x, np.ndarray)):
                difference = compare(got[name].astype(want.dtype), want, END_TO_END)
                problem = str(difference) if difference.share_outside > _CLOSE_CALLS else ""
                if is_strict and not problem and (np.isinf(got[name]) & np.isfinite(want)).any():
                    problem = "it overflows"
                if problem:
                    raise UnsupportedError(
                        f"the model computes in float64, and TFLite in float32, which changes `{name}` {case}: "
                        f"{problem}\n  pass --float32 to accept that, or do this part of the model outside it"
                    )


def _with_many_digits(model: Model, graph: Graph, feeds: Mapping[str, Array], table: OpTable) -> Iterator[Trial]:
    doubles = [name for name, x in graph.named_inputs.items() if x.dtype == "f64"]
    yield "for inputs of 0", {**feeds, **{name: np.zeros_like(feeds[name]) for name in doubles}}
    constants = [x.item() for x in double_constants(model) if x.size == 1 and _WHOLE_IN_FLOAT32 < abs(x) < 2**53]
    yield from _with_offsets(graph, feeds, table)
    large = [name for name, x in graph.named_inputs.items() if _may_be_large(x, graph, table)]
    groups = dict.fromkeys([tuple(large), tuple(x for x in large if x in doubles), *zip(large[:_MOST_INPUTS])])
    random = np.random.default_rng(0)
    for group in filter(None, groups):
        for centre in [_TIMESTAMP] * _DRAWS + constants[:_MOST_CONSTANTS]:
            near = {name: np.asarray(centre + random.uniform(-100, 100, feeds[name].shape)) for name in group}
            with np.errstate(invalid="ignore"):
                changed = {name: x.astype(feeds[name].dtype) for name, x in near.items()}
            yield (
                f"when `{'`, `'.join(group)}` holds values near {centre:.3g}, such as timestamps",
                {**feeds, **changed},
            )


def _with_offsets(graph: Graph, feeds: Mapping[str, Array], table: OpTable) -> Iterator[Trial]:
    """Readings that vary little, whose squares cancel in a variance, and whose running sum grows large."""
    random, search = np.random.default_rng(0), SizeSearch(graph, ())
    shapes = [{name: x.shape for name, x in feeds.items()}]
    if search.symbols and any_has("accumulates", graph.ops, table):
        known = search.with_elements(_LONG_SIGNAL)
        shapes += [{name: tuple(sizes.evaluate(n, known) for n in x.shape) for name, x in graph.named_inputs.items()}]
    for shape in shapes:
        changed = {
            name: np.asarray(random.normal(_READING, 0.25, shape[name]), x.dtype)
            if x.dtype.kind == "f"
            else np.resize(x, shape[name])
            for name, x in feeds.items()
        }
        yield f"for values near {_READING}, {max((x.size for x in changed.values()), default=0)} of them", changed


def _may_be_large(start: Tensor, graph: Graph, table: OpTable) -> bool:
    """Whether an input can hold a timestamp. Logits and queries cannot, nor the length of a loop or a tensor."""
    if start.dtype != "f64" and INTEGER_LIMITS.get(start.dtype, (0, 0))[1] < _TIMESTAMP:
        return False
    reached: set[Tensor | None] = {start}
    copies = set(reached)
    for op in (op for op in graph.ops if not reached.isdisjoint(op.inputs)):
        spec = table[op.kind]
        is_size = any(x in reached and spec.operands[name] == "i32" for name, x in spec.named(op.inputs))
        is_range = "repeats" in spec.traits and "moves_data" not in spec.traits
        if "loops" in spec.traits or ((is_size or is_range) and any(x.has_open_size for x in op.outputs)):
            return False
        if not copies.isdisjoint(op.inputs):
            if spec.traits & {"along_last_axis", "multiplies_matrices"}:
                return False
            is_cast = "unary" in spec.traits and "dtype" in spec.entry
            copies.update(op.outputs if is_cast or "moves_data" in spec.traits else ())
        reached.update(op.outputs)
    return True


def _check_sizes(model: Model, lowered: Lowered) -> None:
    """Runs the nodes that turn sizes into floats and back, such as `ceil(n * 16000 / 44100)`, at many sizes."""
    search = SizeSearch(lowered.graph, ())
    tensors = {name: x for step in lowered.steps for name, x in zip(step.node.output, step.outputs, strict=True)}
    known = {name: x for name, x in tensors.items() if isinstance(x, Tensor) and (x.is_constant or x.sizes is not None)}
    given = {name: x for name, x in known.items() if x.sizes is not None and _is_of_inputs(x, search)}
    weights = {x.name for x in model.proto.graph.initializer} | {name for name, x in known.items() if x.is_constant}
    starts: dict[str, set[str]] = {name: {name} for name in given} | {name: set() for name in weights}
    ends = []
    for node, _, results in lowered.steps:
        is_small = all(isinstance(x, Tensor) and not x.has_open_size for x in results)
        if is_small and starts.keys().isdisjoint(node.output) and all(name in starts for name in reads(node)):
            starts |= {name: set().union(*(starts[read] for read in reads(node))) for name in node.output}
            ends += [name for name in node.output if starts[name] and tensors[name].dtype in INTEGER_LIMITS]
    if not ends:
        return
    inputs = sorted(set().union(*(starts[name] for name in ends)))

    def feeds(values: dict[sizes.Atom, int]) -> dict[str, Array]:
        evaluated = np.vectorize(lambda size: sizes.evaluate(size, dict(values)), [object])
        return {name: evaluated(given[name].sizes).astype(NUMPY_TYPES[given[name].dtype]) for name in inputs}

    small = (dict.fromkeys(search.first_of, size) for size in range(1, _SMALL_SIZES))
    large = map(search.with_elements, np.geomspace(_SMALL_SIZES, 2**22, _LARGE_SIZES))
    part = cut(model, inputs, ends)
    del part.proto.graph.input[:]
    part.proto.graph.input.extend(described(name, x) for name, x in feeds(search.smallest()).items())
    _compare(part, ((f"at the size {max(values.values())}", feeds(values)) for values in (*small, *large)))


def _is_of_inputs(tensor: Tensor, search: SizeSearch) -> bool:
    return tensor.sizes is not None and all(x in search.first_of for x in sizes.symbols_in(tensor.sizes.flat))
