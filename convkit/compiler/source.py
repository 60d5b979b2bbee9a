"""The source model as the user asked for it: cut, with sizes pinned, and with the signature that the flags choose."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import onnx

from ..builder import Workspace
from ..description import Description
from ..errors import UnsupportedError
from ..frontend.checks import check_model
from ..frontend.class_labels import Labelled, is_classical, with_numeric_labels
from ..frontend.doubles import has_doubles, with_float32, with_float32_ports
from ..frontend.graphs import Port, cut, input_ports, label, open_sizes, reads, with_zeros_open
from ..frontend.reader import Model
from ..frontend.text_inputs import refuse_text_inputs, with_inner_types
from ..ir import NUMPY_TYPES, Tensor
from ..language import Rules
from ..lowering import lower
from ..lowering.ranks import with_ranks
from ..options import Options
from ..programs import has_pictures, samples_of
from ..samples.labels import checked_labels
from .for_apps import SampleReader, for_apps
from .resizing import changed_inputs, check_resized, with_sizes_open

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]


@dataclass(frozen=True)
class SourceModel:
    model: Model
    ports: list[Port]
    read_samples: SampleReader | None
    notes: list[str]
    description: Description = field(default_factory=Description)

    @classmethod
    def prepared(cls, whole: Model, options: Options) -> "SourceModel":
        labelled = _checked(whole)
        ends = options.inputs, options.outputs
        model, ports = _selected(labelled.model, options.rules, options.shapes, options.dims, *ends)
        outputs = [x.name for x in model.proto.graph.output]
        class_names = {name: x for name, x in (labelled.of_columns | labelled.of_indices).items() if name in outputs}
        notes: list[str] = []
        read: SampleReader | None = None
        if options.data is not None:
            pixels = None if options.takes_pixels or not has_pictures(options.data) else options.pixels
            read = partial(samples_of, options.data, pixels=pixels, mixed=not options.state)
        if options.target.fixed_sizes:
            from ..npu.fixed_sizes import with_batch_explained, with_fixed_sizes

            open_ports, (ports, notes) = ports, with_fixed_sizes(ports, options.target.name)
            if read and notes:
                read = partial(with_batch_explained, read, open_ports, notes[0])
        own = replace(
            Description.of(whole.proto), labels={name: checked_labels(x) for name, x in class_names.items() if any(x)}
        )
        model, ports, read, app_notes, description = for_apps(model, ports, read, own, options)
        if options.fixed_nms:
            from ..frontend.selections import with_padded_selections

            model, counts = with_padded_selections(model)
            notes += [f"`{name}` counts the selected boxes, and any further rows are padding" for name in counts]
        if options.float32 and has_doubles(model):
            model = with_float32(model)
        # Every classifier of ai.onnx.ml gives int64 labels, so a device without them would refuse them all.
        lacks_int64 = "i64" in options.target.narrow and not options.target.fallback
        if options.int32 or (lacks_int64 and is_classical(model)):
            from ..frontend.int32_ports import with_int32_ports

            model, ports, names = with_int32_ports(model, ports)
            notes += [f"`{name}` is int32, where the source has int64" for name in names]
        if lacks_int64 and is_classical(model) and has_doubles(model):  # as scikit-learn's arrays are by default
            model, ports, names = with_float32_ports(model, ports)
            notes += [f"`{name}` is float32, where the source has float64" for name in names]
        if read and options.state:
            from ..npu.state import with_state

            read = partial(with_state, read, model, options.state)
        return cls(model, ports, read, notes + app_notes + labelled.notes(outputs), description)

    def without(self, origins: Sequence[str], rules: Rules) -> "SourceModel | None":
        """The rest of the model: what these nodes give becomes an input, and what they read an output."""
        graph = self.model.proto.graph
        gone = [node for node in graph.node if any(origin.endswith(label(node)) for origin in origins)]
        given = [name for node in gone for name in node.output if name]
        computed = {name for node in graph.node for name in node.output}.difference(given)
        ends = dict.fromkeys([*(x.name for x in graph.output), *(name for node in gone for name in reads(node))])
        if not (outputs := [name for name in ends if name in computed]):
            return None
        inputs = {name for node in graph.node if node not in gone for name in reads(node)}.intersection(given)
        shapes = {x.name: [n if isinstance(n, int) else str(n) for n in x.shape or ()] for x in self.ports}
        return SourceModel(*_chosen(self.model, rules, shapes, {}, (sorted(inputs), outputs)), None, [])


def selected(
    model: Model,
    rules: Rules,
    shapes: Shapes,
    dims: Mapping[str, int],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> tuple[Model, list[Port]]:
    """The part of the model that the flags choose, with only numbers at its ends, and its inputs."""
    return _selected(_checked(model).model, rules, shapes, dims, inputs, outputs)


def _checked(model: Model) -> Labelled:
    check_model(model.proto)
    return with_numeric_labels(model)


def _selected(
    model: Model, rules: Rules, shapes: Shapes, dims: Mapping[str, int], inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[Model, list[Port]]:
    model = with_inner_types(model)
    refuse_text_inputs(model, inputs, outputs)
    if changed := changed_inputs(model, shapes):
        others = {name: shape for name, shape in shapes.items() if name not in changed}
        found = _selected(with_sizes_open(model, changed), rules, shapes, dims, inputs, outputs)
        check_resized(partial(_selected, model, rules, others, {}, inputs, outputs), *found, changed, rules)
        return found
    choose = partial(_chosen, rules=rules, shapes=shapes, dims=dims, ends=(inputs, outputs))
    if (opened := with_zeros_open(model)) is not model:
        with contextlib.suppress(UnsupportedError):  # a list of no axes, for one, has to be taken at its word
            part, ports = choose(opened)
            lower(part, ports, Workspace(rules))
            return part, ports
    return choose(model)


def _chosen(
    model: Model, rules: Rules, shapes: Shapes, dims: Mapping[str, int], ends: tuple[Sequence[str], Sequence[str]]
) -> tuple[Model, list[Port]]:
    inputs, outputs = ends
    if not inputs and not outputs:
        return model, with_ranks(model, input_ports(model, shapes, dims), rules, dims)
    part = cut(model, inputs, outputs)
    ports = input_ports(model, {name: shape for name, shape in shapes.items() if name not in inputs}, dims)
    own = {port.name for port in ports}
    inner = [name for name in inputs if name not in own]
    found = _lowered_tensors(model, ports, inner, rules)
    for value in part.proto.graph.input:
        if tensor := found.get(value.name):
            shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
            dtype = value.type.tensor_type.elem_type or onnx.helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[tensor.dtype])
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, None if value.name in shapes else shape))
        elif not value.type.tensor_type.elem_type:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    kept = part.proto.graph.input
    shapes = {value.name: shapes[value.name] for value in kept if value.name in shapes}
    dim_names = open_sizes(kept).union(*(map(str, shape) for shape in shapes.values()))
    return part, input_ports(part, shapes, {name: size for name, size in dims.items() if name in dim_names})


def _lowered_tensors(model: Model, ports: list[Port], names: list[str], rules: Rules) -> dict[str, Tensor]:
    """Learns the types and shapes of inner tensors. What leads to them may be just what cannot be converted."""
    with contextlib.suppress(UnsupportedError):
        if names:
            head = cut(model, (), names)
            needed = {value.name for value in head.proto.graph.input}
            graph = lower(head, [port for port in ports if port.name in needed], Workspace(rules)).graph
            return dict(zip(names, graph.outputs, strict=True))
    return {}
