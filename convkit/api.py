"""`convert`, the Python interface to a conversion. The command line is a thin layer over it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import onnx

from . import arguments
from .backends import chosen_backends
from .builder import Journal
from .conversion import Conversion, described
from .destinations import check_apart, folder_made, output_paths, staged_files
from .frontend.model_folder import ModelFolder
from .frontend.reader import read_model
from .ir.pages import unmapping
from .options import (
    Options,
    Packs,
    PathLike,
    for_runtime,
    for_target,
    is_channels_last,
    least_sqnr,
    loaded,
    most_kl,
    quantization,
)
from .programs import Data
from .signatures import convert_all, planned

__all__ = ["Conversion", "convert"]
_Model: TypeAlias = PathLike | bytes | onnx.ModelProto


@unmapping
def convert(
    model: _Model | Mapping[str, _Model],
    output: PathLike | None = None,
    *,
    rules: Packs = (),
    target: str = "tflite",
    oldest_runtime: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    io_layout: str | None = None,
    quantize: str | None = None,
    min_sqnr: float | Literal["default"] | None = "default",
    io_type: str | None = None,
    data: Data | Mapping[str, Data] | None = None,
    pixels: bool = False,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    bgr: bool = False,
    softmax: bool | Sequence[str] = False,
    labels: PathLike | Sequence[str] | None = None,
    trust_data: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    context: int | None = None,
    tokenizer: PathLike | None = None,
    max_kl: float | Literal["default"] | None = "default",
    fallback: bool = True,
    max_arena: int | str | None = None,
    fixed_nms: bool = False,
    int32: bool = False,
    float32: bool = False,
    compile: bool = False,
    vela: str = "",
    c_source: bool = False,
    validate: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
    journal: Journal | None = None,
    on_ready: Callable[[Conversion], None] = lambda conversion: None,
) -> Conversion:
    """Converts an ONNX model, validates the result and writes it. Raises a ConvkitError, and writes nothing, if not."""
    rules, quantize = for_target(loaded(rules), target, quantize)
    least = least_sqnr(min_sqnr, quantize)
    settings, models = quantization(rules.target, quantize, least, io_type), arguments.models(model)
    options = Options(
        rules=for_runtime(rules, oldest_runtime, settings.mode if settings else None),
        inputs=arguments.names("inputs", inputs),
        outputs=arguments.names("outputs", outputs),
        shapes=arguments.shapes(shapes),
        channels_last=is_channels_last(io_layout, pixels),
        fixed_nms=fixed_nms,
        int32=int32,
        float32=float32,
        float32_ports=io_type == "float",
        takes_pixels=pixels,
        softmax=arguments.softmax(softmax),
        labels=arguments.labels(labels),
        quantization=settings,
        min_sqnr=least,
        validate=validate,
        pixels=arguments.pixels(mean, std, bgr),
        trust_data=trust_data,
        state=arguments.state(state),
        context=arguments.positive("context", context),
        max_kl=most_kl(max_kl, quantize),
        folder=ModelFolder.named(None if tokenizer is None else arguments.path("tokenizer", tokenizer)),
        fallback=fallback,
        max_arena=None if max_arena is None else arguments.byte_count("max_arena", max_arena),
    )
    progress("reading")
    jobs = planned({key: read_model(x) for key, x in models.items()}, arguments.sizes(dims), data, options, min_sqnr)
    backends = chosen_backends(jobs[-1].options, {"compile": compile, "vela": vela, "c_source": c_source})
    suffixes = [suffix for backend in backends for suffix in backend.suffixes]
    paths = output_paths(jobs[0].model.own_file, output, suffixes)
    files_read = [
        *dict.fromkeys(file for job in jobs for file in job.files),
        *arguments.backing_files(data),
        *([Path(labels)] if isinstance(labels, str | os.PathLike) else []),
        *rules.files,
    ]
    check_apart(paths, files_read)
    with folder_made(output), staged_files(paths, suffixes) as files:
        parts = convert_all(jobs, backends, files, paths[0].stem if paths else "", progress, journal)
        conversion = described(parts, {suffix: files[suffix] for suffix in suffixes}, paths, files_read)
        on_ready(conversion)  # before the files get their names, so that its failure leaves none
        return conversion
