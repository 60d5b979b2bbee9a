"""Measures what a language model keeps of its source's distribution over the next token."""

from dataclasses import dataclass, field

import numpy as np

from ..ir import Array
from .decisions import Decisions

_ROWS_AT_ONCE = 8  # so that they stay in the cache


@dataclass
class TokenAgreement:
    divergences: list[float] = field(default_factory=list)  # KL(source || program) at each position, in nats
    top1: Decisions = field(default_factory=lambda: Decisions("top-1 tokens"))
    _signal: float = 0
    _noise: float = 0

    @property
    def kl(self) -> float:
        return float(np.nan_to_num(np.mean(self.divergences), nan=np.inf, posinf=np.inf))

    @property
    def sqnr(self) -> float:
        """Of the logits, without the offset of each row, which softmax ignores."""
        with np.errstate(all="ignore"):
            return float(10 * np.log10(np.float64(self._signal) / self._noise))

    def add(self, got: Array, want: Array) -> None:
        """Both are logits, with the vocabulary on the last axis."""
        got, want = (x.reshape(-1, x.shape[-1]) for x in (got, want))
        self.top1.add_labels(got.argmax(1), want.argmax(1))
        with np.errstate(all="ignore"):
            for start in range(0, len(want), _ROWS_AT_ONCE):
                ours, theirs = (_log_softmax(x[start : start + _ROWS_AT_ONCE]) for x in (got, want))
                self.divergences += np.maximum(np.vecdot(np.exp(theirs), theirs - ours), 0).tolist()
                self._signal += float(theirs.var(1).sum())
                self._noise += float((theirs - ours).var(1).sum())


def _log_softmax(logits: Array) -> Array:
    shifted = np.maximum(np.subtract(logits, logits.max(1, keepdims=True), dtype=np.float32), -1e4)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
