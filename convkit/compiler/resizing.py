"""Lets `--shape` change a size that the model fixes, and refuses that where the graph has the size built in."""

from collections.abc import Callable, Mapping, Sequence

from ..builder import Workspace
from ..errors import ConvkitError, UnsupportedError, UsageError, flag
from ..frontend.graphs import Port, all_nodes, constant_names, subgraphs, with_graph
from ..frontend.reader import Model
from ..ir import Dim, Graph, Shape
from ..language import Rules
from ..lowering import lower

_ADVICE = "export the model again at that size, or with that size dynamic"


def changed_inputs(model: Model, shapes: Mapping[str, Sequence[int | str]]) -> dict[str, list[int]]:
    """The axes at which `shapes` differ from a fixed size, by input."""
    graph, changed = model.proto.graph, {}
    for value in (x for x in graph.input if x.name in shapes and x.name not in constant_names(graph)):
        dims, shape = value.type.tensor_type.shape.dim, shapes[value.name]
        if len(dims) == len(shape) and (axes := [i for i, dim in enumerate(dims) if 0 < dim.dim_value != shape[i]]):
            changed[value.name] = axes
    return changed


def with_sizes_open(model: Model, changed: Mapping[str, Sequence[int]]) -> Model:
    """Any other size that the model declares may have followed from those, so only the ranks stay."""
    model = with_graph(model, model.proto.graph)
    graph = model.proto.graph
    inner = [part for node in all_nodes(graph.node) for part in subgraphs(node)]
    values = [*graph.output, *graph.value_info, *(x for g in inner for x in (*g.input, *g.output, *g.value_info))]
    dims = [dim for value in values for dim in value.type.tensor_type.shape.dim]
    dims += [x.type.tensor_type.shape.dim[axis] for x in graph.input for axis in changed.get(x.name, ())]
    for dim in dims:
        dim.Clear()
    return model


def check_resized(
    original: Callable[[], tuple[Model, list[Port]]],
    model: Model,
    ports: list[Port],
    changed: Mapping[str, Sequence[int]],
    rules: Rules,
) -> None:
    """A constant shape may refuse the new size. Or it may take it, and mix up the samples of a batch."""
    try:
        before = lower(*original(), Workspace(rules)).graph
    except ConvkitError:  # for a reason of its own, which the conversion will give
        return
    if (name := next((name for name in changed if name in before.input_names), None)) is None:
        return
    old, new = before.named_inputs[name].shape, next(port.shape or () for port in ports if port.name == name)
    problem = f"the model fixes `{name}` at {list(old)}, and its graph does not allow {list(new)}"
    try:
        after: Graph = lower(model, ports, Workspace(rules)).graph
    except UnsupportedError as error:
        if len(old) == 4 and old[1] == new[3] != new[1]:
            example = flag("--shape", f"{name}={new[0]},{new[3]},{new[1]},{new[2]}")
            advice = "--shape takes the ONNX model's layout, also with --pixels or --io-layout"
            raise UsageError(f"{problem}; {advice}, as in {example}") from None
        raise UsageError(f"{problem}; {_ADVICE}\n{error}") from None
    for output, was, now in zip(after.output_names, before.outputs, after.outputs, strict=True):
        if len(old) > 1 and not _keeps_batch(was.shape, now.shape, old[0], new[0]):
            raise UsageError(f"{problem}: `{output}` would be {now} in place of {was}; {_ADVICE}")


def _keeps_batch(was: Shape, now: Shape, old: Dim, new: Dim) -> bool:
    if len(was) < 2 or len(was) != len(now) or not isinstance(old, int) or was[0] != old:
        return True
    if isinstance(new, int) and (new == old or was == now):
        return now[0] == old
    if not isinstance(new, int):
        return was == now or any(a == old and not isinstance(b, int) for a, b in zip(was, now, strict=True))
    return (old, new) in zip(was, now, strict=True)
