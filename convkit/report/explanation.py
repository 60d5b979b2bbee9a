"""A report's nodes as text: the rule that took each, and what became of its ops."""

from collections.abc import Iterator, Sequence

from ..errors import UsageError, nearest
from ..language.paths import is_packaged
from .facts import Report
from .ops import OpFacts


def explanation(report: Report, wanted: Sequence[str] = ()) -> str:
    """The text of `convkit explain`, for all nodes, or in more detail for the `wanted` names and op types."""
    known = {node["node"]: _names(node["node"]) for node in report["nodes"]}
    for name in wanted:
        if not any(name in names for names in known.values()):
            raise UsageError(f"no node is called `{name}`{nearest(name, set().union(*known.values()))}")
    keys = [signature["key"] for signature in report.get("signatures", ())] or [None]
    lines = []
    for number, key in enumerate(keys):
        lines += [f"The signature `{key}`"] if key else []
        lines += _signature_lines(report, number, wanted)
    return "\n".join(lines)


def _names(node: str) -> set[str]:
    """Its whole label, its op type and its name."""
    return {node, *(part.strip("` ") for part in node.split("`")[:2])}


def _signature_lines(report: Report, number: int, wanted: Sequence[str]) -> Iterator[str]:
    nodes = {node["node"]: node["events"] for node in report["nodes"] if number in node["signatures"]}
    final: dict[str, list[OpFacts]] = {}
    for op in (op for op in report.get("ops", ()) if op["signature"] == number):
        final.setdefault(op["node"], []).append(op)
    for node in nodes | final:
        if not wanted or (node in nodes and _names(node).intersection(wanted)):
            rows = [*_events(nodes.get(node, []), bool(wanted))]
            if "ops" in report:
                rows += _endings(nodes.get(node, []), final.get(node, []), report["device_name"])
            yield node or "the inputs and outputs"
            yield from (f"  {heading:14}{text}" for heading, text in rows)


def _events(events: list[dict[str, str]], is_full: bool) -> Iterator[tuple[str, str]]:
    for event in events:
        kind, text, rule = event["kind"], event["text"], event["rule"]
        if kind == "converted":
            yield "rule", ", ".join(filter(None, (rule, text)))
        elif kind != "not rewritten" or is_full or not is_packaged(rule):
            yield kind, f"{text} ({rule})" if rule else text


def _endings(events: list[dict[str, str]], ops: list[OpFacts], device_name: str) -> Iterator[tuple[str, str]]:
    kinds = {event["kind"] for event in events}
    if not ops:
        why = "" if "emitted" in kinds else ": its result is a constant, or is already computed"
        yield "ends as", f"no op of its own{why}"
    for op in ops:
        device = f" on the {device_name}" if op["device"] == "npu" else ""
        yield "ends as", f"{op['op']}({', '.join(op['operands'])}) -> {', '.join(op['results'])}{device}"
        if op["transpose_reason"]:
            yield "", f"it stays because {op['transpose_reason']}"
        if op["cpu_reason"]:
            yield "", f"it runs on the CPU: {op['cpu_reason']}"
