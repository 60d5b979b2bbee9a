"""A report's nodes as text: the rule that took each, and what became of its ops."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import UsageError, nearest
from ..language.paths import is_packaged
from .facts import Report


def explanation(report: Report, wanted: Sequence[str] = ()) -> str:
    """Of all nodes, or of those with these names or op types. Those also list the packaged rewrites that declined."""
    nodes = {node["node"]: node["events"] for node in report["nodes"]}
    final: dict[str, list[dict[str, Any]]] = {}
    for op in report.get("ops", ()):
        final.setdefault(op["node"], []).append(op)
    known = {node: {node, *(part.strip("` ") for part in node.split("`")[:2])} for node in nodes}
    for name in wanted:
        if not any(name in names for names in known.values()):
            raise UsageError(f"no node is called `{name}`{nearest(name, set().union(*known.values()))}")
    lines = []
    for node in nodes | final:
        if not wanted or known.get(node, set()).intersection(wanted):
            rows = [*_events(nodes.get(node, []), bool(wanted))]
            rows += _endings(nodes.get(node, []), final.get(node, [])) if "ops" in report else ()
            lines += [node or "the inputs and outputs", *(f"  {heading:14}{text}" for heading, text in rows)]
    return "\n".join(lines)


def _events(events: list[dict[str, str]], is_full: bool) -> Iterator[tuple[str, str]]:
    for event in events:
        kind, text, rule = event["kind"], event["text"], event["rule"]
        if kind == "converted":
            yield "rule", f"{rule}{', ' * bool(rule and text)}{text}"
        elif kind != "not rewritten" or is_full or not is_packaged(rule):
            yield kind, f"{text} ({rule})" if rule else text


def _endings(events: list[dict[str, str]], ops: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    kinds = {event["kind"] for event in events}
    if not ops:
        yield "ends as", "no op of its own" + ": its result is known, or at hand already" * ("emitted" not in kinds)
    for op in ops:
        device = " on the NPU" * (op["device"] == "npu")
        yield "ends as", f"{op['op']}({', '.join(op['operands'])}) -> {', '.join(op['results'])}{device}"
        if op["transpose_reason"]:
            yield "", f"it stays because {op['transpose_reason']}"
        if op["cpu_reason"]:
            yield "", f"it runs on the CPU: {op['cpu_reason']}"
