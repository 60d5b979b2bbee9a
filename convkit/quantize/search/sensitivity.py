"""Sensitivity analysis: finds the parts of a network that lose most by quantization, and so are worth widening."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ...fidelity import worst
from ...ir import Op, Tensor
from ..calibrate.calibration import Inputs
from ..calibrate.scale_groups import ScaleGroup
from ..network import Network, Perturbation
from .evaluator import Errors, SqnrEvaluator

Part = TypeVar("Part")
_FEWEST_SUSPECTS = 16
_FEWEST_TRIALS, _MOST_TRIALS, _SHARE_OF_BLOCKS = 5, 160, 0.4
_PRODUCTS_PER_ELEMENT = 8  # what a 16-bit layer multiplies while another 16-bit op gives one element
_LARGE_TABLE = 2**16  # elements; such a one is widened last, since that doubles its share of the file
_OVERHEAD = 0.02  # of widening all; for the conversions, and for one more layer that an NPU may not take


def sensitivities(
    evaluator: SqnrEvaluator,
    perturbations: Mapping[Part, Perturbation],
    samples: list[Inputs],
    most_trials: int = _MOST_TRIALS,
) -> dict[Part, float]:
    """The SQNR of the worst output with each part alone quantized, lowest first.

    Each trial runs the rest of the network, so their number is bounded: many parts are tried in blocks of neighbours,
    and only those of the worst blocks one by one. The others share their block's noise evenly.
    """
    parts, sensitivity = list(perturbations), dict[Part, float]()
    most_trials = min(max(most_trials, _FEWEST_TRIALS), _MOST_TRIALS)
    most_blocks = round(_SHARE_OF_BLOCKS * most_trials)
    if len(parts) > most_trials:
        size = -(-len(parts) // most_blocks)
        blocks = [parts[start : start + size] for start in range(0, len(parts), size)]
        figures = _successive_halving(
            evaluator, [Perturbation.merged([perturbations[x] for x in block]) for block in blocks], samples
        )
        sensitivity = {
            x: own + 10 * math.log10(len(block)) for block, own in zip(blocks, figures, strict=True) for x in block
        }
        parts = sorted(sensitivity, key=sensitivity.__getitem__)[: most_trials - most_blocks]
    sensitivity |= zip(parts, _successive_halving(evaluator, [perturbations[x] for x in parts], samples), strict=True)
    return dict(sorted(sensitivity.items(), key=lambda entry: entry[1]))


def _successive_halving(
    evaluator: SqnrEvaluator, perturbations: Sequence[Perturbation], samples: list[Inputs]
) -> list[float]:
    """The SQNR under each perturbation. After each sample, only the worse half is tried further."""
    network, errors, suspects = evaluator.network, [Errors() for _ in perturbations], list(range(len(perturbations)))
    figures = [math.inf] * len(perturbations)
    affected = [network.affected(perturbation) for perturbation in perturbations]
    # Only what some trial starts from is kept, since all the activations of a large model would fill the memory.
    starts = {x for perturbation in perturbations for x in perturbation.hooks} | network.choices
    for ops in affected:
        starts |= {x for op in ops for x in op.inputs if x}.difference(*(op.outputs for op in ops))
    for sample in samples:
        values, exact = network.run(sample, kept=starts), network.history(sample, evaluator.signals)
        for i in suspects:
            forced = network.forcing_choices(exact, perturbations[i])
            evaluator.add(errors[i], sample, exact, network.rerun(values, affected[i], forced, evaluator.signals))
            figures[i] = worst(evaluator.decibels(errors[i]))
        untried = [i for i in suspects if figures[i] == math.inf]  # it may lie in a branch that another sample takes
        kept = sorted(suspects, key=figures.__getitem__)[: max((len(suspects) - len(untried)) // 2, _FEWEST_SUSPECTS)]
        suspects = list(dict.fromkeys(kept + untried))
    return figures


def rank_for_widening(network: Network, sensitivity: Mapping[ScaleGroup, float], sample: Inputs) -> list[ScaleGroup]:
    """Orders groups by the error that widening takes away, for the work that it moves to slower kernels."""
    sizes = dict[Tensor, int]()
    network.observe(sample, lambda tensor, array: sizes.update({tensor: array.size}))

    def work(op: Op) -> float:
        filter = network.operand(op, "filter") if network.is_weighted(op) else None
        depth = int(filter.count) // int(filter.shape[network.axis(op, "out")]) if filter else 0
        return sum(sizes.get(x, 0) for x in op.outputs) * (1 + depth / _PRODUCTS_PER_ELEMENT)

    def cost(group: ScaleGroup) -> float:
        return 10 * math.log10(sum(map(work, network.neighbours(group.members))) + overhead)

    overhead = _OVERHEAD * sum(map(work, network.ops)) + 1
    tables = {group: sum(int(x.count) for x in group.constants) >= _LARGE_TABLE for group in sensitivity}
    return sorted(sensitivity, key=lambda group: (tables[group], sensitivity[group] + cost(group)))


def fewest(is_enough: Callable[[int], bool], most: int) -> int | None:
    """The least count from 1 to `most` that is enough. A few usually are, so the search starts low."""
    low, high = 0, 1
    while not is_enough(min(high, most)):
        if high >= most:
            return None
        low, high = high, 2 * high
    high = min(high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
