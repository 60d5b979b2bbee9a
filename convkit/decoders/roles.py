"""Tells what each input and output of a decoder is for, by the names that exporters give them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import UnsupportedError, UsageError, flag, nearest
from ..frontend.graphs import Port, with_graph
from ..frontend.reader import Model
from ..ir import Dim

_TOKENS = ("decoder_input_ids", "input_ids")
_MASKS = ("decoder_attention_mask", "attention_mask")
_POSITIONS = ("decoder_position_ids", "position_ids", "cache_position")
_SWITCH, _RING_BUFFER = "use_cache_branch", "sliding_window_cache"
_PAST = re.compile(r"past(_key_values?)?")
_CROSS = re.compile("encoder|cross")


class Cache(NamedTuple):
    """A past input and its present output, which is longer by the new tokens."""

    past: Port
    present: str
    axis: int
    name: str  # in the converted file, as an input and as an output

    def shape(self, length: int, batch: int = 1) -> list[int]:
        sizes = self.past.shape or ()
        return [length if i == self.axis else n if isinstance(n, int) else batch for i, n in enumerate(sizes)]


@dataclass(frozen=True)
class Roles:
    tokens: Port
    mask: Port | None
    positions: Sequence[Port]
    switch: Port | None  # of a merged decoder: whether there is a past
    caches: Sequence[Cache]
    cross: Mapping[str, str]  # for each input with an encoder's keys or values, the first step's output that has them
    others: Sequence[Port]  # such as an encoder's hidden states, and the inputs in `cross`
    logits: str

    @classmethod
    def of(cls, model: Model, ports: Sequence[Port], named: Mapping[str, str], head_size: int | None) -> "Roles":
        """`named` has the pairs that the user gave, and `head_size` is for a model that leaves it open."""
        inputs, outputs = {port.name: port for port in ports}, [x.name for x in model.proto.graph.output]
        pairs = cache_pairs(model, named)
        tokens = next((inputs[name] for name in _TOKENS if name in inputs), None)
        cross = {past: present for past, present in pairs.items() if _CROSS.search(past)}
        if pairs.keys() <= cross.keys():
            raise UsageError(
                "--context needs a decoder with past inputs and present outputs, and this model has none. Export it "
                "with its cache (in optimum, a task that ends in -with-past), or name each pair with --state IN=OUT"
            )
        if tokens is None or len(tokens.shape or ()) != 2:
            raise UnsupportedError("--context needs the tokens as an input `input_ids` of shape [batch, length]")
        logits, *unknown = [name for name in outputs if name not in pairs.values()] or [""]
        if unknown or not logits:
            found = f"also has `{unknown[0]}`; choose with --outputs" if unknown else "has none"
            raise UnsupportedError(
                f"--context needs the logits as the one output beside the cache, and the model {found}"
            )
        growing = [_with_head_size(inputs[past], head_size) for past in pairs if past not in cross]
        caches = [
            Cache(past, pairs[past.name], _open_axes(past)[-1], name)
            for past, name in zip(growing, _cache_names([past.name for past in growing]), strict=True)
        ]
        mask = next((inputs[name] for name in _MASKS if name in inputs), None)
        positions = [inputs[name] for name in _POSITIONS if name in inputs]
        for port in [mask, *positions]:
            if port and len(port.shape or ()) not in (1, 2):
                raise UnsupportedError(f"--context needs `{port.name}` with one value for each token")
        taken = {x.name for x in (tokens, mask, *positions, *growing) if x} | {_SWITCH}
        others = [port for port in ports if port.name not in taken]
        return cls(tokens, mask, positions, inputs.get(_SWITCH), caches, cross, others, logits)

    @property
    def takes_batches(self) -> bool:
        return not self.others and not isinstance((self.tokens.shape or ())[0], int)


def cache_pairs(model: Model, named: Mapping[str, str]) -> dict[str, str]:
    """The present output for each past input. It is empty if the model is no decoder."""
    inputs, outputs = ([x.name for x in side] for side in (model.proto.graph.input, model.proto.graph.output))
    for names, known, side in (named, inputs, "input"), (named.values(), outputs, "output"):
        for name in (name for name in names if name not in known):
            raise UsageError(f"--state: the model has no {side} `{name}`{nearest(name, known)}")
    guesses = ((name, _PAST.sub(word, name, 1)) for name in inputs for word in ("present", r"present\1"))
    return {past: present for past, present in guesses if present != past and present in outputs} | dict(named)


def without_ring_buffers(model: Model) -> Model:
    """ONNX Runtime can keep only a sliding window of a cache. The results are the same if it keeps all."""
    if any(x.name == _RING_BUFFER for node in model.proto.graph.node for x in node.attribute):
        model = with_graph(model, model.proto.graph)
        for attribute in (x for node in model.proto.graph.node for x in node.attribute if x.name == _RING_BUFFER):
            attribute.i = 0
    return model


def _open_axes(port: Port) -> list[int]:
    return [axis for axis, size in enumerate(port.shape or ()) if not isinstance(size, int)]


def _with_head_size(past: Port, head_size: int | None) -> Port:
    """Leaves open only the batch and the positions. A last axis that is open besides those is the size of a head."""
    axes, shape = _open_axes(past), list[Dim](past.shape or ())
    beyond_batch = [axis for axis in axes if axis and "batch" not in str(shape[axis])]
    if not beyond_batch or "f" not in str(past.dtype):
        raise UnsupportedError(f"--context needs `{past.name}` to hold floats, with an open number of positions")
    if len(beyond_batch) > 1:
        if head_size is None or beyond_batch[1:] != [len(shape) - 1]:
            example = flag("--dim", f"{shape[-1]}=64")
            raise UsageError(f"`{past.name}` has several open sizes; pin all but the positions, as in {example}")
        shape[-1] = head_size
    return past._replace(shape=tuple(shape))


def _cache_names(pasts: Sequence[str]) -> list[str]:
    """LiteRT-LM's names: kv_cache_k_0, kv_cache_v_0, kv_cache_k_1 and so on."""
    kinds = ["k" if "key" in _PAST.sub("", name) else "v" if "value" in _PAST.sub("", name) else "kv" for name in pasts]
    return [f"kv_cache_{kind}_{kinds[:i].count(kind)}" for i, kind in enumerate(kinds)]
