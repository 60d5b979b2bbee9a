"""`--state`: inputs that a device keeps, each with the output that is its next value."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..builder import Workspace
from ..builder.editor import conversion
from ..errors import ModelError, UsageError, nearest
from ..frontend.reader import Model
from ..ir import NUMPY_TYPES, Graph, Origin, Tensor
from ..samples.reading import Sample
from ..validate import NoAnswer, Oracle


def check_state(graph: Graph, state: Mapping[str, str]) -> None:
    inputs, outputs = graph.named_inputs, graph.named_outputs
    for name, update in state.items():
        for word, ports, what in ((name, inputs, "input"), (update, outputs, "output")):
            if word not in ports:
                raise UsageError(f"--state: the model has no {what} `{word}`{nearest(word, ports)}")
        if repr(inputs[name]) != repr(outputs[update]):
            raise UsageError(f"--state: `{name}` is {inputs[name]}, and `{update}` is {outputs[update]}")


def with_state_requantized(graph: Graph, workspace: Workspace) -> Graph:
    """Gives each state output the scale and zero point of its input, so that a device can copy one to the other."""
    outputs, ops = graph.named_outputs, list(graph.ops)
    for name, update in workspace.state.items():
        variable, x = graph.named_inputs[name], outputs[update]
        if (wanted := variable.quantization) and x.quantization and wanted[:2] != x.quantization[:2]:
            outputs[update] = Tensor(variable.dtype, x.shape, quantization=wanted, arithmetic=x.arithmetic)
            ops.append(conversion(workspace, x.producer.origin if x.producer else Origin(), x, outputs[update]))
    return replace(graph, outputs=[outputs[name] for name in graph.output_names], ops=ops)


def with_state(
    read: Callable[[Graph], Iterator[Sample]], source: Model, state: Mapping[str, str], signature: Graph
) -> Iterator[Sample]:
    """Takes samples without the state as the steps of one stream, and adds the state that the source has at each."""
    inputs = signature.named_inputs
    fed = {name: x for name, x in inputs.items() if name not in state}
    try:
        samples = read(Graph.between(fed, signature.named_outputs))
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
