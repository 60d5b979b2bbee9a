"""Runs a private op by its own rule, so that the nodes around it can still be compared with ONNX Runtime."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from ...builder import Workspace
from ...errors import ConvkitError
from ...execute import execute
from ...frontend.graphs import all_nodes, input_ports, label, with_graph
from ...frontend.reader import Model
from ...ir import Graph
from ...language import Rules, signatures
from ...language.paths import is_packaged
from ...lowering import lower
from ...lowering.refusals import first_few
from ...passes.legalize import decompose_all
from .onnx_runtime import NoAnswer, Value


@dataclass
class PrivateOps:
    """A rule that only calls standard ops defines its op, as a function body would."""

    rules: Rules
    unchecked: dict[str, None] = field(default_factory=dict)  # the nodes that were run this way

    def is_in(self, node: onnx.NodeProto, model: Model) -> bool:
        """Whether the node is a private op, or has one in its subgraphs or its function."""
        opsets = {x.domain: x.version for x in model.proto.opset_import}
        bodies = {(body.domain, body.name): body.node for body in model.proto.functions}
        return any(
            any(converter.is_private for converter in self.rules.converters_for(*signatures.op_of(inner, opsets)))
            or any(self.is_in(called, model) for called in bodies.get((inner.domain, inner.op_type), ()))
            for inner in all_nodes([node])
        )

    def run(self, alone: Model, feeds: Mapping[str, Value], constants: set[str]) -> dict[str, Value]:
        """The results of a model of one node. Its rule may need to know that some inputs are `constants`."""
        model, (node,) = with_graph(alone, alone.proto.graph), alone.proto.graph.node
        arrays = {name: np.asarray(x) for name, x in feeds.items()}
        model.proto.graph.initializer.extend(onnx.numpy_helper.from_array(arrays[name], name) for name in constants)
        workspace = Workspace(self.rules)
        try:
            graph = lower(model, input_ports(model, {}, {}), workspace).graph
            self._require_standard_ops(graph, node)
            decompose_all(graph, workspace)
            results = execute(graph, [arrays[name] for name in graph.input_names], None)
        except ConvkitError as error:
            raise NoAnswer(f"{label(node)} does not run by its rule: {error}") from None
        self.unchecked[label(node)] = None
        # Rules compute every float as float32, and the nodes that follow expect the model's own type.
        floats = next((x.dtype for x in arrays.values() if x.dtype.kind == "f"), np.float32)
        with np.errstate(over="ignore"):
            results = [x.astype(floats, copy=False) if x.dtype.kind == "f" else x for x in results]
        return dict(zip(graph.output_names, results, strict=True))

    @property
    def note(self) -> str:
        return f"no reference runtime runs {first_few(list(self.unchecked))}, so validation trusts the rules there"

    def _require_standard_ops(self, graph: Graph, node: onnx.NodeProto) -> None:
        for op in graph.all_ops():
            rule = op.origin.rules[-1] if op.origin.rules else None
            if rule and not is_packaged(rule) and "moves_data" not in self.rules.ops[op.kind].traits:
                raise NoAnswer(
                    f"neither ONNX Runtime nor onnx.reference runs {label(node)}. Its rule ({rule}) emits {op.kind},"
                    " and would stand in for it if it only called standard ops, such as `onnx.Relu(X)`"
                )
