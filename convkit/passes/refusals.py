"""The one message that lists every node that could not be lowered."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from ..language.signatures import op_name

NO_CONVERTER = "no rule converts it; add one under `converters:` in a pack that says `extends: builtin`"
_NAMES_SHOWN = 3


class Failure(NamedTuple):
    node: onnx.NodeProto
    reason: str


def describe(failures: Sequence[Failure]) -> str:
    grouped: dict[str, dict[str, dict[str, None]]] = {}
    for node, reason in failures:
        by_reason = grouped.setdefault(op_name(node.domain, node.op_type), {})
        by_reason.setdefault(reason, {})[node.name or next(iter(node.output), "")] = None
    total = sum(len(names) for by_reason in grouped.values() for names in by_reason.values())
    lines = [f"{total} node{'s' * (total != 1)} cannot be converted:"]
    for op, by_reason in sorted(grouped.items()):
        lines.append(f"  {op}")
        for reason, names in by_reason.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"    {', '.join(f'`{name}`' for name in list(names)[:_NAMES_SHOWN])}{more}: {reason}")
    return "\n".join(lines)
