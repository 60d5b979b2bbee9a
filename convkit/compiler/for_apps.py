"""Applies `--pixels`, `--softmax` and `--labels` to a source model, and describes the result for its metadata."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ..builder import Workspace
from ..description import Description, ImageInput
from ..errors import ConvkitError, UsageError, flag, nearest
from ..execute import execute
from ..frontend.graphs import Port, with_graph
from ..frontend.image_ports import add_softmax, take_pixels
from ..frontend.reader import Model
from ..ir import Array, Graph, Op, QParams, Tensor
from ..language import Rules
from ..lowering import lower
from ..options import Options
from ..passes.dataflow import Dataflow
from ..passes.layout import channels_first_images
from ..programs import has_pictures
from ..samples.labels import labels_among
from ..samples.pictures import NO_IMAGES, Pixels, channel_axis
from ..samples.pixel_inputs import as_pixels, without_results
from ..samples.reading import Sample
from ..validate.inputs.maker import InputMaker
from ..validate.inputs.sample_checks import check_pixel_scale

_CLASS_NAMES = re.compile("logit|class|cls|score|prob", re.IGNORECASE)
_TYPES = ("f16", "f32", "f64", "u8")  # of images
_SUM_SLACK = 2e-3  # for rounding, also in float16


SampleReader: TypeAlias = Callable[[Graph], Iterator[Sample]]  # reads the user's samples afresh, for a signature


class ForApps(NamedTuple):
    model: Model
    ports: list[Port]
    read: SampleReader | None
    notes: list[str]
    description: Description


def for_apps(model: Model, ports: list[Port], read: SampleReader | None, own: Description, options: Options) -> ForApps:
    """`own` is what the source says of itself."""
    app, pixels = _AppPorts(model, ports, options.rules), options.pixels or Pixels()
    images = _image_inputs(ports, pixels, options.takes_pixels) if options.pixels or options.takes_pixels else {}
    if options.takes_pixels:
        originals = app.take_pixels(images, checks_scale=not options.trust_data)
        read = read and partial(as_pixels, read, originals, pixels)
    elif options.pixels and not images and not has_pictures(options.data):
        raise UsageError(f"{NO_IMAGES}; the model has no image input either")
    if softmax := app.add_softmax(options.softmax) if options.softmax else []:
        read = read and partial(without_results, read, softmax)
    labels = app.labelled(options.labels, own) if options.labels else own.labels or app.own_labels(own.properties)
    return ForApps(app.model, app.ports, read, app.notes, replace(own, images=images, labels=labels, softmax=softmax))


def _image_inputs(ports: Sequence[Port], pixels: Pixels, takes_pixels: bool) -> dict[str, ImageInput]:
    """The inputs with three channels, or else those with one or four. Beside a colour picture, those are masks."""
    shapes = {x.name: x.shape for x in ports if x.shape and len(x.shape) in (3, 4) and x.dtype in _TYPES}
    channels = {name: shape[channel_axis(shape)] for name, shape in shapes.items()}
    for count in (3, 1, 4):
        # With three axes and one channel, it is more likely a sequence.
        if names := [name for name in shapes if channels[name] == count and (count == 3 or len(shapes[name]) == 4)]:
            pixels.check_fit(count)
            return dict.fromkeys(names, ImageInput(count, pixels, takes_pixels))
    return {}


class _AppPorts:
    """Changes a copy of the model. `model` and `ports` are always the latest."""

    def __init__(self, model: Model, ports: list[Port], rules: Rules) -> None:
        self.model, self.ports, self.notes = model, ports, list[str]()
        self._source, self._workspace = (model, ports), Workspace(rules)

    @cached_property
    def _graph(self) -> Graph:
        return lower(*self._source, self._workspace).graph

    @cached_property
    def _flow(self) -> Dataflow:
        return Dataflow(self._graph, self._workspace.rules.ops)

    def _changeable(self) -> Model:
        if self.model is self._source[0]:
            self.model = with_graph(self.model, self.model.proto.graph)
        return self.model

    def take_pixels(self, images: Mapping[str, ImageInput], checks_scale: bool) -> dict[str, Tensor]:
        """Returns the inputs that now take pixels, as the source takes them."""
        if not images:
            found = ", ".join(f"`{x.name}` is {x.dtype}{list(x.shape or ())}" for x in self.ports)
            raise UsageError(f"--pixels needs an image input with 1, 3 or 4 channels, and {found or 'there is none'}")
        outputs, originals = [x.name for x in self.model.proto.graph.output], dict[str, Tensor]()
        for i, port in [(i, port) for i, port in enumerate(self.ports) if port.name in images]:
            assert port.shape and port.dtype
            axis, (channels, pixels, _) = channel_axis(port.shape), images[port.name]
            if port.name in outputs:
                raise UsageError(f"--pixels cannot change `{port.name}`, which is also an output")
            if port.dtype == "u8" and pixels.is_scaled:
                raise UsageError(f"`{port.name}` takes pixels as they are, so leave out --mean and --std")
            mean, std = (Pixels(std=[1 / 255]) if port.dtype == "u8" else pixels).in_bytes(channels)
            if checks_scale and port.dtype != "u8":
                check_pixel_scale(self._graph, port.name, mean, std, self._workspace.rules.ops)
            new = take_pixels(self._changeable(), port, axis, mean, std, pixels.order(channels))
            self.ports = [*self.ports[:i], new, *self.ports[i + 1 :]]
            originals[port.name] = Tensor(port.dtype, port.shape)
            self.notes += _pixel_notes(new, port.dtype != "u8" and not pixels.is_scaled)
        return originals

    def add_softmax(self, wanted: bool | Sequence[str]) -> list[str]:
        """Returns the outputs that got one."""
        outputs, added = self._graph.named_outputs, []
        flow, images = self._flow, self._channels_first
        for name in self._scores() if isinstance(wanted, bool) else dict.fromkeys(wanted):
            if (x := outputs.get(name)) is None:
                raise UsageError(f"the model has no output `{name}`{nearest(name, outputs)}")
            axis = 1 if x in images else len(x.shape) - 1
            if x.dtype[0] != "f" or not x.shape or x.shape[axis] == 1 or x not in flow.data or x in self._graph.inputs:
                raise UsageError(f"a softmax needs the scores of two classes or more, and `{name}` is {x}")
            if _ends_in_probabilities(flow, x):
                self.notes.append(f"`{name}` already goes through a softmax or a sigmoid, so it gets no softmax")
            elif name in self._trial and _is_distribution(self._trial[name], axis):
                self.notes.append(f"`{name}` already holds probabilities that sum to 1, so it gets no softmax")
            else:
                add_softmax(self._changeable(), name, len(x.shape), axis)
                added.append(name)
        return added

    @cached_property
    def _trial(self) -> dict[str, Array]:
        """The outputs for one generated input. No op shows that a tree's leaves or a vote's shares sum to 1."""
        with suppress(ConvkitError):  # validation reports a model that does not run
            feeds = InputMaker(self._graph, self._workspace).first_feeds()
            results = execute(self._graph, [feeds[name] for name in self._graph.input_names], None)
            return dict(zip(self._graph.output_names, results, strict=True))
        return {}

    @cached_property
    def _channels_first(self) -> set[Tensor]:
        return channels_first_images(self._graph, self._workspace)

    def _scores(self) -> list[str]:
        outputs = self._graph.named_outputs
        floats = [name for name, x in outputs.items() if x.dtype[0] == "f"] or list(outputs)
        named = floats if len(floats) == 1 else list(filter(_CLASS_NAMES.search, floats))
        if len(named) != 1:
            example = flag("--softmax-on", (named or floats)[0])
            raise UsageError(f"--softmax could mean any of {', '.join(floats)}; name the outputs, as in {example}")
        return named

    def labelled(self, labels: Sequence[str], own: Description) -> dict[str, Sequence[str]]:
        """The user's labels, by the outputs that they belong to. The other outputs keep the source's own."""
        for names in (*own.labels.values(), *self.own_labels(own.properties).values()):
            _check_order(labels, names)
        if fitting := self._outputs_for(len(labels)):
            replaced = [own.labels[name] for name in fitting if name in own.labels]
            fitting += [name for name, names in own.labels.items() if names in replaced]
            found = {**own.labels, **dict.fromkeys(fitting, labels)}
            self.notes += [
                f"`{name}` is not a class's index, so it gets no labels; they name the columns of the scores in order"
                for name, x in self._graph.named_outputs.items()
                if x in self._from_best(len(labels)) and name not in found
            ]
            return found
        floats = {name: x for name, x in self._graph.named_outputs.items() if x.dtype[0] == "f"}
        for name, x in floats.items():
            # A detector has its classes beside boxes, on one of three axes, and one score may serve two classes.
            is_row = sum(size != 1 for size in x.shape[1:]) == 1 and len(x.shape) != 3
            is_plain = len(floats) == 1 and (is_row or len(x.shape) == 4)
            if is_plain and isinstance(classes := self._classes(x), int) and (classes, len(labels)) != (1, 2):
                raise UsageError(_count_mismatch(labels, name, classes))
        self.notes.append(f"no output has {len(labels)} classes, so the labels are stored for the model as a whole")
        return {**own.labels, "": labels}

    def own_labels(self, properties: Mapping[str, str]) -> dict[str, Sequence[str]]:
        """The same for class names among the source's properties. Those stay in the file as they are, too."""
        for labels, is_certain in labels_among(properties):
            if (fitting := self._outputs_for(len(labels))) or is_certain:
                return dict.fromkeys(fitting or [""], labels)
        return {}

    def _classes(self, output: Tensor) -> object:
        return output.shape[1 if output in self._channels_first else -1] if output.shape else None

    def _outputs_for(self, count: int) -> list[str]:
        """Those with a score for each of so many classes, and those that give the index of the best one."""
        outputs = self._graph.named_outputs.items()
        scores = [name for name, x in outputs if x.dtype[0] == "f" and self._classes(x) == count]
        return [name for name, x in outputs if name in scores or self._is_index(x, count)]

    def _searches(self, count: int) -> list[Op]:
        return [op for op in self._flow.ops if self._flow.has(op, "finds_index") and count in op.first_input.shape]

    def _from_best(self, count: int) -> set[Tensor]:
        """The integers that follow from the index of the best of so many classes."""
        indices = {op.outputs[0] for op in self._searches(count)}
        return indices | self._flow.computed_from(indices, lambda x: x.dtype[0] in "iu")

    def _is_index(self, x: Tensor, count: int) -> bool:
        """Whether it is that index itself, and not a value that is looked up or computed from it."""
        if x not in self._from_best(count):
            return False
        if op := (start := _before_moves(self._flow, x)).producer:
            return any(op.origin.node == search.origin.node for search in self._searches(count))
        return start.is_constant and np.array_equal(start.data.ravel(), np.arange(count))


