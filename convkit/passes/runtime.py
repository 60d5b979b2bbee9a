"""Which release of the runtime an op needs, and a whole model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import RuleError, UnsupportedError
from ..graph import Graph, Op, Tensor, Undecided
from ..language.bodies import as_list, holds
from ..language.releases import Release
from ..language.values import Refusal
from .builder import Builder
from .inference import field_of, op_scope, remembered
from .workspace import Workspace


class Need(NamedTuple):
    release: Release
    what: str  # that older ones lack
    max_rank: int | None = None  # with no more axes than this, they would take the op
    is_declared: bool = False  # by the op's version, so that older ones decline to load the file


class Requirement(NamedTuple):
    """Of a whole file."""

    release: Release
    reasons: list[str]
    marker: tuple[str, int] | None  # an op and a version that older releases lack, if the file uses none


class Runtime:
    def __init__(self, workspace: Workspace) -> None:
        self._builder, self._rules = Builder(workspace), workspace.rules

    def version(self, op: Op) -> int:
        try:
            version = field_of(self._builder, op, "version", 1)
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"the `version` of {op.kind} in the op table fails: {refusal}") from None
        if not isinstance(version, int) or not 0 < version < 2**31:
            raise RuleError(f"the `version` of {op.kind} in the op table gives {version!r}; it must give 1, 2, ...")
        return int(version)

    def needs(self, op: Op, integers: str | None = None) -> Iterator[Need]:
        """Newest first. `integers` is the type that a float op is yet to be quantized to."""
        for release in self._rules.releases_by_op.get(op.kind, ()):
            first = release.entry.get("versions", {}).get(op.kind)
            if first and (version := self.version(op)) >= first:
                yield Need(release, f"{op.kind} version {version}", is_declared=True)
            for words, gain in release.entry.get("gains", {}).items():
                if op.kind in gain["ops"] and self._relies_on(op, gain, integers, f"{release.name} {words}"):
                    yield Need(release, f"{op.kind} {words}", gain.get("max_rank"))

    def lack(self, op: Op) -> Need | None:
        """Why `op` should take another form, for the sake of the oldest runtime."""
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
        gains = (gain for release in newer for gain in release.entry.get("gains", {}).values())
        names = {name for gain in gains if op.kind in gain["ops"] for name in gain.get("centres", ())}
        return [x for name, x in self._rules.ops[op.kind].named(op.inputs) if x and name in names]

    def requirement(self, model: Graph) -> Requirement | None:
        """None for a target with a runtime of its own."""
        if (oldest := self._rules.oldest) is None:
            return None
        needs = [(op, need) for op in model.all_ops() for need in self.needs(op)]
        beyond = [(op, need) for op, need in needs if need.release.number > oldest.release.number]
        if beyond and oldest.is_required:
            lines = {f"  {op.origin.node}: {need.what} needs {need.release.name}": None for op, need in beyond}
            raise UnsupportedError("\n".join([f"these nodes have no form that {oldest.release} runs:", *lines]))
        release = max([self._rules.releases[0], *(need.release for _, need in needs)], key=lambda x: x.number)
        deciding = [need for _, need in needs if need.release is release]
        is_silent = deciding and not any(need.is_declared for need in deciding)
        marker = next(iter(release.entry.get("marker", {}).items()), None) if is_silent else None
        return Requirement(release, list(dict.fromkeys(need.what for need in deciding)), marker)

    def _relies_on(self, op: Op, gain: dict[str, Any], integers: str | None, name: str) -> bool:
        if gain.get("quantized", op.is_quantized) != op.is_quantized:
            return False
        if "max_rank" in gain and all(len(x.shape) <= gain["max_rank"] for x in (*op.inputs, *op.outputs) if x):
            return False
        builder, spec = self._builder, self._rules.ops[op.kind]

        def ask() -> bool:
            builder.budget.renew()
            scope = op_scope(builder, spec, op.inputs, op.options)
            scope.names["integers"] = integers
            try:
                return all(holds(guard, scope) for guard in as_list(gain.get("when")))
            except Refusal as refusal:
                raise RuleError(f"the guard of `{name}` among the releases fails on {op.kind}: {refusal}") from None

        return remembered(builder, f"{name} {integers}", spec, op.inputs, op.options, ask)
