"""Tries a pack's targets on real ops, by converting the rules' examples for them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from ..api import convert
from ..builder import Workspace
from ..compilation import Compilation
from ..compiler.schedule import compile
from ..errors import ConvkitError, RuleError
from ..fidelity import Fidelity
from ..fidelity.sqnr import Signal
from ..frontend.graphs import input_ports
from ..frontend.reader import Model
from ..language import Rules
from ..language.definitions import Rewrite
from ..language.failures import located_failures
from ..language.paths import is_packaged
from ..language.specs.parsing import Entry
from ..lowering import lower
from ..npu.device import Device
from ..options import Options, quantization
from ..quantize import Dataset
from .building import Example, build_example
from .rewrites import example_graph

_TRIES = 2  # examples for an op that has guards of its own, and of a rewrite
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
    accepted, shared = rules.targets[target].accepts, rules.targets[target].every_op
    guarded = {kind for kind, terms in accepted.items() if terms.needs != shared.needs}
    wanted = Counter({kind: _TRIES if kind in guarded else 1 for kind in accepted})

    def run(example: Example) -> None:
        shapes = {x.name: example.data[x.name].shape for x in example.model.graph.input}
        placement = convert(
            example.model,
            rules=rules,
            target=target,
            shapes=shapes,
            data=example.data,
            trust_data=True,
            min_sqnr=None,
            validate=False,
        ).placement
        # The guards after one that fails were not evaluated, so such an op gets another try.
        wanted.update({cpu.op for cpu in placement.cpu_ops if cpu.op in guarded} if placement else ())

    for op, example in _examples_with(rules, wanted):
        yield op, partial(run, example)
    for body in rules.for_target(target).active_rewrites:  # these give the ops that no converter gives
        if emitted := _words([case.emit for case in body.leaves()]).intersection(+wanted):
            wanted.subtract(emitted)
        if emitted or target in (body.targets or ()):
            yield from ((body.name, partial(_place, rules.for_target(target), body, x)) for x in body.examples[:_TRIES])


def _place(rules: Rules, body: Rewrite, entry: Entry) -> None:
    """Takes a rewrite's example as far as the device's commands. Nothing is measured or written."""
    build, feeds = example_graph(rules, body, entry)
    settings = quantization(rules.target, None, None, None)
    workspace = Workspace(rules, integers=settings.integers if settings else None)
    compilation = Compilation(
        Options(rules), workspace, build(workspace), gets_integers=bool(workspace.integers), quantization=settings
    )
    compilation.dataset = lambda _: Dataset(
        lambda: [feeds], True, lambda *_, **__: Signal(False, True), lambda _: Fidelity()
    )
    if any(not isinstance(size, int) for x in compilation.graph.inputs for size in x.shape):
        return
    compile(compilation)
    if (placed := compilation.placed) and "commands" in rules.target.writes:
        device = Device(compilation.workspace)
        for op in (placed.channels_last_ops.get(op, op) for op in placed.graph.ops if op not in placed.on_cpu):
            device.vendor_name(op)
            device.attributes(op)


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
