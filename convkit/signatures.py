"""Several signatures in one file: several models, one model at several sizes, or a decoder's prefill and decode.

Each is converted and validated on its own. The writer then stores equal weights once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from . import arguments
from .builder import Journal, Record
from .compilation import Backend, Compilation
from .compiler.driver import Driver
from .compiler.source import SourceModel
from .compiler.steps import write_files
from .decoders.roles import cache_pairs
from .errors import ConvkitError, UsageError
from .frontend.graphs import all_nodes, open_sizes
from .frontend.reader import Model
from .ir import Graph
from .ir.sizes import Atom
from .language.signatures import op_name
from .options import Options
from .programs import files_of
from .samples.folders import is_text_file

_Sizes: TypeAlias = Sequence[int | str]
_PASS_CONTEXT = "the samples are text that the source generated; --context gives a faster file, with a cache in place"


class Job(NamedTuple):
    """One model at one size."""

    key: str  # empty if it is the only one
    model: Model
    options: Options
    is_decoder: bool = False

    @property
    def files(self) -> list[Path]:
        """Those that it reads."""
        return [*self.model.files, *files_of(self.options.data), *self.options.folder.files]


class Part(NamedTuple):
    """A job that is done."""

    key: str
    driver: Driver
    compilation: Compilation

    @property
    def source_ops(self) -> list[str]:
        return [op_name(x.domain, x.op_type) for x in all_nodes(self.driver.source.model.proto.graph.node)]


def planned(
    models: Mapping[str, Model],
    sizes: Mapping[str, Sequence[int]],
    data: object,
    options: Options,
    min_sqnr: float | Literal["default"] | None,
) -> list[Job]:
    """`data` and `min_sqnr` are as the user gave them."""
    if len(models) > 1 and (options.inputs or options.outputs):
        raise UsageError("--inputs and --outputs cut one model, and there are several")
    decoder = _decoder_among(models, options)
    jobs = []
    for name, model in models.items():
        shapes, own = (_for_model(x, model, models) for x in (options.shapes, sizes))
        varied = [dim for dim in own if len(own[dim]) > 1]
        if len(counts := {len(own[dim]) for dim in varied}) > 1:
            raise UsageError(f"--dim: {' and '.join(varied)} need equally many sizes, one for each signature")
        if varied and name == decoder:
            raise UsageError("with --context, --dim takes one size for each name")
        settings = options.quantization and replace(options.quantization, fits_weights=not varied)
        for i in range(max(counts, default=1)):
            dims = {dim: int(listed[i % len(listed)]) for dim, listed in own.items()}
            key = "_".join(filter(None, [name, *(f"{dim}_{dims[dim]}" for dim in varied)]))
            jobs.append(
                Job(key, model, replace(options, shapes=shapes, dims=dims, quantization=settings), name == decoder)
            )
    keys = [job.key for job in jobs]
    if len(set(keys)) < len(keys):
        raise UsageError(f"two signatures would be called `{max(keys, key=keys.count)}`")
    if len(jobs) > 1 and (
        list(options.target.writes) != ["tflite"] or options.target.plans_memory or options.target.vela
    ):
        raise UsageError(f"the runtime of the target `{options.target.name}` takes one model at one size")
    by_key = _data_by_key(data, keys) if len(jobs) > 1 else None
    shared = None if by_key or data is None else arguments.samples(data)  # a generator can be read only once
    return [_finished(job, by_key, shared, min_sqnr, is_alone=len(jobs) == 1) for job in jobs]


def _finished(
    job: Job, by_key: Mapping[str, object] | None, data: arguments.Samples | None, min_sqnr: object, is_alone: bool
) -> Job:
    options = job.options
    samples = data if by_key is None else arguments.samples(by_key[job.key]) if job.key in by_key else None
    if by_key is None and not is_alone and options.context and job.is_decoder != is_text_file(samples):
        samples = None  # text is for the decoder, and arrays are for its encoder
    options = replace(options, data=samples)
    if job.is_decoder:  # the flags for images are its encoder's
        options = replace(options, pixels=None, takes_pixels=False)
    if job.is_decoder and (options.softmax or options.labels):
        raise UsageError("--softmax and --labels are for a classifier, and not for a decoder with a cache")
    if not job.is_decoder:
        return job._replace(options=replace(options, context=None, state={} if options.context else options.state))
    # A decoder is held to its KL divergence, and to an SQNR only on request.
    folder = options.folder.or_beside(job.model.own_file)
    return job._replace(
        options=replace(options, folder=folder, min_sqnr=None if min_sqnr == "default" else options.min_sqnr)
    )


def _decoder_among(models: Mapping[str, Model], options: Options) -> str | None:
    target, settings = options.target, options.quantization
    if not options.context and not target.default_context:
        if options.folder.folders:
            raise UsageError("--tokenizer is for a language model, with --context or --target litert-lm")
        return None
    if not target.prefill_lengths:
        raise UsageError(
            f"--context needs sizes that change as the model runs, and the target `{target.name}` has none"
        )
    if options.max_arena:
        raise UsageError("--max-arena needs fixed sizes, and with --context, attention grows as the cache fills")
    if settings and settings.integers:
        raise UsageError(f"a decoder's activations do not fit {settings.mode}; use --quantize dynamic or int4")
    decoders = (
        list(models)
        if len(models) == 1
        else [name for name, model in models.items() if _has_state(model, options) or cache_pairs(model, {})]
    )
    if len(decoders) != 1:
        raise UsageError(
            f"--context needs one model with past inputs and present outputs, and there are {len(decoders)}"
        )
    return decoders[0]


def _has_state(model: Model, options: Options) -> bool:
    return any(x.name in options.state for x in model.proto.graph.input)


def _for_model(given: Mapping[str, _Sizes], model: Model, models: Mapping[str, Model]) -> dict[str, _Sizes]:
    """The entries that name an input or a size of this model. One that fits no model stays, to be refused."""

    def names(model: Model) -> set[str]:
        inputs = model.proto.graph.input
        return {x.name for x in inputs} | open_sizes(inputs)

    foreign = set[str]().union(*map(names, models.values())) - names(model)
    return {name: sizes for name, sizes in given.items() if name not in foreign}


def _data_by_key(data: object, keys: Sequence[str]) -> Mapping[str, object] | None:
    """The samples of each signature, if a mapping or a folder has them under the signatures' keys."""
    if isinstance(data, str | Path) and Path(data).is_dir():
        data = {x.name if x.is_dir() else x.stem: x for x in Path(data).iterdir() if not x.name.startswith(".")}
    return data if isinstance(data, Mapping) and data and data.keys() <= set(keys) else None


