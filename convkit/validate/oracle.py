"""The source model's own answers: from ONNX Runtime, and from onnx.reference where that has no kernel."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import onnx

from ..formats.onnx_checks import safe_for_runtime
from ..formats.onnx_graphs import label, needed_nodes, reads, subgraphs, with_graph
from ..formats.onnx_reader import Model
from ..formats.samples import Sample
from ..graph import Array
from ..graph.pages import release_heap
from ..language import signatures

_OLDEST_OPSET_WITH_ALL_KERNELS = 11
_SAFE_IR_VERSION = 10
_MOST_CALLS = 100_000  # for a second opinion; onnx.reference runs some ops element by element, for hours


class NoAnswer(Exception):
    """The source cannot be run: not at all, or not on these inputs."""


class Oracle:
    def __init__(self, model: Model) -> None:
        self.model, self.names = model, [output.name for output in model.proto.graph.output]
        self.is_stepwise = False  # node by node, which also works where ONNX Runtime lacks some kernel

    @cached_property
    def _session(self) -> Any:
        try:
            return _open(self.model, recycles=True)
        except Exception:  # ONNX Runtime's errors share no narrower base
            self.is_stepwise = True
            return None

    def release(self) -> None:
        self.__dict__.pop("_session", None)
        release_heap()

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        if self._session is None or self.is_stepwise:
            values = self._step_through(feeds)
            return {name: np.asarray(values[name]) for name in self.names}
        return deepcopy(_ask(self._session, self.names, feeds))  # the originals would keep the whole arena alive

    def completed(self, sample: Sample) -> Sample:
        """A user's sample, with the source's results for the outputs that it does not state."""
        if sample.expected.keys() >= set(self.names):
            return sample._replace(is_given=True)
        try:
            results = self.run(sample.feeds)
        except NoAnswer:
            if self.is_stepwise:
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
                return dict(feeds) | _ask(_open(exposed), [*self.names, *extra], feeds)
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
                session = _open(alone)
            except Exception:
                if opset >= _OLDEST_OPSET_WITH_ALL_KERNELS:
                    raise
                session = _open(
                    Model(onnx.version_converter.convert_version(alone.proto, _OLDEST_OPSET_WITH_ALL_KERNELS))
                )
            return _ask(session, names, feeds)
        except Exception as error:
            first_error = error
        try:
            return self._ask_reference(node, feeds)
        except NoAnswer:
            raise NoAnswer(f"neither ONNX Runtime nor onnx.reference runs {label(node)}: {first_error}") from None

    def _ask_reference(self, node: onnx.NodeProto, feeds: dict[str, Any], most_calls: int = 0) -> dict[str, Any]:
        from onnx.reference import ReferenceEvaluator

        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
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


def _open(model: Model, recycles: bool = False) -> Any:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)  # its warnings are about its own limits, and errors are raised too
    options = onnxruntime.SessionOptions()
    # The model as written is the truth, and one or two runs do not repay any preparation.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = recycles
    # These two hold on to buffers between uses.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.x64quantprecision", "1")
    model = safe_for_runtime(model)
    proto = model.proto
    if model.folder and model.own_file:
        folder = model.own_file.resolve().parent if model.own_file.is_symlink() else model.folder
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        if model.own_file.is_symlink():  # ONNX Runtime does not follow links out of the folder
            proto = with_graph(model, proto.graph).proto
            tensors = [*proto.graph.initializer, *(x.t for node in proto.graph.node for x in node.attribute)]
            for entry in (x for tensor in tensors for x in tensor.external_data if x.key == "location"):
                entry.value = str((model.folder / entry.value).resolve().relative_to(folder))
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)


def _ask(session: Any, names: list[str], feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Runs on a thread of its own, so that Ctrl-C can end a model that loops for ever."""
    from onnxruntime import RunOptions

    options = RunOptions()
    with ThreadPoolExecutor(1) as pool:
        try:
            return dict(zip(names, pool.submit(session.run, names, dict(feeds), options).result(), strict=True))
        except Exception as error:
            is_too_large = "bad_alloc" in str(error) or "Failed to allocate memory" in str(error)
            raise NoAnswer("there is not enough memory" if is_too_large else " ".join(str(error).split())) from None
        finally:
            options.terminate = True


def described(name: str, value: Any) -> onnx.ValueInfoProto:
    if not isinstance(value, list):
        array = np.asarray(value)
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
    element_type = onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
    return onnx.helper.make_tensor_sequence_value_info(name, element_type, None)
