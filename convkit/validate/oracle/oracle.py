"""Runs the source model in ONNX Runtime, and in onnx.reference where that has no kernel."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from itertools import count
from typing import TypeVar

import numpy as np
import onnx

from ...builder.workspace import SMALL
from ...frontend.graphs import constant_names, cut, label, needed_nodes, reads, subgraphs, with_graph
from ...frontend.reader import Model
from ...ir import Array
from ...ir.pages import release_heap
from ...language import signatures
from ...samples.reading import Sample
from .onnx_runtime import NoAnswer, Run, Session, Unanswerable, Value, open_session
from .private_ops import PrivateOps

Result = TypeVar("Result")

_OLDEST_OPSET_WITH_ALL_KERNELS = 11
_SAFE_IR_VERSION = 10
_MOST_CALLS = 100_000  # for a second opinion; onnx.reference runs some ops element by element, for hours


class Oracle:
    """Runs the source model: as a whole in ONNX Runtime if it can, and else node by node."""

    def __init__(self, model: Model, private_ops: PrivateOps | None = None) -> None:
        self.private_ops = private_ops
        self.model, self.names = model, [output.name for output in model.proto.graph.output]
        self.is_stepwise = False  # node by node, which also works where ONNX Runtime lacks some kernel
        self._ahead: Run | None = None

    def run_ahead(self, sample: Sample) -> None:
        """Starts on a sample and returns at once. A later `run` on the same feeds takes the results."""
        if not sample.expected.keys() >= set(self.names) and self._session is not None:
            self._ahead = Run(self._session, self.names, sample.feeds)

    @cached_property
    def _session(self) -> Session | None:
        try:
            return open_session(self.model, recycles=True)
        except Exception:  # ONNX Runtime's errors share no narrower base
            self.is_stepwise = True
            return None

    def release(self) -> None:
        if self._ahead:
            self._ahead.stop()
        self._ahead = None
        self.__dict__.pop("_session", None)
        release_heap()

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        if self._session is None or self.is_stepwise:
            values = self._values(feeds, self.names, self._run_node)
            return {name: np.asarray(values[name]) for name in self.names}
        if self._ahead and self._ahead.feeds is feeds:
            run, self._ahead = self._ahead, None
        else:
            run = Run(self._session, self.names, feeds)
        return deepcopy(run.results())  # the originals would keep the whole arena alive

    def completed(self, sample: Sample) -> Sample:
        """A user's sample, with the source's results for the outputs that it does not state."""
        if sample.expected.keys() >= set(self.names):
            return sample._replace(is_given=True)
        results = self.with_fallback(lambda: self.run(sample.feeds))
        return Sample(sample.feeds, results | sample.expected, bool(sample.expected))

    def with_fallback(self, attempt: Callable[[], Result]) -> Result:
        """Calls `attempt`, and again node by node if it fails: ONNX Runtime's kernel may turn down some attributes."""
        try:
            return attempt()
        except NoAnswer as error:
            if self.is_stepwise or isinstance(error, Unanswerable):
                raise
        self.is_stepwise = True
        return attempt()

    def trace(self, feeds: Mapping[str, Array], names: Sequence[str]) -> dict[str, Value]:
        """The outputs, and the inner tensors that `names` asks for."""
        if not self.is_stepwise:
            exposed = with_graph(self.model, self.model.proto.graph)
            extra = [name for name in dict.fromkeys(names) if name not in self.names and name not in feeds]
            exposed.proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
            try:
                return {**feeds, **Run(open_session(exposed), [*self.names, *extra], feeds).results()}
            except Exception:  # such as an inner type that ONNX Runtime cannot hand to Python
                pass
        return self._values(feeds, self.names, self._run_node)

    def second_opinion(self, name: str, traced: Mapping[str, Value]) -> Value | None:
        """What onnx.reference makes of one tensor, from the nearest of the others."""
        others = {other: value for other, value in traced.items() if other != name}
        return self._values(others, [name], partial(self._ask_reference, most_calls=_MOST_CALLS)).get(name)

    def _values(
        self, feeds: Mapping[str, Value], names: list[str], run: Callable[..., dict[str, Value]]
    ) -> dict[str, Value]:
        graph = self.model.proto.graph
        values: dict[str, Value] = {tensor.name: self.model.array(tensor) for tensor in graph.initializer}
        values |= {x.values.name: self.model.sparse_tensor(x).data for x in graph.sparse_initializer} | dict(feeds)
        for node in needed_nodes(graph.node, feeds.keys(), names)[0]:
            values |= run(node, {name: values[name] for name in reads(node)})
        return values

    def _run_node(self, node: onnx.NodeProto, feeds: dict[str, Value]) -> dict[str, Value]:
        names, alone = [name for name in node.output if name], self._alone(node, feeds)
        alone.proto.ir_version = min(alone.proto.ir_version, _SAFE_IR_VERSION)
        op, opset = signatures.op_of(node, {x.domain: x.version for x in alone.proto.opset_import})
        signature = signatures.signature(op, opset)
        try:
            if signature and "." not in op and not any(subgraphs(node)):
                # ONNX Runtime refuses an opset that is too new even for the ops that did not change in it.
                del alone.proto.functions[:], alone.proto.opset_import[:]
                alone.proto.opset_import.add(version=min(opset, max(signature.since, _OLDEST_OPSET_WITH_ALL_KERNELS)))
            try:
                session = open_session(alone)
            except Exception:
                if opset >= _OLDEST_OPSET_WITH_ALL_KERNELS:
                    raise
                session = open_session(
                    Model(onnx.version_converter.convert_version(alone.proto, _OLDEST_OPSET_WITH_ALL_KERNELS))
                )
            return dict(Run(session, names, feeds).results())
        except Unanswerable:
            raise
        except Exception as error:
            first_error = error
        try:
            return self._ask_reference(node, feeds)
        except NoAnswer:
            if not (self.private_ops and self.private_ops.is_in(node, self.model)):
                raise NoAnswer(f"neither ONNX Runtime nor onnx.reference runs {label(node)}: {first_error}") from None
        # Short lists of integers are sizes as a rule, which lowering knows even though they come from an input.
        sizes = {name for name, x in feeds.items() if np.asarray(x).dtype.kind == "i" and np.size(x) <= SMALL}
        return self.private_ops.run(self._alone(node, feeds), feeds, feeds.keys() - self._variables | sizes)

    @cached_property
    def _variables(self) -> set[str]:
        """The tensors that depend on an input."""
        graph = self.model.proto.graph
        names = {x.name for x in graph.input} - constant_names(graph)
        for node in needed_nodes(graph.node, (), self.names)[0]:
            names.update(() if names.isdisjoint(reads(node)) else node.output)
        return names

    def _ask_reference(self, node: onnx.NodeProto, feeds: dict[str, Value], most_calls: int = 0) -> dict[str, Value]:
        from onnx.reference import ReferenceEvaluator

        try:
            with np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(self._alone(node, feeds).proto)
                with _limited(most_calls) if most_calls else nullcontext():
                    results = evaluator.run(None, feeds)
            return dict(zip(filter(None, node.output), results, strict=True))
        except Exception as error:
            raise NoAnswer(str(error)) from None

    def _alone(self, node: onnx.NodeProto, feeds: dict[str, Value]) -> Model:
        inputs = [described(name, value) for name, value in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        return with_graph(self.model, onnx.helper.make_graph([node], "node", inputs, outputs))


@contextmanager
def _limited(most_calls: int) -> Iterator[None]:
    """Raises once that many Python functions have been called, which unlike a timer is the same on every machine."""
    calls, previous = count(), sys.gettrace()

    def note_call(*_: object) -> None:
        if next(calls) > most_calls:
            raise NoAnswer("it takes too long")

    sys.settrace(note_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def cut_for(model: Model, feeds: Mapping[str, Array], outputs: Sequence[str]) -> Model:
    """The part of a model from the named arrays to `outputs`, with their types and shapes as its signature."""
    part = cut(model, list(feeds), outputs)
    del part.proto.graph.input[:]
    part.proto.graph.input.extend(described(name, x) for name, x in feeds.items())
    return part


def described(name: str, value: Value) -> onnx.ValueInfoProto:
    if not isinstance(value, list):
        array = np.asarray(value)
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
    if value and value[0] is None:
        raise NoAnswer(f"`{name}` is an optional without a value")
    element_type = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
    return onnx.helper.make_tensor_sequence_value_info(name, element_type, None)
