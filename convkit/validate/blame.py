"""Finds the first ONNX node that its converter got wrong, also inside branches, loops and functions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from ..errors import ConvkitError
from ..frontend.graphs import input_ports, label, needed_nodes, reads, subgraphs, with_graph
from ..frontend.reader import Model
from ..ir import Array, Source, Tensor
from ..language import OpTable
from ..lowering import Lowered
from .compare import is_faint
from .inputs.values import with_floats
from .oracle.onnx_runtime import NoAnswer, Value
from .oracle.oracle import Oracle, cut_for, described
from .stepwise import Trace

_MOST_FAINT_STEPS = 4


class Blame(NamedTuple):
    lower: Callable[..., Lowered]  # takes a model and its inputs
    table: OpTable

    def explain(self, oracle: Oracle, feeds: Mapping[str, Array], lowered: Lowered, within: str = "") -> list[str]:
        """The lines that name the node and its rules. There are none if every converter is right."""
        graph, steps = lowered
        results = {name: x for step in steps for name, x in zip(step.node.output, step.outputs, strict=True)}
        sources: dict[Tensor, list[Source]] = {}
        # An output that consists of sizes is computed only at the end.
        outputs = {name: x for name, x in graph.named_outputs.items() if name in results and x.sizes is not None}
        for name, value in (results | outputs).items():
            if isinstance(value, Tensor):
                sources.setdefault(value, []).append(Source(name))
        trace = Trace(oracle, feeds, [source.name for group in sources.values() for source in group])
        unlimited = {name: spec.without_limits() for name, spec in self.table.items()}
        found = trace.first_divergence(graph, [feeds[x] for x in graph.input_names], unlimited, sources, list(results))
        if not found or not found.name:
            return [f"before any rewrite, the first op that fails is {found.problem}"] if found else []
        step = next(step for step in steps if found.name in step.node.output)
        place = label(step.node) + within
        constants = {name for name, x in results.items() if isinstance(x, Tensor) and x.is_constant}
        inner = self._first_wrong(_parts(oracle.model, step.node, trace.values, constants), f" in {place}")
        return inner or [f"the first node that diverges is {place}: {found.problem}", *named("converted", step.rules)]

    def explain_faint(self, oracle: Oracle, trace: Trace) -> list[str]:
        """Tries the last steps that gave next to nothing, like a saturated sigmoid, on random inputs."""
        arrays = {name: x for name, x in trace.values.items() if isinstance(x, np.ndarray)}
        computed = (name for node in oracle.model.proto.graph.node for name in node.output if name in arrays)
        faint = [name for name in computed if is_faint(arrays[name])][-_MOST_FAINT_STEPS:]
        return self._first_wrong((_step_to(name, oracle.model, arrays) for name in faint), "")

    def _first_wrong(self, parts: Iterable["_Part"], within: str) -> list[str]:
        for model, feeds in parts:
            with contextlib.suppress(NoAnswer, ConvkitError):  # out of its context, a part need not run
                if lines := self.explain(Oracle(model), feeds, self.lower(model, input_ports(model, {}, {})), within):
                    return lines
        return []


def named(verb: str, rules: tuple[str, ...]) -> list[str]:
    others = f", with {', '.join(rules[1:])}" if rules[1:] else ""
    return [f"it was {verb} by the rule at {rules[0]}{others}"] if rules else []


class _Part(NamedTuple):
    model: Model
    feeds: dict[str, Array]


def _step_to(name: str, model: Model, traced: dict[str, Array]) -> _Part:
    """The nodes that give `name` from the nearest traced tensors, with noise in place of those that are floats."""
    _, read = needed_nodes(model.proto.graph.node, traced.keys() - {name}, [name])
    random = np.random.default_rng(0)
    given = {other: x for other, x in traced.items() if other in read and other != name}
    feeds = with_floats(given, lambda x: random.standard_normal(x.shape))
    return _Part(cut_for(model, feeds, [name]), feeds)


def _parts(model: Model, node: onnx.NodeProto, traced: Mapping[str, Value], constants: set[str]) -> Iterator[_Part]:
    """Each graph inside a node as a model of its own, fed with what the node reads."""
    weights = {x.name: model.array(x) for x in model.proto.graph.initializer if x.name in reads(node)}
    outer = {name: np.asarray(x) for name, x in traced.items() if isinstance(x, np.ndarray | np.generic)} | weights

    def part(graph: onnx.GraphProto, arguments: dict[str, Array]) -> _Part:
        _, read = needed_nodes(graph.node, (), [output.name for output in graph.output])
        captured = {name: outer[name] for name in reads(node) if name in read and name in outer}
        fixed = {name: x for name, x in captured.items() if name in weights or name in constants}
        feeds = {name: x for name, x in captured.items() if name not in fixed} | arguments
        inputs = [described(name, x) for name, x in feeds.items()]
        initializers = [*graph.initializer, *(onnx.numpy_helper.from_array(x, name) for name, x in fixed.items())]
        outputs = [onnx.ValueInfoProto(name=output.name) for output in graph.output]
        return _Part(
            with_graph(model, onnx.helper.make_graph(graph.node, "part", inputs, outputs, initializers)), feeds
        )

    if any((body.domain, body.name) == (node.domain, node.op_type) for body in model.proto.functions):
        from onnx.inliner import inline_local_functions

        call = part(onnx.GraphProto(node=[node], output=[{"name": name} for name in node.output if name]), {})
        with contextlib.suppress(RuntimeError, onnx.checker.ValidationError):
            call.model.proto = inline_local_functions(call.model.proto)
            if list(call.model.proto.graph.node) != [node]:
                yield call
    for graph in subgraphs(node):
        pairs = zip(graph.input[::-1], node.input[::-1], strict=False)
        yield part(graph, {formal.name: _first_turn(formal, outer.get(name)) for formal, name in pairs})


def _first_turn(formal: onnx.ValueInfoProto, given: Array | None) -> Array:
    """A plausible argument for a body: its node's input, the first row of that, or the start of a count."""
    tensor = formal.type.tensor_type
    if given is None:
        return np.array(True) if tensor.elem_type == onnx.TensorProto.BOOL else np.array(0, np.int64)
    if tensor.HasField("shape") and given.ndim > len(tensor.shape.dim) and given.size:
        return np.asarray(given[0])
    return np.zeros_like(given) if given.ndim == 0 and given.dtype.kind == "i" else given
