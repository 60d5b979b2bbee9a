"""Decides which compilations a conversion needs, and checks each.

Only a float graph can be held to the source exactly. So a model that is to be quantized is first compiled and validated
in float, and then compiled again, since integers call for other rewrites than floats do.
Likewise, a file with a rule that `approximates` is only measured, and a compilation without such rules is validated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends import TFLiteBackend
from ..builder import Journal, Workspace
from ..compilation import Backend, Compilation, Purpose
from ..errors import UnsupportedError, ValidationError
from ..execute import check_sizes
from ..frontend.graphs import nodes_with_8_bit_weights
from ..language import Rules
from ..language.failures import located_failures
from ..language.specs.ops import any_has
from ..lowering import lower
from ..lowering.refusals import first_few
from ..options import Options, for_runtime
from ..passes.rewrite import suspect
from ..validate import RewriteFault, SizeSearch, Validation
from .checker import Checker
from .schedule import compile
from .source import SourceModel
from .steps import NothingToQuantize

if TYPE_CHECKING:
    from ..fidelity import Fidelity
    from ..quantize import Dataset, Settings

_MOST_FAULTY_REWRITES = 16  # each costs a whole compilation
_CHECKED_BY_BACK_ENDS = 4  # samples


def _approximations(compilation: Compilation) -> list[str]:
    found = compilation.workspace.provenance.approximations
    return [f"approximated: {words}, in {first_few(list(nodes))}" for words, nodes in found.items()]


@dataclass
class Driver:
    source: SourceModel
    options: Options
    backends: Sequence[Backend]
    files: Mapping[str, Path]  # by suffix; there is always a .tflite, since validation reads one
    stem: str
    progress: Callable[[str], None]
    journal: Journal | None = None  # it follows the latest compilation

    # What it finds
    notes: list[str] = field(default_factory=list)
    validation: Validation | None = None
    fidelity: Fidelity | None = None  # of a file that loses precision
    _disabled_rewrites: frozenset[tuple[str, str]] = frozenset()

    def run(self) -> Compilation:
        """Writes the files, and returns the compilation that they come from."""
        with located_failures(self.options.rules):
            result = self._compiled()
        self.notes += _approximations(result)
        return result

    def _compiled(self) -> Compilation:
        options, floats = self.options, self._lowered()
        checker = Checker(self.source, floats)
        came_quantized = any_has("encodes", floats.graph.ops, options.rules.ops)
        self._check_samples(floats, checker, came_quantized)
        hybrid_nodes = [] if came_quantized else self._hybrid_nodes(floats)
        has_blocks = not came_quantized and self._has_source_blocks(floats)
        is_hybrid = bool(hybrid_nodes) or has_blocks
        quantizes = options.quantization is not None or came_quantized or is_hybrid
        if options.validate:
            floats = self._validated(floats, checker, Purpose.FLOAT_REFERENCE if quantizes else Purpose.RESULT)
        if quantizes:
            result = self._with_hybrid_layers(checker, hybrid_nodes, has_blocks) if is_hybrid else None
            if not result and (options.quantization or came_quantized):
                result = self._quantized(checker, options.quantization, came_quantized)
            if result:
                return result
            floats = self._validated(self._lowered(), checker, Purpose.RESULT) if options.validate else self._lowered()
        if not options.validate:
            compile(floats)
        elif (approximations := _approximations(floats)) or options.target.in_float16:
            self.fidelity = checker.measurement.of(floats)
            if approximations and (shortfall := next(self.fidelity.shortfalls(options.min_sqnr), None)):
                advice = [] if self.source.read_samples else ["the inputs were random, so pass real ones with --data"]
                raise ValidationError("\n".join([shortfall, *approximations, *advice]))
            checker.measurement.check_half(self.fidelity, options.min_sqnr)
        return floats

    def _lowered(self, hybrid_source: bool = False) -> Compilation:
        self.progress("lowering")
        options, source = self.options, self.source
        if self.journal:
            self.journal.events.clear()
        workspace = Workspace(
            options.rules,
            self.journal,
            state=options.state,
            disabled_rewrites=self._disabled_rewrites,
            will_be_quantized=options.quantization is not None,
            will_be_tiled=options.limits_memory,
            hybrid_source=hybrid_source,
        )
        graph = lower(source.model, source.ports, workspace).graph
        check_sizes(graph)
        if self.journal:
            self.journal.graph = graph
        sizes = SizeSearch(graph, workspace.sizes.expectations)
        return Compilation(
            options,
            workspace,
            graph,
            backends=self.backends,
            files=self.files,
            stem=self.stem,
            description=source.description,
            progress=self.progress,
            placeholder_sizes=sizes.smallest,
        )

    def _check_samples(self, lowered: Compilation, checker: Checker, came_quantized: bool) -> None:
        checker.require_calibration_samples(has_ranges=came_quantized)
        if self.options.state:
            from ..npu.state import check_state

            check_state(checker.signature, self.options.state)
        if not came_quantized:
            checker.check_calibration_samples(lowered.graph)
        self.notes += self.source.notes
        if checker.has_doubles:
            self.notes.append("float64 is computed as float32")

    def _validated(self, compilation: Compilation, checker: Checker, purpose: Purpose) -> Compilation:
        """Compiles in float. Where an optional rewrite makes the file wrong, starts again without it."""
        first_fault = None
        while True:
            compilation.purpose, compilation.samples = purpose, lambda: checker.samples()[:_CHECKED_BY_BACK_ENDS]
            if purpose is Purpose.FLOAT_REFERENCE:
                compilation.backends = [TFLiteBackend()]
            elif not compilation.writes_tflite:
                compilation.backends = [TFLiteBackend(), *self.backends]
            with checker.source_running():
                compile(compilation)
            if compilation.workspace.provenance.approximations:
                disabled = self._disabled_rewrites
                self._validate_exact_part(compilation, checker)
                if disabled != self._disabled_rewrites:
                    compilation = self._lowered()
                    continue
            try:
                if compilation.workspace.provenance.approximations:
                    self._validate_approximated_part(compilation, checker)
                else:
                    self.validation = checker.validate(compilation)
            except RewriteFault as fault:
                first_fault = first_fault or fault
                if not self._disable_rewrite(fault, compilation):
                    raise first_fault from None
                compilation = self._lowered()
            else:
                return compilation

    def _validate_exact_part(self, approximate: Compilation, checker: Checker) -> None:
        """Validates the model by exact rules, or else the model without its approximated nodes."""
        rules, file = self.options.rules, self.files[".tflite"].with_name(f"{self.files['.tflite'].name}.exact")
        options = replace(self.options, rules=rules.without_approximations())
        exact = replace(self, options=options, files={".tflite": file}, journal=None)
        try:
            exact._validate_reference()
        except UnsupportedError:
            nodes = [node for nodes in approximate.workspace.provenance.approximations.values() for node in nodes]
            exact.validation = Validation(len(checker.samples()))
            if rest := self.source.without(nodes, rules):
                exact.source, exact.options = rest, replace(options, state={})
                exact._validate_reference()
        finally:
            file.unlink(missing_ok=True)
        self.validation, self._disabled_rewrites = exact.validation, exact._disabled_rewrites

    def _validate_approximated_part(self, approximate: Compilation, checker: Checker) -> None:
        from .approximations import validate_approximated

        validate_approximated(approximate, checker, lambda x: replace(self, options=x, journal=None)._lowered())

    def _validate_reference(self) -> None:
        lowered = self._lowered()
        self._validated(lowered, Checker(self.source, lowered), Purpose.FLOAT_REFERENCE)

    def _disable_rewrite(self, fault: RewriteFault, compilation: Compilation) -> bool:
        """Returns whether there was one to blame."""
        applied = suspect(fault.origin, compilation.workspace)
        if applied is None or len(self._disabled_rewrites) == _MOST_FAULTY_REWRITES:
            return False
        self._disabled_rewrites |= {(applied.rule.at, applied.node)}
        rewrite = f"the rewrite `{applied.rule.name}` ({applied.rule.at})"
        self.notes.append(f"{applied.node} is converted without {rewrite}, which gave a wrong result there")
        return True

    def _hybrid_nodes(self, lowered: Compilation) -> list[str]:
        """The layers of a source that quantizes dynamically. Hybrid kernels round otherwise, which must be measured."""
        mode = self.options.quantization and self.options.quantization.mode
        suits_target = mode not in (None, "float16") or (mode is None and self.options.target.costs is not None)
        is_wanted = lowered.workspace.provenance.quantizes_dynamically and self.options.validate and suits_target
        return nodes_with_8_bit_weights(self.source.model) if is_wanted else []

    def _has_source_blocks(self, lowered: Compilation) -> bool:
        """Whether weights came in 4-bit blocks that a hybrid kernel takes. It rounds, which must be measured too."""
        options, ops = self.options, lowered.graph.all_ops()
        is_asked_for = options.quantization is not None and options.quantization.mode in ("dynamic", "int4")
        is_default = options.quantization is None and options.target.costs is not None and options.validate
        if not (is_asked_for or is_default) or not any(x and len(x.packed) > 1 for op in ops for x in op.inputs):
            return False
        from ..quantize import old_runtime_notes
        from ..quantize.source_blocks import has_source_blocks, lack_for_source_blocks

        graph, workspace = lowered.graph, Workspace(self._hybrid_rules())
        lacks = []
        for op in (op for op in ops if has_source_blocks(op, graph, workspace)):
            if not (lack := lack_for_source_blocks(op, graph, workspace)):
                return True
            lacks.append(lack)
        self.notes += old_runtime_notes(lacks, "the source's 4-bit weights are stored in 8 bits")
        return False

    def _hybrid_rules(self) -> Rules:
        """Hybrid kernels take their best form, unless the user named a runtime."""
        rules = self.options.rules
        return rules if rules.oldest and rules.oldest.is_required else for_runtime(rules, None, "dynamic")

    def _with_hybrid_layers(self, checker: Checker, nodes: list[str], has_blocks: bool) -> Compilation | None:
        """None if the file falls short, or the source uses its quantized values in another way than for layers."""
        from ..quantize import Settings

        options = self.options
        settings = options.quantization or Settings("dynamic", options.min_sqnr, nodes=frozenset(nodes))
        settings = replace(settings, keeps_blocks=has_blocks)
        rules = options.rules if options.quantization else self._hybrid_rules()
        driver = replace(self, options=replace(options, rules=rules, quantization=settings))
        try:
            result = driver._quantized(checker, settings, came_quantized=False, hybrid_source=bool(nodes))
        except (UnsupportedError, ValidationError) as error:
            if has_blocks:
                cause = str(error).partition("\n")[0].removesuffix(". Most at fault:")
                cause += "" if self.source.read_samples else "; the inputs were random, so pass real ones with --data"
                self.notes.append(f"LiteRT's blockwise kernel is not used for the 4-bit weights: with it, {cause}")
            return None
        self.fidelity = driver.fidelity
        if nodes:
            self.notes.append("the source's dynamic quantization is left to TFLite's dynamic-range kernels")
        if has_blocks:
            self.notes.append("the source's 4-bit blocks are kept, for a kernel that rounds its input to 8 bits")
        return result

    def _quantized(
        self, checker: Checker, settings: Settings | None, came_quantized: bool, hybrid_source: bool = False
    ) -> Compilation | None:
        """None if the model came quantized, and none of its ops can run on integers."""
        from ..quantize import Settings

        def dataset(optimised: Compilation) -> Dataset:
            checker.require_calibration_samples(any_has("marks_grid", optimised.graph.ops, self.options.rules.ops))
            return checker.measurement.dataset(optimised)

        compilation, settings = self._lowered(hybrid_source), settings or Settings(None)
        integers, integer_weights = "i8" if came_quantized else settings.integers, settings.mode != "float16"
        mixes_types = settings.mode == "auto" and self.source.read_samples is not None
        compilation.workspace = replace(
            compilation.workspace, integers=integers, integer_weights=integer_weights, mixes_types=mixes_types
        )
        compilation.gets_integers = compilation.workspace.integers is not None
        compilation.quantization, compilation.dataset = settings, dataset
        compilation.samples = lambda: checker.samples()[:1]
        try:
            compile(compilation)
        except NothingToQuantize:
            if settings.mode:
                self.notes.append("the model came quantized, and none of its ops can run on integers")
            return None
        assert compilation.outcome is not None
        self.fidelity = compilation.outcome.fidelity
        self.notes += [*compilation.outcome.notes, *checker.reference.notes]
        return compilation
