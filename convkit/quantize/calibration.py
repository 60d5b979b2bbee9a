"""What the float network does on samples, and which of them to keep and to hold out."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ..errors import ModelError
from ..fidelity import Signal
from ..fidelity.inputs import without_padding
from ..ir import Array, Tensor
from .extremes import Extremes, Sources
from .network import Network
from .scoring import NewSignal, signals_for

Inputs: TypeAlias = list[Array]
_MOST_KEPT, _MOST_KEPT_BYTES = 64, 2**28
_HELD_OUT_SHARE = 0.25
_CLEAR_GAP = 0.2  # in the likeness of samples, which is a cosine


class Calibration(NamedTuple):
    """A single sample is both fitted on and held out."""

    fitting: list[Inputs]
    held_out: list[Inputs]
    extremes: Extremes  # of all but the held-out samples
    all_extremes: Extremes
    signals: dict[Tensor, Signal]  # of the tensors that are scored
    floats: frozenset[Tensor] = frozenset()  # those that no integer op may read or write

    def carried_over(self, sources: Sources) -> "Calibration":
        return self._replace(
            extremes=self.extremes.carried_over(sources),
            all_extremes=self.all_extremes.carried_over(sources),
            signals={
                x: self.signals[old] for x, (old, by) in sources.items() if old in self.signals and not np.ndim(by)
            },
            floats=frozenset(x for x, (old, _) in sources.items() if old in self.floats),
        )


def calibrate(network: Network, samples: Iterable[Inputs], signal: NewSignal) -> Calibration:
    """Runs each sample once."""
    kept, signals = list[Inputs](), signals_for(network, signal)
    passed = Extremes.of(network, _overflow(samples, kept))
    own, features = zip(*(_survey(network, sample, signals) for sample in kept), strict=True)
    held_out = _neighbourhoods(np.nan_to_num(features))
    fitting = [i for i in range(len(kept)) if i not in held_out] or held_out
    extremes = passed.joined(own[i] for i in fitting)
    everything = extremes.joined(own[i] for i in held_out if i not in fitting)
    return Calibration([kept[i] for i in fitting], [kept[i] for i in held_out], extremes, everything, signals)


def kept_of(samples: Iterable[Inputs]) -> list[Inputs]:
    kept = list[Inputs]()
    deque(_overflow(samples, kept), 0)
    return kept


def _overflow(samples: Iterable[Inputs], kept: list[Inputs]) -> Iterator[Inputs]:
    """Leaves a bounded, even draw of the samples in `kept`, and hands all others on."""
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


def _survey(network: Network, sample: Inputs, signals: dict[Tensor, Signal]) -> tuple[Extremes, Array]:
    """Also how the network sees the sample: the mean of each channel that goes into its last few layers."""
    layers = [op for op in network.graph.ops if network.is_weighted(op)]
    wanted, extremes, last = [network.operand(op, "x") for op in layers[-3:]], Extremes(), dict[Tensor, Array]()

    def note(tensor: Tensor, array: Array) -> None:
        extremes.add(network, tensor, array)
        if tensor in signals or tensor in wanted:
            last[tensor] = array

    network.observe(sample, note)
    real = without_padding(network.graph.input_names, sample)
    for tensor in signals.keys() & last.keys():
        signals[tensor].add(real(last[tensor]))
    rows = [x.reshape(x.size // max(x.shape[-1], 1), x.shape[-1]) for tensor, x in last.items() if tensor in wanted]
    return extremes, np.concatenate([[0.0], *(x.sum(0) / max(len(x), 1) for x in rows)])


def _neighbourhoods(features: Array) -> list[int]:
    """Which samples to hold out.

    Samples often come in near copies, such as crops of one picture. Whole neighbourhoods are held out, so that
    the judge is not flattered by a twin of what was fitted.
    """
    features = features - features.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-30
    likeness, count = features @ features.T, max(round(len(features) * _HELD_OUT_SHARE), 1)
    centres = likeness[[0, np.argmin(likeness[0])]]
    nearest, half = np.argsort(-centres, kind="stable"), count // 2
    held_out = list(dict.fromkeys(nearest.T.ravel().tolist()))[:count]
    for own, order in zip(centres, nearest, strict=True) if half > 1 else ():
        gaps = -np.diff(own[order[half - 1 : half + half // 2 + 1]])
        held_out += order[: half + gaps.argmax()].tolist() if gaps.max() > _CLEAR_GAP else []
    return list(dict.fromkeys(held_out))


def shuffled(samples: list[Inputs]) -> list[Inputs]:
    """So that the first few are a fair draw."""
    return [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
