"""Applies `--pixels`, `--softmax` and `--labels` to a source model, and describes the result for its metadata."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

from ..builder import Workspace
from ..description import Description, ImageInput
from ..errors import UsageError, flag, nearest
from ..frontend.graphs import Port, with_graph
from ..frontend.image_ports import add_softmax, take_pixels
from ..frontend.reader import Model
from ..ir import Graph, Tensor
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
from ..validate.inputs.sample_checks import check_pixel_scale

_CLASS_NAMES = re.compile("logit|class|cls|score|prob", re.IGNORECASE)
_TYPES = ("f16", "f32", "f64", "u8")  # of images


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
    labels = app.labelled(options.labels) if options.labels else own.labels or app.own_labels(own.properties)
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
        flow, images = Dataflow(self._graph, self._workspace.rules.ops), self._channels_first
        for name in self._scores() if isinstance(wanted, bool) else dict.fromkeys(wanted):
            if (x := outputs.get(name)) is None:
                raise UsageError(f"the model has no output `{name}`{nearest(name, outputs)}")
            axis = 1 if x in images else len(x.shape) - 1
            if x.dtype[0] != "f" or not x.shape or x.shape[axis] == 1 or x not in flow.data or x in self._graph.inputs:
                raise UsageError(f"a softmax needs the scores of two classes or more, and `{name}` is {x}")
            if _ends_bounded(flow, x):
                self.notes.append(f"`{name}` already goes through a softmax or the like, so it gets no second one")
            else:
                add_softmax(self._changeable(), name, len(x.shape), axis)
                added.append(name)
        return added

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

    def labelled(self, labels: Sequence[str]) -> dict[str, Sequence[str]]:
        """The user's labels, by the outputs that they belong to."""
        if fitting := self._outputs_for(len(labels)):
            return dict.fromkeys(fitting, labels)
        floats = {name: x for name, x in self._graph.named_outputs.items() if x.dtype[0] == "f"}
        for name, x in floats.items():
            # A detector has its classes beside boxes, on one of three axes, and one score may serve two classes.
            is_row = sum(size != 1 for size in x.shape[1:]) == 1 and len(x.shape) != 3
            is_plain = len(floats) == 1 and (is_row or len(x.shape) == 4)
            if is_plain and isinstance(classes := self._classes(x), int) and (classes, len(labels)) != (1, 2):
                hint = "; a list with a background class has one more" if abs(classes - len(labels)) == 1 else ""
                raise UsageError(f"there are {len(labels)} labels, and `{name}` has {classes} classes{hint}")
        self.notes.append(f"no output has {len(labels)} classes, so the labels are stored for the model as a whole")
        return {"": labels}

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
        flow = Dataflow(self._graph, self._workspace.rules.ops)
        searches = (op for op in flow.ops if flow.has(op, "finds_index") and count in op.first_input.shape)
        indices = {op.outputs[0] for op in searches}
        indices |= flow.computed_from(indices, lambda x: x.dtype[0] in "iu")
        outputs = self._graph.named_outputs.items()
        return [name for name, x in outputs if x in indices or (x.dtype[0] == "f" and self._classes(x) == count)]


def _ends_bounded(flow: Dataflow, x: Tensor) -> bool:
    """Whether a tensor is the result of a bounded op, but for reshapes and casts."""
    while (op := x.producer) and not flow.is_bounded(op):
        is_cast = flow.has(op, "unary") and flow.table[op.kind].sets_result_type
        if not (is_cast or flow.has(op, "moves_data")) or len(flow.table[op.kind].data_inputs(op.inputs)) > 1:
            return False
        x = op.first_input
    return op is not None


def _pixel_notes(port: Port, is_plain: bool) -> Iterator[str]:
    if is_plain:
        yield f"the model gets the pixels of `{port.name}` as 0 to 1, since there is no --mean or --std"
    if sizes := [size for size in (port.shape or ())[-3:-1] if not isinstance(size, int)]:
        pins = " ".join(dict.fromkeys(flag("--dim", f"{size}=SIZE") for size in sizes))
        yield f"`{port.name}` has a dynamic size, which MediaPipe does not set; for MediaPipe, pass {pins}"
