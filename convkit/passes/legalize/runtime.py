"""Finds the oldest release of the runtime that runs an op, or a whole model."""

from collections.abc import Iterator
from typing import NamedTuple

from ...builder.builder import Builder
from ...builder.inference import cached_answer, evaluated_for, scope_of
from ...builder.workspace import Workspace
from ...errors import RuleError, UnsupportedError
from ...ir import Graph, Op, Tensor, Undecided
from ...language.evaluation.bodies import holds
from ...language.evaluation.values import Refusal
from ...language.specs.releases import Gain, Release


class Need(NamedTuple):
    """The release of the runtime that an op needs, and why."""

    release: Release
    what: str  # that older ones lack
    max_rank: int | None = None  # with no more axes than this, they would take the op
    is_declared: bool = False  # by the op's version, so that older ones decline to load the file


class Requirement(NamedTuple):
    """The release of the runtime that a whole file needs, and why."""

    release: Release
    reasons: list[str]
    marker: tuple[str, int] | None  # an op and a version that older releases lack, if the file uses none


class Runtime:
    def __init__(self, workspace: Workspace) -> None:
        self._builder, self._rules = Builder(workspace), workspace.rules

    def version(self, op: Op) -> int:
        spec = self._rules.ops[op.kind]
        expression = spec.quantized.version if spec.quantized.version is not None and op.is_quantized else spec.version
        try:
            version = 1 if expression is None else evaluated_for(self._builder, op, expression)
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"the `version` of {op.kind} in the op table fails: {refusal}") from None
        if not isinstance(version, int) or not 0 < version < 2**31:
            raise RuleError(f"the `version` of {op.kind} in the op table gives {version!r}; it must give 1, 2, ...")
        return int(version)

    def needs(self, op: Op, integers: str | None = None) -> Iterator[Need]:
        """The releases that the op relies on, newest first. `integers` is the type that it will be quantized to."""
        for release in self._rules.releases_by_op.get(op.kind, ()):
            first = release.versions.get(op.kind)
            if first and (version := self.version(op)) >= first:
                yield Need(release, f"{op.kind} version {version}", is_declared=True)
            for gain in release.gains:
                if op.kind in gain.ops and self._relies_on(op, gain, integers, f"{release.name} {gain.words}"):
                    yield Need(release, f"{op.kind} {gain.words}", gain.max_rank)

    def lack(self, op: Op) -> Need | None:
        """What the op needs that the oldest supported runtime lacks, if anything."""
        oldest = self._rules.oldest
        if oldest is None or op.kind not in self._rules.releases_by_op:
            return None
        if op.is_quantized and not oldest.binds_quantized:
            return None
        need = next(self.needs(op, self._builder.workspace.integers if oldest.binds_quantized else None), None)
        return need if need and need.release.number > oldest.release.number else None

    def centred(self, op: Op) -> list[Tensor]:
        """The operands that the oldest runtime wants with a zero point of 0."""
        oldest, releases = self._rules.oldest, self._rules.releases_by_op.get(op.kind, ())
        newer = (release for release in releases if oldest and release.number > oldest.release.number)
        gains = (gain for release in newer for gain in release.gains)
        names = {name for gain in gains if op.kind in gain.ops for name in gain.centres}
        return [x for name, x in self._rules.ops[op.kind].named(op.inputs) if x and name in names]

    def requirement(self, model: Graph) -> Requirement | None:
        """The oldest release that runs the model. None for a target with a runtime of its own."""
        if (oldest := self._rules.oldest) is None:
            return None
        needs = [(op, need) for op in model.all_ops() for need in self.needs(op)]
        beyond = [(op, need) for op, need in needs if need.release.number > oldest.release.number]
        if beyond and oldest.is_required:
            lines = {f"  {op.origin.node}: {need.what} needs {need.release.name}": None for op, need in beyond}
            raise UnsupportedError("\n".join([f"{oldest.release} is too old for these nodes:", *lines]))
        release = max([self._rules.releases[0], *(need.release for _, need in needs)], key=lambda x: x.number)
        deciding = [need for _, need in needs if need.release is release]
        is_silent = deciding and not any(need.is_declared for need in deciding)
        marker = release.marker if is_silent else None
        return Requirement(release, list(dict.fromkeys(need.what for need in deciding)), marker)

    def _relies_on(self, op: Op, gain: Gain, integers: str | None, name: str) -> bool:
        if gain.quantized not in (None, op.is_quantized):
            return False
        if gain.max_rank and all(len(x.shape) <= gain.max_rank for x in (*op.inputs, *op.outputs) if x):
            return False

        def ask() -> bool:
            scope = scope_of(self._builder, op, integers=integers)
            try:
                return all(holds(guard, scope) for guard in gain.when)
            except Refusal as refusal:
                raise RuleError(f"the guard of `{name}` among the releases fails on {op.kind}: {refusal}") from None

        return cached_answer(self._builder, f"{name} {integers}", op, ask)
