"""Finds the first tensor at which a graph diverges from its source, for validation and for `verify`.

Each step runs on the source's own inputs to it. Rounding errors cannot pile up that way, nor flip a later ranking, so
whatever differs is a fault.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from enum import Flag, auto
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from ..errors import ExecutionError
from ..execute import execute
from ..ir import Array, Graph, Op, Source, Tensor
from ..language import OpTable
from ..language.specs.ops import any_has
from .compare import ONE_STEP, Difference, compare
from .inputs.values import with_floats
from .oracle.onnx_runtime import NoAnswer, Value
from .oracle.oracle import Oracle

Counterparts: TypeAlias = Mapping[Tensor, list[Source]]  # the source's tensors that each one of a graph holds

SOURCE_DOES_NOT_RUN = "the source cannot be run, so the first node that diverges is unknown"
_SHARE_THAT_MAY_JUMP = 0.01
_NUDGE = 3e-7  # a few roundings' worth, relatively
_MOST_NOISE = 0.005  # of a tensor's largest value: no source is so unsteady that it excuses more


class _Doubt(Flag):
    """What has happened to a tensor since it was last replaced by the source's, and excuses some difference."""

    NONE = 0
    ROUNDED = auto()
    JUMPED = auto()
    SPREAD = auto()  # a jump went through weights, and so reaches every element a little
    RANDOM = auto()


class Divergence(NamedTuple):
    name: str  # of the source's tensor; empty if an op failed before any tensor differed
    problem: str
    op: Op | None = None


class Trace:
    """The source's outputs and named inner tensors for one sample, which a graph's are compared with."""

    def __init__(self, oracle: Oracle, feeds: Mapping[str, Array], names: Iterable[str]) -> None:
        self._oracle, self._feeds, self._names, self._has_fault = oracle, feeds, list(names), False
        self.values = oracle.trace(feeds, self._names)
        self.overruled: list[str] = []  # where onnx.reference sides with the conversion

    def first_divergence(
        self, graph: Graph, inputs: list[Array], table: OpTable, counterparts: Counterparts, order: Sequence[str] = ()
    ) -> Divergence | None:
        """Runs `graph` step by step. The first is by `order`, which lists names of the source, or else as they run."""
        found: dict[str, Divergence] = {}
        doubts: dict[Tensor | None, _Doubt] = {}
        main = set(graph.ops)

        def replaced(tensor: Tensor, got: Array, doubt: _Doubt, op: Op | None) -> Array:
            for source in counterparts.get(tensor, ()):
                if difference := self.judge(got, source, doubt):
                    found.setdefault(source.name, Divergence(source.name, str(difference), op))
                if (want := self.get(source)) is not None and want.ndim == got.ndim:
                    with np.errstate(all="ignore"):
                        got, doubt = want.astype(got.dtype), _Doubt.NONE
            doubts[tensor] = doubt
            return got

        def watch(op: Op, results: list[Array]) -> list[Array]:
            if op not in main:
                return results
            doubt = _doubt_after(op, doubts, table)
            return [replaced(tensor, got, doubt, op) for tensor, got in zip(op.outputs, results, strict=True)]

        constants = [(x, x.data) for x in counterparts if x.is_constant]
        for tensor, array in [*zip(graph.inputs, inputs, strict=True), *constants]:
            replaced(tensor, array, _Doubt.NONE, None)
        try:
            execute(graph, inputs, table, watch)
        except ExecutionError as error:
            found[""] = Divergence("", str(error))
        return next((found[name] for name in (*order, *found) if name in found), None)

    def get(self, source: Source) -> Array | None:
        return _as_stored(self.values.get(source.name), source)

    def judge(self, got: Array, source: Source, doubt: _Doubt = _Doubt.NONE) -> Difference | None:
        """How `got` differs from the source's tensor, if it does by more than the source's own noise."""
        want = self.get(source)
        if want is None or (_Doubt.RANDOM in doubt and got.ndim == want.ndim):
            return None
        allowed_share = _SHARE_THAT_MAY_JUMP if _Doubt.JUMPED in doubt else 0.0
        difference = compare(got, want, ONE_STEP)
        if difference.share_outside > allowed_share and got.dtype.kind == "f" and not difference.problem:
            noise = np.inf if _Doubt.SPREAD in doubt else 4 * self._noise(source.name)
            difference = compare(got, want, ONE_STEP, min(noise, _MOST_NOISE * difference.scale))
        if difference.problem and not self._declares(source.name, got.shape):
            return difference  # another shape is no inaccuracy, but the behaviour that the model was built on
        return difference if difference.share_outside > allowed_share and not self._is_backed(got, source) else None

    def _declares(self, name: str, shape: tuple[int, ...]) -> bool:
        outputs = (x.type.tensor_type.shape for x in self._oracle.model.proto.graph.output if x.name == name)
        return any(tuple(dim.dim_value for dim in declared.dim) == shape for declared in outputs)

    def _is_backed(self, got: Array, source: Source) -> bool:
        """Whether ONNX Runtime is the one that is off. onnx.reference is slow, so it is asked until it objects."""
        with contextlib.suppress(NoAnswer):
            other = None if self._has_fault else self._oracle.second_opinion(source.name, self.values)
            if (want := _as_stored(other, source)) is not None and _confirms(want, got):
                self.overruled.append(source.name)
                return True
        self._has_fault = True
        return False

    @cached_property
    def _nudged(self) -> dict[str, Value]:
        random = np.random.default_rng(0)
        feeds = with_floats(self._feeds, lambda x: x * (1 + _NUDGE * random.standard_normal(x.shape)))
        return self._oracle.trace(feeds, self._names)

    def _noise(self, name: str) -> float:
        """How far a tensor of the source moves when the last bits of the inputs change."""
        try:
            noise = compare(np.asarray(self._nudged[name], np.float32), np.asarray(self.values[name]), ONE_STEP)
        except NoAnswer:
            return 0.0
        return 0.0 if noise.problem else noise.error