def _before_moves(flow: Dataflow, x: Tensor) -> Tensor:
    """The tensor whose values reach `x` through reshapes, lookups and casts."""
    while op := x.producer:
        is_cast = flow.has(op, "unary") and flow.table[op.kind].sets_result_type
        if not (is_cast or flow.has(op, "moves_data")) or len(flow.table[op.kind].data_inputs(op.inputs)) > 1:
            break
        x = op.first_input
    return x


def _ends_in_probabilities(flow: Dataflow, x: Tensor) -> bool:
    """Whether its op has a fixed range from 0. That of a log-softmax or a tanh is fixed too, but starts below."""
    op = _before_moves(flow, x).producer
    grid = (flow.form(op).fixed_scale or {}).get("i8") if op else None
    return grid is not None and QParams("i8", *grid).range[0] == 0


def _is_distribution(scores: Array, axis: int) -> bool:
    sums = scores.sum(axis, np.float64)
    return bool(scores.size and scores.min() > -_SUM_SLACK and (abs(sums - 1) < _SUM_SLACK).all())


def _check_order(labels: Sequence[str], own: Sequence[str]) -> None:
    given, known = ([x.casefold() for x in names] for names in (labels, own))
    if given != known and sorted(given) == sorted(known):
        i = next(i for i, name in enumerate(given) if name != known[i])
        raise UsageError(
            f"the labels are the model's own in another order: class {i} is `{own[i]}` in the model, and "
            f"`{labels[i]}` in the labels; leave out --labels, or put them in the model's order"
        )


def _count_mismatch(labels: Sequence[str], output: str, classes: int) -> str:
    if len(labels) == 1:
        return f"there is one label, `{labels[0][:80]}`, and `{output}` has {classes} classes; put each on its own line"
    hints = {
        1: f"; if the first, `{labels[0][:80]}`, is a heading or a background class that the model lacks, remove it",
        -1: "; if the model has a background class, add a label for it",
    }
    return f"there are {len(labels)} labels, and `{output}` has {classes} classes{hints.get(len(labels) - classes, '')}"


def _pixel_notes(port: Port, is_plain: bool) -> Iterator[str]:
    if is_plain:
        yield f"the model gets the pixels of `{port.name}` as 0 to 1, since there is no --mean or --std"
    if sizes := [size for size in (port.shape or ())[-3:-1] if not isinstance(size, int)]:
        pins = " ".join(dict.fromkeys(flag("--dim", f"{size}=SIZE") for size in sizes))
        yield f"`{port.name}` has a dynamic size, which MediaPipe does not set; for MediaPipe, pass {pins}"
