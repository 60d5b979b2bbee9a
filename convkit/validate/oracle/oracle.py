"""The source model's own answers: from ONNX Runtime, and from onnx.reference where that has no kernel."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import onnx

from ...frontend.graphs import label, needed_nodes, reads, subgraphs, with_graph
from ...frontend.reader import Model
from ...ir import Array
from ...ir.pages import release_heap
from ...language import signatures
from ...samples.reading import Sample
from .onnx_runtime import NoAnswer, Run, Unanswerable, ask, open_session

_OLDEST_OPSET_WITH_ALL_KERNELS = 11
_SAFE_IR_VERSION = 10
_MOST_CALLS = 100_000  # for a second opinion; onnx.reference runs some ops element by element, for hours


class Oracle:
    def __init__(self, model: Model) -> None:
        self.model, self.names = model, [output.name for output in model.proto.graph.output]
        self.is_stepwise = False  # node by node, which also works where ONNX Runtime lacks some kernel
        self._ahead: Run | None = None

    def run_ahead(self, sample: Sample) -> None:
        """Starts on a sample and returns at once. A later `run` on the same feeds takes the results."""
        if not sample.expected.keys() >= set(self.names) and self._session is not None:
            self._ahead = Run(self._session, self.names, sample.feeds)

    @cached_property
    def _session(self) -> Any:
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

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        if self._session is None or self.is_stepwise:
            values = self._step_through(feeds)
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
        try:
            results = self.run(sample.feeds)
        except NoAnswer as error:
            if self.is_stepwise or isinstance(error, Unanswerable):
                raise
            self.is_stepwise = True  # ONNX Runtime may have a kernel that turns down these attributes
            results = self.run(sample.feeds)
        return Sample(sample.feeds, results | sample.expected, bool(sample.expected))

    def trace(self, feeds: Mapping[str, Array], names: Sequence[str]) -> dict[str, Any]:
        """The outputs, and the inner tensors that `names` asks for."""
        if not self.is_stepwise:
            exposed = with_graph(self.model, self.model.proto.graph)
            extra = [name for name in dict.fromkeys(names) if name not in self.names and name not in feeds]
            exposed.proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
            try:
                return dict(feeds) | ask(open_session(exposed), [*self.names, *extra], feeds)
            except Exception:  # such as an inner type that ONNX Runtime cannot hand to Python
                pass
        return self._step_through(feeds)

    def second_opinion(self, name: str, traced: Mapping[str, Any]) -> Any:
        """What onnx.reference makes of one tensor, from the nearest of the others."""
        others = {other: value for other, value in traced.items() if other != name}
        return self._values(others, [name], partial(self._ask_reference, most_calls=_MOST_CALLS)).get(name)

    def _step_through(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        return self._values(feeds, self.names, self._run_node)

    def _values(self, feeds: Mapping[str, Any], names: list[str], run: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        graph = self.model.proto.graph
        values: dict[str, Any] = {tensor.name: self.model.array(tensor) for tensor in graph.initializer}
        values |= {x.values.name: self.model.sparse_tensor(x).data for x in graph.sparse_initializer} | dict(feeds)
        for node in needed_nodes(graph.node, feeds.keys(), names)[0]:
            values |= run(node, {name: values[name] for name in reads(node)})
        return values

    def _run_node(self, node: onnx.NodeProto, feeds: dict[str, Any]) -> dict[str, Any]:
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
            return ask(session, names, feeds)
        except Unanswerable:
            raise
        except Exception as error:
            first_error = error
        try:
            return self._ask_reference(node, feeds)
        except NoAnswer:
            raise NoAnswer(f"neither ONNX Runtime nor onnx.reference runs {label(node)}: {first_error}") from None

    def _ask_reference(self, node: onnx.NodeProto, feeds: dict[str, Any], most_calls: int = 0) -> dict[str, Any]:
        from onnx.reference import ReferenceEvaluator

        try:
            with np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(self._alone(node, feeds).proto)
                with _limited(most_calls) if most_calls else nullcontext():
                    results = evaluator.run(None, feeds)
            return dict(zip(filter(None, node.output), results, strict=True))
        except Exception as error:
            raise NoAnswer(str(error)) from None

    def _alone(self, node: onnx.NodeProto, feeds: dict[str, Any]) -> Model:
        inputs = [described(name, value) for name, value in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        return with_graph(self.model, onnx.helper.make_graph([node], "node", inputs, outputs))


@contextmanager
def _limited(most_calls: int) -> Iterator[None]:
    """Raises once that many Python functions have been called, which unlike a timer is the same on every machine."""
    calls, previous = count(), sys.gettrace()

    def note_call(*_: Any) -> None:
        if next(calls) > most_calls:
            raise NoAnswer("it takes too long")

    sys.settrace(note_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def described(name: str, value: Any) -> onnx.ValueInfoProto:
    if not isinstance(value, list):
        array = np.asarray(value)
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
    if value and value[0] is None:
        raise NoAnswer(f"`{name}` is an optional without a value")
    element_type = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
    return onnx.helper.make_tensor_sequence_value_info(name, element_type, None)
