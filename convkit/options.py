"""The options of a conversion, checked against each other and against the target."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from . import arguments
from .errors import UsageError, nearest
from .frontend.model_folder import ModelFolder
from .language import Rules, load_rules
from .language.specs.hardware import ARENA
from .language.specs.releases import Oldest
from .language.specs.targets import Target
from .runtime_names import release_named
from .samples.reading import Pixels

if TYPE_CHECKING:
    from .quantize import Settings

PathLike: TypeAlias = str | os.PathLike[str]
Packs: TypeAlias = Rules | PathLike | Sequence[PathLike]
IO_LAYOUTS = ("onnx", "nhwc")
QUANTIZATION_MODES = ("auto", "float16", "dynamic", "int4", "int8", "int16x8")
IO_TYPES = {"float": "f32", "int8": "i8", "uint8": "u8", "int16": "i16"}


@dataclass(frozen=True)
class Options:
    rules: Rules  # for the chosen target and runtime

    # The part of the source that is converted, and its signature
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    channels_last: bool = False
    fixed_nms: bool = False
    int32: bool = False
    float32: bool = False
    float32_ports: bool = False
    takes_pixels: bool = False
    softmax: bool | Sequence[str] = False  # or the outputs that get one
    labels: Sequence[str] = ()

    # Precision, and the samples that it is measured on
    quantization: "Settings | None" = None
    min_sqnr: float | None = None
    validate: bool = True
    data: arguments.Samples | None = None
    pixels: Pixels | None = None
    trust_data: bool = False

    # Decoders
    context: int | None = None
    max_kl: float | None = None
    folder: ModelFolder = field(default_factory=ModelFolder)

    # Devices
    state: Mapping[str, str] = field(default_factory=dict)
    fallback: bool = True
    max_arena: int | None = None  # bytes

    @property
    def target(self) -> Target:
        return self.rules.target

    @property
    def limits_memory(self) -> bool:
        return bool(self.max_arena or self.target.local_memories or self.target.memory(ARENA).size)


def loaded(rules: Packs) -> Rules:
    if isinstance(rules, Rules):
        return rules
    packs = rules if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    return load_rules([arguments.path("rules", pack) for pack in packs])


def for_target(rules: Rules, target: str, quantize: str | None) -> tuple[Rules, str | None]:
    """The rules for a target, and the quantization mode. A mode may stand for a variant of the target instead."""
    target, quantize = (
        arguments.text("target", target),
        None if quantize is None else arguments.text("quantize", quantize),
    )
    if target not in rules.targets:
        names = sorted(name for name, other in rules.targets.items() if not other.abstract)
        standalone = "; a pack that adds to the packaged rules says `extends: builtin`"
        hint = nearest(target, names) or (f", only {', '.join(names)}" if len(names) > 1 else standalone)
        raise UsageError(f"the rules declare no target `{target}`{hint}")
    if variant := rules.targets[target].quantize.variants.get(quantize or ""):
        target, quantize = variant, None
    rules = rules.for_target(target)
    if rules.target.abstract:
        raise UsageError(f"the target `{target}` exists only for others to extend")
    return rules, quantize


def for_runtime(rules: Rules, version: str | None, mode: str | None) -> Rules:
    if version is None:
        is_free = mode in rules.target.quantize.outgrows_runtime
        return rules.for_runtime(rules.oldest._replace(binds_quantized=False)) if rules.oldest and is_free else rules
    if rules.oldest is None:
        name = rules.target.name
        raise UsageError(f"--oldest-runtime is for targets that name an `oldest_runtime`, and `{name}` does not")
    release = release_named(arguments.text("oldest_runtime", version), rules.releases)
    return rules.for_runtime(Oldest(release, is_required=True))


def is_channels_last(io_layout: str | None, takes_pixels: bool) -> bool:
    if io_layout is None:
        return takes_pixels
    if arguments.text("io_layout", io_layout) not in IO_LAYOUTS:
        raise UsageError(f"the I/O layout is `onnx` or `nhwc`, not `{io_layout}`")
    return io_layout == "nhwc"


def least_sqnr(min_sqnr: float | Literal["default"] | None, mode: str | None) -> float | None:
    return (20.0 if mode == "auto" else 12.0) if min_sqnr == "default" else arguments.decibels(min_sqnr)


def most_kl(max_kl: float | Literal["default"] | None, mode: str | None) -> float | None:
    return (0.05 if mode == "auto" else 0.25) if max_kl == "default" else arguments.nats(max_kl)


def quantization(target: Target, mode: str | None, min_sqnr: float | None, io_type: str | None) -> "Settings | None":
    policy = target.quantize
    mode = mode or policy.implied
    usual = policy.io_type if mode in ("int8", "int16x8") else "float"
    io_type = io_type or ("int16" if (usual, mode) == ("int8", "int16x8") else usual)
    if mode not in (None, *QUANTIZATION_MODES):
        raise UsageError(f"there is no quantization `{mode}`; there are {', '.join(QUANTIZATION_MODES)}")
    if arguments.text("io_type", io_type) not in IO_TYPES:
        raise UsageError(f"there is no I/O type `{io_type}`; there are {', '.join(IO_TYPES)}")
    if io_type != "float" and mode not in ("int8", "int16x8"):
        raise UsageError(f"--io-type {io_type} needs --quantize int8 or int16x8")
    if mode == "auto" and target.costs is None:
        others = ", ".join(QUANTIZATION_MODES[1:])
        raise UsageError(
            f"--quantize auto needs a target's `costs`, and `{target.name}` has none; choose from {others}"
        )
    if mode is None:
        return None
    from .quantize import Settings

    return Settings(
        mode,
        min_sqnr,
        IO_TYPES[io_type],
        bool(policy.per_channel),
        policy.widens_to,
    )
