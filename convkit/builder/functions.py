"""Everything that a rule can call: the engine's functions, the op table's ops, the converters and the macros."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..ir import Tensor
from ..language import Rules
from ..language.converters import OUTPUT_COUNT, OVERRIDDEN, Choice, Converter, Dropped, Node
from ..language.definitions import Macro
from ..language.evaluation.bodies import Failures, definition_of, evaluate, function_of, unmet
from ..language.evaluation.functions import FUNCTIONS
from ..language.evaluation.scope import Constant, Function, Scope
from ..language.evaluation.values import Refusal
from ..language.hooks import HOOKS
from ..language.paths import is_packaged
from ..language.signatures import NEWEST
from . import control_flow, declared_sizes, exactness, folding
from .base import AbstractBuilder


def function_table(rules: Rules) -> dict[str, Function]:
    """For one workspace, since constants and macros keep what they have worked out."""
    constants = {name: Constant(partial(evaluate, value)) for name, value in rules.constants.items()}
    return rules.derived(_ops_and_converters) | constants | rules.derived(_macros)


def _ops_and_converters(rules: Rules) -> dict[str, Function]:
    functions = FUNCTIONS | control_flow.FUNCTIONS | declared_sizes.FUNCTIONS | exactness.FUNCTIONS
    functions["precomputed"] = folding.precomputed
    functions["integer_weights"] = lambda builder: builder.workspace.integer_weights
    functions["integer_activations"] = lambda builder: bool(builder.workspace.integers or builder.workspace.mixes_types)
    functions["device_is_channels_first"] = lambda builder: builder.workspace.rules.target.is_channels_first
    functions["will_be_tiled"] = lambda builder: builder.workspace.will_be_tiled
    functions["target_lists"] = lambda builder, op: op in (builder.workspace.rules.target.accepts or ())
    functions["will_be_quantized"] = lambda builder: builder.workspace.will_be_quantized
    functions["left_to_hybrid_kernels"] = _left_to_hybrid_kernels
    functions |= {name: partial(_emit, name) for name in rules.ops}
    return functions | {op if "." in op else f"onnx.{op}": partial(_convert, op) for op in rules.converters}


def _macros(rules: Rules) -> dict[str, Function]:
    return {name: _macro(name, macro) for name, macro in rules.macros.items()}


def _left_to_hybrid_kernels(builder: AbstractBuilder) -> bool:
    builder.workspace.provenance.quantizes_dynamically = True
    return builder.workspace.hybrid_source


def _macro(name: str, macro: Macro) -> Function:
    """Compiles a macro when it is first called, and then takes its place."""

    def first_call(builder: AbstractBuilder, /, *arguments: Any, **keywords: Any) -> Any:
        functions = builder.workspace.cache.functions
        if functions[name] is first_call:
            functions[name] = _compiled(name, macro, builder)
        return functions[name](builder, *arguments, **keywords)

    return first_call


def _compiled(name: str, macro: Macro, builder: AbstractBuilder) -> Function:
    outer = macro.replaced and Scope(builder, {OVERRIDDEN: _compiled(name, macro.replaced, builder)})
    function = function_of(macro.heading, definition_of(macro.definition))(outer)

    gives_tensor = name in HOOKS and HOOKS[name][0].startswith(f"{name}(x")

    def checked(builder: AbstractBuilder, /, *arguments: object, **keywords: object) -> object:
        if macro.replaced:  # packaged converters call it, and would take the blame alone
            builder.workspace.provenance.rules_used[macro.at] = None
        result = function(builder, *arguments, **keywords)
        if isinstance(result, Tensor) or not gives_tensor:
            return result
        raise Refusal(f"the hook `{name}` ({macro.at}) must give a tensor, not {result!r}")

    return checked if (gives_tensor or macro.replaced) and not is_packaged(macro.at) else function


def _emit(kind: str, builder: AbstractBuilder, /, *operands: Any, **options: Any) -> Any:
    return builder.emit(builder.table[kind], operands, options)


def _convert(op: str, builder: AbstractBuilder, /, *operands: Any, **keywords: Any) -> Any:
    """`onnx.X(...)`: gives the op's required outputs, or the first `output_count`."""
    candidates = builder.workspace.rules.converters_for(op)
    signature = candidates[0].newest
    count = keywords.pop(OUTPUT_COUNT, signature.usual_output_count)
    builder.budget.spend(10 + count)
    inputs = [*operands, *(keywords.pop(formal.name, None) for formal in signature.inputs[len(operands) :])]
    while inputs and inputs[-1] is None:
        inputs.pop()
    try:
        return _call(candidates, Node(NEWEST, inputs, {}, [True] * count), builder, **keywords)
    except Refusal as refusal:
        raise type(refusal)(f"through {op}: {refusal}") from None


def _call(candidates: Sequence[Converter], node: Node, builder: AbstractBuilder, /, **changes: object) -> object:
    """A rule's call of converters. It gives a list, unless there is one output."""
    outputs = convert_node(builder, candidates, node._replace(attributes=node.attributes | changes))
    return outputs[0] if len(outputs) == 1 and not candidates[0].newest.outputs[-1].is_variadic else outputs


def convert_node(
    builder: AbstractBuilder, candidates: Sequence[Converter], node: Node, logs: bool = False
) -> list[object]:
    """The node's outputs, by the first converter that takes it."""
    workspace, failed = builder.workspace, Failures()
    choice = _choice(builder, candidates, node, failed)
    case, nodes = choice.case, [workspace.provenance.origin.node]
    if logs and workspace.journal:
        for body, guard in failed:
            workspace.log(nodes, "passed over", unmet(guard), body.at)
        workspace.log(nodes, "converted", f"the case `{case.name}`" if case.name else "", case.at)
    workspace.provenance.note_approximation(case, nodes)
    try:
        with workspace.provenance.applying(case.at):
            return choice.outputs(node.wanted)
    except Refusal as refusal:
        if f"({case.at})" not in str(refusal):
            refusal.args = (f"{refusal} ({case.at})",)
        raise


def _choice(builder: AbstractBuilder, candidates: Sequence[Converter], node: Node, failed: Failures) -> Choice:
    reasons = []
    for position, converter in enumerate(candidates, 1):
        try:
            return converter.choose(builder, node, partial(_call, candidates[position:], node), failed)
        except Refusal as refusal:
            if len(candidates) == 1 or isinstance(refusal, Dropped):
                raise
            reasons.append(str(refusal))
    raise Refusal("; ".join(reasons) or "no earlier pack converts it in this opset")
