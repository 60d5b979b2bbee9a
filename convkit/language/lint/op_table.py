"""Checks the entries of the op table."""

from ...ir import NUMPY_TYPES
from ..documents import Text
from ..evaluation import syntax
from ..evaluation.bodies import as_list
from ..specs.parsing import Entry
from ..specs.releases import numbered
from .linter import Linter

_BEFORE_RESULT = ("shape", "shapes", "dtype", "requires", "unchanged_when", "value", "on_sizes", "bounds", "one_by_one")
_WITH_RESULT = ("version", "index_limit", "means", "magnitude", "multiplications")


def lint_op(lint: Linter, name: Text, own: Entry) -> None:
    spec, lint.line = lint.rules.ops[name], name.line
    lint.among(own.get("traits", []), lint.rules.traits, "trait")
    lint.among(own.get("types", []), NUMPY_TYPES, "type")
    lint.among(spec.operands.values(), [*NUMPY_TYPES, "T", "index", "state", "any"], "operand type")
    names = {*spec.operands, *spec.options, "T", "integers"}
    lint.among(own.get("defaults", {}), spec.operands, "operand")
    lint.among(own.get("fields", {}), spec.options, "option")
    layout = spec.layout
    roles = [*layout.follows, *layout.axis, *layout.per_axis, layout.new_shape, layout.permutation]
    lint.among(filter(None, roles), names, "operand or option")
    if spec.shape is None and spec.shapes is None and not spec.is_decomposable:
        lint.report(name, f"`{name}` needs a `shape`, or a trait or `means` that gives it one")
    for key in (*_BEFORE_RESULT, *_WITH_RESULT):
        for value in spec.requires if key == "requires" else [getattr(spec, key)]:
            # What a trait gives is reported at the op, which is in this file.
            text = value if key in own or value is None else str(syntax.source_of(value))
            lint.expression(text, names | {"result"} if key in _WITH_RESULT else names)
    for value in [*spec.defaults.values(), layout.when]:
        lint.expression(value, names)
    tiling = spec.tiling
    lint.among(filter(None, [*tiling.halo, *tiling.operands, tiling.margins]), spec.operands, "operand")
    lint.among(tiling.unpadded, spec.options, "option")
    for values, extra in ((tiling.halo, "result"), (tiling.operands, "sizes")):
        for value in values.values():
            lint.expression(value if "tiling" in own else str(syntax.source_of(value)), names | {extra})


def lint_quantization(lint: Linter, name: Text, form: Entry) -> None:
    lint.line = name.line
    lint.among([name], lint.rules.ops, "op")
    if spec := lint.rules.ops.get(name):
        types = spec.quantized.types
        if not types and "types" not in form:
            lint.report(name, f"the quantization of `{name}` needs `types`")
        lint.among(form.get("types", []), NUMPY_TYPES, "type")
        lint.among([*form.get("narrow", []), *form.get("hybrid", {})], spec.operands, "operand")
        lint.among(as_list(form.get("transposed_by")), spec.options, "option")
        lint.among(as_list(form.get("rows_by")), lint.callables, "macro")
        for key in ("scale", "bias"):
            if isinstance(form.get(key), dict) and set(form[key]) != set(types):
                lint.report(name, f"`{key}` needs one entry for each of `types`")
        for key in ("version", "too_large_when", "terms"):
            lint.expression(form.get(key), {*spec.operands, *spec.options, "T", "result"})
        for key in ("homogeneous", "gated_by_x", "gated_by_y", "delicate", "wide_when"):
            lint.expression(form.get(key), {*spec.operands, *spec.options, "T", "integers"})
        if ceiling := form.get("ceiling"):
            lint.expression(ceiling["when"], {*spec.operands, *spec.options, "T", "integers"})
            lint.among(ceiling["without"], spec.options, "option")


def lint_release(lint: Linter, name: Text, entry: Entry) -> None:
    lint.line = getattr(name, "line", lint.line)
    for number in (number for number in [name, *entry.get("litert", [])] if not numbered(str(number))):
        lint.report(number, f"`{number}` should be a version like 2.14")
    lint.among([*entry.get("versions", {}), *entry.get("marker", {})], lint.rules.ops, "op")
    for gain in entry.get("gains", {}).values():
        lint.among(gain["ops"], lint.rules.ops, "op")
        for spec in filter(None, map(lint.rules.ops.get, gain["ops"])):
            lint.among(gain.get("centres", []), spec.operands, "operand")
            for guard in as_list(gain.get("when")):
                lint.expression(guard, {*spec.operands, *spec.options, "T", "integers"})
