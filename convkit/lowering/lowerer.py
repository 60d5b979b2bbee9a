"""Lowering: runs each ONNX node's converter, and reports all the nodes that have none in one message."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import onnx

from ..builder import control_flow, declared_sizes
from ..builder.builder import Builder
from ..builder.functions import convert_node
from ..builder.workspace import SMALL, Workspace
from ..errors import ModelError, UnsupportedError, UsageError, flag
from ..frontend.graphs import Port, all_nodes, label, needed_nodes, port_of
from ..frontend.reader import Model, working_type
from ..ir import NUMPY_TYPES, Graph, Origin, Source, Tensor, Undecided
from ..language import converters, signatures
from ..language.evaluation.scope import Lazy, Scope
from ..language.evaluation.values import Invalid, Refusal
from ..language.paths import is_packaged
from .function_bodies import Function, FunctionBodies
from .refusals import NO_CONVERTER, Failure, describe, way_around


class Step(NamedTuple):
    """How one node of the main graph was lowered."""

    node: onnx.NodeProto
    rules: tuple[str, ...]
    outputs: list[Any]


class Lowered(NamedTuple):
    graph: Graph
    steps: list[Step]


class _Blocked(Exception):
    """A node reads the result of one that failed. That one's failure is reported."""

    def __init__(self, failures: Sequence[Failure] = ()) -> None:
        self.failures = list(failures)


class _InvalidGraph(Invalid):
    def __init__(self, failures: list[Failure]) -> None:
        super().__init__(f"{label(failures[0].node)}: {failures[0].reason}")


def _block(_: Scope) -> None:
    raise _Blocked


_FAILED = Lazy(_block)


@dataclass
class _Frame:
    """What the nodes of one graph or function body are lowered with."""

    values: ChainMap[str, object]
    opsets: dict[str, int]
    attributes: dict[str, onnx.AttributeProto] = field(default_factory=dict)  # of the function's caller
    is_main: bool = False


def lower(model: Model, inputs: list[Port], workspace: Workspace) -> Lowered:
    events = len(workspace.journal.events) if workspace.journal else 0
    lowered = _Lowering(model, workspace).main(inputs)
    if not declared_sizes.settle(lowered.graph, model.proto.graph.output, workspace):
        return lowered
    if workspace.journal:
        del workspace.journal.events[events:]
    return _Lowering(model, workspace).main(inputs)