def random_tensors(graph: Graph, table: OpTable) -> set[Tensor]:
    """The tensors that depend on a random op, and so need not equal the source's."""
    random: set[Tensor] = set()
    for op in graph.ops:
        if not random.isdisjoint(op.inputs) or any_has("random", Graph(ops=[op]).all_ops(), table):
            random.update(op.outputs)
    return random


def _doubt_after(op: Op, doubts: Mapping[Tensor | None, _Doubt], table: OpTable) -> _Doubt:
    doubt = _Doubt.NONE
    for tensor in op.inputs:
        doubt |= doubts.get(tensor, _Doubt.NONE)
    for step in [op, *(inner for subgraph in op.subgraphs for inner in subgraph.all_ops())]:
        traits = table[step.kind].traits
        doubt |= _Doubt.RANDOM if "random" in traits else _Doubt.NONE
        doubt |= _Doubt.JUMPED if "jumps" in traits and _Doubt.ROUNDED in doubt else _Doubt.NONE
        doubt |= _Doubt.SPREAD if "weighted" in traits and _Doubt.JUMPED in doubt else _Doubt.NONE
        if "moves_data" not in traits and any(tensor.dtype[0] == "f" for tensor in step.outputs):
            doubt |= _Doubt.ROUNDED
    return doubt


def _as_stored(value: Value | None, source: Source) -> Array | None:
    if not isinstance(value, np.ndarray | np.generic):
        return None
    if source.qparams:
        value = source.qparams.dequantize(np.asarray(value))
    fits = source.order is not None and len(source.order) == value.ndim
    return np.asarray(value).transpose(source.order if fits else range(value.ndim))


def _confirms(want: Array, got: Array) -> bool:
    """Whether `got` is close to `want`, and is NaN in just the same places."""
    return not compare(got, want, ONE_STEP).share_outside and np.array_equal(got != got, want != want)
