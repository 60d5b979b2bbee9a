"""Refuses a model that needs its float64, by running it beside a float32 copy on values with many digits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np

from ..errors import ExecutionError, UnsupportedError
from ..execute import execute
from ..frontend.class_labels import is_classical
from ..frontend.doubles import double_constants, with_float32
from ..frontend.graphs import reads
from ..frontend.reader import Model
from ..ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Graph, Tensor, sizes
from ..language import OpTable
from ..language.specs.ops import any_has
from ..lowering import Lowered
from ..samples.reading import Sample
from .compare import END_TO_END, FLOOR, compare
from .inputs.size_search import SizeSearch
from .inputs.values import with_floats
from .oracle.onnx_runtime import NoAnswer
from .oracle.oracle import Oracle, cut_for

_TIMESTAMP = 1_700_000_000  # seconds since 1970
_READING = 60  # as an exponent, this still fits float32
_LONG_SIGNAL, _LONG_PRODUCT = 2**19, 2**8
_WHOLE_IN_FLOAT32 = 2**24
_CLOSE_CALLS = 1e-3  # the share of values that may round the other way, as between any two runtimes
_VARIATION_LOST = 1e-2  # the share of an output's variation that float32 may turn into noise
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32  # to measure that on
_DRAWS, _MOST_INPUTS, _MOST_CONSTANTS = 4, 8, 4
_SMALL_SIZES, _LARGE_SIZES = 500, 1500
_AT_SPLITS = "for inputs at the splits of its trees"

Trial = tuple[str, Mapping[str, Array]]  # a description, and the inputs
Excuse = Callable[[Mapping[str, Array], str, Array], bool]  # given the inputs, an output's name and the source's value


def check_doubles(
    model: Model, lowered: Lowered, samples: list[Sample], at_splits: list[Sample], table: OpTable, rounds_inputs: bool
) -> None:
    """`rounds_inputs` says that the file will take the samples as float32."""
    if not any_has("random", lowered.graph.all_ops(), table):  # or else the two would differ by their draws
        oracles = _both_widths(model)
        # Converted trees compare doubles exactly, so they may be right where the float32 copy is not.
        excuse = partial(_is_kept, lowered.graph, table) if is_classical(model) else None
        trials = (("on the samples", sample.feeds) for sample in samples)
        _compare(*oracles, trials, None if rounds_inputs else excuse, is_strict=True)
        _compare(*oracles, ((_AT_SPLITS, sample.feeds) for sample in at_splits), excuse)
        _compare(*oracles, _with_many_digits(model, lowered.graph, samples[0].feeds, table), excuse)
        _check_variation(*oracles, [sample.feeds for sample in samples[:_MOST_SAMPLES]])
    _check_sizes(model, lowered)


def _both_widths(model: Model) -> tuple[Oracle, Oracle]:
    return Oracle(model), Oracle(with_float32(model))


def _is_kept(graph: Graph, table: OpTable, feeds: Mapping[str, Array], name: str, want: Array) -> bool:
    """Whether the converted graph gives the source's output."""
    try:
        got = execute(graph, [feeds[x] for x in graph.input_names], table)[graph.output_names.index(name)]
    except ExecutionError:
        return False
    return not (compare(got, want, END_TO_END).share_outside or (np.isinf(got) & np.isfinite(want)).any())


def _compare(
    wide: Oracle, narrow: Oracle, trials: Iterator[Trial], excuse: Excuse | None = None, is_strict: bool = False
) -> None:
    """Refuses a model whose two widths differ on a trial. An overflow counts only if `is_strict`."""
    for case, feeds in trials:
        with suppress(NoAnswer):
            wanted, got = wide.run(feeds), narrow.run(feeds)
            for name, want in ((name, x) for name, x in wanted.items() if isinstance(x, np.ndarray)):
                difference = compare(got[name].astype(want.dtype), want, END_TO_END)
                problem = str(difference) if difference.share_outside > _CLOSE_CALLS else ""
                if is_strict and not problem and (np.isinf(got[name]) & np.isfinite(want)).any():
                    problem = "it overflows"
                if problem and not (excuse and excuse(feeds, name, want)):
                    raise _refusal(name, case, problem)


def _check_variation(wide: Oracle, narrow: Oracle, samples: list[dict[str, Array]]) -> None:
    """Refuses a float64 output that varies only in digits that float32 lacks, such as a position near one place."""
    random, first = np.random.default_rng(0), samples[0]
    samples = [feeds for feeds in samples if all(x.shape == first[name].shape for name, x in feeds.items())]
    while len(samples) < _FEWEST_SAMPLES:
        samples.append(with_floats(first, lambda x: x + random.standard_normal(x.shape)))
    with suppress(NoAnswer), np.errstate(all="ignore"):
        wanted, got = ([oracle.run(feeds) for feeds in samples] for oracle in (wide, narrow))
        for name, output in wanted[0].items():
            shapes = {np.shape(results[name]) for results in wanted + got} if isinstance(output, np.ndarray) else set()
            if len(shapes) != 1 or output.dtype != np.float64:
                continue
            exact, rounded = (np.stack([results[name].ravel() for results in runs]) for runs in (wanted, got))
            variation, noise = exact.std(0), (rounded - exact).std(0)
            is_lost = (np.minimum(variation, noise) > FLOOR) & (noise > _VARIATION_LOST * variation)
            if np.count_nonzero(is_lost) > _CLOSE_CALLS * is_lost.size:
                i = is_lost.argmax()
                problem = f"a value near {exact[0, i]:.4g} varies by {variation[i]:.2g}, and is off by {noise[i]:.2g}"
                raise _refusal(name, "from sample to sample", problem)


