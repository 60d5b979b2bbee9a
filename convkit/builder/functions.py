"""Everything that a rule can call: the engine's functions, the op table's ops, the converters and the macros."""

from functools import partial
from typing import Any

from ..language import OpSpec, Rules, converters
from ..language.definitions import Macro
from ..language.evaluation.bodies import definition_of, evaluate, function_of
from ..language.evaluation.functions import FUNCTIONS
from ..language.evaluation.scope import Constant, Function
from ..language.evaluation.values import Refusal
from ..language.signatures import NEWEST
from . import control_flow, declared_sizes, exactness
from .base import AbstractBuilder


def function_table(rules: Rules) -> dict[str, Function]:
    functions = FUNCTIONS | control_flow.FUNCTIONS | declared_sizes.FUNCTIONS | exactness.FUNCTIONS
    functions |= {name: partial(_emit, spec) for name, spec in rules.ops.items()}
    functions |= {op if "." in op else f"onnx.{op}": partial(_convert, op) for op in rules.converters}
    functions |= {name: Constant(partial(evaluate, value)) for name, value in rules.constants.items()}
    return functions | {name: _macro(name, macro) for name, macro in rules.macros.items()}


def _macro(name: str, macro: Macro) -> Function:
    """Compiles a macro when it is first called, and then takes its place."""

    def first_call(builder: AbstractBuilder, /, *arguments: Any, **keywords: Any) -> Any:
        functions = builder.workspace.cache.functions
        if functions[name] is first_call:
            functions[name] = function_of(macro.heading, definition_of(macro.definition))(None)
        return functions[name](builder, *arguments, **keywords)

    return first_call


def _emit(spec: OpSpec, builder: AbstractBuilder, /, *operands: Any, **options: Any) -> Any:
    return builder.emit(spec, operands, options)


def _convert(op: str, builder: AbstractBuilder, /, *operands: Any, **keywords: Any) -> Any:
    """`onnx.X(...)`: gives the op's required outputs, or the first `output_count`."""
    candidates = builder.workspace.rules.converters_for(op)
    signature = candidates[0].newest
    count = keywords.pop(converters.OUTPUT_COUNT, signature.usual_output_count)
    builder.budget.spend(10 + count)
    inputs = [*operands, *(keywords.pop(formal.name, None) for formal in signature.inputs[len(operands) :])]
    while inputs and inputs[-1] is None:
        inputs.pop()
    try:
        choice = converters.choose(candidates, builder, NEWEST, inputs, keywords, count)
    except Refusal as refusal:
        raise type(refusal)(f"through {op}: {refusal}") from None
    with builder.workspace.provenance.applying(choice.case.at):
        outputs = choice.outputs([True] * count)
    return outputs[0] if count == 1 and not signature.outputs[-1].is_variadic else outputs
