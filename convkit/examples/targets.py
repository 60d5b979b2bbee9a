"""Tries a pack's targets on real ops, by converting the rules' examples for them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from ..api import convert
from ..builder import Workspace
from ..errors import ConvkitError, RuleError
from ..frontend.graphs import input_ports
from ..frontend.reader import Model
from ..language import Rules
from ..language.failures import located_failures
from ..language.paths import is_packaged
from ..lowering import lower
from .building import Example, build_example
from .rewrites import check_rewrite

_TRIES, _TRIES_OF_MATCHED = 2, 16  # examples for an accepted op, and for one that the target's rewrites match
_MOST_CONVERTERS = 6  # that are searched for an op


def target_faults(rules: Rules) -> Iterator[str]:
    """For each device of the last pack, the first expression that cannot be evaluated."""
    own = {name for x in rules.packs[-1] if not is_packaged(f"{x['file']}:1") for name in x.get("targets", {})}
    for name in sorted(name for name in own if rules.targets[name].is_device and not rules.targets[name].abstract):
        for rule, run in _trials(rules, name):
            try:
                with located_failures(rules):
                    run()
            except ConvkitError as error:  # a device need not take every example
                if type(error) is RuleError:
                    yield f"on an example of `{rule}`: {error}"
                    break


def _trials(rules: Rules, target: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Runs of examples for a target, each with the name of the example's rule."""
    # An op that only the device has is reached through the ops that its rewrites match.
    matched = _words([body.patterns for body in rules.rewrites if target in (body.targets or ())]) & rules.ops.keys()
    wanted = Counter(dict.fromkeys(rules.targets[target].accepts, _TRIES) | dict.fromkeys(matched, _TRIES_OF_MATCHED))
    run = partial(convert, rules=rules, target=target, trust_data=True, min_sqnr=None, validate=False)
    for op, example in _examples_with(rules, wanted):
        shapes = {x.name: example.data[x.name].shape for x in example.model.graph.input}
        yield op, partial(run, example.model, shapes=shapes, data=example.data)
    for body in (body for body in rules.rewrites if body.targets is None and body.examples):
        if emitted := _words([case.emit for case in body.leaves()]).intersection(+wanted):  # no converter gave these
            wanted.subtract(emitted)
            yield body.name, partial(check_rewrite, rules, body, {**body.examples[0], "target": target}, stresses=False)


def _words(value: object) -> set[str]:
    return set(re.findall(r"\w+", json.dumps(value).replace("\\n", " ")))


def _examples_with(rules: Rules, wanted: Counter[str]) -> Iterator[tuple[str, Example]]:
    """Examples that are lowered to the wanted ops, each with the name of its converter. Counts `wanted` down."""
    entries = [entry for pack in rules.packs for document in pack for entry in document.get("converters", [])]
    macros = {name: _words(macro.definition) for name, macro in rules.macros.items()}
    direct = [_words(entry) for entry in entries]
    indirect = [set().union(*(macros[word] for word in words & macros.keys())) for words in direct]
    searched = set[int]()
    for kind in sorted(wanted):
        likely = [i for mentions in (direct, indirect) for i, words in enumerate(mentions) if kind in words]
        for position in sorted(likely, key=lambda i: (kind not in direct[i], len(direct[i])))[:_MOST_CONVERTERS]:
            if wanted[kind] <= 0 or position in searched:
                continue
            searched.add(position)
            converter = rules.converter_of(entries[position])
            for entry in converter.body.examples:
                try:
                    example = build_example(converter, entry)
                    model = Model(example.model)
                    graph = lower(model, input_ports(model, {}, {}), Workspace(rules)).graph
                except ConvkitError:  # which the check of that converter reports
                    continue
                found = {op.kind for op in graph.ops if op.outputs[0].dtype in ("f32", "bool")}
                if any(wanted[other] > 0 for other in found):
                    wanted.subtract(found)
                    yield converter.op, example
