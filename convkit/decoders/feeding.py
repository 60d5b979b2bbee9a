"""Finds samples for a decoder that the user gave none for, so that its cache never holds noise."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..compiler.source import SourceModel
from ..errors import ConvkitError
from ..frontend.graphs import input_ports, port_of
from ..frontend.reader import Model
from ..ir import Graph, Tensor
from ..options import Options
from ..validate import Oracle
from .roles import Roles
from .source import Arrays, SourceDecoder
from .texts import made_up, source_samples

_ENCODED, _MOST_ENCODED = "encoder_hidden_states", 32


def fed_by_encoder(decoder: Model, options: Options, encoder: SourceModel) -> Options:
    """Gives the decoder the sizes of the encoder's output, and what the encoder makes of its own samples."""
    port = next((port_of(x, {}) for x in decoder.proto.graph.input if x.name == _ENCODED), None)
    if port is None:
        return options
    pairs = zip(port.shape or (), port_of(encoder.model.proto.graph.output[0], {}).shape or (), strict=False)
    fixed = {str(name): size for name, size in pairs if isinstance(size, int) and not isinstance(name, int)}
    options = replace(options, dims=fixed | dict(options.dims))
    if options.data is not None:
        return options

    def feeds() -> Iterator[Arrays]:
        ports = {port.name: Tensor(str(port.dtype), port.shape or ()) for port in encoder.ports}
        if encoder.read_samples:
            return (sample.feeds for sample in encoder.read_samples(Graph.between(ports, {})))
        return iter([made_up(encoder.ports)])

    oracle = Oracle(encoder.model)
    rows = (row[None] for one in feeds() for row in oracle.with_fallback(partial(oracle.run, one))[oracle.names[0]])
    options = replace(options, data=[{_ENCODED: row} for row in itertools.islice(rows, _MOST_ENCODED)])
    oracle.release()
    return options


def fed_with_text(model: Model, options: Options) -> Options:
    """For a decoder that is quantized without --context. The options stay as they are if it cannot generate."""
    assert options.quantization is not None
    folder = options.folder.or_beside(model.own_file)
    try:
        roles = Roles.of(model, input_ports(model, options.shapes, options.dims), {}, folder.head_size)
        if roles.others or isinstance((roles.tokens.shape or ())[1], int):
            return options
        samples = source_samples(SourceDecoder(model, roles), folder)
    except ConvkitError:
        return options
    return replace(options, data=list(samples), quantization=replace(options.quantization, fits_weights=False))
