"""What a target says of one op: whether it takes it and why not, its traits, and the vendor's words for it."""

import json
from collections.abc import Callable
from typing import Any

from ..builder import Builder, Workspace
from ..builder.inference import scope_of
from ..errors import RuleError
from ..ir import Op, Tensor, Undecided
from ..language.evaluation.bodies import evaluate, holds
from ..language.evaluation.scope import Scope
from ..language.evaluation.values import Refusal
from ..language.specs.parsing import place_of
from ..language.specs.targets import ENGINE_TRAITS, AcceptedOp
from .number_format import unmet_number_format

Traits = dict[str, Any]
_NO_TERMS = AcceptedOp()


class Device:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.target, self.table = workspace, workspace.rules.target, workspace.rules.ops
        self.name, self.accepted = self.target.name, self.target.accepts
        self.builder = Builder(workspace)

    def refusal(self, op: Op, is_final: bool = True, any_batch: bool = False) -> str | None:
        """Why the op must run on the CPU. Until the graph `is_final`, float may still become any type."""
        terms = self.accepted.get(op.kind)
        if terms is None:
            return f"{self.name} has no such op"
        needs = f"on {self.name} the op needs"
        computed = [x for x in (*op.inputs, *op.outputs) if x and not x.is_constant]
        if any(x.has_open_size for x in computed):
            return f"{needs} static shapes, and a size here is known only at run time"
        if dtype := self.missed_type(op, is_final):
            return f"{needs} {' or '.join(terms.types)}, not {dtype}"
        if self.exceeded_rank(op) is not None:
            return f"{needs} at most {terms.max_rank} axes"
        guards = {**terms.needs, **terms.needs_quantized} if op.is_quantized else terms.needs
        if wanted := self.ask(_first_unmet, guards, op, **({"batch": None} if any_batch else {})):
            return f"{needs} {wanted}"
        if wanted := op.is_quantized and unmet_number_format(op, self.builder):
            return f"{needs} {wanted}"
        for name, x in self.table[op.kind].named(op.inputs) if terms.packs else ():
            if name in terms.packs and x and not x.is_constant:
                return f"{needs} a constant {name}"
        for inner in (inner for part in op.subgraphs for inner in part.ops):
            if reason := self.refusal(inner):
                return f"for the {inner.kind} inside it, {reason}"
        if limit := self.exceeded_batch(op):
            return f"{needs} a batch of at most {limit}"
        if multiple := self.missed_multiple(op):
            return f"{needs} inputs in multiples of {multiple}"
        return None

    def is_copy(self, op: Op) -> bool:
        """Whether the DMA engine runs the op, if the device takes it."""
        dma, spec = self.target.dma, self.table[op.kind]
        return dma is not None and dma.runs(spec.traits, bool(spec.layout.permutation))

    def _terms(self, op: Op) -> AcceptedOp:
        return self.accepted.get(op.kind, _NO_TERMS)

    def missed_type(self, op: Op, is_final: bool = False) -> str | None:
        types = self._terms(op).types
        used = (x.dtype for x in (*op.inputs, *op.outputs) if types and x and not x.is_constant)
        return next((dtype for dtype in used if dtype not in types and (is_final or dtype != "f32")), None)

    def exceeded_rank(self, op: Op) -> int | None:
        limit = self._terms(op).max_rank
        rank = max(len(x.shape) for x in (*op.inputs, *op.outputs) if x)
        return limit if limit is not None and rank > limit else None

    def exceeded_batch(self, op: Op) -> int | None:
        limit, shape = self.trait(op, "max_batch"), op.outputs[0].shape
        return limit if limit and len(shape) > 1 and isinstance(shape[0], int) and shape[0] > limit else None

    def missed_multiple(self, op: Op) -> int | None:
        multiple, data = self.trait(op, "pad_input_to"), self.table[op.kind].data_inputs(op.inputs)
        is_missed = multiple and any(x.shape[-1] % multiple for x in data if x.shape and not x.is_constant)
        return multiple if is_missed else None

    def trait(self, op: Op, name: str) -> Any:
        own = self._terms(op).traits
        value = self.ask(evaluate, own[name], op) if name in own else self._default(name, op)
        if name in ENGINE_TRAITS and value and not (isinstance(value, int) and value > 0):
            place = place_of(own.get(name, self.target.traits.get(name)))
            raise RuleError(f"`{name}` of {op.kind} in {self.name} must be a positive integer, not {value!r}{place}")
        return value

    def _default(self, name: str, op: Op) -> Any:
        default = self.target.traits.get(name)
        if isinstance(default, list) and all(isinstance(item, str) for item in default):
            return op.kind.lower() in (str(kind).lower() for kind in default)
        return None if default is None else self.ask(evaluate, default, op)

    def traits(self, op: Op) -> Traits:
        """Every trait that the target declares, and the names that its guards can read of any op."""
        return {name: self.trait(op, name) for name in self.target.traits} | _common_names(op)

    def vendor_name(self, op: Op) -> str:
        names = self.accepted[op.kind].vendor_names
        return next((str(name) for name, guard in names.items() if self.ask(holds, guard, op)), op.kind)

    def attributes(self, op: Op) -> dict[str, Any]:
        """What the vendor's op is told besides its tensors. One that comes out as None is left out."""
        terms = self.accepted[op.kind]
        if terms.attributes is None:
            return dict(op.options)
        found = {name: self.builder.values(self.ask(evaluate, value, op)) for name, value in terms.attributes.items()}
        for name, value in found.items():
            try:
                json.dumps(value)
            except TypeError:
                fault = f"the attribute `{name}` of {op.kind} must be numbers or text, not {value!r}"
                raise RuleError(fault + place_of(terms.attributes[name])) from None
        return {name: value for name, value in found.items() if value is not None}

    def tables(self, op: Op) -> dict[str, Tensor]:
        """The further constants that the vendor's op reads."""
        tables = {}
        for name, expression in self.accepted[op.kind].tables.items():
            found = self.ask(evaluate, expression, op)
            if not (isinstance(found, Tensor) and found.is_constant):
                fault = f"the table `{name}` of {op.kind} must be a constant, like `tensor([1, 2], 'i8')`"
                raise RuleError(fault + place_of(expression))
            tables[name] = Tensor.of(found.data)
        return tables

    def multiplications(self, op: Op) -> int:
        expression = self.table[op.kind].multiplications
        return 0 if expression is None else int(self.ask(evaluate, expression, op))

    def bound(self, op: Op) -> list[Tensor]:
        """The tensors that the vendor's op reads, in its order."""
        spec = self.table[op.kind]
        own_order = self.accepted[op.kind].operands
        wanted = spec.operands if own_order is None else own_order
        return [x for name in wanted for own, x in spec.named(op.inputs) if x and own == name]

    def common_names(self, op: Op) -> dict[str, Any]:
        """What an expression can read of any op."""
        return _common_names(op) | {"batch": self.workspace.batch}

    def ask(self, question: Callable[[Any, Scope], Any], expression: Any, op: Op, **names: Any) -> Any:
        builder = self.builder
        own = scope_of(builder, op) if op.kind in self.table else None
        try:
            return question(expression, Scope(builder, self.common_names(op) | names, own))
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"the target {self.name} fails on {op.kind} of {op.origin.node}: {refusal}") from None


def _first_unmet(guards: dict[str, Any], scope: Scope) -> str | None:
    return next((wanted for wanted, guard in guards.items() if not holds(guard, scope)), None)


def _common_names(op: Op) -> dict[str, Any]:
    return {"op": op.kind, "operands": [x for x in op.inputs if x], "outputs": op.outputs, "result": op.outputs[0]}
