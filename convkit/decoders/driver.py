"""Converts a decoder to `prefill` and `decode` signatures that share a KV cache of fixed size.

The decoder is compiled once, for an open number of tokens. That graph is validated in float, quantized and measured.
Each signature is then a specialization of it, and the written file is run through all of them.
"""

from dataclasses import replace
from functools import partial

from ..backends import TFLiteBackend
from ..compilation import Compilation
from ..compiler.checker import Checker
from ..compiler.driver import Driver
from ..compiler.schedule import BEFORE_QUANTIZATION, compile
from ..compiler.source import SourceModel
from ..compiler.steps import write_files
from ..errors import UnsupportedError, UsageError, ValidationError
from ..execute import execute
from ..fidelity import Fidelity
from ..fidelity.tokens import TokenAgreement
from ..ir import Graph, Size, Tensor
from ..ir.pages import release_heap
from ..language import OpTable
from ..language.failures import located_failures
from ..passes.finalize import finalize
from ..passes.specialize import specialized
from ..programs import runnable
from ..quantize import Outcome, Settings
from ..quantize.decoders import DecoderQuantizer
from ..samples.reading import Sample
from ..validate import RewriteFault, Validator
from .fixed_cache import LOGITS, cross_attention, for_one_sequence, with_fixed_cache
from .judge import CROSS_ATTENTION, DECODE, MASK, TRIED_TOKENS, Judge, Reference, fed
from .roles import Roles
from .source import Arrays, SourceDecoder, Step
from .texts import TextMaker, Texts

_JUDGED_TOKENS = 256
_CALIBRATION_TOKENS = {"dynamic": 128, "auto": 128, "int4": 3840}


