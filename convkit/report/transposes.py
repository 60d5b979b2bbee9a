"""Says why each transpose is still in a graph."""

from collections import deque

from ..builder import Builder, Workspace
from ..ir import Graph, Op
from ..language import Rules
from ..passes.layout.orders import Order, moving_axes
from ..passes.layout.plan import LayoutPlan, Link, Value


def why_transposes_stay(graph: Graph, rules: Rules) -> dict[Op, str]:
    transposes = [op for op in graph.ops if rules.ops[op.kind].layout.permutation]
    if not transposes:
        return {}
    plan, reasons = LayoutPlan(graph, Builder(Workspace(rules))), {}
    for op in transposes:
        if op.inputs[0] not in plan.views:
            reasons[op] = "it reorders a constant that is stored compressed"
            continue
        (value, before), (_, after) = plan.views[op.inputs[0]], plan.views[op.outputs[0]]
        earlier, later = _obstacle(value, after), _obstacle(value, before)
        ends = [_described(link, graph, rules) if link else "ops where it would cost more" for link in (earlier, later)]
        reasons[op] = f"it lies between {ends[0]} and {ends[1]}"
    return reasons


def _obstacle(start: Value, wanted: Order) -> Link | None:
    """The nearest op that could not follow if `start` were stored in this order."""
    seen, queue = {start}, deque([(start, wanted)])
    while queue:
        value, order = queue.popleft()
        for link in value.links:
            if moving_axes(value.tensor, link.order(link.node.state)) == moving_axes(value.tensor, order):
                continue
            if (state := link.state_for(order)) is None:
                return link
            onward = [x for x in link.node.links if x.side is not None and x.value not in seen]
            seen.update(x.value for x in onward)
            queue.extend((x.value, x.order(state)) for x in onward)
    return None


def _described(link: Link, graph: Graph, rules: Rules) -> str:
    op, rule = link.node.op, link.node.rule
    if op is None:
        is_input = link is link.value.links[0]
        advice = "; see --io-layout nhwc" if len(link.view) == 4 and graph.input_names else ""
        return f"an {'input' if is_input else 'output'} (whose axis order is set{advice})"
    if rules.ops[op.kind].layout.is_fixed:
        why = "has a fixed layout"
    elif rule and rule.new_shape:
        why = "merges or splits the axes that would move"
    else:
        why = (
            "keeps its last axes in place"
            if rule and rule.keeps_last
            else "needs this operand in its original axis order"
        )
    return f"{op.kind} of {op.origin.node} (which {why})"