def convert_all(
    jobs: Sequence[Job],
    backends: Sequence[Backend],
    files: Mapping[str, Path],
    stem: str,
    progress: Callable[[str], None],
    journal: Journal | None,
) -> list[Part]:
    """Each job writes the .tflite for its own validation. The last then writes it again, with all signatures."""
    parts, signatures, sizes = list[Part](), dict[str, Graph](), dict[Atom, int]()
    if journal:
        journal.records.clear()
    for job in sorted(jobs, key=lambda job: job.is_decoder):
        try:
            kind, options, notes = _prepared(job, parts[-1].driver.source if parts else None)
            driver = kind(
                SourceModel.prepared(job.model, options), options, backends, files, stem, progress, journal, notes
            )
            parts.append(Part(job.key, driver, result := driver.run()))
        except ConvkitError as error:
            error.args = (f"in `{job.key}`: {error.args[0]}",) if len(jobs) > 1 else error.args
            raise
        if journal:
            _keep_record(journal, job, parts[-1], is_alone=len(jobs) == 1)
        if not job.key or (job.is_decoder and len(jobs) == 1):
            return parts
        for key, graph in (result.signatures or {job.key: result.finalized}).items():
            if signatures.setdefault(key, graph) is not graph:
                raise UsageError(f"two signatures would be called `{key}`")
        sizes |= result.placeholder_sizes()
    result.signatures, result.placeholder_sizes = signatures, sizes.copy
    result.description = reduce(or_, (part.compilation.description for part in parts))
    write_files(result)
    return parts


def _keep_record(journal: Journal, job: Job, part: Part, is_alone: bool) -> None:
    """The next job starts the journal's events and graph anew."""
    _, driver, result = part
    options, outcome, file = driver.options, result.outcome, job.model.own_file
    floats = None if driver.fidelity else driver.validation
    worst = {name: x for name, x in floats.worst.items() if name not in floats.random} if floats else {}
    record = Record(
        model=file.name if file else None,
        source_ops=part.source_ops,
        events=list(journal.events),
        graphs=result.signatures or {"" if is_alone else job.key: journal.graph},
        on_cpu=result.placed.on_cpu if result.placed else {},
        max_errors={name: difference.error for name, difference in worst.items()},
        layer_sqnr=outcome.layers if outcome else {},
        widened=outcome.widened if outcome else [],
    )
    journal.records.append(record)
    journal.rules, journal.mode = options.rules, options.quantization.mode if options.quantization else None


def _prepared(job: Job, earlier: SourceModel | None) -> tuple[type[Driver], Options, list[str]]:
    """The job's kind of driver, its options with any samples that a decoder lacks, and notes on those."""
    model, options = job.model, job.options
    needs_samples = options.quantization and options.data is None and not (options.inputs or options.outputs)
    if job.is_decoder:
        from .decoders.driver import DecoderDriver
        from .decoders.feeding import fed_by_encoder

        return DecoderDriver, fed_by_encoder(model, options, earlier) if earlier else options, []
    if needs_samples and options.validate and not options.target.fixed_sizes and cache_pairs(model, {}):
        from .decoders.feeding import fed_with_text

        options = fed_with_text(model, options)
    return Driver, options, [] if options is job.options else [_PASS_CONTEXT]
