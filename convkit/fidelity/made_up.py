"""Makes generated inputs more like real ones, and finds the constant offset of an output, for figures without data."""

import numpy as np

from ..execute import run_op
from ..ir import Array, Graph, Op, Tensor
from ..language import OpTable
from ..passes.dataflow import Dataflow
from ..passes.normalization import Normalization, is_picture
from ..samples.reading import Sample

_SHIFT = 0.5  # of a channel in one sample, in standard deviations
_GREY, _CONTRAST = 0.5, 0.25  # the mean and the standard deviation of pixels from 0 to 1


def realistic(graph: Graph, table: OpTable, samples: list[Sample], varies_channels: bool) -> list[Sample]:
    """Draws each float input or uint8 picture that feeds a layer anew, on the scale that the layer expects.

    Noise averages out over a picture or a sequence, so with `varies_channels` each sample gets its own channel means.
    """
    inputs = {name: x for name, x in graph.named_inputs.items() if x.dtype[0] == "f" or _is_frame(x)}
    floats = {name: Normalization(graph, x, table) for name, x in inputs.items()}
    random = np.random.default_rng(0)

    def is_free(name: str) -> bool:
        """Whether the model accepted noise of both signs there."""
        means = (floats[name].explicit(x.feeds[name].shape)[0] for x in samples)
        return _is_frame(inputs[name]) or any(
            (x.feeds[name] < mean).any() for x, mean in zip(samples, means, strict=True)
        )

    def drawn(normalization: Normalization, like: Array) -> Array:
        noise = random.standard_normal(like.shape)
        if varies_channels and like.ndim > 2:
            channels = normalization.channels(like.shape)
            noise += _SHIFT * random.standard_normal(channels.max(initial=0) + 1)[channels]
            is_plain = like.dtype.kind == "f" and not normalization and not normalization.folded
            if is_picture(normalization.start) and is_plain:
                noise = _GREY + _CONTRAST * noise
        if like.dtype == np.uint8:
            return np.asarray(np.rint(255 * (_GREY + _CONTRAST * noise)).clip(0, 255), np.uint8)
        mean, std = normalization.expected(like.shape)
        return np.asarray(mean + std * noise, like.dtype)

    floats = {name: x for name, x in floats.items() if x.layer and (varies_channels or x.folded) and is_free(name)}
    changes = ({name: drawn(x, sample.feeds[name]) for name, x in floats.items()} for sample in samples)
    return [Sample(x.feeds | new, {}) if new else x for x, new in zip(samples, changes, strict=True)]


def _is_frame(x: Tensor) -> bool:
    return x.dtype == "u8" and is_picture(x)


def constant_offset(flow: Dataflow, output: Tensor) -> Array | None:
    """What the last layer's bias and the constants after it add to an output, whatever the input."""
    x, tail = output, list[Op]()
    while (op := x.producer) and flow.has(op, "weighted", "moves_data", "fuses_activation") and len(op.outputs) == 1:
        variables = [y for y in op.inputs if y and not y.is_constant]
        if len(variables) != 1 or any(y.has_open_size for y in variables if flow.has(op, "moves_data")):
            break
        x, tail = variables[0], [op, *tail]
        if flow.has(op, "weighted"):
            break
    if not tail or x.dtype != "f32" or any(type(size) is not int for size in x.shape[1:]):
        return None
    array: Array = np.zeros([size if type(size) is int else 1 for size in x.shape], np.float32)
    for op in tail:
        (array,) = run_op(op, [None if y is None else y.data if y.is_constant else array for y in op.inputs])
    return array if np.isfinite(array).all() else None
