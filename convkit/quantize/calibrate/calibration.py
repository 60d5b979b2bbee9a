"""Observes the float network on all samples, and splits those that it keeps into a fitting and a held-out set."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ...errors import ModelError
from ...fidelity import Signal
from ...fidelity.inputs import without_padding
from ...ir import Array, Tensor
from ..network import Network
from .observer import MinMaxObserver, Sources
from .scored_tensors import NewSignal, signals_for

Inputs: TypeAlias = list[Array]
_MOST_KEPT, _MOST_KEPT_BYTES = 64, 2**28
_HELD_OUT_SHARE = 0.25
_CLEAR_GAP = 0.2  # in the similarity of samples, which is a cosine


class Calibration(NamedTuple):
    """A single sample is both fitted on and held out."""

    fitting: list[Inputs]
    held_out: list[Inputs]
    observer: MinMaxObserver  # of all but the held-out samples
    full_observer: MinMaxObserver
    signals: dict[Tensor, Signal]  # of the tensors that are scored
    floats: frozenset[Tensor] = frozenset()  # those that no integer op may read or write
    capped: frozenset[Tensor] = frozenset()  # the results of the clamps that stand for a layer's `ceiling`

    @property
    def samples(self) -> list[Inputs]:
        return self.fitting + self.held_out

    def transferred(self, sources: Sources) -> "Calibration":
        return self._replace(
            observer=self.observer.transferred(sources),
            full_observer=self.full_observer.transferred(sources),
            signals={
                x: self.signals[old] for x, (old, by) in sources.items() if old in self.signals and not np.ndim(by)
            },
            floats=frozenset(x for x, (old, _) in sources.items() if old in self.floats),
            capped=frozenset(x for x, (old, _) in sources.items() if old in self.capped),
        )


def calibrate(network: Network, samples: Iterable[Inputs], signal: NewSignal) -> Calibration:
    """Runs each sample once, and keeps a bounded number of them."""
    kept, signals = list[Inputs](), signals_for(network, signal)
    passed = MinMaxObserver.of(network, _reservoir(samples, kept))
    own, features = zip(*(_observe(network, sample, signals) for sample in kept), strict=True)
    held_out = _choose_held_out(np.nan_to_num(features))
    fitting = [i for i in range(len(kept)) if i not in held_out] or held_out
    observer = passed.merged(own[i] for i in fitting)
    everything = observer.merged(own[i] for i in held_out if i not in fitting)
    return Calibration([kept[i] for i in fitting], [kept[i] for i in held_out], observer, everything, signals)


def keep_samples(samples: Iterable[Inputs]) -> list[Inputs]:
    kept = list[Inputs]()
    deque(_reservoir(samples, kept), 0)
    return kept


def _reservoir(samples: Iterable[Inputs], kept: list[Inputs]) -> Iterator[Inputs]:
    """Reservoir sampling: leaves a bounded, even draw of the samples in `kept`, and yields all others."""
    random = np.random.default_rng(0)
    for number, sample in enumerate(samples, 1):
        if any(array.dtype.kind == "f" and not (array < np.inf).all() for array in sample):  # a mask may hold -inf
            raise ModelError(f"calibration sample {number} holds NaN or an infinite value")
        if len(kept) < min(_MOST_KEPT, max(_MOST_KEPT_BYTES // max(sum(array.nbytes for array in sample), 1), 4)):
            kept.append(sample)
        elif (place := random.integers(number)) < len(kept):
            yield kept[place]
            kept[place] = sample
        else:
            yield sample


def _observe(network: Network, sample: Inputs, signals: dict[Tensor, Signal]) -> tuple[MinMaxObserver, Array]:
    """Observes one sample. Also returns its features: the channel means that go into the last few layers."""
    layers = [op for op in network.graph.ops if network.is_weighted(op)]
    wanted, observer, last = [network.operand(op, "x") for op in layers[-3:]], MinMaxObserver(), dict[Tensor, Array]()

    def note(tensor: Tensor, array: Array) -> None:
        observer.add(network, tensor, array)
        if tensor in signals or tensor in wanted:
            last[tensor] = array

    network.observe(sample, note)
    real = without_padding(network.graph.input_names, sample)
    for tensor in signals.keys() & last.keys():
        signals[tensor].add(real(last[tensor]))
    rows = [x.reshape(x.size // max(x.shape[-1], 1), x.shape[-1]) for tensor, x in last.items() if tensor in wanted]
    return observer, np.concatenate([[0.0], *(x.sum(0) / max(len(x), 1) for x in rows)])


def _choose_held_out(features: Array) -> list[int]:
    """Which samples to hold out.

    Samples often come in near copies, such as crops of one picture. Whole neighbourhoods are held out, so that
    the SQNR is not flattered by a near copy of what was fitted.
    """
    features = features - features.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-30
    similarity, count = features @ features.T, max(round(len(features) * _HELD_OUT_SHARE), 1)
    centres = similarity[[0, np.argmin(similarity[0])]]
    nearest, half = np.argsort(-centres, kind="stable"), count // 2
    held_out = list(dict.fromkeys(nearest.T.ravel().tolist()))[:count]
    if half <= 1:
        return held_out
    for own, order in zip(centres, nearest, strict=True):
        gaps = -np.diff(own[order[half - 1 : half + half // 2 + 1]])
        held_out += order[: half + gaps.argmax()].tolist() if gaps.max() > _CLEAR_GAP else []
    return list(dict.fromkeys(held_out))


def shuffled(samples: list[Inputs]) -> list[Inputs]:
    """The samples in a fixed random order, so that the first few are a fair draw."""
    return [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
