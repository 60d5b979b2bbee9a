"""A set of rules: the checked documents of some packs, layered in order."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from .converters import Converter
from .definitions import Macro, Rewrite
from .evaluation.syntax import heading_name
from .signatures import NEWEST
from .specs.ops import OpSpec
from .specs.parsing import Entry, Expression, bodies_in
from .specs.quantization import QuantizationSpec
from .specs.releases import Oldest, Release, in_order
from .specs.targets import Target

Document = dict[str, Any]
Derived = TypeVar("Derived")
_LISTS = ("converters", "rewrites")


def macros_of(pack: list[Document]) -> Iterator[Macro]:
    for document in pack:
        for (heading, definition), at in zip(document.get("macros", {}).items(), document["macros_at"], strict=True):
            yield Macro(heading, definition, at)


def named_bodies(document: Document) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every body and case, each with the name of its converter, rewrite or macro."""
    rules = [(entry.get("op") or entry["name"], entry) for key in _LISTS for entry in document.get(key, [])]
    rules += [(heading_name(heading), definition) for heading, definition in document.get("macros", {}).items()]
    return ((name, body) for name, rule in rules for body in bodies_in(rule))


class Rules:
    def __init__(self, packs: list[list[Document]], files: Sequence[Path] = ()) -> None:
        self.packs, self.files = packs, files
        self.target = Target()  # the one that `for_target` chose
        self.oldest: Oldest | None = None  # for a target that runs in the stock runtime
        self._by_opset: dict[tuple[str, int], list[Converter]] = {}
        self._derived: dict[object, Any] = {}

    def derived(self, make: Callable[[Rules], Derived]) -> Derived:
        """What `make` gives for these rules, worked out once for all conversions. It must not depend on the target."""
        if make not in self._derived:
            self._derived[make] = make(self)
        result: Derived = self._derived[make]
        return result

    def _documents(self) -> Iterator[Document]:
        return (document for pack in self.packs for document in pack)

    def _merged(self, section: str) -> dict[str, Any]:
        """A later pack's fields replace those of an earlier entry with the same name."""
        merged: dict[str, Any] = {}
        for document in self._documents():
            for name, entry in document.get(section, {}).items():
                merged[name] = merged.get(name, {}) | entry
        return merged

    @cached_property
    def traits(self) -> dict[str, Entry]:
        return self._merged("traits")

    @cached_property
    def ops(self) -> dict[str, OpSpec]:
        quantized = self._merged("quantization")
        entries = self._merged("ops").items()
        return {name: OpSpec.of(name, entry, self.traits, quantized.get(name)) for name, entry in entries}

    @cached_property
    def operators(self) -> dict[str, dict[str, str]]:
        return self._merged("operators")

    @cached_property
    def releases(self) -> list[Release]:
        """Of the runtime, oldest first."""
        return in_order(self._merged("releases"))

    @cached_property
    def releases_by_op(self) -> dict[str, list[Release]]:
        """Those that changed what an op takes, newest first."""
        index: dict[str, list[Release]] = {}
        for release in reversed(self.releases):
            gained = (kind for gain in release.gains for kind in gain.ops)
            for kind in {*release.versions, *gained}:
                index.setdefault(kind, []).append(release)
        return index

    @cached_property
    def targets(self) -> dict[str, Target]:
        entries = [entry for document in self._documents() for entry in document.get("targets", {}).items()]
        return {name: Target.of(name, entries, self.ops) for name in dict(entries)}

    def for_target(self, name: str) -> Rules:
        """These rules with the rewrites of one target, and with its changes to the op table."""
        target = self.targets[name]
        names = {*target.lineage, *(own for other in target.rewrites_of for own in self.targets[other].lineage)}
        listed = [body for body in self.rewrites if body.targets is None or not names.isdisjoint(body.targets)]
        rewrites = [body for body in listed if body.name not in target.skips]
        view = copy.copy(self)
        view.converters = self.converters  # shared, since a check reads from them which cases were taken
        view.target, view.active_rewrites, view.ops = target, rewrites, self.ops | self._changed_ops(target)
        view.oldest = next((Oldest(x) for x in self.releases if x.name == target.oldest_runtime), None)
        return view

    def _changed_ops(self, target: Target) -> dict[str, OpSpec]:
        usual = self._merged("quantization") if target.quantization else {}
        return {
            kind: replace(self.ops[kind], quantized=QuantizationSpec.of({**usual.get(kind, {}), **changes}))
            for kind, changes in target.quantization.items()
        }

    def for_runtime(self, oldest: Oldest) -> Rules:
        view = copy.copy(self)
        view.oldest = oldest
        return view

    def with_any_scales(self) -> Rules:
        """These rules for a target whose scales need not be powers of two."""
        view = copy.copy(self)
        view.target = replace(self.target, quantize=replace(self.target.quantize, power_of_two=False))
        return view

    def without_approximations(self) -> Rules:
        exact = Rules(copy.deepcopy(self.packs), self.files)
        for _, body in (named for document in exact._documents() for named in named_bodies(document)):
            if "approximates" in body:
                body["is_disabled"] = True
        # A rewrite that is left out no longer hides an earlier pack's of the same name.
        for document in exact._documents():
            document["rewrites"] = [entry for entry in document.get("rewrites", []) if "approximates" not in entry]
        view = exact.for_target(self.target.name)
        view.oldest = self.oldest
        return view

    def with_rewrites(self, is_kept: Callable[[Rewrite], bool]) -> Rules:
        view = copy.copy(self)
        view.active_rewrites = list(filter(is_kept, self.active_rewrites))
        return view

    @cached_property
    def active_rewrites(self) -> list[Rewrite]:
        return [body for body in self.rewrites if body.targets is None]

    @cached_property
    def macros(self) -> dict[str, Macro]:
        macros: dict[str, Macro] = {}
        for macro in (macro for pack in self.packs for macro in macros_of(pack)):
            name = heading_name(macro.heading)
            macros[name] = macro._replace(replaced=macros[name]) if name in macros else macro
        return macros

    @cached_property
    def own_names(self) -> dict[str, str]:
        """The ops, traits and macros that a user's packs define or change, each with its file and line."""
        return {name: at for document in self._documents() for name, at in document.get("names_at", {}).items()}

    @cached_property
    def constants(self) -> dict[str, Expression]:
        return {name: value for document in self._documents() for name, value in document.get("constants", {}).items()}

    @cached_property
    def rewrites(self) -> list[Rewrite]:
        """In the order in which they are tried: latest pack first, then as written."""
        named: dict[str, Entry] = {}
        for pack in reversed(self.packs):
            for entry in (entry for document in pack for entry in document.get("rewrites", [])):
                named.setdefault(entry["name"], entry)
        return [Rewrite(entry) for entry in named.values()]

    @cached_property
    def converters(self) -> dict[str, list[Converter]]:
        """By op, latest pack first."""
        converters: dict[str, list[Converter]] = {}
        for pack in reversed(self.packs):
            entries = [entry for document in pack for entry in document.get("converters", [])]
            entries += [{**entry, "op": name} for entry in entries for name in entry.get("aliases", [])]
            starts: dict[str, list[int]] = {}
            for entry in sorted(entries, key=lambda entry: -entry.get("since", 1)):
                since, later = entry.get("since", 1), starts.setdefault(entry["op"], [])
                until = min((start - 1 for start in later if start > since), default=NEWEST)
                converters.setdefault(entry["op"], []).append(Converter(entry, until))
                later.append(since)
        return converters

    def converter_of(self, entry: Entry) -> Converter:
        place = entry["at"], entry.get("since", 1)
        return next(x for x in self.converters[entry["op"]] if (x.body.at, x.since) == place)

    def converters_for(self, op: str, opset: int = NEWEST) -> list[Converter]:
        if (op, opset) not in self._by_opset:
            self._by_opset[op, opset] = [c for c in self.converters.get(op, []) if c.since <= opset <= c.until]
        return self._by_opset[op, opset]
