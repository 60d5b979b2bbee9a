"""The one message that lists every node that could not be lowered."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx

from ..errors import flag
from ..frontend.graphs import needed_nodes
from ..language.signatures import op_name, op_of, signature

NO_CONVERTER = "no rule converts it"
_ADVICE = (
    "To add it, save this as my_pack/rules.yaml and replace each TODO. `convkit ops` lists what a rule can emit.\n"
    "Then run `convkit check my_pack`, and `convkit run my_pack MODEL.onnx`."
)
_NEEDS_RESULTS = (
    "\nNothing else runs a private op, so that run needs --data with the model's inputs and outputs,\n"
    "unless its rule only calls standard ops, such as `onnx.Relu(X)`."
)
_NAMES_SHOWN = 3


class Failure(NamedTuple):
    node: onnx.NodeProto
    reason: str
    operands: Sequence[Any] = ()  # if lowering got as far as the node


def first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def way_around(graph: onnx.GraphProto, inputs: set[str]) -> str:
    """Advice on how to convert a model without some of its inputs."""
    free = [x.name for x in graph.output if inputs.isdisjoint(needed_nodes(graph.node, (), [x.name])[1])]
    if free:
        return f"to convert the outputs that do not need it, pass {flag('--outputs', ','.join(free))}"
    return "to convert what follows it, name the first numeric tensors with --inputs"


def describe(failures: Sequence[Failure], opsets: dict[str, int]) -> str:
    grouped: dict[str, dict[str, dict[str, None]]] = {}
    for node, reason, _ in failures:
        by_reason = grouped.setdefault(op_name(node.domain, node.op_type), {})
        by_reason.setdefault(reason, {})[node.name or next(iter(node.output), "")] = None
    total = sum(len(names) for by_reason in grouped.values() for names in by_reason.values())
    lines = [f"{total} node{'' if total == 1 else 's'} cannot be converted:"]
    for op, by_reason in sorted(grouped.items()):
        lines.append(f"  {op}")
        for reason, names in by_reason.items():
            lines.append(f"    {first_few([f'`{name}`' for name in names])}: {reason}")
    return "\n".join([*lines, *_pack([x for x in failures if x.reason == NO_CONVERTER], opsets)])


def _pack(missing: list[Failure], opsets: dict[str, int]) -> list[str]:
    """A pack with a converter for the first node of each op."""
    from .skeleton import skeleton

    items: dict[str, list[str]] = {}
    for node, _, operands in missing:
        op, opset = op_of(node, opsets)
        if op not in items:
            items[op] = skeleton(node, opset, operands or [None] * len(node.input))
    lines = [f"  {line}" for item in items.values() for line in item]
    is_private = any(signature(*op_of(node, opsets)) is None for node, *_ in missing)
    advice = _ADVICE + _NEEDS_RESULTS if is_private else _ADVICE
    return ["", advice, "", "extends: builtin", "converters:", *lines] if lines else []
