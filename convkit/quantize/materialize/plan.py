"""The plan that says how each op is quantized, and the changes that a graph needs before it can follow one."""

from dataclasses import dataclass, field

from ...fidelity.evaluator import joining_axis
from ...ir import Op, QParams, Tensor
from ..calibrate.calibration import Inputs
from ..calibrate.observer import HEADROOM, MinMaxObserver
from ..kernels import has_kernel, with_integer_kernels
from ..network import Network
from .weight_formats import Operands
from .weights import QuantizedWeights


@dataclass
class QuantizationPlan:
    """An op runs on integers if it is in `widths`, and otherwise in float, on its own operands or on `operands`."""

    widths: dict[Op, str] = field(default_factory=dict)  # the type of its activations
    qparams: dict[Tensor, QParams] = field(default_factory=dict)
    weights: dict[Op, QuantizedWeights] = field(default_factory=dict)  # of the integer layers
    int8_qparams: dict[Tensor, QParams] = field(default_factory=dict)  # for where a 16-bit tensor is read in 8 bits
    operands: dict[Op, Operands] = field(default_factory=dict)  # with the weights in some `WeightFormat`


def decompose_widened(
    network: Network, plan: QuantizationPlan, samples: list[Inputs]
) -> tuple[Network, QuantizationPlan, dict[Tensor, Tensor]]:
    """Copies the network, and decomposes the widened ops that lack a 16-bit kernel.

    Returns the copy, its plan, and the original of each of its tensors.
    """
    graph, copies = network.graph.copy()
    ops = dict(zip(network.graph.all_ops(), graph.all_ops(), strict=True))
    wanted = {ops[op]: width for op, width in plan.widths.items()}
    successors = with_integer_kernels(graph, network.workspace, wanted.get)
    copies = {old: successors.get(new, new) for old, new in copies.items()}
    copy, known = Network(graph, network.workspace), set(ops.values())

    qparams = {copies[x]: own for x, own in plan.qparams.items()}
    fresh = [op for op in copy.ops if op not in known]
    observer = MinMaxObserver.of(copy, samples if fresh else ())
    for tensor in (x for op in fresh for x in op.outputs if x not in qparams and x.dtype == "f32"):
        low, high = (HEADROOM["i16"] * end for end in observer.min_max(tensor))
        qparams[tensor] = QParams.from_range(low, high, "i16")

    widths = {}
    for op, width in (wanted | dict.fromkeys(fresh, "i16")).items():
        if possible := [dtype for dtype in (width, "i8") if has_kernel(copy.table, op, dtype)]:
            widths[op] = possible[0]
    layers = {ops[op]: layer for op, layer in plan.weights.items()}
    narrow = {copies[x]: own for x, own in plan.int8_qparams.items()}
    operands = {ops[op]: [x and copies.get(x, x) for x in inputs] for op, inputs in plan.operands.items()}
    return copy, QuantizationPlan(widths, qparams, layers, narrow, operands), {new: old for old, new in copies.items()}


def split_outputs(network: Network, plan: QuantizationPlan, assembled: set[Tensor]) -> Network:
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
        if qparams := plan.qparams.get(part):
            plan.int8_qparams.update({result: plan.int8_qparams[part]} if part in plan.int8_qparams else {})
            plan.qparams[result], plan.widths[graph.ops[-1]] = qparams, qparams.dtype
        return result

    named: dict[str, Tensor] = {}
    for name, output in zip(graph.output_names, graph.outputs, strict=True):
        found = parts(output)
        found = found if joining_axis([part.shape for part in found], output.shape) is not None else [output]
        named |= {f"{name}:{i}" if len(found) > 1 else name: part for i, part in enumerate(found)}
    graph.output_names, graph.outputs = list(named), list(named.values())
    return Network(graph, network.workspace)
