"""Makes a classifier's results tensors of numbers: a ZipMap gives its scores, and string labels become indices."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from .graphs import default_opset, reads
from .reader import Model

ML_DOMAIN = "ai.onnx.ml"
_STRING, _INT64 = onnx.TensorProto.STRING, onnx.TensorProto.INT64
_DEFAULT_OPSET = 13  # for a model that imports only ai.onnx.ml
# The ops that hand on the elements of these inputs as they are.
_MOVERS = dict.fromkeys(
    ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand", "Tile"],
    slice(1),
)
_MOVERS |= dict.fromkeys(["Gather", "GatherElements", "ArrayFeatureExtractor"], slice(1))
_MOVERS |= {"Concat": slice(None), "Where": slice(1, None)}
# For each op with strings in an attribute, the attribute that takes integers in their place.
_WRITERS = {
    "TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
    "LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    "SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    "LabelEncoder": ("values_strings", "values_int64s"),
}
_READERS = {"LabelEncoder": ("keys_strings", "keys_int64s"), "OneHotEncoder": ("cats_strings", "cats_int64s")}


class Labelled(NamedTuple):
    """A model, and the class names of its tensors, by tensor name."""

    model: Model
    of_indices: dict[str, list[str]]  # the tensor held strings, and now holds indices into these
    of_columns: dict[str, list[str]]  # the tensor has a score for each of these on its last axis
    were_maps: set[str]
    were_items: dict[str, str]  # with the sequence that the tensor was part of

    def notes(self, outputs: Iterable[str]) -> list[str]:
        notes = []
        for name in outputs:
            if name in self.were_items:
                notes.append(f"`{name}` is an item of `{self.were_items[name]}`, where the source gives a sequence")
            if name in self.of_indices:
                classes = _first_few(self.of_indices[name])
                notes.append(f"`{name}` is an index, where the source gives a string: {classes}")
            elif name in self.were_maps:
                classes = _first_few(self.of_columns[name])
                notes.append(f"`{name}` is a tensor, where the source gives maps. Its columns are {classes}")
        return notes


def is_classical(model: Model) -> bool:
    return any(node.domain == ML_DOMAIN for node in model.proto.graph.node)


def with_numeric_labels(model: Model) -> Labelled:
    if not is_classical(model):
        return Labelled(model, {}, {}, set(), {})
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    model = replace(model, proto=proto)
    if not default_opset(model):
        proto.opset_import.add(domain="", version=_DEFAULT_OPSET)
    were_items = _unpack_sequences(proto.graph)
    of_columns, were_maps = _unzip(proto.graph)
    of_indices = _vocabularies(proto.graph)
    _index_strings(proto.graph, of_indices)
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.name in were_maps:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
        elif value.name in of_indices:
            value.type.tensor_type.elem_type = _INT64
    decoded = {name: _decoded(texts) for name, texts in of_indices.items()}
    return Labelled(model, decoded, of_columns, were_maps, were_items)


def _unpack_sequences(graph: onnx.GraphProto) -> dict[str, str]:
    """A classifier with several targets lists their scores in a sequence. Makes each of them an output."""
    read = {name for node in graph.node for name in reads(node)}
    taken = {*read, *(x.name for x in (*graph.input, *graph.output))}
    sequences = {x.output[0]: x for x in graph.node if x.op_type == "SequenceConstruct" and x.output}
    outputs, were_items = list[onnx.ValueInfoProto](), dict[str, str]()
    for value in graph.output:
        node = None if value.name in read else sequences.get(value.name)
        items = {f"{value.name}_{i}": name for i, name in enumerate(node.input)} if node else {}
        if not node or not taken.isdisjoint(items):
            outputs.append(value)
            continue
        graph.node.remove(node)
        graph.node.extend(onnx.helper.make_node("Identity", [old], [new]) for new, old in items.items())
        item_type = value.type.sequence_type.elem_type.tensor_type.elem_type
        outputs += [onnx.helper.make_tensor_value_info(name, item_type, None) for name in items]
        were_items |= dict.fromkeys(items, value.name)
    del graph.output[:]
    graph.output.extend(outputs)
    return were_items


def _unzip(graph: onnx.GraphProto) -> tuple[dict[str, list[str]], set[str]]:
    """Replaces each ZipMap. Returns the classes of all tensors of scores, and the names of those that were maps."""
    columns, were_maps = dict[str, list[str]](), set[str]()
    for node in (node for node in graph.node if node.input and node.output):
        listed = (x for x in node.attribute if x.name.startswith("classlabels_"))
        classes = [name for x in listed for name in (*_decoded(x.strings), *map(str, x.ints))]
        if (node.domain, node.op_type) == (ML_DOMAIN, "ZipMap"):
            node.CopyFrom(onnx.helper.make_node("Cast", node.input, node.output, node.name, to=onnx.TensorProto.FLOAT))
            columns[node.output[0]] = classes
            were_maps.add(node.output[0])
        elif node.op_type in ("Identity", "Cast", "Normalizer") and node.input[0] in columns:
            columns[node.output[0]] = columns[node.input[0]]
            were_maps.update(node.output if node.input[0] in were_maps else ())
        elif classes and len(node.output) == 2:
            scores_pairs = _attribute(node, "vectors_per_class") and not _attribute(node, "prob_a") and len(classes) > 2
            columns |= {} if scores_pairs else {node.output[1]: classes}
    return columns, were_maps


def _vocabularies(graph: onnx.GraphProto) -> dict[str, list[bytes]]:
    """For each tensor whose strings all come from constants, those strings. Tensors that meet share one list."""
    found = {x.name: list(dict.fromkeys(x.string_data)) for x in graph.initializer if x.data_type == _STRING}
    for node in (node for node in graph.node if node.output):
        if texts := _written_strings(node):
            found[node.output[0]] = list(dict.fromkeys(texts))
        is_comparison = node.op_type == "Equal"
        moved = slice(None) if is_comparison or _casts_to_string(node) else _MOVERS.get(node.op_type, slice(0))
        if (names := node.input[moved]) and all(name in found for name in names):
            lists = [found[name] for name in names]
            shared = list(dict.fromkeys(text for texts in sorted(lists, key=len, reverse=True) for text in texts))
            found |= {name: shared for name, texts in found.items() if any(texts is other for other in lists)}
            found |= {} if is_comparison else dict.fromkeys(node.output, shared)
    # Strings that meet an input's, or that an op for text reads, stay strings.
    kept = [found[name] for node in graph.node for name in node.input if name in found and not _takes(node, found)]
    return {name: texts for name, texts in found.items() if not any(texts is other for other in kept)}


def _takes(node: onnx.NodeProto, indexed: dict[str, list[bytes]]) -> bool:
    """Whether the node works on indices as it does on the strings."""
    if node.op_type == "Equal":
        return all(name in indexed for name in node.input)
    return node.op_type in (*_READERS, "Shape", "Size") or (bool(node.output) and node.output[0] in indexed)


def _written_strings(node: onnx.NodeProto) -> list[bytes]:
    if node.op_type == "Constant":
        return [text for x in node.attribute for text in x.t.string_data]
    listed = _attribute(node, _WRITERS[node.op_type][0]) if node.op_type in _WRITERS else None
    if not listed or not listed.strings:
        return []
    return [*listed.strings, _default_string(node)] if node.op_type == "LabelEncoder" else list(listed.strings)


def _index_strings(graph: onnx.GraphProto, vocabularies: dict[str, list[bytes]]) -> None:
    def indices(texts: Iterable[bytes], name: str) -> list[int]:
        places = {text: i for i, text in enumerate(vocabularies[name])}
        return [places.get(text, -1) for text in texts]

    def index_tensor(tensor: onnx.TensorProto, name: str) -> None:
        array = np.array(indices(tensor.string_data, name), np.int64)
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=_INT64, int64_data=array))

    def index_attribute(node: onnx.NodeProto, old: str, new: str, name: str) -> None:
        if listed := _attribute(node, old):
            listed.CopyFrom(onnx.AttributeProto(name=new, type=listed.INTS, ints=indices(listed.strings, name)))

    for tensor in (x for x in graph.initializer if x.name in vocabularies):
        index_tensor(tensor, tensor.name)
    for value in (x for x in graph.input if x.name in vocabularies):  # old exporters list weights there too
        value.type.tensor_type.elem_type = _INT64
    for node in graph.node:
        if node.op_type in _READERS and node.input and node.input[0] in vocabularies:
            index_attribute(node, *_READERS[node.op_type], node.input[0])
        if not node.output or (name := node.output[0]) not in vocabularies:
            continue
        if node.op_type == "Constant":
            index_tensor(node.attribute[0].t, name)
        elif _casts_to_string(node):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
        elif node.op_type in _WRITERS:
            index_attribute(node, *_WRITERS[node.op_type], name)
        if node.op_type == "LabelEncoder":
            default = _attribute(node, "default_int64") or node.attribute.add()
            default.CopyFrom(onnx.helper.make_attribute("default_int64", indices([_default_string(node)], name)[0]))


def _attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto | None:
    return next((x for x in node.attribute if x.name == name), None)


def _default_string(encoder: onnx.NodeProto) -> bytes:
    return default.s if (default := _attribute(encoder, "default_string")) else b"_Unused"


def _casts_to_string(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(x.name == "to" and x.i == _STRING for x in node.attribute)


def _decoded(texts: Iterable[bytes]) -> list[str]:
    return [text.decode(errors="replace") for text in texts]


def _first_few(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