class _Lowering:
    def __init__(self, model: Model, workspace: Workspace) -> None:
        self.model, self.workspace, self.bodies = model, workspace, FunctionBodies(model.proto)
        self.steps: list[Step] = []

    def main(self, ports: list[Port]) -> Lowered:
        source = self.model.proto.graph
        try:
            inputs = [_input_tensor(port) for port in ports]
        except UnsupportedError as error:
            unfit = {port.name for port in ports if not _fits_a_file(port)}
            raise UnsupportedError(f"{error}\n  {way_around(source, unfit)}") from None
        outputs = [port_of(value, {}) for value in source.output]
        builder = Builder(self.workspace, inputs=inputs)
        builder.runs_always = True
        frame = _Frame(ChainMap({}), {x.domain: x.version for x in self.model.proto.opset_import}, is_main=True)
        try:
            arguments = {}
            for port, tensor in zip(ports, inputs, strict=True):
                arguments[port.name] = builder.tensor(tensor, working_type(tensor.dtype))
                arguments[port.name].declared = tensor.dtype
            results = self._graph(builder, source, frame, arguments)
            computed = {name for node in source.node if node.input for name in node.output}
            pairs = zip(outputs, results, strict=True)
            tensors = [_output_tensor(builder, port, value, port.name not in computed) for port, value in pairs]
            graph = builder.graph(inputs, tensors)
        except _Blocked as blocked:
            failures = [*blocked.failures, *self._without_converter(frame)]
            raise UnsupportedError(describe(failures, frame.opsets)) from None
        except (Refusal, Undecided) as refusal:
            raise UnsupportedError(f"the model's inputs and outputs cannot be converted: {refusal}") from None
        graph.input_names, graph.output_names = [port.name for port in ports], [port.name for port in outputs]
        if self.workspace.journal:
            for op in graph.all_ops():
                self.workspace.log([op.origin.node], "emitted", repr(op))
        return Lowered(graph, self.steps)

    def _without_converter(self, frame: _Frame) -> list[Failure]:
        """The nodes that have neither a converter nor a function body, also in subgraphs that were never reached."""
        graph = self.model.proto.graph
        nodes, _ = needed_nodes(graph.node, (), [output.name for output in graph.output])
        return [
            Failure(node, NO_CONVERTER)
            for node in all_nodes(nodes)
            if not self.workspace.rules.converters_for(*signatures.op_of(node, frame.opsets))
            and not self.bodies.has_body(node, frame.opsets)
        ]

    def _graph(
        self, builder: Builder, graph: onnx.GraphProto, outer: _Frame, arguments: Mapping[str, object]
    ) -> list[object]:
        outputs = [output.name for output in graph.output]
        nodes, read = needed_nodes(graph.node, (), outputs)
        values = {x.name: self._constant(x) for x in graph.initializer if x.name in read}
        for name, readers in Counter(name for node in nodes for name in node.input if name in values).items():
            values[name].is_tied = readers > 1 and int(values[name].count) > SMALL
        values |= {x.values.name: self.model.sparse_tensor(x) for x in graph.sparse_initializer}
        frame = replace(outer, values=outer.values.new_child({**values, **arguments}))
        return self._nodes(builder, nodes, frame, outputs, read)

    def _nodes(
        self, builder: Builder, nodes: list[onnx.NodeProto], frame: _Frame, outputs: Sequence[str], read: set[str]
    ) -> list[object]:
        failures: list[Failure] = []
        is_invalid = True
        provenance = self.workspace.provenance
        outer_origin = provenance.origin
        for position, node in enumerate(nodes):
            results: list[object] = [_FAILED] * len(node.output)
            self.workspace.begin(Origin(" in ".join(filter(None, [label(node), outer_origin.node]))))
            if frame.is_main:
                provenance.rules_used.clear()
            try:
                try:
                    results = self._node(builder, node, frame, read)
                except control_flow.Fork as fork:
                    if failures or control_flow.condition_key(fork.condition) in builder.assumed:
                        raise
                    return self._fork(builder, fork.condition, nodes[position:], frame, outputs, read)
            except control_flow.Fork as fork:
                is_decided = control_flow.condition_key(fork.condition) in builder.assumed
                if not (failures or frame.is_main or is_decided):
                    raise
                failures.append(Failure(node, str(fork)))
                is_invalid = False
            except _Blocked as blocked:
                failures += blocked.failures
                is_invalid &= not blocked.failures
            except (Refusal, Undecided) as refusal:
                failures.append(Failure(node, str(refusal), [frame.values.get(name) for name in node.input]))
                is_invalid &= isinstance(refusal, Invalid)
            except RecursionError:
                failures.append(Failure(node, self._endless(node, frame)))
                is_invalid = False
            finally:
                provenance.origin = outer_origin
            frame.values.maps[0].update(zip(node.output, results, strict=True))
            if frame.is_main:
                self._record(node, results)
        results = [self._value(frame, name, "the graph's outputs") for name in outputs]
        if failures and is_invalid and builder.parent:
            raise _InvalidGraph(failures)
        if failures or any(result is _FAILED for result in results):
            raise _Blocked(failures)
        return results

    def _endless(self, node: onnx.NodeProto, frame: _Frame) -> str:
        reason = "its rules or its function call each other without end"
        if own := [at for at in self.workspace.provenance.rules_used if not is_packaged(at)]:
            reason += f" ({', '.join(own)})"
        if len(self.workspace.rules.converters_for(*signatures.op_of(node, frame.opsets))) > 1:
            reason += "; to call an earlier pack's converter of the same op, write `overridden()`"
        return reason

    def _fork(
        self,
        builder: Builder,
        condition: object,
        rest: list[onnx.NodeProto],
        frame: _Frame,
        outputs: Sequence[str],
        read: set[str],
    ) -> list[object]:
        def continuation(arm: Builder) -> list[object]:
            return self._nodes(arm, rest, replace(frame, values=frame.values.new_child(), is_main=False), outputs, read)

        def as_declared(arm: Builder) -> list[object]:
            results = continuation(arm)
            for value, result in zip(self.model.proto.graph.output, results, strict=True):
                declared = value.type.tensor_type.shape.dim
                if declared and isinstance(result, Tensor) and len(result.shape) != len(declared):
                    raise Invalid(f"`{value.name}` would not have the {len(declared)} axes that the model declares")
            return results

        try:
            return list(control_flow.branch(builder, condition, continuation, continuation))
        except control_flow.Fork as fork:
            if not frame.is_main:
                raise
            try:  # an output has one rank in a file, so the declared one decides
                self.workspace.sizes.follows_declared_ranks = True
                return list(control_flow.branch(builder, condition, as_declared, as_declared))
            except Invalid:
                raise fork from None

    def _record(self, node: onnx.NodeProto, results: list[object]) -> None:
        self.steps.append(Step(node, tuple(self.workspace.provenance.rules_used), results))
        for name, result in zip(node.output, results, strict=True):
            if type(result) is Tensor and result.producer and result.source is None:
                result.source = Source(name)

    def _value(self, frame: _Frame, name: str, reader: str) -> object:
        for values in frame.values.maps:
            if name in values:
                return values[name]
        raise ModelError(f"no node or input gives `{name}`, which is read by {reader}")

    def _node(self, builder: Builder, node: onnx.NodeProto, frame: _Frame, read: set[str]) -> list[object]:
        op, opset = signatures.op_of(node, frame.opsets)
        inputs = [
            self._value(frame, name, self.workspace.provenance.origin.node) if name else None for name in node.input
        ]
        protos = {a.name: frame.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        given = {name: proto for name, proto in protos.items() if proto is not None}
        if candidates := self.workspace.rules.converters_for(op, opset):
            attributes = {name: self._attribute(proto, frame) for name, proto in given.items()}
            if _FAILED in inputs and candidates[0].newest.inputs[-1].is_variadic:
                raise _Blocked
            wanted = [name in read for name in node.output]
            results = convert_node(builder, candidates, converters.Node(opset, inputs, attributes, wanted), logs=True)
            _pass_types_on(candidates[0].newest, inputs, results)
            return [builder.tensor(x) if isinstance(x, converters.SCALARS) else x for x in results]
        if not self.bodies.has_body(node, frame.opsets):
            raise Refusal(NO_CONVERTER)
        if _FAILED in inputs:
            raise _Blocked
        self.workspace.log([self.workspace.provenance.origin.node], "converted", "through its function body")
        return self._inline(builder, node, self.bodies.function_of(node, given, inputs, frame.opsets), inputs, read)

    def _inline(
        self, builder: Builder, node: onnx.NodeProto, function: Function, inputs: list[object], read: set[str]
    ) -> list[object]:
        body = function.body
        arguments = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        wanted = [inner for inner, outer in zip(body.output, node.output, strict=False) if outer in read]
        nodes, inner_read = needed_nodes(body.node, (), wanted)
        frame = _Frame(ChainMap(arguments), function.opsets, function.attributes)
        results = dict(zip(wanted, self._nodes(builder, nodes, frame, wanted, inner_read), strict=True))
        return [results.get(body.output[i]) if i < len(body.output) else None for i in range(len(node.output))]

    def _attribute(self, proto: onnx.AttributeProto, frame: _Frame) -> object:
        value = signatures.plain_attribute(proto)
        if isinstance(value, onnx.TensorProto):
            return self._constant(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self.model.sparse_tensor(value)
        if not isinstance(value, onnx.GraphProto):
            return value

        def call(builder: Builder, /, *arguments: object) -> list[object]:
            if len(arguments) != len(value.input):
                raise Refusal(f"the graph `{proto.name}` takes {len(value.input)} inputs, not {len(arguments)}")
            tensors = [builder.tensor(x) if isinstance(x, converters.SCALARS) else x for x in arguments]
            names = {formal.name: tensor for formal, tensor in zip(value.input, tensors, strict=True)}
            steps_left = self.workspace.budget.left - 100 * len(value.node)
            try:
                return builder.budget.nested(partial(self._graph, builder, value, replace(frame, is_main=False)), names)
            finally:
                self.workspace.budget.left = steps_left

        types = [formal.type.tensor_type for formal in value.input]
        vars(call)["input_ranks"] = [len(kind.shape.dim) if kind.HasField("shape") else None for kind in types]
        return call

    def _constant(self, proto: onnx.TensorProto) -> Tensor:
        tensor = self.model.tensor(proto)
        return self.workspace.constant(tensor.data) if not tensor.declared and int(tensor.count) <= SMALL else tensor


def _pass_types_on(signature: signatures.Signature, inputs: list[object], results: list[object]) -> None:
    """Gives each result the declared type, such as float16, of the input that shares its type variable."""
    pairs = zip(signature.inputs, inputs, strict=False)
    types = {formal.type_variable: x.declared for formal, x in pairs if type(x) is Tensor and x.declared}
    for formal, result in zip(signature.outputs, results, strict=False):
        if formal.type_variable and type(result) is Tensor and result.producer and result.dtype == "f32":
            result.declared = result.declared or types.get(formal.type_variable)


def _input_tensor(port: Port) -> Tensor:
    if port.shape is None:
        hint = flag("--shape", f"{port.name}=SIZES")
        raise UsageError(f"the model does not give the rank of `{port.name}`; pass {hint}, with sizes like 1,3,224,224")
    return Tensor(_boundary_type(port), port.shape, source=Source(port.name))


def _output_tensor(builder: Builder, port: Port, value: object, is_stored: bool) -> Tensor:
    if not isinstance(value, Tensor):
        raise Refusal(f"`{port.name}` is not a tensor")
    if port.dtype and value.dtype != working_type(port.dtype):
        if is_stored and value.is_constant:  # ONNX Runtime too gives it as it is, whatever the output declares
            return builder.tensor(value, value.declared if value.declared in NUMPY_TYPES else None)
        raise Refusal(f"the rules give `{port.name}` the type {value.dtype}, and the model declares {port.dtype}")
    return builder.tensor(value, _boundary_type(port) if port.dtype else None)


def _fits_a_file(port: Port) -> bool:
    return port.dtype in NUMPY_TYPES and port.dtype != "c64"


def _boundary_type(port: Port) -> str:
    if not port.dtype or not _fits_a_file(port):
        raise UnsupportedError(f"`{port.name}` has the type {port.dtype}, which a TFLite file cannot take or give")
    return port.dtype
