"""A float graph that can be run with fake quantization.

It has its own loop over the executor's `run_op`, since calibration swaps ops, resumes a run in the middle of the graph,
and holds many samples side by side at one layer.
"""

import zlib
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from functools import cached_property, partial
from typing import Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from ..builder import Builder, Workspace, holds_for
from ..execute import Draws, run_op
from ..ir import Array, Graph, Op, QParams, Tensor
from ..ir.pages import release_pages
from ..language.specs.parsing import Expression
from ..passes.dataflow import Dataflow
from ..passes.legalize import Runtime

Values: TypeAlias = dict[Tensor, Array]
_Scope: TypeAlias = MutableMapping[Tensor, Array]
History: TypeAlias = dict[Tensor, list[Array]]  # a loop gives a tensor once at each turn
Hooks: TypeAlias = Mapping[Tensor, Callable[[Array], Array]]  # each replaces a tensor's value as soon as it exists
Observe: TypeAlias = Callable[[Tensor, Array], object]
SEED = Tensor("i64", ())  # of the random ops; it goes along with a sample's values


class Perturbation(NamedTuple):
    """Simulates quantization in the float network, by hooks on activations and ops with other weights."""

    hooks: Hooks
    replacements: Mapping[Op, Op]

    @classmethod
    def merged(cls, parts: Sequence["Perturbation"]) -> "Perturbation":
        hooks = {tensor: hook for part in parts for tensor, hook in part.hooks.items()}
        return cls(hooks, {op: other for part in parts for op, other in part.replacements.items()})


_NONE = Perturbation({}, {})


def _ignore(tensor: Tensor, array: Array) -> None:
    pass


