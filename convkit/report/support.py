"""The support table, in Markdown, from the rules alone."""

from collections.abc import Iterable, Sequence

import onnx

from ..errors import UsageError, nearest
from ..language import OpSpec, Rules, signatures
from ..language.converters import Converter
from ..language.evaluation.bodies import Body, definition_of
from ..language.evaluation.syntax import as_written, one_line
from ..language.hooks import HOOKS
from ..language.specs.targets import AcceptedOp

WITHOUT_CONVERTER = "## Without a converter"


def support_table(rules: Rules, target: str | None = None) -> str:
    """The output of `convkit ops`, for one target or for all."""
    if target is not None and target not in rules.targets:
        raise UsageError(f"the rules declare no target `{target}`{nearest(target, rules.targets)}")
    converters = [[op, _opsets(group), _guards(group), _files(group)] for op, group in sorted(rules.converters.items())]
    parts = [
        "# Supported ops",
        "This is the output of `convkit ops`. `convkit ops --op NAME` shows one op or macro in full.",
        "## ONNX ops",
        "A node is converted if the guards hold and one of the rule's cases takes it. Otherwise it is refused.",
        _table(["Op", "Opsets", "Guards", "Rules"], converters),
    ]
    for name in [target] if target else [name for name, entry in rules.targets.items() if not entry.abstract]:
        parts += [f"## The target `{name}`", *_target(rules, name)]
    return "\n\n".join([*parts, *_macros(rules), WITHOUT_CONVERTER, *_others(rules)])


def _macros(rules: Rules) -> list[str]:
    public = {name: macro for name, macro in sorted(rules.macros.items()) if not name.startswith("_")}
    standard = [[f"`{macro.heading}`", macro.about] for name, macro in public.items() if name not in HOOKS]
    return [
        "## Hooks",
        "The engine calls these macros. A pack may replace one, and must keep its signature.",
        _table(["Hook", "What it does"], ([f"`{heading}`", about] for heading, about in HOOKS.values())),
        "## Standard macros",
        "Any rule can call these. A pack that replaces one must keep its signature too.",
        _table(["Macro", "What it gives"], standard),
    ]


def _target(rules: Rules, name: str) -> list[str]:
    target = rules.targets[name]
    if not target.is_device:
        rows = [[f"`{_call(spec)}`", _types(spec), spec.max_rank or ""] for _, spec in sorted(rules.ops.items())]
        note = "A rule can emit any of these. Other types are widened, and axes are merged until the rank fits."
        return [note, _table(["Op", "Types", "Most axes"], rows)]
    rows = []
    for op, terms in sorted(target.accepts.items()):
        own_needs = _needs(terms, besides=target.every_op)
        rows.append(
            [op, ", ".join(terms.vendor_names), " ".join(terms.types) or "any", terms.max_rank or "", own_needs]
        )
    note = "The device runs these. Any other op is rewritten into them where a rule allows, or else runs on the CPU."
    if shared_needs := _needs(target.every_op, besides=AcceptedOp()):
        note += f" Every op needs: {shared_needs}."
    return [note, _table(["Op", "As", "Types", "Most axes", "Needs"], rows)]


def _needs(terms: AcceptedOp, besides: AcceptedOp) -> str:
    known = {**besides.needs, **besides.needs_quantized}
    guards = {
        words: guard for words, guard in {**terms.needs, **terms.needs_quantized}.items() if known.get(words) != guard
    }
    return "; ".join(f"(waived: {words})" if guard is True else words for words, guard in guards.items())


def _others(rules: Rules) -> list[str]:
    groups: dict[bool, list[str]] = {True: [], False: []}
    for schema in onnx.defs.get_all_schemas():
        if (op := signatures.op_name(schema.domain, schema.name)) not in rules.converters:
            groups[schema.has_function or schema.has_context_dependent_function].append(op)  # type: ignore[attr-defined]
    return [
        f"Lowered through their function bodies in onnx {onnx.__version__}: {', '.join(sorted(groups[True]))}.",
        f"Refused: {', '.join(sorted(groups[False]))}.",
    ]


def entry_of(rules: Rules, name: str) -> str:
    """What a rule's author needs to know of one ONNX op, op of the table, or macro."""
    name, lines = name.removeprefix("onnx."), []
    if spec := rules.ops.get(name):
        lines += [_call(spec), f"  types: {_types(spec)}", f"  traits: {', '.join(sorted(spec.traits)) or 'none'}"]
        fields = [*(("requires", guard) for guard in spec.requires), ("shape", spec.shape), ("means", spec.means)]
        lines += [f"  {key}: {one_line(value)}" for key, value in fields if value is not None]
    elif macros := [macro for key, macro in rules.macros.items() if as_written(key) == name]:
        for macro in macros:
            lines += [as_written(macro.heading), *(f"  {line}" for line in (macro.about, macro.at) if line)]
            definition = definition_of(macro.definition)
            if not isinstance(definition, Body):
                lines.append(f"  {one_line(definition)}")
    elif signature := rules.converters[name][0].newest if name in rules.converters else signatures.signature(name):
        lines += [name, *(f"  {line}" for line in signatures.describe(signature))]
        for converter in rules.converters.get(name, ()):
            lines.append(f"  rule: {converter.body.at}, opsets {_opsets([converter])}")
            for case in converter.body.leaves():
                matches = [f"{subject} matches {' or '.join(patterns)}" for subject, patterns in case.matches.items()]
                guards = ", ".join(f"`{one_line(guard)}`" for guard in [*matches, *case.guards])
                if guards or case.parent:
                    lines.append(f"    {case.at}: {f'when {guards}' if guards else 'otherwise'}")
        if name not in rules.converters:
            lines.append("  no converter")
    else:
        known = [*rules.ops, *map(as_written, rules.macros), *rules.converters, *signatures.known_ops()]
        raise UsageError(f"there is no op or macro `{name}`{nearest(name, known)}")
    return "\n".join(lines)


def _call(spec: OpSpec) -> str:
    operands = [f"*{x}" if x == spec.variadic else x + "=None" * (x in spec.defaults) for x in spec.operands]
    options = [f"{name}={'...' if default is None else repr(default)}" for name, default in spec.options.items()]
    return f"{spec.name}({', '.join([*operands, *options])})"


def _types(spec: OpSpec) -> str:
    if spec.is_virtual:
        return "written as its decomposition"
    return "any" if spec.types is None else " ".join(spec.types) or "quantized"


def _opsets(group: list[Converter]) -> str:
    first, last = min(c.since for c in group), max(c.until for c in group)
    return f"{first} to {last}" if last != signatures.NEWEST else f"from {first}" if first > 1 else "all"


def _guards(group: list[Converter]) -> str:
    return ", ".join(f"`{one_line(guard)}`" for guard in group[0].body.guards)


def _files(group: list[Converter]) -> str:
    return ", ".join(dict.fromkeys(c.body.at.rpartition(":")[0] for c in group))


def _table(headings: list[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        " | ".join(str(cell).replace("|", "\\|") for cell in row) for row in [headings, ["---"] * len(headings), *rows]
    ]
    return "\n".join(f"| {line} |" for line in lines)
