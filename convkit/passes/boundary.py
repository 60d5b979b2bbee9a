"""Changes the types of a graph's inputs and outputs, where all that they lead to is a cast from or to float32."""

from collections.abc import Callable, Collection

from ..builder import Workspace
from ..builder.editor import GraphEditor, conversion
from ..ir import Graph, Op, Origin, QParams, Tensor
from .dataflow import Dataflow

BYTES = QParams("u8", 1.0, 0)
_OTHER_FLOATS = ("f16", "f64")


def make_ports_float32(graph: Graph, workspace: Workspace) -> list[str]:
    """Gives float16 and float64 ports the type that the graph computes in. Returns their names."""
    ports = (*graph.named_inputs.items(), *graph.named_outputs.items())
    names = list(dict.fromkeys(name for name, x in ports if x.dtype in _OTHER_FLOATS))
    inputs = {x: Tensor("f32", x.shape, source=x.source) for x in graph.inputs if x.dtype in _OTHER_FLOATS}
    graph.inputs = [inputs.get(x, x) for x in graph.inputs]
    editor = GraphEditor(graph, workspace)
    for old, new in inputs.items():
        editor.redirect(old, editor.builder.tensor(new, old.dtype))
    casts = {op: inputs[op.first_input] for op in graph.ops if _is_cast(op, workspace) and op.first_input in inputs}
    with workspace.provenance.within(workspace.provenance.origin):
        for op in editor.visit():
            if op in casts and op.outputs[0].dtype == "f32":
                editor.redirect(op.outputs[0], casts[op])
            else:
                editor.keep(op)
    editor.commit()
    for i, x in enumerate(graph.outputs):
        if x.dtype in _OTHER_FLOATS:
            uncast = x.producer.first_input if x.producer and _is_cast(x.producer, workspace) else x
            graph.outputs[i] = editor.builder.tensor(uncast if uncast.dtype == "f32" else x, "f32")
    graph.prune()
    return names


def bytes_as_floats(graph: Graph, workspace: Workspace, is_wanted: Callable[[str, Op], bool]) -> list[str]:
    """Makes uint8 inputs float, and drops their casts, until `floats_as_bytes`. Returns their names.

    In between, each pass treats them like any float input. `is_wanted` gets an input's name and one of its casts.
    """
    flow, names = Dataflow(graph, workspace.rules.ops), []
    for i, (name, x) in enumerate(graph.named_inputs.items()):
        moved, casts = _way_to_casts(flow, x, workspace) if x.dtype == "u8" else ([], [])
        if any(is_wanted(name, op) for op in casts):
            floats = {tensor: Tensor("f32", tensor.shape, source=tensor.source) for tensor in moved}
            floats |= {op.outputs[0]: floats[op.first_input] for op in casts}
            graph.inputs = [*graph.inputs[:i], floats[x], *graph.inputs[i + 1 :]]
            graph.ops = [op.rewired(floats) for op in graph.ops if op not in casts]
            flow = Dataflow(graph, workspace.rules.ops)
            names.append(name)
    return names


def _way_to_casts(flow: Dataflow, start: Tensor, workspace: Workspace) -> tuple[list[Tensor], list[Op]]:
    """The tensors that only hold an input's elements, and their casts to float. Nothing if anything else reads one."""
    moved, casts = [start], []
    for x in moved:
        for op in flow.readers.get(x, ()):
            if _is_cast(op, workspace) and op.outputs[0].dtype == "f32" and op.outputs[0] not in flow.results:
                casts.append(op)
            elif flow.has(op, "moves_data") and list(flow.table[op.kind].data_inputs(op.inputs)) == [x]:
                moved += op.outputs
            elif not flow.reads_sizes(op):
                return [], []
    return (moved, casts) if flow.results.isdisjoint(moved) else ([], [])


def floats_as_bytes(graph: Graph, workspace: Workspace, names: Collection[str]) -> None:
    """Makes those inputs uint8 again, now with a scale of 1, so that an integer op needs no float before it."""
    # XNNPACK does not take the one step from uint8 to int8, and is several times faster by way of float.
    keeps_floats = workspace.rules.target.costs is not None
    for i, (name, old) in enumerate(zip(graph.input_names, graph.inputs, strict=True)):
        if name not in names or (old.quantization and old.qparams == BYTES):
            continue
        graph.inputs[i], old.source = (new := old.with_qparams(BYTES)), None
        quantizers = [op for op in graph.ops if workspace.rules.ops[op.kind].quantized.converts and old in op.inputs]
        quantizers = [] if keeps_floats else quantizers
        results = [old, *(op.outputs[0] for op in quantizers)]
        ops = [op for x in results for op in _conversions(workspace, Origin(f"the input `{name}`"), new, x)]
        graph.ops = ops + [op for op in graph.ops if op not in quantizers]
        graph.prune()


def _conversions(workspace: Workspace, origin: Origin, x: Tensor, result: Tensor) -> list[Op]:
    if result.dtype != "i16":
        return [conversion(workspace, origin, x, result)]
    signed = result.with_qparams(BYTES.in_type("i8"))  # no kernel goes straight to 16 bits
    return [conversion(workspace, origin, x, signed), conversion(workspace, origin, signed, result)]


def _is_cast(op: Op, workspace: Workspace) -> bool:
    """Whether an op only changes the type: its one option is that type."""
    spec = workspace.rules.ops[op.kind]
    is_plain = (
        "unary" in spec.traits and spec.sets_result_type and not (spec.quantized.converts or spec.quantized.reads_codes)
    )
    return is_plain and list(op.options.values()) == [op.outputs[0].dtype]
