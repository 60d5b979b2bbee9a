"""Completes samples that are the steps of one stream with the state that the source model has at each."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..errors import ModelError, UsageError
from ..formats.onnx_reader import Model
from ..formats.samples import Sample
from ..graph import NUMPY_TYPES, Graph
from ..validate import NoAnswer, Oracle


def with_state(
    read: Callable[[Graph], Iterator[Sample]], source: Model, state: Mapping[str, str], signature: Graph
) -> Iterator[Sample]:
    """Samples that hold the state themselves are handed on as they are."""
    inputs = dict(zip(signature.input_names, signature.inputs, strict=True))
    fed = {name: x for name, x in inputs.items() if name not in state}
    try:
        samples = read(Graph(list(fed.values()), signature.outputs, [], list(fed), signature.output_names))
        samples = itertools.chain(list(itertools.islice(samples, 1)), samples)
    except ModelError:
        yield from read(signature)
        return
    oracle = Oracle(source)
    now = {name: np.zeros([*map(int, inputs[name].shape)], NUMPY_TYPES[inputs[name].dtype]) for name in state}
    for sample in samples:
        yield (whole := sample._replace(feeds=sample.feeds | now))
        try:
            results = oracle.completed(whole).expected
        except NoAnswer as error:
            raise UsageError(f"--data holds no state, and the source model cannot be run to find it: {error}") from None
        now = {name: results[update] for name, update in state.items()}
