"""A plan says which ops run on integers, on which grids and with which weights."""

from typing import NamedTuple

from ..fidelity.evaluator import joining_axis
from ..ir import Op, QParams, Tensor
from .calibration import Inputs
from .extremes import Extremes
from .grids import HEADROOM
from .layers import Layer
from .network import Network
from .substitutes import has_kernel, with_integer_kernels


class Plan(NamedTuple):
    widths: dict[Op, str]
    grids: dict[Tensor, QParams]
    layers: dict[Op, Layer]
    narrow: dict[Tensor, QParams]  # where a 16-bit tensor has to be taken in 8


def runnable(network: Network, plan: Plan, samples: list[Inputs]) -> tuple[Network, Plan, dict[Tensor, Tensor]]:
    """A copy of the network in which widened ops that lack a 16-bit kernel are built from others.

    Also gives its plan, and for each of its tensors the original.
    """
    graph, copies = network.graph.copy()
    ops = dict(zip(network.graph.all_ops(), graph.all_ops(), strict=True))
    wanted = {ops[op]: width for op, width in plan.widths.items()}
    successors = with_integer_kernels(graph, network.workspace, wanted.get)
    copies = {old: successors.get(new, new) for old, new in copies.items()}
    copy, known = Network(graph, network.workspace), set(ops.values())

    grids = {copies[x]: grid for x, grid in plan.grids.items()}
    fresh = [op for op in copy.ops if op not in known]
    extremes = Extremes.of(copy, samples if fresh else ())
    for tensor in (x for op in fresh for x in op.outputs if x not in grids and x.dtype == "f32"):
        low, high = (HEADROOM["i16"] * end for end in extremes.span(tensor))
        grids[tensor] = QParams.from_range(low, high, "i16")

    widths = {}
    for op, width in (wanted | dict.fromkeys(fresh, "i16")).items():
        if possible := [dtype for dtype in (width, "i8") if has_kernel(copy.table, op, dtype)]:
            widths[op] = possible[0]
    layers = {ops[op]: layer for op, layer in plan.layers.items()}
    narrow = {copies[x]: grid for x, grid in plan.narrow.items()}
    return copy, Plan(widths, grids, layers, narrow), {new: old for old, new in copies.items()}


def split_outputs(network: Network, plan: Plan, assembled: set[Tensor]) -> Network:
    """Makes each part of a joined output an output, since one integer tensor cannot have a scale for each.

    A part has its axes in the output's order. What is done to the whole in any other way stays in float.
    """
    graph = network.graph

    def parts(tensor: Tensor) -> list[Tensor]:
        op = tensor.producer
        if op is None or tensor not in assembled:
            return [tensor]
        if network.table[op.kind].variadic:
            return [part for x in op.inputs if x for part in parts(x)]
        if network.table[op.kind].layout.permutation and len(inner := parts(network.activations(op)[0])) > 1:
            return [transposed(op, part) for part in inner]
        return [tensor]

    def transposed(op: Op, part: Tensor) -> Tensor:
        assert op.inputs[1] is not None
        result = Tensor(part.dtype, tuple(part.shape[axis] for axis in op.inputs[1].data))
        graph.ops.append(Op(op.kind, [part, op.inputs[1]], [result], op.options, op.origin))
        if grid := plan.grids.get(part):
            plan.narrow.update({result: plan.narrow[part]} if part in plan.narrow else {})
            plan.grids[result], plan.widths[graph.ops[-1]] = grid, grid.dtype
        return result

    named: dict[str, Tensor] = {}
    for name, output in zip(graph.output_names, graph.outputs, strict=True):
        found = parts(output)
        found = found if joining_axis([part.shape for part in found], output.shape) is not None else [output]
        named |= {f"{name}:{i}" if len(found) > 1 else name: part for i, part in enumerate(found)}
    graph.output_names, graph.outputs = list(named), list(named.values())
    return Network(graph, network.workspace)
