"""Compares a graph with its source step by step, each step on the source's own inputs to it.

Rounding errors cannot pile up that way, nor flip a later ranking, so whatever differs is a fault.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..errors import ExecutionError
from ..execute import execute
from ..ir import Array, Graph, Op, Source, Tensor
from ..language import OpTable
from .compare import ONE_STEP, Difference, compare
from .oracle.onnx_runtime import NoAnswer
from .oracle.oracle import Oracle

_SHARE_THAT_MAY_JUMP = 0.01
_NUDGE = 3e-7  # a few roundings' worth, relatively
_MOST_NOISE = 0.005  # of a tensor's largest value: no source is so unsteady that it excuses more


class _Doubt(Flag):
    NONE = 0
    ROUNDED = auto()
    JUMPED = auto()
    SPREAD = auto()  # a jump went through weights, and so reaches every element a little
    RANDOM = auto()


class Divergence(NamedTuple):
    name: str
    difference: Difference
    op: Op | None


class Trace:
    """The source's tensors for one sample."""

    def __init__(self, oracle: Oracle, feeds: Mapping[str, Array], names: Sequence[str]) -> None:
        self.values = oracle.trace(feeds, names)
        self.overruled: list[str] = []  # where onnx.reference sides with the conversion
        self._oracle, self._has_fault = oracle, False
        self._nudged: Callable[[], dict[str, Any]] = cache(lambda: oracle.trace(_nudged(feeds), names))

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

    def _noise(self, name: str) -> float:
        try:
            noise = compare(np.asarray(self._nudged()[name], np.float32), np.asarray(self.values[name]), ONE_STEP)
        except NoAnswer:
            return 0.0
        return 0.0 if noise.problem else noise.error


def divergences(
    graph: Graph, inputs: list[Array], table: OpTable, sources: Mapping[Tensor, list[Source]], trace: Trace
) -> tuple[list[Divergence], Exception | None]:
    """Every tensor of `sources` that differs, in running order, and the error that ended the run, if one did."""
    found: list[Divergence] = []
    doubts: dict[Tensor | None, _Doubt] = {}
    main = set(graph.ops)

    def settle(tensor: Tensor, got: Array, doubt: _Doubt, op: Op | None) -> Array:
        doubts[tensor] = doubt
        for source in sources.get(tensor, ()):
            if difference := trace.judge(got, source, doubt):
                found.append(Divergence(source.name, difference, op))
            if (want := trace.get(source)) is not None and want.ndim == got.ndim:
                with np.errstate(all="ignore"):
                    got, doubt, doubts[tensor] = want.astype(got.dtype), _Doubt.NONE, _Doubt.NONE
        return got

    def watch(op: Op, results: list[Array]) -> list[Array]:
        if op not in main:
            return results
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
        return [settle(tensor, got, doubt, op) for tensor, got in zip(op.outputs, results, strict=True)]

    for tensor, array in [*zip(graph.inputs, inputs, strict=True), *((x, x.data) for x in sources if x.is_constant)]:
        settle(tensor, array, _Doubt.NONE, None)
    try:
        execute(graph, inputs, table, watch)
    except ExecutionError as error:
        return found, error
    return found, None


def _as_stored(value: Any, source: Source) -> Array | None:
    if not isinstance(value, np.ndarray | np.generic):
        return None
    if source.qparams:
        value = source.qparams.dequantize(np.asarray(value))
    fits = source.order is not None and len(source.order) == value.ndim
    return np.asarray(value).transpose(source.order if fits else range(value.ndim))


def _confirms(want: Array, got: Array) -> bool:
    """A NaN would accept any result, and so confirms none but itself."""
    return not compare(got, want, ONE_STEP).share_outside and np.array_equal(got != got, want != want)


def _nudged(feeds: Mapping[str, Array]) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {
        name: np.asarray(x * (1 + _NUDGE * random.standard_normal(x.shape)), x.dtype) if x.dtype.kind == "f" else x
        for name, x in feeds.items()
    }
