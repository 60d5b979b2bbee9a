"""Each command: takes the parsed arguments, calls the Python interface, and prints."""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from ..api import Conversion, convert
from ..atomic import all_staged, staged
from ..builder import Journal
from ..destinations import check_apart, folder_made, output_paths
from ..errors import ConvkitError, UsageError, ValidationError
from ..language import load_rules
from ..programs import files_of, list_program, run_program
from ..samples.reading import write_arrays
from .terminal import RANDOM_OUTPUT, counted, fidelity_lines, printable, progress, summary


def run(arguments: argparse.Namespace) -> int:
    journal = Journal() if arguments.report else None
    with folder_made(arguments.output), all_staged(arguments.report) if journal else nullcontext(list[Path]()) as files:

        def write_reports(conversion: Conversion) -> None:
            if journal:
                from ..report import report_of, write_report

                check_apart([*conversion.files, *arguments.report], conversion.files_read)
                report = report_of(conversion, journal)
                for path, file in zip(arguments.report, files, strict=True):
                    try:
                        write_report(report, file)
                    except OSError as error:
                        raise ConvkitError(f"cannot write {path}: {error.strerror}") from None

        conversion = converted(arguments, arguments.output, journal, not arguments.no_validate, write_reports)
    print(summary(conversion))
    return 0


def _models_among(rules: list[str]) -> list[str]:
    return [name for name in rules if name.lower().endswith(".onnx") and not Path(name).is_dir()]


def _models_and_rules(arguments: argparse.Namespace) -> tuple[str | dict[str, str], list[str]]:
    """The models come after the rule packs. Several are named after their files."""
    others = _models_among(arguments.rules)
    if others and not arguments.model.lower().endswith(".onnx"):
        raise UsageError(f"the model comes last, after any rule packs; to name the output, pass -o {arguments.model}")
    models = {Path(name).stem: name for name in (*others, arguments.model)}
    if len(models) <= len(others):
        raise UsageError("each model's signature is named after its file, and two of the files have the same name")
    return models if others else arguments.model, [name for name in arguments.rules if name not in others]


def converted(
    arguments: argparse.Namespace,
    output: Path | None,
    journal: Journal | None,
    validate: bool,
    on_ready: Callable[[Conversion], None] = lambda conversion: None,
) -> Conversion:
    models, rules = _models_and_rules(arguments)
    with progress() as show_stage:
        return convert(
            models,
            output,
            rules=rules,
            target=arguments.target,
            oldest_runtime=arguments.oldest_runtime,
            shapes=dict(arguments.shape or ()),
            dims=dict(arguments.dim or ()),
            io_layout=arguments.io_layout,
            quantize=arguments.quantize,
            min_sqnr=getattr(arguments, "min_sqnr", "default"),
            io_type=arguments.io_type,
            data=arguments.data,
            mean=arguments.mean,
            std=arguments.std,
            bgr=arguments.bgr,
            pixels=arguments.pixels,
            softmax=arguments.softmax_on or arguments.softmax,
            labels=arguments.labels,
            trust_data=arguments.trust_data,
            inputs=arguments.inputs or (),
            outputs=arguments.outputs or (),
            state=dict(arguments.state or ()),
            context=arguments.context,
            tokenizer=arguments.tokenizer,
            max_kl=getattr(arguments, "max_kl", "default"),
            fallback=not arguments.no_fallback,
            max_arena=arguments.max_arena,
            fixed_nms=arguments.fixed_nms,
            int32=arguments.int32,
            float32=arguments.float32,
            compile=arguments.compile,
            vela=arguments.vela,
            c_source=arguments.c_source,
            validate=validate,
            journal=journal,
            on_ready=on_ready,
            progress=show_stage,
        )


def execute(arguments: argparse.Namespace) -> int:
    if arguments.list:
        print(printable(list_program(arguments.program)))
        return 0
    if arguments.data is None:
        raise UsageError("exec needs samples to run on: pass --data, or --list to print a command sequence")
    program, rules = Path(arguments.program), load_rules(arguments.rules)
    paths = output_paths(program, arguments.output, [".npz"]) if arguments.output else []
    constants = [program.with_suffix(".bin")] if program.suffix == ".json" else []
    check_apart(paths, [program, *constants, *files_of(Path(arguments.data)), *rules.files])
    results = run_program(
        program,
        arguments.data,
        rules=rules,
        signature=arguments.signature,
        reset_every=arguments.reset_every,
        mean=arguments.mean,
        std=arguments.std,
        bgr=arguments.bgr,
    )
    first, *others = results
    if any(result[name].shape != first[name].shape for result in others for name in first):
        raise ConvkitError("the samples give results of different shapes, which cannot be stacked; run them one by one")
    arrays = {name: np.stack([result[name] for result in results]) for name in first} if others else first
    if paths:
        with folder_made(arguments.output), staged(paths[0]) as file:
            write_arrays(file, arrays)
    for name, array in arrays.items():
        extent = f", from {array.min():.6g} to {array.max():.6g}" if array.size else ""
        print(printable(f"{name}: {array.dtype}{list(array.shape)}{extent}"))
    return 0


def verify(arguments: argparse.Namespace) -> int:
    from ..verify import verify

    if others := _models_among(arguments.rules):
        raise UsageError(
            "verify takes one model at a time; name its signature with --signature, as in "
            f"`convkit verify {others[0]} {arguments.program} --signature {Path(others[0]).stem}`. "
            "A decoder that was converted with --context needs no --signature"
        )
    result = verify(
        arguments.model,
        arguments.program,
        runtime=arguments.runtime,
        signature=arguments.signature,
        rules=arguments.rules,
        data=arguments.data,
        shapes=dict(arguments.shape or ()),
        dims={name: sizes[0] if len(sizes) == 1 else sizes for name, sizes in arguments.dim or ()},
        min_sqnr=getattr(arguments, "min_sqnr", 12.0),
        max_kl=getattr(arguments, "max_kl", 0.25),
        tokenizer=arguments.tokenizer,
        mean=arguments.mean,
        std=arguments.std,
        bgr=arguments.bgr,
        pixels=arguments.pixels,
        softmax=arguments.softmax_on or arguments.softmax,
    )
    for name, (difference, sqnr, _) in result.outputs.items():
        error = f"worst error {difference.error:.2g} in values up to {difference.scale:.3g}"
        error += "" if result.sqnr or result.decisions else f", SQNR {sqnr:.1f} dB"
        print(printable(f"  output  {name}: {RANDOM_OUTPUT if name in result.random else difference.problem or error}"))
    for line in fidelity_lines(result.sqnr, result.decisions, result.kl_divergence):
        print(printable(line))
    for note in result.notes:
        print(printable(f"  note    {note}"), flush=True)
    if result.problems:
        raise ValidationError("\n  ".join(result.problems))
    print(printable(f"{arguments.program} agrees with {arguments.model} on {counted(result.samples, 'sample')}"))
    return 0
