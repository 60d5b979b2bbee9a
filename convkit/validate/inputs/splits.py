"""Finds the input values at which a classical model decides: the splits of its trees, and its categories.

Noise around 0 would take one path through a tree that splits at 750. The values are read from the source and not from
the lowered graph, so that a converter which gets a threshold wrong cannot hide it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import onnx

from ...frontend.class_labels import ML_DOMAIN
from ...frontend.graphs import cut
from ...frontend.reader import Model
from ...ir import Array
from ..oracle.onnx_runtime import NoAnswer
from ..oracle.oracle import Oracle, described

Aim = Literal["between", "at", "missing"]
_STEP = 1024  # between the values by which features are traced to their inputs
_MISSING_SHARE = 0.15
_BRANCH_MEMBER = 6
_LARGEST_SPLIT = 1e30  # one beyond this only sets NaN apart


class _Feature(NamedTuple):
    """A column of the tensor that a node reads, and the values that the node compares it with."""

    column: int
    values: Array
    are_categories: bool = False


class _Origin(NamedTuple):
    """A feature is `scale` times a column of an input, plus `offset`."""

    name: str
    column: int
    scale: float
    offset: float


@dataclass
class _Column:
    """What decides on one column of an input, in the input's own units."""

    splits: list[Array] = field(default_factory=list)
    categories: list[Array] = field(default_factory=list)
    may_lack: bool = False


class Splits:
    def __init__(self, model: Model, feeds: Mapping[str, Array]) -> None:
        """`feeds` are any inputs of the right shapes."""
        self.columns: dict[tuple[str, int], _Column] = {}
        readers: dict[str, list[onnx.NodeProto]] = {}
        for node in model.proto.graph.node:
            if node.domain == ML_DOMAIN and node.input and _decides(node):
                readers.setdefault(node.input[0], []).append(node)
        with suppress(NoAnswer), np.errstate(all="ignore"):
            for name, origins in _origins(model, feeds, list(readers)).items() if readers else ():
                for node in readers[name]:
                    self._add(model, node, origins)

    def _add(self, model: Model, node: onnx.NodeProto, origins: list[_Origin | None]) -> None:
        for feature in _features(model, node, len(origins)):
            if 0 <= feature.column < len(origins) and (origin := origins[feature.column]):
                column = self.columns.setdefault((origin.name, origin.column), _Column())
                values = (feature.values[np.abs(feature.values) < _LARGEST_SPLIT] - origin.offset) / origin.scale
                (column.categories if feature.are_categories else column.splits).append(values)
                column.may_lack |= not feature.are_categories

    def aimed(self, feeds: Mapping[str, Array], aim: Aim, random: np.random.Generator) -> dict[str, Array]:
        """The inputs, with each column that decides something drawn from its own splits or categories."""
        feeds = {name: np.array(x, order="C") for name, x in feeds.items()}
        for (name, index), column in self.columns.items():
            if feeds[name].size and index < _width(feeds[name]):
                _draw(feeds[name].reshape(-1, _width(feeds[name]))[:, index], column, aim, random)
        return feeds


def _draw(target: Array, column: _Column, aim: Aim, random: np.random.Generator) -> None:
    splits, categories = (np.concatenate([[], *lists]) for lists in (column.splits, column.categories))
    is_float, rows = target.dtype.kind == "f", len(target)
    if categories.size:
        target[:] = random.choice(categories, rows)
        return
    if splits.size:
        drawn, side = random.choice(splits, rows), random.integers(-1, 2, rows)
        if not is_float:
            target[:] = np.clip(np.round(drawn) + side, -(2**31), 2**31 - 1)
        elif aim == "at":
            near = drawn.astype(target.dtype)
            beside = np.nextafter(near, np.copysign(np.inf, side).astype(target.dtype))
            # Runtimes take subnormal numbers for 0.
            target[:] = np.where(side == 0, near, np.where(near == 0, side * np.finfo(near.dtype).tiny, beside))
        else:
            target[:] = drawn + random.standard_normal(rows) * (splits.std() or abs(splits[0]) or 1) / 4
    if aim == "missing" and is_float and column.may_lack:
        target[random.random(rows) < _MISSING_SHARE] = np.nan


