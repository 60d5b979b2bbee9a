"""Quantizes many random models, and compares each printed figure with what fresh samples keep in LiteRT."""

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.random_predictors import MODES, figure_verdict

from convkit import load_rules


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("modes", nargs="*", default=MODES, help="they take turns")
    parser.add_argument("--first", type=int, default=0, help="the number of the first model")
    options, rules = parser.parse_args(), load_rules()
    counts, figures = defaultdict(Counter), defaultdict(list)
    for seed in range(options.first, options.first + options.count):
        mode = options.modes[seed % len(options.modes)]
        verdict, reason, pair = figure_verdict(seed, mode, rules)
        counts[mode][verdict] += 1
        figures[mode] += [pair] if pair and np.isfinite(pair).all() else []
        if verdict != "right":
            print(f"model {seed} in {mode}: {verdict}: {' '.join(reason.split())}", flush=True)
    for mode, tally in counts.items():
        printed, kept = np.reshape(figures[mode], (-1, 2)).T
        if not len(kept):
            print(mode, dict(tally))
            continue
        gaps = np.percentile(printed - kept, [5, 50, 100]).round(1)
        print(f"{mode} {dict(tally)}: a median of {np.median(kept):.1f} dB; the excess at 5, 50 and 100%: {gaps}")
    return any("too high" in tally for tally in counts.values())


if __name__ == "__main__":
    sys.exit(main())