class Network(Dataflow):
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        super().__init__(graph, workspace.rules.ops)
        self.workspace, self.draws = workspace, Draws(graph, workspace.rules.ops)
        self.policy = workspace.rules.target.quantize
        self._constants = WeakKeyDictionary[Tensor, Array]()

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.workspace)

    def holds(self, op: Op, condition: Expression | None) -> bool:
        """Whether the op's quantization spec has this condition, and it is true."""
        return condition is not None and holds_for(Builder(self.workspace), op, condition)

    def is_homogeneous(self, op: Op) -> bool:
        """Whether a positive factor on the op's operands gives the same factor on its result."""
        return self.holds(op, self.form(op).homogeneous)

    def fake_quant_params(self, op: Op) -> QParams | None:
        """The parameters of a fake-quant op, which stands for a quantize and dequantize pair in the source."""
        if not self.has(op, "marks_grid"):
            return None
        return QParams(op.options["to"], op.options["scale"], op.options["zero_point"])

    def operand(self, op: Op, name: str) -> Tensor | None:
        return dict(zip(self.table[op.kind].operands, op.inputs, strict=False)).get(name)

    def filter(self, layer: Op) -> Tensor:
        found = self.operand(layer, "filter")
        assert found is not None
        return found

    def neighbours(self, tensors: Iterable[Tensor]) -> list[Op]:
        """The ops that write or read any of the tensors."""
        return list(dict.fromkeys(op for x in tensors for op in (x.producer, *self.readers.get(x, ())) if op))

    def with_operands(self, op: Op, **operands: Tensor | None) -> list[Tensor | None]:
        return [operands.get(name, tensor) for name, tensor in self.table[op.kind].named(op.inputs)]

    def is_weighted(self, op: Op) -> bool:
        parameters = self.operand(op, "filter"), self.operand(op, "bias")
        return self.has(op, "weighted") and all(x is None or x.is_constant for x in parameters)

    def axis(self, layer: Op, side: Literal["in", "out"]) -> int:
        """The axis of a layer's filter that has its input or output channels."""
        return self.table[layer.kind].weight_axis(f"{side}_axis")

    def takes_channel_scales(self, layer: Op) -> bool:
        """Whether the target allows a scale for each output channel, and one axis of the filter has just those."""
        bias, channels = self.operand(layer, "bias"), self.filter(layer).shape[self.axis(layer, "out")]
        return self.policy.is_per_channel(layer.kind) and (bias is None or bias.count == channels)

    def mixes_channels(self, op: Op) -> bool:
        return self.is_weighted(op) and self.axis(op, "in") != self.axis(op, "out")

    def is_clamp(self, op: Op, by_channel: bool = False) -> bool:
        """Whether `op` only limits one activation to a number, or to one for each channel."""
        limits = [x for x in op.inputs if x and x.is_constant]
        is_limit = len(limits) == 1 and (limits[0].count == 1 or (by_channel and len(limits[0].shape) == 1))
        return self.has(op, "broadcasts") and self.form(op).shares_scale and is_limit

    def name(self, tensor: Tensor) -> str:
        if op := tensor.producer or self.outermost.get(tensor):
            return op.origin.node
        return f"the input `{dict(zip(self.graph.inputs, self.graph.input_names, strict=False)).get(tensor, '')}`"

    def downstream(
        self, tensors: Iterable[Tensor], passes: Callable[[Op, int], int | None] = lambda op, depth: 0
    ) -> list[Op]:
        """The ops of their own graph that `tensors` reach. `passes` gives the depth after an op, or None to stop."""
        reached: dict[Op, None] = {}
        pending = [(tensor, 0) for tensor in tensors]
        for tensor, depth in pending:
            for op in self.readers.get(tensor, ()):
                if op not in reached:
                    reached[op] = None
                    if (deeper := passes(op, depth)) is not None:
                        pending += [(output, deeper) for output in op.outputs]
        return sorted(reached, key=self.position.__getitem__)

    def affected(self, perturbation: Perturbation) -> list[Op]:
        """The ops of the main graph that have to run again under the perturbation."""
        ops = {self.outermost.get(op, op) for op in perturbation.replacements}
        ops |= {self.outermost[x] for x in perturbation.hooks if x in self.outermost}
        starts = [*(x for x in perturbation.hooks if x not in self.outermost), *(x for op in ops for x in op.outputs)]
        return sorted(ops.union(self.downstream(starts)), key=self.position.__getitem__)

    def observe(self, sample: Sequence[Array], observe: Observe, perturbation: Perturbation = _NONE) -> None:
        """Runs the network, and passes every tensor to `observe`, those of a loop at each turn."""
        self._run_graph(np.array(self.seed(sample)), perturbation, observe, self.graph, sample)

    def run(
        self, sample: Sequence[Array], perturbation: Perturbation = _NONE, kept: Container[Tensor] | None = None
    ) -> Values:
        """The values of the kept tensors, or of all. Those of a loop are from its last turn."""
        found = {SEED: np.array(self.seed(sample))}
        self._run_graph(found[SEED], perturbation, partial(_keep, found, kept), self.graph, sample)
        return found

    def rerun(self, values: Values, ops: Sequence[Op], perturbation: Perturbation, kept: Container[Tensor]) -> Values:
        """Runs only `ops`, on the values of an earlier run. Returns the kept tensors that got a new value."""
        found, scope, running = Values(), ChainMap({}, values), set(ops)
        hooked = [
            x for x in perturbation.hooks if x in values and running.isdisjoint([x.producer, self.outermost.get(x)])
        ]
        keep = partial(_keep, found, kept)
        _assign(scope, hooked, [values[x] for x in hooked], perturbation, keep)
        for op in ops:
            self.advance(op, scope, perturbation, keep)
        return found

    def history(self, sample: Sequence[Array], scored: Container[Tensor]) -> History:
        """All the choices of the float network, and the last value of each scored tensor."""
        found = History()

        def note(tensor: Tensor, array: Array) -> None:
            if tensor in self.choices:
                found.setdefault(tensor, []).append(array)
            elif tensor in scored:
                found[tensor] = [array]

        self.observe(sample, note)
        return found

    def forcing_choices(self, exact: History, perturbation: Perturbation = _NONE) -> Perturbation:
        """Adds hooks that repeat the float run's choices, since one close call would reorder all that follows."""
        forced = {x: partial(next, iter(exact[x])) for x in self.choices if x in exact}
        return perturbation._replace(hooks={**perturbation.hooks, **forced})

    def feed(self, sample: Sequence[Array]) -> Values:
        return dict(zip(self.graph.inputs, sample, strict=True)) | {SEED: np.array(self.seed(sample))}

    def advance(self, op: Op, values: _Scope, perturbation: Perturbation = _NONE, observe: Observe = _ignore) -> None:
        """Runs one op, adds its results to `values`, and drops the operands that no later op reads."""
        _assign(values, op.outputs, self.step(op, values, perturbation, observe), perturbation, observe)
        for tensor in op.inputs:
            if tensor and not tensor.is_constant and self.readers[tensor][-1] is op and tensor not in self.results:
                values.pop(tensor, None)

    def step(
        self, op: Op, values: _Scope, perturbation: Perturbation = _NONE, observe: Observe = _ignore
    ) -> list[Array]:
        """The results of one op, before their hooks."""
        run = perturbation.replacements.get(op, op)
        if qparams := self.fake_quant_params(run):
            return [qparams.fake_quantize(values[run.first_input])]
        if run.subgraphs:
            call = partial(self._run_graph, values[SEED], perturbation, observe)
            parts = {name: partial(call, x) for name, x in run.options.items() if isinstance(x, Graph)}
            run = Op(run.kind, run.inputs, [], run.options | parts, run.origin)
        results = run_op(run, [None if x is None else self._value(x, values) for x in run.inputs])
        return self.draws.of(op, results, int(values[SEED])) if op in self.draws.places else results

    def _run_graph(
        self, seed: Array, perturbation: Perturbation, observe: Observe, graph: Graph, arguments: Sequence[Array]
    ) -> list[Array]:
        values = {SEED: seed}
        _assign(values, graph.inputs, arguments, perturbation, observe)
        for op in graph.ops:
            self.advance(op, values, perturbation, observe)
        return [self._value(x, values) for x in graph.outputs]

    def seed(self, sample: Sequence[Array]) -> int:
        """The seed of the random ops: each sample has its own, and the same one in every run."""
        return zlib.crc32(b"".join(x.tobytes() for x in sample)) if self.draws.places else 0

    def _value(self, tensor: Tensor, values: Mapping[Tensor, Array]) -> Array:
        return self._constant(tensor) if tensor.is_constant else values[tensor]

    def _constant(self, tensor: Tensor) -> Array:
        """Caches a constant in a layout that is fast to read, since every sample needs it."""
        if tensor not in self._constants:
            data = tensor.data
            if data.flags.aligned and data.ndim == 2 and data.flags.f_contiguous:  # BLAS reads that as it is
                return data
            self._constants[tensor] = np.require(data, requirements=["C", "A"])
            release_pages(data)
        return self._constants[tensor]


def _assign(
    values: _Scope, tensors: list[Tensor], arrays: Sequence[Array], perturbation: Perturbation, observe: Observe
) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        values[tensor] = perturbation.hooks[tensor](array) if tensor in perturbation.hooks else array
        observe(tensor, values[tensor])


def _keep(found: Values, kept: Container[Tensor] | None, tensor: Tensor, array: Array) -> None:
    if kept is None or tensor in kept:
        found[tensor] = array