class DecoderDriver(Driver):
    def run(self) -> Compilation:
        options, original = self.options, self.source
        self.roles = Roles.of(original.model, original.ports, options.state, self.options.folder.head_size)
        self.context = self._checked_context()
        self.options = replace(options, context=self.context, state={})
        self.judge = Judge(SourceDecoder(original.model, self.roles), self.context)
        try:
            texts, references, samples = self._run_source()
            with located_failures(options.rules):
                result = self._general(samples)
                measured = self._quantize(result, texts, references)
                if self.roles.switch and self.roles.cross:
                    result.signatures = {CROSS_ATTENTION: self._cross_attention(original, texts)}
                lengths = self._specialize(result)
                write_files(result)
                if references:
                    self._check_file(lengths, references[0], measured)
        finally:
            self.judge.source.oracle.release()
            self.source = original
        return result

    def _checked_context(self) -> int:
        target, asked, limit = self.options.target, self.options.context, self.options.folder.longest_context
        if asked and limit and asked > limit:
            raise UsageError(
                f"--context {asked} is more than the {limit} positions that the model's configuration allows"
            )
        if target.default_context and self.roles.others:
            name = self.roles.others[0].name
            raise UnsupportedError(f"the target `{target.name}` gives a model only tokens, and this one needs `{name}`")
        context = asked or min(filter(None, [target.default_context, limit]))
        if target.default_context:  # LiteRT-LM pads a prompt to whole chunks, which must fit
            chunk = min((n for n in target.prefill_lengths if n > 1), default=1)
            if context < (rounded := -(-context // chunk) * chunk) <= (limit or rounded):
                self.notes.append(f"the context is rounded up to {rounded}, since prefill takes {chunk} tokens at once")
                return rounded
        return context

    def _run_source(self) -> tuple[Texts, list[Reference], list[Sample]]:
        """All that ONNX Runtime is needed for, so that its memory is free afterwards. Also wraps the source."""
        self.progress("running the source")
        options, judge = self.options, self.judge
        mode = options.quantization and options.quantization.mode
        maker = TextMaker(judge.source, self.options.folder, self.context)
        if options.target.default_context:
            maker.check_tokenizer()
        texts = maker.texts(options.data, _JUDGED_TOKENS, _CALIBRATION_TOKENS.get(mode or "", 0))
        self.longest = self.context if judge.takes_chunks(texts.judged[0]) else 1
        if self.longest == 1:
            problem = "with a filled KV cache, the source model is right only for one token at a time"
            if self.context < TRIED_TOKENS:
                problem = f"the context is shorter than {TRIED_TOKENS} tokens"
            if options.target.default_context:
                raise UnsupportedError(f"{problem}, so it cannot prefill; export it again with a newer exporter")
            self.notes.append(f"{problem}, so there is no prefill signature")
        references = [judge.reference(text, self.longest == 1) for text in texts.judged if options.validate]
        samples = list(judge.samples(references[0], self.longest)) if references else []
        self.calibration = [feeds for text in texts.calibration for feeds in judge.calls(text, self.longest)]
        self.roles = judge.source.with_cross_sizes(texts.judged[0].tokens[None, :1], texts.judged[0].others)
        judge.source.oracle.release()
        self.source = SourceModel(
            *with_fixed_cache(self.source.model, self.roles, self.context, self.longest), None, []
        )
        return texts, references, samples

    def _general(self, samples: list[Sample]) -> Compilation:
        """The float graph for any number of tokens. Where an optional rewrite makes it wrong, starts again without."""
        while True:
            compilation = self._lowered()
            checker, is_dynamic = Checker(self.source, compilation), bool(self._hybrid_nodes(compilation))
            self._optimise(compilation, is_dynamic)
            try:
                self._validate(compilation.graph, checker, samples)
            except RewriteFault as fault:
                if not self._disable_rewrite(fault, compilation):
                    raise
            else:
                break
        samples.clear()
        if is_dynamic:  # the source quantizes as it runs, which is left to hybrid kernels
            self._optimise(compilation := self._lowered(hybrid_source=True), is_dynamic)
        compilation.graph.output_names = [LOGITS, *(cache.name for cache in self.roles.caches)]
        return compilation

    def _optimise(self, compilation: Compilation, is_dynamic: bool) -> None:
        settings, has_blocks = self.options.quantization, self._has_source_blocks(compilation)
        if has_blocks or is_dynamic:
            settings = replace(settings or Settings("dynamic" if is_dynamic else None), keeps_blocks=has_blocks)
        rules = self._hybrid_rules() if has_blocks or is_dynamic else self.options.rules
        compilation.quantization = settings
        compilation.workspace = replace(compilation.workspace, rules=rules, integer_weights=bool(settings))
        compile(compilation, BEFORE_QUANTIZATION)

    def _validate(self, graph: Graph, checker: Checker, samples: list[Sample]) -> None:
        if samples:
            self.progress("validating")
            validator = Validator(graph, graph, None, [], self.options.rules.ops, checker.oracle, checker.lower)
            self.validation = validator.validate(
                x._replace(
                    feeds={name: x.feeds[name] for name in graph.input_names},
                    expected={graph.output_names[0]: x.expected[LOGITS]},
                )
                for x in samples
            )
            self.validation.worst = {LOGITS: max(self.validation.worst.values())}
            checker.oracle.release()

    def _quantize(self, compilation: Compilation, texts: Texts, references: list[Reference]) -> Step | None:
        """Quantizes the graph if that is asked for. Returns what it gives for the first reference."""
        graph, settings = compilation.graph, compilation.quantization
        if not settings:
            return self._measure(graph, references[:1])[1]
        samples = [[feeds[name] for name in graph.input_names] for feeds in self.calibration]
        quantizer, shortfall = DecoderQuantizer(graph, compilation.workspace, settings, samples), ""
        for candidate in quantizer.candidates(self.progress):
            agreement, measured = self._measure(candidate, references)
            if references and (shortfall := self._shortfall(agreement)):
                continue
            if references:
                self.fidelity = Fidelity({}, {LOGITS: agreement.top1}, agreement.kl)
                self.notes.append(f"accuracy was measured on {agreement.top1.total} tokens {texts.kind}")
            if settings.keeps_blocks:
                self.notes.append("the source's 4-bit blocks are kept, for a kernel that rounds its input to 8 bits")
            widened = list(dict.fromkeys(op.origin.main_node for op in quantizer.widened))
            compilation.graph, compilation.outcome = candidate, Outcome(candidate, widened=widened)
            return measured
        advice = "leave out --quantize, or loosen that limit"
        if self.options.quantization is None:
            advice = "the source's own quantization is this noisy; convert its float model, or loosen that limit"
        raise ValidationError(f"{shortfall}, even with every layer widened\n{advice}")

    def _shortfall(self, agreement: TokenAgreement) -> str:
        most, least = self.options.max_kl, self.options.min_sqnr
        if most is not None and not agreement.kl <= most:
            return f"the KL divergence from the source is {agreement.kl:.3g}, and --max-kl allows {most:g}"
        if least is not None and not agreement.sqnr >= least:
            return f"the logits have an SQNR of {agreement.sqnr:.1f} dB, and --min-sqnr asks for {least:g}"
        return ""

    def _measure(self, graph: Graph, references: list[Reference]) -> tuple[TokenAgreement, Step | None]:
        self.progress("measuring")
        agreement, first = TokenAgreement(), None
        for reference in references:
            step = self.judge.run(partial(_run, graph, self.options.rules.ops), reference, self.longest)
            agreement.add(step.logits, reference.logits)
            first = first or step
        release_heap()
        return agreement, first

    def _specialize(self, compilation: Compilation) -> dict[str, int]:
        """Adds the signatures to the compilation. Returns the number of tokens of each, with `decode` last."""
        self.progress("specializing")
        graph, workspace, target = compilation.graph, compilation.workspace, self.options.target
        lengths = {f"prefill_{n}": n for n in sorted(target.prefill_lengths) if 1 < n <= self.longest} | {DECODE: 1}
        if self.longest > 1 and len(lengths) == 1:
            lengths = {f"prefill_{self.longest}": self.longest} | lengths
        signatures, length = dict(compilation.signatures), graph.inputs[0].shape[1]
        for key, tokens in lengths.items():
            part = (
                graph
                if key == DECODE
                else replace(graph, outputs=graph.outputs[1:], output_names=graph.output_names[1:])
            )
            part = specialized(
                part, {length.atom: tokens} if isinstance(length, Size) and length.atom else {}, workspace
            )
            finalize(part, workspace)
            if target.default_context:  # LiteRT-LM reads the context from its shape; the file works out its own
                part.inputs, part.input_names = (
                    [*part.inputs, Tensor("bool", (1, 1, tokens, self.context))],
                    [*part.input_names, MASK],
                )
            signatures[key] = part
        compilation.signatures = {DECODE: signatures[DECODE]} | signatures
        return lengths

    def _cross_attention(self, original: SourceModel, texts: Texts) -> Graph:
        """The signature that works out an encoder's keys and values. It is converted as any model is."""
        model = cross_attention(original.model, self.roles)
        names = {x.name for x in model.proto.graph.input}
        ports = [port for port in for_one_sequence(original.ports) if port.name in names]
        given = {id(text.others): text.others for text in texts.judged + texts.calibration}
        samples = [Sample({name: others[name] for name in names}, {}) for others in given.values()]
        file = self.files[".tflite"].with_name(f"{self.files['.tflite'].name}.cross")
        options = replace(self.options, context=None, trust_data=True, min_sqnr=self.options.min_sqnr or 20.0)
        if options.quantization:
            options = replace(options, quantization=replace(options.quantization, min_sqnr=options.min_sqnr))
        source = SourceModel(model, ports, lambda signature: iter(samples), [])
        driver = Driver(source, options, [TFLiteBackend()], {".tflite": file}, self.stem, self.progress)
        try:
            graph = driver.run().finalized
        finally:
            file.unlink(missing_ok=True)
        if self.fidelity and driver.fidelity:
            self.fidelity.sqnr[CROSS_ATTENTION] = min(driver.fidelity.sqnr.values())
        return replace(graph, output_names=list(self.roles.cross))

    def _check_file(self, lengths: dict[str, int], reference: Reference, measured: Step | None) -> None:
        self.progress("validating each signature")
        rules, file = self.options.rules, self.files[".tflite"]
        runs = [(key, n, partial(_run, runnable(file, rules, key), rules.ops)) for key, n in lengths.items()]
        assert measured is not None
        self.judge.check_signatures(runs, reference, measured)


def _run(graph: Graph, table: OpTable, feeds: Arrays) -> Arrays:
    return dict(zip(graph.output_names, execute(graph, fed(graph, feeds), table), strict=True))