def _refusal(name: str, case: str, problem: str) -> UnsupportedError:
    remedy = "train and export it with float32 inputs" if case == _AT_SPLITS else "do this part of the model outside it"
    return UnsupportedError(
        f"the model computes in float64, and TFLite in float32, which changes `{name}` {case}: {problem}\n"
        f"  pass --float32 to accept that, or {remedy}"
    )


def _with_many_digits(model: Model, graph: Graph, feeds: Mapping[str, Array], table: OpTable) -> Iterator[Trial]:
    doubles = [name for name, x in graph.named_inputs.items() if x.dtype == "f64"]
    yield "for inputs of 0", {**feeds, **{name: np.zeros_like(feeds[name]) for name in doubles}}
    scalars = list(dict.fromkeys(x.item() for x in double_constants(model) if x.size == 1 and 1 < abs(x) < 2**53))
    epochs = [x for x in scalars if abs(x) > _WHOLE_IN_FLOAT32][:_MOST_CONSTANTS]
    durations = [x for x in scalars if abs(x) <= _WHOLE_IN_FLOAT32][:_MOST_CONSTANTS]
    yield from _with_readings(graph, feeds, table)
    large = [name for name, x in graph.named_inputs.items() if _may_be_large(x, graph, table)]
    groups = dict.fromkeys([tuple(large), tuple(x for x in large if x in doubles), *zip(large[:_MOST_INPUTS])])
    random = np.random.default_rng(0)
    trials = [dict.fromkeys(group, x) for group in groups if group for x in [_TIMESTAMP] * _DRAWS + epochs]
    # One timestamp may be compared with another that is later by a constant.
    if len(large) > 1:
        laters = product(large[:_MOST_INPUTS], durations * _DRAWS)
        trials += [dict.fromkeys(large, _TIMESTAMP) | {name: _TIMESTAMP + duration} for name, duration in laters]
    for centres in trials:
        near = {name: np.asarray(x + random.uniform(-100, 100, feeds[name].shape)) for name, x in centres.items()}
        with np.errstate(invalid="ignore"):
            changed = {name: x.astype(feeds[name].dtype) for name, x in near.items()}
        case = f"when `{'`, `'.join(centres)}` holds values near {max(centres.values()):.3g}, such as timestamps"
        yield case, {**feeds, **changed}


def _with_readings(graph: Graph, feeds: Mapping[str, Array], table: OpTable) -> Iterator[Trial]:
    """Values for any float input at which a double inside the model matters: they cancel, saturate or pile up."""
    random, search = np.random.default_rng(0), SizeSearch(graph, ())
    piles_up = any(any_has(trait, graph.ops, table) for trait in ("accumulates", "periodic"))
    kinds = [
        (f"values near {_READING}", partial(random.normal, _READING, 0.25), [0, _LONG_SIGNAL] if piles_up else [0]),
        ("logits of up to 20", partial(random.uniform, -20, 20), [0]),
        ("probabilities", partial(random.uniform, 0, 1), [_LONG_PRODUCT]),
    ]
    for words, draw, lengths in kinds:
        for length in lengths:
            shapes = {name: x.shape for name, x in feeds.items()}
            if length and search.symbols:
                known = search.with_elements(length)
                shapes = {
                    name: tuple(sizes.evaluate(n, known) for n in x.shape) for name, x in graph.named_inputs.items()
                }
            changed = {
                name: np.asarray(draw(shapes[name]), x.dtype) if x.dtype.kind == "f" else np.resize(x, shapes[name])
                for name, x in feeds.items()
            }
            yield f"for {max((x.size for x in changed.values()), default=0):,} {words}", changed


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
            is_cast = "unary" in spec.traits and spec.sets_result_type
            if is_cast or "moves_data" in spec.traits:
                copies.update(op.outputs)
        reached.update(op.outputs)
    # A faulty converter may ignore a length, at which the source would exhaust the memory.
    return not reached.isdisjoint(graph.outputs)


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
    part = cut_for(model, feeds(search.smallest()), ends)
    trials = ((f"at the size {max(values.values())}", feeds(values)) for values in (*small, *large))
    _compare(*_both_widths(part), trials)


def _is_of_inputs(tensor: Tensor, search: SizeSearch) -> bool:
    return tensor.sizes is not None and all(x in search.first_of for x in sizes.symbols_in(tensor.sizes.flat))