def _decides(node: onnx.NodeProto) -> bool:
    return any(x.name.startswith(("nodes_", "cats_int", "keys_int", "keys_float", "imputed_")) for x in node.attribute)


def _features(model: Model, node: onnx.NodeProto, width: int) -> Iterator[_Feature]:
    attributes = {x.name: x for x in node.attribute}

    def numbers(*names: str) -> Array:
        found = [attributes[name] for name in names if name in attributes]
        parts = [model.array(x.t).ravel() if x.HasField("t") else np.array(x.floats or x.ints) for x in found]
        return np.concatenate([[], *parts])

    if "nodes_modes" not in attributes:  # an encoder, or an imputer, which has no categories
        categories = numbers("cats_int64s", "keys_int64s", "keys_floats")
        yield from (_Feature(column, categories, categories.size > 0) for column in range(width))
        return
    columns, splits = numbers("nodes_featureids"), numbers("nodes_values", "nodes_values_as_tensor", "nodes_splits")
    is_branch = np.array([mode != b"LEAF" for mode in attributes["nodes_modes"].strings] or [True] * len(columns))
    if len(columns) == len(splits) == len(is_branch):
        members, in_sets = numbers("membership_values"), set[float]()
        if members.size:
            in_sets = set(columns[numbers("nodes_modes") == _BRANCH_MEMBER].tolist())
        for column in np.unique(columns[is_branch]).tolist():
            own = splits[is_branch & (columns == column)]
            yield _Feature(int(column), np.concatenate([own, members]) if column in in_sets else own)


def _origins(model: Model, feeds: Mapping[str, Array], names: list[str]) -> dict[str, list[_Origin | None]]:
    """Traces each column of these tensors to an input, by running what leads to them on a few telling values."""
    places = [(name, column) for name, x in feeds.items() for column in range(_width(x))]
    numbers = np.arange(1.0, len(places) + 1)
    check = np.random.default_rng(0).integers(1, 100, len(places)).astype(float)
    trials = [np.zeros(len(places)), np.full(len(places), float(_STEP)), numbers * _STEP, check]
    inner = [name for name in names if name not in feeds]
    oracle = Oracle(_leading_to(inner, model, feeds)) if inner else None
    runs = []
    for trial in trials:
        rows = dict(zip(feeds, np.split(trial, np.cumsum([_width(x) for x in feeds.values()])), strict=False))
        fed = {name: np.resize(rows[name], x.shape).astype(x.dtype) for name, x in feeds.items()}
        runs.append(fed | (oracle.run(fed) if oracle else {}))
    found = {}
    for name in names:
        offset, stepped, numbered, checked = (_first_row(run[name]) for run in runs)
        scale = (stepped - offset) / _STEP
        place = np.nan_to_num(np.round((numbered - offset) / (stepped - offset))).clip(1, len(places)).astype(int) - 1
        fits = (scale != 0) & np.isclose((checked - offset) / scale, check[place], atol=0.1)
        columns = zip(place, scale, offset, fits, strict=True)
        found[name] = [_Origin._make((*places[i], a, b)) if fit else None for i, a, b, fit in columns]
    return found


def _leading_to(names: list[str], model: Model, feeds: Mapping[str, Array]) -> Model:
    """The part of the model that gives these tensors, with encoders that take unknown categories."""
    part = cut(model, (), names)
    del part.proto.graph.input[:]
    part.proto.graph.input.extend(described(name, x) for name, x in feeds.items())
    for attribute in (x for node in part.proto.graph.node if node.domain == ML_DOMAIN for x in node.attribute):
        if attribute.name == "zeros":
            attribute.i = 1
    return part


def _width(x: Array) -> int:
    return int(x.shape[-1]) if x.ndim else 1


def _first_row(x: Array) -> Array:
    return np.ravel(x)[: _width(x)].astype(np.float64)
