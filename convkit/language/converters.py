"""Converters: binds an ONNX op's inputs and attributes to names, and runs the case that fits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

from ..ir import Size, Tensor
from . import signatures
from .evaluation.bodies import Body, Failures, describe_failures, evaluate
from .evaluation.scope import Context, Function, Scope
from .evaluation.values import Refusal
from .signatures import Signature
from .specs.parsing import Entry

OUTPUT_COUNT = "output_count"
USED_OUTPUTS = "used_outputs"  # the names of those that anything reads
OVERRIDDEN = "overridden"  # calls the rule of an earlier pack
SCALARS = (int, float, Size)


class Dropped(Refusal):
    """A case took the node and would lose part of it. An earlier pack must not hide that from its author."""


class Node(NamedTuple):
    """An ONNX node, or a rule's call of a converter."""

    opset: int
    inputs: Sequence[object]
    attributes: dict[str, Any]  # one with an input's name takes that input's place
    wanted: Sequence[bool]  # for each output, whether anything reads it


class Choice(NamedTuple):
    converter: Converter
    case: Body
    scope: Scope

    def outputs(self, wanted: Sequence[bool]) -> list[Any]:
        """The value of each wanted output. The others are None, and cost nothing if `emit` names them."""
        emit, formals = self.case.emit, self.converter.newest.outputs
        names = [formal.name for formal in self.converter.newest.first_outputs(len(wanted))]
        if isinstance(emit, dict):
            given = [evaluate(emit.get(n), self.scope) if w else None for n, w in zip(names, wanted, strict=True)]
        else:
            value = evaluate(emit, self.scope)
            is_several = isinstance(value, list) and (len(formals) > 1 or formals[0].is_variadic)
            given = [*(value if is_several else [value]), *[None] * len(wanted)][: len(wanted)]
        for name, is_wanted, value in zip(names, wanted, given, strict=True):
            if is_wanted and value is None and len(formals) > 1:
                raise Refusal(f"its rule does not emit the output `{name}`")
        for formal, value in zip(self.converter.newest.first_outputs(len(wanted)), given, strict=True):
            is_tensor = formal.types and all(spelling.startswith("tensor(") for spelling in formal.types)
            if is_tensor and (isinstance(value, dict | str) or callable(value)):
                kind = "a record or a mapping" if isinstance(value, dict) else "text or a function"
                raise Refusal(f"its rule gives {kind} for the output `{formal.name}`, which must be a tensor")
        return given


class Converter:
    def __init__(self, entry: Entry, until: int) -> None:
        self._entry = entry  # the rest is parsed on first use, which most converters never get
        self.op: str = entry["op"]
        self.since: int = entry.get("since", 1)
        self.is_private = "inputs" in entry  # it declares its own signature
        self.until = until  # the last opset before its pack's next converter for this op

    @cached_property
    def body(self) -> Body:
        return Body(self._entry)

    @cached_property
    def versions(self) -> list[Signature]:
        if self.is_private:
            return [signatures.declared(self._entry)]
        if "signatures" in self._entry:
            return signatures.from_json(self._entry["signatures"])
        return signatures.versions(self.op, self.since, self.until)

    @property
    def newest(self) -> Signature:
        return self.versions[0]

    def version_at(self, opset: int) -> Signature:
        return next((version for version in self.versions if version.since <= opset), self.versions[-1])

    @cached_property
    def defaults(self) -> dict[str, object]:
        """Every name that the body may read, with the value that it has if the node lacks it."""
        names: dict[str, object] = {OUTPUT_COUNT: 1, USED_OUTPUTS: []}
        for version in reversed(self.versions):
            names |= {self._renamed.get(name.lower(), name): None for name in version.attributes}
        return names | self.newest.attributes | {p.name: [] if p.is_variadic else None for p in self.newest.inputs}

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """The inputs that were attributes once, by their name in lower case."""
        return {p.name.lower(): p.name for p in self.newest.inputs if p.name not in self.newest.attributes}

    def choose(self, context: Context, node: Node, overridden: Function, failed: Failures) -> Choice:
        """The case that takes the node. `failed` collects those that are passed over."""
        version = self.version_at(node.opset)
        given = {name: x for name, x in self._bind_inputs(version, node.inputs).items() if name not in node.attributes}
        used = [formal.name for formal in compress(self.newest.first_outputs(len(node.wanted)), node.wanted)]
        names = self.defaults | {OUTPUT_COUNT: len(node.wanted), USED_OUTPUTS: used, OVERRIDDEN: overridden}
        for name, value in (version.attributes | node.attributes).items():
            if value is None:
                continue
            is_set = value != version.attributes.get(name)
            if name not in self.newest.attributes and name.lower() in self._renamed:
                name = self._renamed[name.lower()]
            (given if is_set else names)[name] = value
        names |= given
        self._make_tensors(context, names)

        start = len(failed)
        chosen = self.body.choose(Scope(context, names), failed)
        if chosen is None:
            raise Refusal(describe_failures(failed[start:]))
        if unread := ", ".join(f"`{name}`" for name in given if not reads(chosen[0], name)):
            note = f"{chosen[0].at} never reads {unread}: handle it, or list it under `ignores`"
            raise Dropped("; ".join(filter(None, [describe_failures(failed[start:]), note])))
        return Choice(self, *chosen)

    def _bind_inputs(self, version: Signature, inputs: Sequence[object]) -> dict[str, object]:
        formals, newest = version.inputs, self.newest.inputs
        if formals and formals[-1].is_variadic:
            rest = list(inputs[len(formals) - 1 :])
            inputs = [*inputs[: len(formals) - 1], *([rest] if rest else [])]
        if len(inputs) > len(formals):
            raise Refusal(f"it has {len(inputs)} inputs, and the op takes at most {len(formals)}")
        # An input that a later opset renamed goes by its newest name.
        names = [p.name if p.name in self.defaults else newest[i].name for i, p in enumerate(formals)]
        return {name: value for name, value in zip(names, inputs, strict=False) if value is not None}

    def _make_tensors(self, context: Context, names: dict[str, Any]) -> None:
        """Numbers given for an input become a tensor, of the type that the schema ties it to."""
        formals = self.newest.inputs
        for formal in formals:
            value = names[formal.name]
            if type(value) is Tensor or value is None or any("seq(" in spelling for spelling in formal.types):
                continue
            peers = [names[p.name] for p in formals if p.type_variable == formal.type_variable]
            peers = [x for peer in peers for x in (peer if isinstance(peer, list) else [peer])]
            dtype = formal.only_type or next((peer.dtype for peer in peers if type(peer) is Tensor), None)
            items = value if formal.is_variadic else [value]
            items = [context.tensor(x, dtype) if isinstance(x, (*SCALARS, list)) else x for x in items]
            names[formal.name] = items if formal.is_variadic else items[0]


def reads(case: Body, name: str) -> bool:
    """Whether a case reads an input or attribute, or passes it on to the converter that it overrides."""
    return name in case.mentioned or OVERRIDDEN in case.mentioned
